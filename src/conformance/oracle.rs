//! The reference: a naive f64 loop, which shares nothing with any backend.

use super::array::{Array, Places};
use super::{Spec, Verdict, ensure};
use crate::DType;

/// Which array of an operand, and where in it.
pub(super) type Part = (usize, Places);

/// One group's `d = a * b + bias`. The tail is a group too, with K = 0.
pub(super) struct Term {
    /// Absent for a bias gradient and for the tail.
    pub a: Option<Part>,
    pub b: Part,
    pub d: Part,
    pub bias: Option<Part>,
}

/// An exact value, and how far f32 arithmetic may stray from it.
#[derive(Clone, Copy)]
pub(crate) struct Expected {
    pub value: f64,
    pub slack: f64,
}

impl Expected {
    /// Whether `found` is a value within the slack, rounded once to `dtype`.
    pub fn accepts(self, found: f32, dtype: DType) -> bool {
        if self.value.is_nan() {
            return found.is_nan();
        }
        let round = |value: f64| match dtype {
            DType::Bf16 => half::bf16::from_f32(value as f32).to_f32(),
            DType::F16 => half::f16::from_f32(value as f32).to_f32(),
            DType::F32 => value as f32,
            other => unreachable!("no GEMM's output is {other}"),
        };
        (round(self.value - self.slack)..=round(self.value + self.slack)).contains(&found)
    }
}

/// The error of `k` additions in any order, which tensor cores may truncate, and of the epilogue's
/// three; relative to the sum of the terms' magnitudes. TF32 rounds both operands.
pub(crate) fn relative_slack(k: usize, may_use_tf32: bool) -> f64 {
    (k + 3) as f64 * f64::from(f32::EPSILON) + if may_use_tf32 { 2f64.powi(-10) } else { 0.0 }
}

pub(super) struct Operands<'a> {
    pub a: &'a [Array],
    pub b: &'a [Array],
    pub d: &'a [Array],
    pub bias: &'a [Array],
}

/// A matrix's values, row after row. The tail's empty weights may have no array.
pub(super) fn gather(arrays: &[Array], (index, places): &Part) -> Vec<f64> {
    arrays.get(*index).map_or_else(Vec::new, |array| array.gather(places))
}

/// For each column, the sum of its terms and that of their magnitudes.
fn row_of_gemm(a_row: &[f64], b: &[f64], cols: usize) -> (Vec<f64>, Vec<f64>) {
    let (mut sums, mut sizes) = (vec![0.0; cols], vec![0.0; cols]);
    for (i, a) in a_row.iter().enumerate() {
        for ((sum, size), b) in sums.iter_mut().zip(&mut sizes).zip(&b[i * cols..][..cols]) {
            *sum += a * b;
            *size += (a * b).abs();
        }
    }
    (sums, sizes)
}

/// Compares `found`, the whole allocation of each output, with what `terms` make of the old ones.
pub(super) fn compare(
    spec: &Spec,
    operands: Operands,
    terms: impl Iterator<Item = Term>,
    mut found: Vec<Vec<f32>>,
) -> Verdict {
    let (alpha, output) = (f64::from(spec.options.alpha), spec.output());
    let may_use_tf32 =
        spec.options.allow_tf32 && spec.input == DType::F32 && !spec.is_bias_gradient;
    for (group, Term { a, b, d: (array, d), bias }) in terms.enumerate() {
        let (k, old) = (b.1.rows.len(), &operands.d[array].values);
        let a = a.map_or_else(|| vec![1.0; k], |a| gather(operands.a, &a));
        let b = gather(operands.b, &b);
        let bias =
            bias.map_or_else(|| vec![0.0; d.cols.len()], |bias| gather(operands.bias, &bias));
        for (i, row) in d.rows.iter().enumerate() {
            let (sums, sizes) = row_of_gemm(&a[i * k..][..k], &b, d.cols.len());
            for (j, col) in d.cols.iter().enumerate() {
                let (sum, size) = (sums[j], sizes[j]);
                let kept = if spec.options.accumulate { f64::from(old[row + col]) } else { 0.0 };
                let size = alpha.abs() * size + bias[j].abs() + kept.abs();
                let slack = if spec.is_real { size * relative_slack(k, may_use_tf32) } else { 0.0 };
                let value = alpha * sum + bias[j] + kept;
                // With its old value back, the element passes the check of all others below.
                let element = std::mem::replace(&mut found[array][row + col], old[row + col]);
                ensure!(
                    Expected { value, slack }.accepts(element, output),
                    "group {group}, row {i}, column {j} is {element}, not {value}"
                );
            }
        }
    }
    for (array, (found, old)) in found.iter().zip(operands.d).enumerate() {
        let changed = old.first_change(found);
        ensure!(changed.is_none(), "element {changed:?} of allocation {array} must not be written");
    }
    Ok(())
}
