//! Reads the header's struct for quantised weights, and converts such weights.

use groupmm::{Device, GroupWeights, Int4Layout, Options, Plan, QuantizedWeights, Result};
use groupmm::{Tensor, WeightFormat, raw};

use crate::arguments::{
    Maker, device_from, invalid, is_absent, is_set, null, operand, optional, tensor,
};
use crate::sizes::sized;
use crate::types::*;

fn format(given: &groupmm_quantized) -> Result<WeightFormat> {
    match given.format {
        GROUPMM_MXFP4 => Ok(WeightFormat::Mxfp4),
        GROUPMM_NVFP4 => Ok(WeightFormat::Nvfp4),
        GROUPMM_INT4 => Ok(WeightFormat::Int4),
        GROUPMM_FP8 => Ok(WeightFormat::Fp8),
        other => invalid(format!("`format` is {other}, which is no groupmm_weight_format")),
    }
}

/// The codes and the scales, any global scales, and any zero points.
type Tensors<T> = ((T, T), Option<T>, Option<T>);

/// # Safety
/// As for `make`, of each of them.
unsafe fn tensors<T>(
    given: &groupmm_quantized,
    device: Device,
    make: Maker<T>,
) -> Result<Tensors<T>> {
    // SAFETY: the caller's promise.
    unsafe {
        Ok((
            (
                tensor("packed", &given.packed, device, make)?,
                tensor("scales", &given.scales, device, make)?,
            ),
            optional("global_scales", &given.global_scales, device, make)?,
            optional("zero_points", &given.zero_points, device, make)?,
        ))
    }
}

/// # Safety
/// As for [`sized`], and for [`raw::tensor`] of its tensors.
unsafe fn read<'a>(
    given: *const groupmm_quantized,
    device: Device,
) -> Result<QuantizedWeights<'a>> {
    // SAFETY: the caller's promise.
    let given = unsafe { sized("quantized", given) }?;
    // SAFETY: likewise.
    let (required, global_scales, zero_points) = unsafe { tensors(&given, device, raw::tensor) }?;
    let weights = QuantizedWeights::new(format(&given)?, required, global_scales, zero_points)?;
    Ok(if given.is_transposed != 0 { weights.transposed() } else { weights })
}

/// The operand of that name, or the quantised weights that take its place unless they are null.
///
/// # Safety
/// As for [`operand`] and for [`read`].
pub unsafe fn weights<'a>(
    (name, plain): (&str, &groupmm_operand),
    quantized: *const groupmm_quantized,
    device: Device,
) -> Result<GroupWeights<'a>> {
    // SAFETY: the caller's promise.
    match unsafe { operand(name, plain, device, raw::tensor) }? {
        plain if quantized.is_null() => Ok(plain.into()),
        // SAFETY: likewise.
        plain if is_absent(&plain) => unsafe { read(quantized, device) }.map(Into::into),
        _ => invalid(format!(
            "`{name}` is set, but so are the quantised weights that take its place"
        )),
    }
}

/// # Safety
/// `given` is null or readable, and then as for `make`.
unsafe fn pointed_at<T>(
    name: &str,
    given: *const groupmm_tensor,
    device: Device,
    make: Maker<T>,
) -> Result<T> {
    if given.is_null() {
        return Err(null(name));
    }
    // SAFETY: the caller's promise.
    unsafe { tensor(name, &given.read_unaligned(), device, make) }
}

/// # Safety
/// Each pointer is null or as the header describes it, and so is the memory that they describe.
pub unsafe fn dequantize<'a>(
    weights: *const groupmm_quantized,
    out: *const groupmm_tensor,
    device: groupmm_device,
) -> Result<Plan<'a>> {
    let device = device_from(device)?;
    // SAFETY: the caller's promise.
    let (weights, out) =
        unsafe { (read(weights, device)?, pointed_at("out", out, device, raw::tensor_mut)?) };
    weights.dequantize(out, &Options::default())
}

/// # Safety
/// As for [`dequantize`].
pub unsafe fn quantize(weights: *const groupmm_tensor, to: *const groupmm_quantized) -> Result<()> {
    // SAFETY: the caller's promise.
    let (weights, to) = unsafe {
        (pointed_at("weights", weights, Device::cpu(), raw::tensor)?, sized("quantized", to)?)
    };
    if is_set(&to.zero_points) {
        return invalid("`zero_points` is set, but quantising makes none");
    }
    // SAFETY: likewise.
    let (required, global_scales, _) = unsafe { tensors(&to, Device::cpu(), raw::tensor_mut) }?;
    let weights: Tensor = if to.is_transposed != 0 { weights.transposed() } else { weights };
    QuantizedWeights::quantize(weights, format(&to)?, required, global_scales).map(drop)
}

/// # Safety
/// As for [`dequantize`].
pub unsafe fn repack(
    layout: groupmm_int4_layout,
    [qweight, scales, qzeros, g_idx]: [*const groupmm_tensor; 4],
    to: *const groupmm_quantized,
) -> Result<()> {
    let layout = match layout {
        GROUPMM_GPTQ => Int4Layout::Gptq,
        GROUPMM_GPTQ_V2 => Int4Layout::GptqV2,
        GROUPMM_AWQ => Int4Layout::Awq,
        other => return invalid(format!("`layout` is {other}, which is no groupmm_int4_layout")),
    };
    // SAFETY: the caller's promise.
    let input = |name, given| unsafe { pointed_at(name, given, Device::cpu(), raw::tensor) };
    let from = [input("qweight", qweight)?, input("scales", scales)?, input("qzeros", qzeros)?];
    let g_idx = (!g_idx.is_null()).then(|| input("g_idx", g_idx)).transpose()?;
    // SAFETY: the caller's promise.
    let to = unsafe { sized("quantized", to) }?;
    // SAFETY: likewise.
    match (to.format, unsafe { tensors(&to, Device::cpu(), raw::tensor_mut) }?) {
        (GROUPMM_INT4, ((packed, scales), None, Some(zero_points))) => {
            QuantizedWeights::repack(layout, from, g_idx, [packed, scales, zero_points]).map(drop)
        }
        _ => invalid("`to` must be GROUPMM_INT4, with `zero_points` and no `global_scales`"),
    }
}

/// # Safety
/// As for [`dequantize`].
pub unsafe fn to_fnuz(
    [weights, scales, to_weights, to_scales]: [*const groupmm_tensor; 4],
) -> Result<()> {
    // SAFETY: the caller's promise.
    let input = |name, given| unsafe { pointed_at(name, given, Device::cpu(), raw::tensor) };
    // SAFETY: likewise.
    let output = |name, given| unsafe { pointed_at(name, given, Device::cpu(), raw::tensor_mut) };
    groupmm::fp8_to_fnuz(
        (input("weights", weights)?, input("scales", scales)?),
        (output("to_weights", to_weights)?, output("to_scales", to_scales)?),
    )
}
