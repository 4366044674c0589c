//! Multiplies bf16 or f16 operands without a copy of B in f32. The `gemm` crate has no such kernels,
//! and the crates that do must first pack all of B, which takes longer than a few rows' product.
//!
//! The order of an element's sum depends only on K, on B's layout and on the instruction set. So
//! neither the tiles nor the other rows change its bits.

#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

mod isa;
mod loops;
mod prefetch;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

#[cfg(target_arch = "x86_64")]
use self::x86::available;
use super::block::Block;
use crate::ir::DType;

/// With less, as in an adapter's expand, adding up the lanes of inner products outweighs the rest.
const LEAST_INNER_K: usize = 128;

/// A thread's packed operands.
#[derive(Default)]
pub(super) struct Buffers {
    a: Vec<f32>,
    b: Vec<f32>,
    spare: Vec<u16>,
}

/// No extent is 0, and B is contiguous along K or N.
struct Tile<'a> {
    a: Block<'a>,
    b: Block<'a>,
    accumulators: &'a mut Vec<f32>,
    buffers: &'a mut Buffers,
}

/// It returns the stride of the accumulators' rows.
///
/// # Safety
/// The CPU has its instructions.
type Multiply = unsafe fn(Tile) -> usize;

#[cfg(not(target_arch = "x86_64"))]
fn available(_: DType) -> Vec<Multiply> {
    Vec::new()
}

fn fastest(dtype: DType) -> Option<Multiply> {
    static FASTEST: LazyLock<[Option<Multiply>; 2]> =
        LazyLock::new(|| [DType::Bf16, DType::F16].map(|it| available(it).first().copied()));
    match dtype {
        DType::Bf16 => FASTEST[0],
        DType::F16 => FASTEST[1],
        _ => None,
    }
}

fn is_along_k(b: Block) -> bool {
    b.transposed().has_contiguous_rows()
}

/// Leaves `a * b` in the accumulators, and returns the stride of their rows. If no microkernel suits the
/// types and B, it does nothing. No extent may be 0.
pub(super) fn multiply(
    a: Block,
    b: Block,
    accumulators: &mut Vec<f32>,
    buffers: &mut Buffers,
) -> Option<usize> {
    let suits = if is_along_k(b) { b.rows >= LEAST_INNER_K } else { b.has_contiguous_rows() };
    let multiply = fastest(b.dtype()).filter(|_| suits && a.dtype() == b.dtype())?;
    // SAFETY: it is one of those available.
    Some(unsafe { multiply(Tile { a, b, accumulators, buffers }) })
}
