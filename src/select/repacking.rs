//! Whether copying a GEMM's operands pays, which copies, and in how many parts.

use std::convert::Infallible;

use super::cost::{aux_cycles, shared, typical_group};
use super::widening::usual_bytes;
use crate::ir::{
    Aux, AuxKind, Convert, DeviceInfo, Form, Gemm, Kernel, Layout, Operand, Operation, Parts,
};
use crate::ir::{BackendKind, Repacking, Scratch, Shape, Work};

/// Planning and queueing the copies costs the host about as long, so a smaller gain is none.
pub(crate) const LEAST_GAIN: f64 = 15000.0;
/// A fallback kernel's rate is not fitted, and on Hopper its tiles take this much longer. AMD's have not
/// been timed.
const UNTUNED: f64 = 1.8;
/// A copy through shared memory takes this much longer.
const TRANSPOSING: f64 = 1.15;
/// What an SM spends on each 16-bit element of a D that it cannot store in vectors.
const ELEMENT_STORE: f64 = 0.5;
/// A product of a list that has fewer multiply-adds, and a shorter K, repays no copy of its own.
const LARGE_PRODUCT: (usize, usize) = (1 << 28, 512);

const BY_ROWS: Option<Layout> = Some(Layout::RowMajor);
const BY_COLUMNS: Option<Layout> = Some(Layout::ColumnMajor);

/// How much scratch the copies may take, and whether the conformance suite asks for them, and for all
/// padding that can be.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Allowance {
    pub bytes: usize,
    pub is_forced: bool,
}

impl Allowance {
    pub fn new(gemm: &Gemm, device: &DeviceInfo, forced_bytes: Option<usize>) -> Self {
        let bytes = forced_bytes.unwrap_or_else(|| usual_bytes(gemm, device));
        Self { bytes, is_forced: forced_bytes.is_some() }
    }
}

/// Whether any copy could serve it. A slot GEMM reads only some experts, and an empty GEMM none.
pub(crate) fn may_repack(gemm: &Gemm) -> bool {
    let Shape { m, n, k } = gemm.geometry.shape;
    let is_empty = gemm.geometry.form != Form::List && [m, n, k].contains(&0);
    let has_matrices = gemm.sparsity.is_none_or(|it| it.batches * it.grid.blocks > 0)
        && gemm.adapters.as_ref().is_none_or(|it| it.count > 0);
    let is_other = matches!(gemm.operation(), Operation::BiasGradient | Operation::SlotGemm);
    has_matrices && !(is_other || gemm.is_noop || is_empty || gemm.geometry.groups == 0)
}

fn is_in_vectors(operand: &Operand, layout: Layout) -> bool {
    let is_whole = |length| operand.dtype().bits() * length >= 128;
    operand.is_aligned_as(layout) && operand.contiguous_multiple.is_none_or(is_whole)
}

/// A sparse GEMM's columns are whole blocks long, and so can be stored in vectors too.
fn stores_vectors(gemm: &Gemm) -> bool {
    is_in_vectors(&gemm.d, Layout::RowMajor)
        || gemm.sparsity.is_some() && is_in_vectors(&gemm.d, Layout::ColumnMajor)
}

/// Whether its operands lie as those of a linear layer do, which no copy improves. Most calls end here.
pub(crate) fn is_usual(gemm: &Gemm) -> bool {
    gemm.outputs().all(|it @ Gemm { a, b, .. }| {
        let has_usual_inputs = match it.geometry.form {
            Form::RaggedK => {
                is_in_vectors(a, Layout::ColumnMajor) && is_in_vectors(b, Layout::RowMajor)
            }
            _ => {
                let takes_rows = a.format.scales.is_none() && is_in_vectors(b, Layout::RowMajor);
                is_in_vectors(a, Layout::RowMajor)
                    && (takes_rows || is_in_vectors(b, Layout::ColumnMajor))
            }
        };
        has_usual_inputs && stores_vectors(it)
    })
}

/// A kernel's estimate, on the scale of the tuned ones and of the copies.
pub(crate) fn comparable(kernel: &Kernel, cycles: f64, gemm: &Gemm, device: &DeviceInfo) -> f64 {
    let start = shared(&gemm.hints, device).persistent_start;
    let is_understated = !kernel.is_tuned && kernel.backend == BackendKind::Cutlass;
    if is_understated { start + UNTUNED * (cycles - start) } else { cycles }
}

/// What a kernel's estimate lacks for a D that it stores element by element.
pub(crate) fn store_cycles(gemm: &Gemm, device: &DeviceInfo) -> f64 {
    let elements = |it: &Gemm| {
        let (Shape { m, n, .. }, groups) = typical_group(it);
        match it.sparsity {
            Some(sparsity) if sparsity.is_output_sparse => 0.0,
            sparse => [groups, m, n, sparse.map_or(1, |it| it.batches)]
                .map(|it| it as f64)
                .iter()
                .product(),
        }
    };
    let slow = gemm.outputs().filter(|it| it.d.dtype().bits() == 16 && !stores_vectors(it));
    let passes = if gemm.epilogue.accumulate { 2.0 } else { 1.0 };
    let sms = device.sms_within(gemm.hints.max_sms) as f64;
    passes * ELEMENT_STORE * slow.map(elements).sum::<f64>() / sms
}

/// What a copy reads and writes, with one that transposes counted as somewhat more.
fn moved_bytes(&Convert { shape, from, to }: &Convert) -> f64 {
    let elements: f64 = shape.iter().map(|&len| len as f64).product();
    let transposes = (from.first.col_stride == 1) != (to.first.col_stride == 1);
    2.0 * elements * to.dtype.bytes() as f64 * if transposes { TRANSPOSING } else { 1.0 }
}

/// What the copies and the parts add to the cycles of the GEMM on the copies.
fn added_cycles(repacking: &Repacking, gemm: &Gemm, parts: Parts, device: &DeviceInfo) -> f64 {
    let (hints, restart) = (&gemm.hints, shared(&gemm.hints, device).widening_restart);
    // Fewer SMs get a smaller share of the memory's speed.
    let slowing = device.sms as f64 / device.sms_within(hints.max_sms) as f64;
    let mut cycles = -restart;
    let Ok(()) = repacking.steps::<Infallible>((gemm, parts), &mut Scratch::default(), |work| {
        cycles += match &work {
            Work::Gemm(_) => restart,
            Work::Aux(Aux { kind: AuxKind::Convert(copy), .. }) => {
                aux_cycles(slowing * moved_bytes(copy), hints, device)
            }
            Work::Aux(_) => aux_cycles(0.0, hints, device),
        };
        Ok(())
    });
    cycles
}

/// Halves the `parts`, along whichever of those `axes` saves most, until their copies take at most so
/// many `bytes` or can take no fewer. It returns what they take too.
fn halved(
    (repacking, gemm): (&Repacking, &Gemm),
    (mut parts, axes): (Parts, [bool; 3]),
    bytes: usize,
) -> (Parts, usize) {
    let size = |parts| repacking.bytes(gemm, parts).into_iter().sum::<usize>();
    let mut taken = size(parts);
    while taken > bytes {
        let helps = |&axis: &usize| axes[axis] && size(parts.divided(axis, usize::MAX)) < taken;
        let halves = (0..3).rev().filter(helps).map(|axis| parts.divided(axis, 2));
        let Some(least) = halves.map(|it| (it, size(it))).min_by_key(|it| it.1) else { break };
        (parts, taken) = least;
    }
    (parts, taken)
}

/// The parts whose copies fit the allowance. For any smaller `room`, only ranges of groups shrink.
pub(crate) fn parts(of: (&Repacking, &Gemm), allowance: Allowance, room: Option<usize>) -> Parts {
    let axes = of.1.divisible();
    let (usual, _) = halved(of, (Parts::whole(of.1), axes), allowance.bytes);
    room.map_or(usual, |room| halved(of, (usual, [false, false, axes[Parts::GROUPS]]), room).0)
}

/// Each choice of layouts and padding that could suit some kernel, and whether it transposes an input.
fn candidates(gemm: &Gemm, is_forced: bool) -> impl Iterator<Item = (Repacking, bool)> + Clone {
    let (mut can, [m, n, k]) = (gemm.repackable(), gemm.paddable());
    let has_invariant_rows = gemm.hints.batch_invariant && gemm.geometry.form == Form::RaggedRows;
    // Otherwise the number of rows would decide whether their copies fit.
    if has_invariant_rows && !gemm.divisible()[0] {
        (can[0], can[2]) = (false, false);
    }
    let input = |can| if can { &[BY_ROWS, BY_COLUMNS][..] } else { &[None] };
    let is_stored_well = !m && !n && gemm.outputs().all(stores_vectors);
    let output: &[_] = match (can[2], is_forced, gemm.sparsity.is_some()) {
        (true, true, _) => &[BY_ROWS],
        _ if !can[2] || is_stored_well => &[None],
        (.., true) => &[None, BY_ROWS, BY_COLUMNS],
        (.., false) => &[None, BY_ROWS],
    };
    let layouts = input(can[0]).iter().flat_map(move |&a| {
        input(can[1]).iter().flat_map(move |&b| output.iter().map(move |&d| [a, b, d]))
    });
    let differs =
        |own: Layout, to: Option<Layout>| own != Layout::Strided && to.is_some_and(|it| it != own);
    layouts.flat_map(move |layouts @ [a, b, d]| {
        let transposes = differs(gemm.a.layout, a) || differs(gemm.b.layout, b);
        let can_pad =
            [m && a == BY_COLUMNS && d.is_some(), n && d.is_some(), k && a.and(b).is_some()];
        let subsets = (0..8).map(|bits: usize| [0, 1, 2].map(|axis| bits >> axis & 1 == 1));
        let is_wanted = move |pads: &[bool; 3]| match is_forced {
            true => *pads == can_pad,
            false => (0..3).all(|axis| pads[axis] <= can_pad[axis]),
        };
        subsets.filter(is_wanted).map(move |pads| (Repacking { layouts, pads }, transposes))
    })
}

/// The cheapest repacking that takes under `most` cycles in all, and those. `serve` gives the cycles of
/// a GEMM as it is, and whether its kernel is tuned.
pub(crate) fn best<E>(
    gemm: &Gemm,
    (device, allowance): (&DeviceInfo, Allowance),
    mut most: f64,
    serve: impl Fn(&Gemm) -> Result<(f64, bool), E>,
) -> Result<Option<(f64, Repacking)>, E> {
    // With `batch_invariant`, the number of rows must not count.
    let mut typical = gemm.clone();
    if gemm.hints.batch_invariant && gemm.geometry.form == Form::RaggedRows {
        let (group, groups) = typical_group(gemm);
        typical.geometry.shape.m = group.m * groups;
    }
    let (all, mut best) = (candidates(gemm, allowance.is_forced), None);
    for transposes in [false, true] {
        let mut has_tuned = false;
        for (repacking, _) in all.clone().filter(|it| it.1 == transposes) {
            let (cycles, is_tuned) = serve(&repacking.applied_to(gemm))?;
            has_tuned |= is_tuned;
            if cycles >= most {
                continue;
            }
            let whole = (Parts::whole(&typical), gemm.divisible());
            let (parts, bytes) = halved((&repacking, &typical), whole, allowance.bytes);
            if bytes == 0 || bytes > allowance.bytes && !allowance.is_forced {
                continue;
            }
            let cycles = cycles + added_cycles(&repacking, &typical, parts, device);
            if cycles < most {
                (most, best) = (cycles, Some((cycles, repacking)));
            }
        }
        // Another layout seldom repays its copy, and the search costs the host.
        if has_tuned && !allowance.is_forced {
            break;
        }
    }
    Ok(best)
}

/// The groups of a list that one kernel would serve alike, from the class that has most work on. One
/// class has each set of layouts in whole vectors, and two the large and the small products that have none.
pub(crate) fn classes(gemm: &Gemm) -> Vec<Vec<usize>> {
    let mut classes = Vec::<(_, f64, Vec<usize>)>::new();
    for (group, &Shape { m, n, k }) in gemm.geometry.shapes.iter().enumerate() {
        if m == 0 || n == 0 {
            continue;
        }
        let layouts =
            [(&gemm.a, (m, k)), (&gemm.b, (k, n)), (&gemm.d, (m, n))].map(|(it, extent)| {
                let fits = |&(layout, length): &(Layout, usize)| {
                    length.is_multiple_of(gemm.vector_len())
                        && it.matrix(group).is_aligned_as(layout, extent, it.dtype())
                };
                let both = [(Layout::RowMajor, extent.1), (Layout::ColumnMajor, extent.0)];
                both.into_iter().find(fits).map(|it| it.0)
            });
        let macs = m as f64 * n as f64 * k as f64;
        let is_large = macs >= LARGE_PRODUCT.0 as f64 || k >= LARGE_PRODUCT.1;
        let key = if layouts.contains(&None) { Err(is_large) } else { Ok(layouts) };
        match classes.iter_mut().find(|class| class.0 == key) {
            Some((_, work, groups)) => (*work += macs, groups.push(group)).1,
            None => classes.push((key, macs, vec![group])),
        }
    }
    classes.sort_by(|x, y| y.1.total_cmp(&x.1));
    Vec::from_iter(classes.into_iter().map(|class| class.2))
}
