//! Reads the header's structs for FP8 GEMMs and for quantising.

use groupmm::{Device, Groups, Operand, Plan, Product, Result, Scaling, Tensor, quantize_fp8, raw};

use crate::arguments::{device_from, invalid, is_set, options, tensor};
use crate::sizes::sized;
use crate::types::*;

fn scaling(given: groupmm_scaling) -> Result<Scaling> {
    match given {
        GROUPMM_TENSOR_SCALES => Ok(Scaling::Tensor),
        GROUPMM_ROW_SCALES => Ok(Scaling::Row),
        GROUPMM_BLOCK_SCALES => Ok(Scaling::Block),
        other => invalid(format!("`scaling` is {other}, which is no groupmm_scaling")),
    }
}

impl groupmm_problem {
    pub fn is_scaled(&self) -> bool {
        self.scaling != 0 || is_set(&self.scale_a) || is_set(&self.scale_b)
    }
}

/// # Safety
/// As for [`raw::tensor`], of the problem's scales.
pub unsafe fn product<'a>(
    problem: &groupmm_problem,
    device: Device,
    [a, b]: [Operand<Tensor<'a>>; 2],
    groups: Option<Groups<'a>>,
) -> Result<Product<'a>> {
    let (GROUPMM_RAGGED_ROWS, Operand::One(a), Some(groups)) = (problem.form, a, groups) else {
        return invalid("scales need GROUPMM_RAGGED_ROWS, with `a.tensor` and `offs` or `sizes`");
    };
    // SAFETY: the caller's promise.
    let read = |name, scales| unsafe { tensor(name, scales, device, raw::tensor) };
    let (of_a, of_b) = (read("scale_a", &problem.scale_a)?, read("scale_b", &problem.scale_b)?);
    Product::fp8((a, of_a), (b, of_b), groups, scaling(problem.scaling)?)
}

/// # Safety
/// Each pointer is null or as the header describes it, and so is the memory that they describe.
pub unsafe fn plan_quantization<'a>(
    given: *const groupmm_quantization,
    settings: *const groupmm_options,
) -> Result<Plan<'a>> {
    // SAFETY: the caller's promise covers each call, and no null pointer is read.
    unsafe {
        let (given, options) = (sized("quantization", given)?, options(settings)?);
        let device = device_from(given.device)?;
        let x = tensor("x", &given.x, device, raw::tensor)?;
        let output = |name, given| tensor(name, given, device, raw::tensor_mut);
        let outputs = (output("out", &given.out)?, output("scales", &given.scales)?);
        quantize_fp8(x, outputs, scaling(given.scaling)?, &options)
    }
}
