//! Choosing a kernel: filter, cost, minimum. It is a pure function of the GEMM and the device's
//! description, with any profile. It never reads offsets, so the choice does not depend on their values.

mod cost;
pub(crate) mod repacking;
mod split_k;
mod support;
mod widening;

#[cfg(feature = "cli")]
pub(crate) use self::cost::cycles;
pub(crate) use self::cost::{
    activate_cycles, aux_cycles, gather_cycles, profile, rereading_cycles,
};
pub(crate) use self::support::Refusal;
pub(crate) use self::widening::{groups_to_widen, widen_cycles};
use crate::ir::{DeviceInfo, Gemm, Kernel, Shape, SplitK};

/// A rough count of cycles, if the kernel can serve the GEMM.
pub(crate) fn estimate(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> Result<f64, Refusal> {
    support::check(kernel, gemm, device).map(|()| cost::cycles(kernel, gemm, device))
}

/// How a kernel that serves the GEMM splits K, if it does.
pub(crate) fn split_k(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> Option<SplitK> {
    // Most calls cannot be split, and are spared a second estimate.
    let hot = split_k::for_hot_groups(kernel, gemm, device);
    if hot.is_none() && split_k::candidates(kernel, gemm, device).next().is_none() {
        return None;
    }
    match cost::best_splits(kernel, gemm, device) {
        (Some(splits), _) => Some(SplitK::All { k: splits.k }),
        (None, cycles) => hot
            .filter(|_| cost::hot_splits_pay(kernel, gemm, device, cycles))
            .map(|count| SplitK::Hot { count }),
    }
}

/// What a kernel's estimate rests on, in words.
pub(crate) fn basis(kernel: &Kernel, gemm: &Gemm) -> String {
    let (Shape { m, n, k }, groups) = cost::typical_group(gemm);
    let Shape { m: rows, n: cols, .. } = kernel.tile;
    if gemm.sparsity.is_some() {
        return format!("an estimate for even block rows, in tiles of {cols} columns");
    }
    let sms = match kernel.sms_per_tile {
        1 => "one SM".to_owned(),
        sms => format!("{sms} SMs"),
    };
    format!(
        "an estimate for {groups} groups of {m} x {n} x {k}, in tiles of {rows} x {cols} on {sms} each"
    )
}

/// The cycles and the index of each kernel that serves a GEMM, from the cheapest on.
pub(crate) type Ranking = smallvec::SmallVec<[(f64, usize); 8]>;

/// A tie goes to the earlier kernel.
pub(crate) fn rank(kernels: &[Kernel], gemm: &Gemm, device: &DeviceInfo) -> Ranking {
    let mut able: Ranking = (kernels.iter().enumerate())
        .filter_map(|(index, kernel)| Some((estimate(kernel, gemm, device).ok()?, index)))
        .collect();
    able.sort_by(|x, y| x.0.total_cmp(&y.0));
    able
}

/// The index of the cheapest kernel that serves the GEMM and is `trusted`.
#[cfg(test)]
fn choose(
    kernels: &[Kernel],
    gemm: &Gemm,
    device: &DeviceInfo,
    trusted: impl Fn(usize) -> bool,
) -> Option<usize> {
    rank(kernels, gemm, device).into_iter().map(|(_, index)| index).find(|&index| trusted(index))
}

#[cfg(test)]
pub(crate) mod tests;
