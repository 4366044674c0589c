//! A rough count of the cycles that a kernel takes. It only ranks kernels.
//!
//! Its parameters are those of the device's profile, or else the built-in ones. See docs/tuning.md.

use super::split_k::{self, Splits};
use super::support::weights_layout;
use crate::ir::{ActivationArgs, DeviceInfo, Form, Function, Gemm, Kernel, Layout, Schedule};
use crate::ir::{BackendKind, Features, Hints, KernelParameters, Operation, Parameters, Profile};
use crate::ir::{DType, N_LOOP_K_BLOCKS, N_LOOP_MOST_TILES, Shape, Sparsity};
use crate::profile::BUILT_IN;

/// A bias gradient waits for memory once in 128 rows. It has one kernel, so this is not fitted.
const SUMMED_ROW: f64 = 8.0;
/// A stream-K kernel's MMAs take rows in multiples of this.
const MMA_ROWS: f64 = 8.0;

/// What `batch_invariant` assumes of each group, so that the row count cannot change the kernel.
const INVARIANT_ROWS: usize = 256;

/// The profile that a call follows. With `batch_invariant` it follows none, so that a row has the same
/// bits on every such device, whether or not that has been tuned.
pub(crate) fn profile<'a>(hints: &Hints, device: &'a DeviceInfo) -> Option<&'a Profile> {
    device.profile.as_ref().filter(|_| !hints.batch_invariant)
}

pub(super) fn shared<'a>(hints: &Hints, device: &'a DeviceInfo) -> &'a Parameters {
    profile(hints, device).map_or_else(|| &BUILT_IN.parameters, |it| &it.parameters)
}

fn bytes_per_cycle(hints: &Hints, device: &DeviceInfo) -> f64 {
    let built_in = || BUILT_IN.bytes_per_cycle(device);
    profile(hints, device).map_or_else(built_in, |it| it.parameters.bytes_per_cycle)
}

/// Unless the kernel has not been timed.
fn fitted(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> Option<KernelParameters> {
    profile(&gemm.hints, device).and_then(|it| it.kernels[kernel.index]).or(kernel.fitted)
}

fn own(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> KernelParameters {
    fitted(kernel, gemm, device).unwrap_or_else(|| KernelParameters::declared(kernel))
}

/// A typical group, and how many of them have work.
pub(super) fn typical_group(gemm: &Gemm) -> (Shape, usize) {
    let (geometry, hints) = (&gemm.geometry, &gemm.hints);
    let (shape, groups) = (geometry.shape, geometry.groups.max(1));
    match geometry.form {
        Form::RaggedRows if hints.batch_invariant => {
            // How many segments there are may follow from the rows too.
            let groups = gemm.adapters.as_ref().map_or(groups, |adapters| adapters.count.max(1));
            (Shape { m: INVARIANT_ROWS, ..shape }, groups)
        }
        Form::RaggedRows => {
            let m = hints.rows_hint.unwrap_or(shape.m.div_ceil(groups)).min(shape.m).max(1);
            (Shape { m, ..shape }, shape.m.div_ceil(m).min(groups))
        }
        Form::RaggedK => (Shape { k: shape.k.div_ceil(groups), ..shape }, groups),
        Form::Batched => (shape, groups),
        Form::List => {
            let mean = |side: fn(&Shape) -> usize| {
                geometry.shapes.iter().map(side).sum::<usize>().div_ceil(groups)
            };
            (Shape { m: mean(|s| s.m), n: mean(|s| s.n), k: mean(|s| s.k) }, groups)
        }
    }
}

/// The kernel serves the GEMM.
pub(crate) fn cycles(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> f64 {
    match (&gemm.sparsity, kernel.schedule) {
        (Some(sparsity), _) => sparse_cycles(kernel, gemm, sparsity, device),
        (None, Schedule::Decode { ctas_per_sm, has_n_loop }) => {
            decode_cycles(kernel, (ctas_per_sm, has_n_loop), gemm, device)
        }
        (None, Schedule::StreamK) => stream_k_cycles(kernel, gemm, device),
        (None, Schedule::RoundRobin) => round_robin_cycles(kernel, gemm, device),
        (None, Schedule::AStationary) => a_stationary_cycles(kernel, gemm, device),
        (None, Schedule::Persistent { .. }) => {
            handicap(kernel, gemm, device) * best_splits(kernel, gemm, device).1
        }
    }
}

/// AMD's kernel for extra K also takes plain GEMMs. ck_tile's are to keep those that they take,
/// since others have timed them on hardware, until a profile has the times of both. This exceeds the
/// most that a tile's shape can gain over them, and is well below what a fallback kernel loses.
fn handicap(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> f64 {
    let is_plain = kernel.operation == Operation::Gemm && gemm.extra.is_none();
    let has_rival = kernel.backend == BackendKind::Ck && kernel.takes(Features::EXTRA_K);
    if is_plain && has_rival && fitted(kernel, gemm, device).is_none() { 2.5 } else { 1.0 }
}

/// How a persistent kernel had best split K, if at all, and its cycles then.
pub(super) fn best_splits(
    kernel: &Kernel,
    gemm: &Gemm,
    device: &DeviceInfo,
) -> (Option<Splits>, f64) {
    let costed = |splits| (splits, persistent_cycles(kernel, gemm, device, splits));
    let split = split_k::candidates(kernel, gemm, device).map(Some).map(costed);
    split.fold(costed(None), |best, other| if other.1 < best.1 { other } else { best })
}

/// Whether to be ready for a hot group, in a GEMM that takes so many `cycles` on even ones. The
/// launches for that must add little, and one tile of all K must take much longer.
pub(super) fn hot_splits_pay(
    kernel: &Kernel,
    gemm: &Gemm,
    device: &DeviceInfo,
    cycles: f64,
) -> bool {
    let shared = shared(&gemm.hints, device);
    let whole = Splits { k: gemm.geometry.shape.k, count: 1 };
    let hottest =
        shared.persistent_arithmetic * tile_cycles(kernel, gemm, device, usize::MAX, Some(whole));
    3.0 * shared.aux_start < 0.05 * cycles && hottest > 1.5 * cycles
}

pub(super) fn memory_cycles(bytes: f64, hints: &Hints, device: &DeviceInfo) -> f64 {
    bytes / (bytes_per_cycle(hints, device) * device.sms as f64)
}

/// Of an auxiliary kernel that reads and writes so many bytes in all.
pub(crate) fn aux_cycles(bytes: f64, hints: &Hints, device: &DeviceInfo) -> f64 {
    let shared = shared(hints, device);
    shared.aux_start + shared.aux_traffic * memory_cycles(bytes, hints, device)
}

/// Each operand moves once. The output counts as if it had the type of `a`.
fn traffic(gemm: &Gemm, device: &DeviceInfo) -> f64 {
    let bytes = |output: &Gemm| {
        let (Shape { m, n, k }, groups) = typical_group(output);
        let [m, n, k] = [m, n, k].map(|length| length as f64);
        let [a, b] = [&output.a, &output.b].map(|operand| operand.dtype().bits() as f64 / 8.0);
        groups as f64 * (a * m * (k + n) + b * k * n)
    };
    memory_cycles(gemm.outputs().map(bytes).sum(), &gemm.hints, device)
}

fn persistent_cycles(
    kernel: &Kernel,
    gemm: &Gemm,
    device: &DeviceInfo,
    splits: Option<Splits>,
) -> f64 {
    let (shared, own) = (shared(&gemm.hints, device), own(kernel, gemm, device));
    let (sms, Shape { m, n, .. }) = (device.sms_within(gemm.hints.max_sms), gemm.geometry.shape);
    let arithmetic: f64 =
        gemm.outputs().map(|it| tile_cycles(kernel, it, device, sms, splits)).sum();
    // Two more launches, and each split's result goes to memory and back.
    let reducing = splits.map_or(0.0, |Splits { count, .. }| {
        let bytes = 2 * count * m * n * size_of::<f32>();
        2.0 * shared.aux_start + memory_cycles(bytes as f64, &gemm.hints, device)
    });
    let quantizes = gemm.d.format.scales.is_some();
    let activating = gemm.epilogue.activation.map_or(0.0, |activation| {
        let forward = if quantizes {
            shared.persistent_quantized_activation
        } else {
            shared.persistent_activation
        };
        let each = activation.backward.map_or(forward, |_| shared.persistent_derivative);
        let is_slow =
            matches!(activation.formula.function, Function::Gelu | Function::SoftCappedSilu { .. });
        let times = if is_slow { 2.0 } else { 1.0 };
        times * each * activations(gemm, &activation) / sms as f64
    });
    let loading = if gemm.epilogue.activation.is_some() && gemm.a.row_index.is_some() {
        let waves = tiles(kernel, gemm).1 / (sms / kernel.sms_per_tile) as f64;
        // A short last wave cannot keep memory busy.
        let idle = if waves.fract() > 0.0 {
            (1.0 / shared.lone_sm - waves.fract()).max(0.0) / waves
        } else {
            0.0
        };
        shared.persistent_gathering_traffic * (1.0 + idle)
    } else {
        shared.persistent_traffic
    };
    let (between, beside) = if quantizes { (activating, 0.0) } else { (0.0, activating) };
    let multiplying = shared.persistent_arithmetic * arithmetic + between;
    let moving = own.traffic * loading * traffic(gemm, device);
    own.start * shared.persistent_start + reducing + overlapped([multiplying, moving, beside])
}

/// How many activations a typical GEMM has.
fn activations(gemm: &Gemm, activation: &ActivationArgs) -> f64 {
    let (group, groups) = typical_group(gemm);
    groups as f64 * group.m as f64 * activation.width as f64
}

/// Of an auxiliary kernel that does `activation` after a plain GEMM, from and to these types.
pub(crate) fn activate_cycles(
    gemm: &Gemm,
    activation: &ActivationArgs,
    [from, to]: [DType; 2],
    device: &DeviceInfo,
) -> f64 {
    let directions = if activation.backward.is_some() { 2 } else { 1 };
    let bytes = directions * (from.bytes_of(activation.formula.gating.parts()) + to.bytes());
    let bytes = bytes as f64 * activations(gemm, activation);
    aux_cycles(bytes, &gemm.hints, device)
}

/// Of an auxiliary kernel that does a GEMM's gathering for it. The rows then cross memory once more.
pub(crate) fn gather_cycles(gemm: &Gemm, device: &DeviceInfo) -> f64 {
    let (group, groups) = typical_group(gemm);
    let across = if gemm.b.row_index.is_some() { group.n } else { group.m };
    let bytes = gemm.a.dtype().bytes_of(groups * across * group.k) as f64;
    aux_cycles(bytes, &gemm.hints, device)
}

/// What reading the output adds to a GEMM that accumulates. That is the same for each of its kernels.
pub(crate) fn rereading_cycles(gemm: &Gemm, device: &DeviceInfo) -> f64 {
    let (group, groups) = typical_group(gemm);
    let bytes = gemm.d.dtype().bytes_of(groups * group.m * group.n) as f64;
    shared(&gemm.hints, device).persistent_traffic * memory_cycles(bytes, &gemm.hints, device)
}

/// The longest of limits that run side by side, and a little more if another comes near it.
fn overlapped<const N: usize>(limits: [f64; N]) -> f64 {
    limits.iter().map(|cycles| cycles.powi(4)).sum::<f64>().sqrt().sqrt()
}

/// How many M-tiles a typical group has, and how many tiles all groups have.
fn tiles(kernel: &Kernel, gemm: &Gemm) -> (f64, f64) {
    let (group, groups) = typical_group(gemm);
    let full_tiles = group.m as f64 / kernel.tile.m as f64;
    // The last tile of an uneven group is half empty, on average.
    let is_uneven = gemm.geometry.form == Form::RaggedRows && groups > 1;
    let m_tiles = if is_uneven { full_tiles + 0.5 } else { full_tiles.ceil() }.max(1.0);
    (m_tiles, groups as f64 * m_tiles * group.n.div_ceil(kernel.tile.n) as f64)
}

fn tile_cycles(
    kernel: &Kernel,
    gemm: &Gemm,
    device: &DeviceInfo,
    sms: usize,
    splits: Option<Splits>,
) -> f64 {
    let (shared, own) = (shared(&gemm.hints, device), own(kernel, gemm, device));
    let Schedule::Persistent { trims_rows, .. } = kernel.schedule else {
        unreachable!("a decode kernel has a cost model of its own, and no split-K")
    };
    let ((group, groups), (m_tiles, tiles)) = (typical_group(gemm), tiles(kernel, gemm));
    let (k, tiles) = match splits {
        Some(Splits { k, count }) => (k, tiles / groups as f64 * count as f64),
        None => (group.k, tiles),
    };
    let waves = (tiles / (sms / kernel.sms_per_tile) as f64).ceil();
    let depth = k as f64 + own.tile_overhead * shared.persistent_k_overhead;
    if gemm.geometry.a_is_ones {
        return waves * SUMMED_ROW * depth;
    }
    let m = if trims_rows { group.m as f64 / m_tiles } else { kernel.tile.m as f64 };
    let tile_macs = (m + own.row_overhead) * kernel.tile.n as f64 * depth;
    waves * tile_macs / (own.macs_per_cycle * kernel.sms_per_tile as f64)
}

/// It takes every block row to be of average length.
fn sparse_cycles(kernel: &Kernel, gemm: &Gemm, sparsity: &Sparsity, device: &DeviceInfo) -> f64 {
    let (shared, own) = (shared(&gemm.hints, device), own(kernel, gemm, device));
    let (shape, sms) = (gemm.geometry.shape, device.sms_within(gemm.hints.max_sms));
    let (grid, tile_n) = (sparsity.grid, kernel.tile.n as f64);
    let block_rows = (grid.heads * sparsity.rows.per_head).max(1) as f64;
    let length = (grid.blocks * grid.block) as f64 / block_rows;
    let (n, k) =
        if sparsity.is_output_sparse { (length, shape.k as f64) } else { (shape.n as f64, length) };
    let tiles = sparsity.batches as f64 * block_rows * (n / tile_n).ceil();
    // Loading a row costs about half of what a column does in all.
    let cols = tile_n.min(n) + grid.block as f64 / 2.0;
    let tile_macs = cols * kernel.tile.m as f64 * (k + shared.persistent_k_overhead);
    // A tuned kernel cuts the tiles of a short last wave into parts.
    let waves = match tiles / sms as f64 {
        waves if kernel.is_tuned && waves.fract() <= 0.5 => waves + 0.2,
        waves => waves.ceil(),
    };
    shared.persistent_start + shared.persistent_arithmetic * waves * tile_macs / own.macs_per_cycle
}

/// Three things limit it: the busiest SM, CTAs that wait for a place, and memory. All outputs are
/// one launch.
fn decode_cycles(
    kernel: &Kernel,
    (ctas_per_sm, has_n_loop): (usize, bool),
    gemm: &Gemm,
    device: &DeviceInfo,
) -> f64 {
    let (shared, own) = (shared(&gemm.hints, device), own(kernel, gemm, device));
    let (tile, splits) = (kernel.tile, kernel.sms_per_tile);
    let sms = device.sms_within(gemm.hints.max_sms) as f64;
    let ctas = splits as f64 * gemm.outputs().map(|output| tiles(kernel, output).1).sum::<f64>();
    let fitting = device.shared_bytes.checked_div(kernel.shared_bytes).unwrap_or(usize::MAX);
    let (per_sm, resident) = ((ctas / sms).ceil(), ctas_per_sm.min(fitting) as f64);
    let waves = (per_sm / resident).ceil().max(1.0);

    let k = gemm.outputs().map(|output| output.geometry.shape.k).fold(1, usize::max);
    let k_blocks = k.div_ceil(tile.k * splits);
    let most =
        if has_n_loop { N_LOOP_K_BLOCKS.div_ceil(k_blocks).min(N_LOOP_MOST_TILES) } else { 1 };
    let n_tiles = (ctas / (sms * resident)).floor().clamp(1.0, most as f64);
    let main_loop = (k_blocks * tile.m * tile.n * tile.k) as f64 / own.macs_per_cycle;
    let start =
        own.start * (shared.decode_start + if splits > 1 { shared.decode_cluster } else { 0.0 });
    let (reducing, stalling, restarting) = match kernel.shared_bytes {
        0 => (0.0, (k_blocks - 1) as f64 * shared.decode_gemv_k_block, shared.decode_gemv_wave),
        _ if has_n_loop => (0.0, 0.0, start / n_tiles),
        _ => ((tile.m * tile.n) as f64 / shared.decode_reduced_per_cycle, 0.0, start),
    };

    // What a k-block reads of the weights' contiguous dimension, unless that is all of it.
    let (read, contiguous) = match weights_layout(gemm) {
        Layout::ColumnMajor => (tile.k, k),
        Layout::RowMajor | Layout::Strided => (tile.n, gemm.geometry.shape.n),
    };
    let read_bytes = gemm.b.dtype().bytes_of(read) as f64;
    let waste =
        if read < contiguous { shared.decode_read_overhead_bytes / read_bytes } else { 0.0 };

    let busy = per_sm * (main_loop + reducing + own.tile_overhead * shared.decode_cta / n_tiles);
    let alone = shared.decode_alone * main_loop + reducing + stalling;
    let waiting = (waves - 1.0) * restarting + waves * alone;
    let moving = own.traffic * traffic(gemm, device) * (1.0 + waste);
    start + shared.decode_drain * main_loop + overlapped([busy, waiting, moving])
}

/// How often the weights of groups with a mean of `m` rows are read. The hottest groups have several
/// times that mean, which adds up to `most_added`.
fn short_m_tiles(kernel: &Kernel, m: f64, most_added: f64) -> f64 {
    match m / kernel.tile.m as f64 {
        full @ ..1.0 => 1.0 + full * full * most_added,
        full => full + most_added,
    }
}

/// The longest of three limits: memory, what the busy SMs can load, and their MMAs.
fn stream_k_cycles(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> f64 {
    let (shared, own) = (shared(&gemm.hints, device), own(kernel, gemm, device));
    let (group, groups) = typical_group(gemm);
    let sms = device.sms_within(gemm.hints.max_sms) as f64;
    let [m, n, k, groups] = [group.m, group.n, group.k, groups].map(|count| count as f64);
    let tile_n = kernel.tile.n as f64;
    let m_tiles = match gemm.slots {
        Some(rows) if rows.slots.tokens <= kernel.tile.m => 1.0,
        _ => short_m_tiles(kernel, m, shared.stream_k_added_m_tiles),
    };
    // To sum the slots, each SM has its own columns of every expert.
    let (n_tiles, busy) = if gemm.slots.is_some() && gemm.epilogue.activation.is_none() {
        let busy = sms.min(n / 2.0).max(1.0);
        (busy * (n / busy / tile_n).ceil(), busy)
    } else {
        let n_tiles = (n / tile_n).ceil();
        let tiles = (groups * m_tiles * n_tiles).max(1.0);
        (n_tiles, tiles / (tiles / sms).ceil())
    };
    let [a, b] = [(&gemm.a, n_tiles * m), (&gemm.b, m_tiles * n)]
        .map(|(operand, lines)| groups * lines * k * operand.dtype().bits() as f64 / 8.0);
    let memory = own.traffic * shared.stream_k_traffic * memory_cycles(b, &gemm.hints, device);
    let loads = (a + b) / (busy * shared.lone_sm * bytes_per_cycle(&gemm.hints, device));
    let macs = groups * (m + m_tiles * MMA_ROWS / 2.0).max(MMA_ROWS) * n_tiles * tile_n * k;
    let start = if gemm.slots.is_some() {
        shared.stream_k_start_on_slots
    } else {
        shared.stream_k_start_on_offsets
    };
    own.start * start + memory.max(loads).max(macs / (busy * own.macs_per_cycle))
}

/// Dequantising and the MMAs take turns on an SM, beside memory.
fn round_robin_cycles(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> f64 {
    let (shared, own) = (shared(&gemm.hints, device), own(kernel, gemm, device));
    let ((group, _), (m_tiles, tiles)) = (typical_group(gemm), tiles(kernel, gemm));
    let sms = device.sms_within(gemm.hints.max_sms) as f64;
    let turns = (tiles / sms + shared.round_robin_last_turn).max(1.0);
    let rows = group.m as f64 / m_tiles + own.row_overhead;
    let depth = group.k as f64 + own.tile_overhead * shared.round_robin_k_overhead;
    let tile_macs = rows * kernel.tile.n as f64 * depth;
    let limits = [turns * tile_macs / own.macs_per_cycle, own.traffic * traffic(gemm, device)];
    own.start * shared.round_robin_start + overlapped(limits)
}

/// The longer of two limits: memory, and dequantising.
fn a_stationary_cycles(kernel: &Kernel, gemm: &Gemm, device: &DeviceInfo) -> f64 {
    let (shared, own) = (shared(&gemm.hints, device), own(kernel, gemm, device));
    let ((group, groups), tile) = (typical_group(gemm), kernel.tile);
    let m_tiles = short_m_tiles(kernel, group.m as f64, shared.a_stationary_added_m_tiles);
    let cols = groups as f64 * m_tiles * group.n as f64;
    let reading = memory_cycles(cols * group.k as f64 / 2.0, &gemm.hints, device);
    let memory = own.traffic * shared.stream_k_traffic * reading;
    let macs = cols * (tile.m * group.k.next_multiple_of(tile.k)) as f64;
    let sms = device.sms_within(gemm.hints.max_sms) as f64;
    own.start * shared.stream_k_start_on_offsets + memory.max(macs / (sms * own.macs_per_cycle))
}
