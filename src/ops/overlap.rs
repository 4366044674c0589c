//! Refuses an output that shares a byte with itself, another output or an input. The test is
//! exact, so interleaved slices of one tensor, such as its left and right halves, may be mixed.

use smallvec::SmallVec;

use super::validator::Name;
use crate::error::{refuse, require};
use crate::host::{self, TryGrow};
use crate::ir::Axis;
use crate::view::View;
use crate::{Device, Result};

/// The question is NP-hard. Slices of one tensor take a few steps; contrived strides that need
/// more than this are refused unproven.
const MAX_STEPS: usize = 1 << 20;

/// `step` times any count from 0 to `most`.
#[derive(Clone, Copy)]
struct Term {
    step: i128,
    most: i128,
}

type Terms = SmallVec<[Term; 8]>;

fn reach(terms: &[Term]) -> i128 {
    terms.iter().map(|term| term.step * term.most).sum()
}

fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The terms come largest step first. Running out of steps counts as a yes.
fn search(terms: &[Term], target: i128, steps: &mut usize) -> bool {
    let Some((first, rest)) = terms.split_first() else { return target == 0 };
    if *steps == 0 {
        return true;
    }
    *steps -= 1;
    if target < 0 || target % terms.iter().fold(0, |all, term| gcd(all, term.step)) != 0 {
        return false;
    }
    let least = ((target - reach(rest)).max(0) + first.step - 1) / first.step;
    (least..=first.most.min(target / first.step))
        .any(|count| search(rest, target - count * first.step, steps))
}

fn can_sum_to(mut terms: Terms, target: i128) -> bool {
    terms.retain(|term| term.step > 0 && term.most > 0);
    terms.sort_by_key(|term| std::cmp::Reverse(term.step));
    terms.dedup_by(|later, kept| {
        let is_same = later.step == kept.step;
        kept.most += if is_same { later.most } else { 0 };
        is_same
    });
    search(&terms, target, &mut { MAX_STEPS })
}

fn element_terms(view: &View, unit: usize) -> impl Iterator<Item = Term> {
    let long = view.axes.iter().filter(|axis| axis.len > 1);
    long.map(move |axis| Term { step: (axis.stride * unit) as i128, most: axis.len as i128 - 1 })
}

fn share_a_byte(x: &View, y: &View) -> bool {
    fn bytes(view: &View) -> impl Iterator<Item = Term> {
        let size = view.dtype.bytes();
        element_terms(view, size).chain([Term { step: 1, most: size as i128 - 1 }])
    }
    // Counting `y` back from its last byte makes every step positive.
    let last_of_y = (y.address + y.span_bytes() - 1) as i128;
    can_sum_to(bytes(x).chain(bytes(y)).collect(), last_of_y - x.address as i128)
}

/// Whether two indices give one element: their difference is first non-zero, and positive, on
/// some axis, and anything on the axes after it.
fn overlaps_itself(view: &View) -> bool {
    let mut axes: Terms = element_terms(view, 1).collect();
    axes.sort_by_key(|term| std::cmp::Reverse(term.step));
    (0..axes.len()).any(|axis| {
        let (first, rest) = (axes[axis], &axes[axis + 1..]);
        let both_ways = rest.iter().map(|term| Term { most: 2 * term.most, ..*term });
        let terms = both_ways.chain([Term { most: first.most - 1, ..first }]);
        first.step <= reach(rest) && can_sum_to(terms.collect(), reach(rest) - first.step)
    })
}

/// A list of evenly interleaved slices as the one view that they make up. The scan would compare
/// every pair of them.
pub(super) fn join_interleaved(regions: &[(Name, View)]) -> Option<View> {
    let [(_, first), (_, second), ..] = regions else { return None };
    let step = second.address.checked_sub(first.address)?;
    let follows = |(i, (_, view)): (usize, &(Name, View))| {
        view.address.checked_sub(first.address) == step.checked_mul(i)
            && (view.dtype, &view.axes) == (first.dtype, &first.axes)
    };
    ((1..first.span_bytes()).contains(&step) && regions.iter().enumerate().all(follows)).then(
        || {
            let mut joined = first.clone();
            joined.axes.insert(0, Axis { len: regions.len(), stride: step / first.dtype.bytes() });
            joined
        },
    )
}

/// The regions are not empty, and those from `first_output` on are the outputs.
pub(super) fn check(regions: &[(Name, View)], first_output: usize, device: Device) -> Result<()> {
    for (name, view) in &regions[first_output..] {
        let strides = || view.axes.iter().map(|axis| axis.stride).collect::<Vec<_>>();
        require!(
            !overlaps_itself(view),
            "{name} overlaps itself, with shape {:?} and strides {:?}; each element of an output \
             needs memory of its own",
            view.shape(),
            strides()
        );
    }

    // A scan by address compares only those regions whose spans meet.
    let here = regions.iter().enumerate().filter(|(_, (_, view))| view.device == device);
    let mut starts: SmallVec<[_; 8]> = host::collect(here.map(|(i, (_, view))| (view.address, i)))?;
    starts.sort_unstable();
    let (mut open_inputs, mut open_outputs) = (Open::new(), Open::new());
    for (start, index) in starts {
        let (is_output, view) = (index >= first_output, &regions[index].1);
        let meet = |open: &mut Open| {
            open.retain(|(end, _)| *end > start);
            open.iter()
                .map(|&(_, other)| other)
                .find(|&other| share_a_byte(view, &regions[other].1))
        };
        let met = meet(&mut open_outputs).or_else(|| is_output.then(|| meet(&mut open_inputs))?);
        if let Some(other) = met {
            let (output, other) = (regions[index.max(other)].0, regions[index.min(other)].0);
            refuse!("{output} overlaps {other}; an output needs memory of its own");
        }
        let open = if is_output { &mut open_outputs } else { &mut open_inputs };
        open.try_push((start + view.span_bytes(), index))?;
    }
    Ok(())
}

/// The ends and indices of the regions that the scan is inside.
type Open = SmallVec<[(usize, usize); 4]>;

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;
    use crate::DType;

    fn views() -> impl Strategy<Value = View> {
        let axes = prop::collection::vec((1..5usize, 0..14usize), 1..4);
        (axes, 1..20usize, prop::sample::select(&DType::FLOATS[..])).prop_map(
            |(axes, at, dtype)| {
                let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
                View::new(Device::cpu(), at * dtype.bytes(), dtype, &shape, &strides).unwrap()
            },
        )
    }

    fn every_byte(view: &View) -> Vec<usize> {
        let size = view.dtype.bytes();
        view.axes.iter().fold((view.address..view.address + size).collect(), |bytes, axis| {
            let shifts = (0..axis.len).map(|i| i * axis.stride * size);
            shifts.flat_map(|shift| bytes.iter().map(move |byte| byte + shift)).collect()
        })
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(4000))]

        #[test]
        fn the_solver_agrees_with_listing_every_byte(x in views(), y in views()) {
            let bytes: HashSet<_> = every_byte(&x).into_iter().collect();
            prop_assert_eq!(overlaps_itself(&x), bytes.len() < every_byte(&x).len());
            prop_assert_eq!(share_a_byte(&x, &y), every_byte(&y).iter().any(|b| bytes.contains(b)));
        }
    }

    #[test]
    fn the_halves_of_a_huge_matrix_are_disjoint() {
        let half =
            |at| View::new(Device::cpu(), at, DType::F32, &[1 << 30, 64], &[128, 1]).unwrap();
        assert!(!share_a_byte(&half(256), &half(512)));
        assert!(share_a_byte(&half(256), &half(508)));
    }
}
