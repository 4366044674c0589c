//! Interval arithmetic in f64, for references that chain several operations.
//!
//! Each operation yields the least and the most that f32 arithmetic, in any order, may make of its
//! inputs. Where that arithmetic is exact the two are equal, so small integers get no tolerance.

use super::oracle::relative_slack;
use crate::DType;

/// The bits in which an f32 sum is surely exact. Tensor cores may truncate the last ones.
const EXACT_BITS: i32 = 22;

/// Hopper's FP8 units keep about 14 bits within a k-block. Its sum is exact if it fits in this many
/// bits, and is otherwise within `FP8_SLACK` of the sum of its terms' magnitudes.
const EXACT_FP8_BITS: i32 = 13;
const FP8_SLACK: f64 = 1.0 / 256.0;

/// What a value may be. Both ends are NaN if it must be NaN.
#[derive(Debug, Clone, Copy)]
pub(super) struct Bounds {
    pub low: f64,
    pub high: f64,
}

impl Bounds {
    pub fn exactly(value: f64) -> Self {
        Self { low: value, high: value }
    }

    /// The smallest interval that holds all of `values`.
    pub fn around(values: impl IntoIterator<Item = f64>) -> Self {
        let nothing = Self { low: f64::INFINITY, high: f64::NEG_INFINITY };
        values.into_iter().fold(nothing, |Self { low, high }, value| {
            match value.is_nan() || low.is_nan() {
                true => Self::exactly(f64::NAN),
                false => Self { low: low.min(value), high: high.max(value) },
            }
        })
    }

    pub fn ends(self) -> [f64; 2] {
        [self.low, self.high]
    }

    pub fn magnitude(self) -> f64 {
        self.low.abs().max(self.high.abs())
    }

    pub fn widened(self, slack: f64) -> Self {
        Self { low: self.low - slack, high: self.high + slack }
    }

    /// The product in f32, which may be flushed if it is subnormal.
    pub fn times(self, other: Self) -> Self {
        let ([a, b], [c, d]) = (self.ends(), other.ends());
        let product = Self::around([a * c, a * d, b * c, b * d]);
        let (size, least) = (product.magnitude(), f64::from(f32::MIN_POSITIVE));
        if size > 0.0 && size < least {
            product.widened(least)
        } else if product.low == product.high && f64::from(size as f32) == size {
            product
        } else {
            product.widened(size * f64::from(f32::EPSILON))
        }
    }

    pub fn rounded(self, dtype: DType) -> Self {
        Self::around(self.ends().map(|end| dtype.round(end as f32).into()))
    }

    /// The value as an operand of a later GEMM, whose hardware may flush f16's subnormals.
    pub fn stored(self, dtype: DType) -> Self {
        let Self { low, high } = self.rounded(dtype);
        let least = if dtype == DType::F16 { half::f16::MIN_POSITIVE.to_f64() } else { 0.0 };
        let flushed = |end: f64| if end.abs() < least { 0.0 } else { end };
        Self::around([low, high, flushed(low), flushed(high)])
    }

    /// For a value that one kernel keeps in registers and another stores.
    pub fn perhaps_stored(self, dtype: DType) -> Self {
        Self::around(self.ends().into_iter().chain(self.stored(dtype).ends()))
    }

    /// Whether `found` is a value within the bounds, rounded once to `dtype`.
    pub fn accepts(self, found: f32, dtype: DType) -> bool {
        let Self { low, high } = self.rounded(dtype);
        if low.is_nan() { found.is_nan() } else { (low..=high).contains(&found.into()) }
    }
}

/// The largest power of two that divides `value`.
fn lowest_bit(value: f64) -> f64 {
    const FRACTION_BITS: u64 = (1 << 52) - 1;
    let (size, bits) = (value.abs(), value.abs().to_bits());
    match bits & FRACTION_BITS {
        _ if bits == 0 => f64::INFINITY,
        0 => size,
        _ => size - f64::from_bits(bits & (bits - 1)),
    }
}

/// Terms that are added in f32, in any order.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sum {
    middle: f64,
    /// How far the terms' own bounds let the exact sum stray.
    radius: f64,
    /// The sum of the terms' magnitudes.
    size: f64,
    /// The largest power of two that divides every term.
    lowest_bit: f64,
    terms: usize,
}

impl Sum {
    pub const EMPTY: Self =
        Self { middle: 0.0, radius: 0.0, size: 0.0, lowest_bit: f64::INFINITY, terms: 0 };

    fn of(term: Bounds) -> Self {
        let (middle, radius) = ((term.low + term.high) / 2.0, (term.high - term.low) / 2.0);
        Self { middle, radius, size: term.magnitude(), lowest_bit: lowest_bit(middle), terms: 1 }
    }

    pub fn plus(self, term: Bounds) -> Self {
        let other = Self::of(term);
        Self {
            middle: self.middle + other.middle,
            radius: self.radius + other.radius,
            size: self.size + other.size,
            lowest_bit: self.lowest_bit.min(other.lowest_bit),
            terms: self.terms + 1,
        }
    }

    fn is_exact_in(self, bits: i32) -> bool {
        self.radius == 0.0 && self.size < self.lowest_bit * f64::from(1 << bits)
    }

    fn within(self, relative_slack: f64) -> Bounds {
        Bounds::exactly(self.middle).widened(self.radius + self.size * relative_slack)
    }

    pub fn bounds(self) -> Bounds {
        let is_exact = self.is_exact_in(EXACT_BITS);
        self.within(if is_exact { 0.0 } else { relative_slack(self.terms, false) })
    }

    /// The bounds of one k-block of an FP8 GEMM. A kernel may apply `scales` to the operands or to
    /// the accumulators.
    pub fn scaled_block(self, scales: [Bounds; 2]) -> Bounds {
        let is_power_of_two = |scale: &Bounds| scale.high == lowest_bit(scale.low);
        let slack = match self.is_exact_in(EXACT_FP8_BITS) {
            true if scales.iter().all(is_power_of_two) => 0.0,
            true => relative_slack(self.terms, false),
            false => FP8_SLACK,
        };
        self.within(slack).times(scales[0].times(scales[1]))
    }
}

/// The B operand of a GEMM, whose values are known exactly.
pub(super) struct RightOperand {
    /// Row after row.
    values: Vec<f64>,
    /// The largest power of two that divides all of each column.
    lowest_bits: Vec<f64>,
}

impl RightOperand {
    pub fn new(values: Vec<f64>, cols: usize) -> Self {
        let column = |col| values.iter().skip(col).step_by(cols).map(|&value| lowest_bit(value));
        let lowest_bits = (0..cols).map(|col| column(col).fold(f64::INFINITY, f64::min)).collect();
        Self { values, lowest_bits }
    }

    /// The dot product of `left` with each column, starting at row `first`.
    pub fn sums(&self, left: &[Bounds], first: usize) -> Vec<Sum> {
        let cols = self.lowest_bits.len();
        let (mut sums, mut finest) = (vec![[0.0; 3]; cols], f64::INFINITY);
        for (k, &a) in left.iter().enumerate() {
            let a = Sum::of(a);
            finest = finest.min(a.lowest_bit);
            for (sum, b) in sums.iter_mut().zip(&self.values[(first + k) * cols..][..cols]) {
                sum[0] += a.middle * b;
                sum[1] += a.radius * b.abs();
                sum[2] += a.size * b.abs();
            }
        }
        let terms = left.len();
        let finish = |([middle, radius, size], lowest_bit): ([f64; 3], &f64)| Sum {
            middle,
            radius,
            size,
            lowest_bit: finest * lowest_bit,
            terms,
        };
        sums.into_iter().zip(&self.lowest_bits).map(finish).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn width(terms: [f64; 2]) -> f64 {
        let ones = RightOperand::new(vec![1.0; 2], 1);
        let Bounds { low, high } = ones.sums(&terms.map(Bounds::exactly), 0)[0].bounds();
        high - low
    }

    #[test]
    fn only_a_sum_that_f32_cannot_hold_gets_a_tolerance() {
        assert_eq!([[0.0, 0.0], [-1000.0, 0.375]].map(width), [0.0; 2]);
        assert!((1e-7..1e-5).contains(&width([1.0, 2f64.powi(-30)])));
    }

    #[test]
    fn a_nan_is_demanded_or_refused() {
        let nan = Bounds::exactly(f64::NAN).times(Bounds::exactly(0.0)).stored(DType::F16);
        assert!(nan.accepts(f32::NAN, DType::F32) && !nan.accepts(0.0, DType::F32));
        assert!(!Bounds::around([-1.0, 1.0]).accepts(f32::NAN, DType::F32));
    }
}
