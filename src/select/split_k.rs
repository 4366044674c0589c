//! Split-K. A weight gradient of few, long groups has too few tiles to fill a GPU. The shim can split
//! each group's K, run the splits as groups of their own, and add up their results.

use crate::ir::{DeviceInfo, Features, Form, Gemm, Kernel, SPLIT_K_MULTIPLE};

/// A shorter split would spend more time on its f32 result than on its MMAs.
const SHORTEST: usize = 512;
/// This bounds the workspace, at so many f32 tiles for each persistent CTA.
const MOST_WAVES: usize = 4;

/// One way to split a GEMM.
#[derive(Debug, Clone, Copy)]
pub(super) struct Splits {
    /// The longest.
    pub k: usize,
    /// The most that any offsets give.
    pub count: usize,
}

/// Those that fill the chip once, twice and so on.
pub(super) fn candidates(
    kernel: &Kernel,
    gemm: &Gemm,
    device: &DeviceInfo,
) -> impl Iterator<Item = Splits> + use<> {
    let (shape, groups) = (gemm.geometry.shape, gemm.geometry.groups);
    let can_split =
        gemm.geometry.form == Form::RaggedK && groups > 0 && kernel.takes(Features::SPLIT_K);
    let wave = device.sms_within(gemm.hints.max_sms) / kernel.sms_per_tile;
    let tiles = shape.m.div_ceil(kernel.tile.m) * shape.n.div_ceil(kernel.tile.n);
    (1..=if can_split { MOST_WAVES } else { 0 }).filter_map(move |waves| {
        // Each group but one may end in a partial split, which the total K does not account for.
        let whole = (waves * wave).checked_div(tiles)?.checked_sub(groups - 1)?;
        let k = shape.k.div_ceil(whole.max(1)).next_multiple_of(SPLIT_K_MULTIPLE).max(SHORTEST);
        (k < shape.k).then_some(Splits { k, count: shape.k.div_ceil(k) + groups - 1 })
    })
}
