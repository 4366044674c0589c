//! How many groups' quantised weights are widened at a time, and what that costs.

use super::cost::{memory_cycles, shared, typical_group};
use crate::ir::{DeviceInfo, Gemm};

/// Each range of groups costs a GEMM's start and its short last wave, so ranges are long enough for
/// tens of waves. One that stayed in L2 would be about one wave, and lose more than L2 saves.
const BYTES_PER_SM: usize = 4 << 20;
const MOST_BYTES: usize = 512 << 20;

/// The usual bound on widened weights, and likewise on repacked operands.
pub(super) fn usual_bytes(gemm: &Gemm, device: &DeviceInfo) -> usize {
    (BYTES_PER_SM * device.sms_within(gemm.hints.max_sms)).min(MOST_BYTES)
}

/// The length of the fewest equal ranges that fit the usual bound, and any `room`. It is at least 1.
pub(crate) fn groups_to_widen(gemm: &Gemm, device: &DeviceInfo, room: Option<usize>) -> usize {
    let usual = usual_bytes(gemm, device);
    let most = room.unwrap_or(usual).min(usual) / gemm.widened_bytes().max(1);
    let groups = gemm.geometry.groups.max(1);
    groups.div_ceil(groups.div_ceil(most.max(1)))
}

/// What widening adds to the cycles of the GEMM on the widened weights.
pub(crate) fn widen_cycles(gemm: &Gemm, device: &DeviceInfo) -> f64 {
    let (group, live) = typical_group(gemm);
    let bits = gemm.a.dtype().bits() + gemm.b.dtype().bits();
    let bytes = live as f64 * group.k as f64 * group.n as f64 * bits as f64 / 8.0;
    let ranges = gemm.geometry.groups.max(1).div_ceil(groups_to_widen(gemm, device, None)) as f64;
    let shared = shared(&gemm.hints, device);
    let starting = ranges * shared.aux_start + (ranges - 1.0) * shared.widening_restart;
    starting + shared.widening_traffic * memory_cycles(bytes, &gemm.hints, device)
}
