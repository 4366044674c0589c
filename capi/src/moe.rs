//! Reads the header's struct for a layer of experts.

use groupmm::{Activation, Device, Experts, Groups, Lora, Moe, MoeGradients, Plan, Result, raw};

use crate::arguments::{
    device_from, invalid, is_absent, is_set, operand, optional, options, tensor,
};
use crate::quantized;
use crate::sizes::sized;
use crate::types::*;

fn activation(given: &groupmm_moe) -> Result<Activation> {
    let code = given.activation;
    let Some((name, _)) = Activation::names().zip(1..).find(|&(_, number)| number == code) else {
        return invalid(format!("`activation` is {code}, which is no groupmm_activation"));
    };
    // A zero stands for no value, except in the two that gpt-oss's gate always has.
    let has_both = matches!(code, GROUPMM_GPT_OSS | GROUPMM_GPT_OSS_HALVES);
    let mut activation = Activation::named(name);
    if has_both || given.gate_alpha != 0.0 {
        activation = activation.gate_alpha(given.gate_alpha);
    }
    if has_both || given.gate_limit != 0.0 {
        activation = activation.gate_limit(given.gate_limit);
    }
    if given.gate_softcap != 0.0 {
        activation = activation.gate_softcap(given.gate_softcap);
    }
    if given.up_softcap != 0.0 {
        activation = activation.up_softcap(given.up_softcap);
    }
    Ok(activation)
}

/// # Safety
/// As for [`raw::tensor`], of the weights, the biases and the scales.
unsafe fn experts<'a>(given: &groupmm_moe, device: Device) -> Result<Experts<'a>> {
    // SAFETY: the caller's promise.
    let weights = |plain, quantized| unsafe { quantized::weights(plain, quantized, device) };
    // SAFETY: the caller's promise.
    let table = |name, given| unsafe { optional(name, given, device, raw::tensor) };
    let w_in = weights(("w_in", &given.w_in), given.quantized_in)?;
    let w_out = weights(("w_out", &given.w_out), given.quantized_out)?;
    let mut experts = Experts::new(w_in, w_out, activation(given)?);
    if let Some(bias) = table("bias_in", &given.bias_in)? {
        experts = experts.bias_in(bias);
    }
    if let Some(bias) = table("bias_out", &given.bias_out)? {
        experts = experts.bias_out(bias);
    }
    match (table("scale_in", &given.scale_in)?, table("scale_out", &given.scale_out)?) {
        (Some(scale_in), Some(scale_out)) => Ok(experts.block_scales(scale_in, scale_out)),
        (None, None) => Ok(experts),
        _ => invalid("set both `scale_in` and `scale_out`, or neither"),
    }
}

/// # Safety
/// As for [`raw::tensor`], of the factors and the ids.
unsafe fn lora<'a>(given: &groupmm_moe, device: Device) -> Result<Lora<'a>> {
    // SAFETY: the caller's promise.
    let input = |name, given| unsafe { optional(name, given, device, raw::tensor) };
    let factors = |name, given| {
        let groupmm_lora { a, b, scale, .. }: &groupmm_lora = given;
        match (input(name, a)?, input(name, b)?, *scale != 0.0) {
            (Some(a), Some(b), true) => Ok(Some((a, b, *scale))),
            (None, None, false) => Ok(None),
            _ => invalid(format!("set all of `{name}.a`, `{name}.b` and `{name}.scale`, or none")),
        }
    };
    let mut lora = Lora::default();
    if let Some((a, b, scale)) = factors("lora_in", &given.lora_in)? {
        lora = lora.factors_in(a, b, scale);
    }
    if let Some((a, b, scale)) = factors("lora_out", &given.lora_out)? {
        lora = lora.factors_out(a, b, scale);
    }
    Ok(input("lora_ids", &given.lora_ids)?.into_iter().fold(lora, Lora::ids))
}

/// # Safety
/// As for [`raw::tensor`], of the layer's inputs.
unsafe fn layer<'a>(given: &groupmm_moe, device: Device) -> Result<Moe<'a>> {
    // SAFETY: the caller's promise.
    let input = |name, given, device| unsafe { tensor(name, given, device, raw::tensor) };
    // SAFETY: the caller's promise.
    let (x, experts) = (input("x", &given.x, device)?, unsafe { experts(given, device) }?);
    let place = if given.groups_on_host != 0 { Device::cpu() } else { device };
    let mut moe = match [&given.expert_ids, &given.offs, &given.sizes, &given.counts].map(is_set) {
        [_, false, false, false] if given.groups_on_host != 0 => {
            invalid("`groups_on_host` is set, but `offs`, `sizes` and `counts` are not")
        }
        [_, false, false, false] => {
            Moe::unweighted(x, &experts, input("expert_ids", &given.expert_ids, device)?)
        }
        [false, true, false, false] => {
            Moe::sorted(x, &experts, Groups::offsets(input("offs", &given.offs, place)?))
        }
        [false, false, true, false] => {
            Moe::sorted(x, &experts, Groups::sizes(input("sizes", &given.sizes, place)?))
        }
        [false, false, false, true] => {
            Moe::batched(x, &experts, input("counts", &given.counts, place)?)
        }
        _ => invalid("set only one of `expert_ids`, `offs`, `sizes` and `counts`"),
    }?;
    if is_set(&given.expert_weights) {
        moe = moe.with_expert_weights(input("expert_weights", &given.expert_weights, device)?)?;
    }
    if is_set(&given.x_scale) {
        moe = moe.with_x_scale(input("x_scale", &given.x_scale, device)?)?;
    }
    if is_set(&given.expert_map) {
        moe = moe.with_expert_map(input("expert_map", &given.expert_map, device)?)?;
    }
    // SAFETY: the caller's promise.
    moe = moe.with_lora(&unsafe { lora(given, device) }?)?;
    if given.workspace_limit != 0 {
        moe = moe.with_workspace_limit(given.workspace_limit);
    }
    if given.is_unsummed != 0 { moe.unsummed() } else { Ok(moe) }
}

/// # Safety
/// As for [`raw::tensor_mut`], of each gradient that is set.
unsafe fn gradients<'a>(given: &groupmm_moe, device: Device) -> Result<MoeGradients<'a>> {
    // SAFETY: the caller's promise.
    let one = |name, given| unsafe { optional(name, given, device, raw::tensor_mut) };
    let by_expert = |name, given| {
        // SAFETY: the caller's promise.
        let gradient = unsafe { operand(name, given, device, raw::tensor_mut) };
        gradient.map(|gradient| (!is_absent(&gradient)).then_some(gradient))
    };
    let mut gradients = MoeGradients::default();
    gradients.x = one("dx", &given.dx)?;
    gradients.expert_weights = one("d_expert_weights", &given.d_expert_weights)?;
    gradients.w_in = by_expert("dw_in", &given.dw_in)?;
    gradients.w_out = by_expert("dw_out", &given.dw_out)?;
    gradients.bias_in = one("d_bias_in", &given.d_bias_in)?;
    gradients.bias_out = one("d_bias_out", &given.d_bias_out)?;
    let (first, second) = (&given.lora_in, &given.lora_out);
    gradients.lora_in = [one("lora_in.da", &first.da)?, one("lora_in.db", &first.db)?];
    gradients.lora_out = [one("lora_out.da", &second.da)?, one("lora_out.db", &second.db)?];
    Ok(gradients)
}

/// # Safety
/// Each pointer is null or as the header describes it, and so is the memory that they describe.
pub unsafe fn plan<'a>(
    given: *const groupmm_moe,
    settings: *const groupmm_options,
) -> Result<Plan<'a>> {
    // SAFETY: the caller's promise covers each call, and no null pointer is read.
    unsafe {
        let (given, options) = (sized("moe", given)?, options(settings)?);
        let device = device_from(given.device)?;
        let input = |name, given| tensor(name, given, device, raw::tensor);
        let moe = layer(&given, device)?;
        match given.pass {
            GROUPMM_FORWARD => {
                let y = tensor("y", &given.y, device, raw::tensor_mut)?;
                moe.forward(y, optional("saved", &given.saved, device, raw::tensor_mut)?, &options)
            }
            GROUPMM_BACKWARD => {
                let (dy, saved) = (input("dy", &given.dy)?, input("saved", &given.saved)?);
                moe.backward(dy, saved, gradients(&given, device)?, &options)
            }
            other => invalid(format!("`pass` is {other}, which is no groupmm_pass")),
        }
    }
}
