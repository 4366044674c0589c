//! Split-K. A weight gradient of few, long groups has too few tiles to fill a GPU. The shim can split
//! each group's K, run the splits as groups of their own, and add up their results. One of many groups
//! has the same trouble if a group is hot, which only the device knows.

use crate::ir::{BackendKind, DeviceInfo, Features, Form, Gemm, Kernel, Offsets, SPLIT_K_MULTIPLE};

/// A shorter split would spend more time on its f32 result than on its MMAs.
const SHORTEST: usize = 512;
/// This bounds the workspace, at so many f32 tiles for each persistent CTA.
const MOST_WAVES: usize = 4;
/// The elements of one group's output. No launch has been timed on AMD, so it takes the three for hot
/// groups only where they are known to pay on an H100, though it has more CUs to leave idle.
const MOST_HOT_OUTPUT_ON_AMD: usize = 2 << 20;

/// One way to split a GEMM.
#[derive(Debug, Clone, Copy)]
pub(super) struct Splits {
    /// The longest.
    pub k: usize,
    /// The most that any offsets give.
    pub count: usize,
}

fn can_split(kernel: &Kernel, Gemm { geometry, .. }: &Gemm) -> bool {
    geometry.form == Form::RaggedK && geometry.groups > 0 && kernel.takes(Features::SPLIT_K)
}

/// How many groups have so many waves of tiles, unless they have none.
fn groups_in(waves: usize, kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> Option<usize> {
    let (shape, sms) = (gemm.geometry.shape, device.sms_within(gemm.hints.max_sms));
    let tiles = shape.m.div_ceil(kernel.tile.m) * shape.n.div_ceil(kernel.tile.n);
    (waves * (sms / kernel.sms_per_tile)).checked_div(tiles)
}

/// How many splits hot groups would share. They make two waves, so that a group which is not split
/// takes at most half of the GEMM's time. A hot group has at least twice the mean.
pub(super) fn for_hot_groups(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> Option<usize> {
    // Only a layer's own sort leaves offsets in scratch. Other callers are spared the launches.
    let is_of_layer = matches!(gemm.geometry.offsets, Offsets::Scratch(_));
    if !is_of_layer || !can_split(kernel, gemm) || gemm.epilogue.bias.is_some() {
        return None;
    }
    let shape = gemm.geometry.shape;
    if kernel.backend == BackendKind::Ck && shape.m * shape.n > MOST_HOT_OUTPUT_ON_AMD {
        return None;
    }
    Some(groups_in(2, kernel, gemm, device)?.min(gemm.geometry.groups / 2)).filter(|&it| it > 1)
}

/// Those that fill the chip once, twice and so on.
pub(super) fn candidates(
    kernel: &Kernel,
    gemm: &Gemm,
    device: &DeviceInfo,
) -> impl Iterator<Item = Splits> {
    let (shape, groups) = (gemm.geometry.shape, gemm.geometry.groups);
    (1..=if can_split(kernel, gemm) { MOST_WAVES } else { 0 })
        .map_while(|waves| groups_in(waves, kernel, gemm, device))
        .filter_map(move |count| {
            // Each group but one may end in a partial split, which the total K does not account for.
            let whole = count.checked_sub(groups - 1)?;
            let k = shape.k.div_ceil(whole.max(1)).next_multiple_of(SPLIT_K_MULTIPLE).max(SHORTEST);
            (k < shape.k).then_some(Splits { k, count: shape.k.div_ceil(k) + groups - 1 })
        })
}
