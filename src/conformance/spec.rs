//! A test problem, as plain data.

use fastrand::Rng;

use super::fp8::Fp8;
use super::packed::Packing;
use crate::ir::Features;
use crate::ir::Layout;
use crate::ir::OperandRule;
use crate::{DType, Kernel, Options};

/// Which constructor of `Product` it goes through.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Call {
    Rows,
    Columns,
    RaggedK,
    Wgrad,
    Batched,
    List,
}

impl Call {
    pub const ALL: [Self; 6] =
        [Self::Rows, Self::Columns, Self::RaggedK, Self::Wgrad, Self::Batched, Self::List];
}

/// The order of a tensor's dimensions in memory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Order {
    RowMajor,
    ColumnMajor,
    /// The first two of three dimensions change places.
    Interleaved,
    /// Row-major, with a gap after every element.
    Scattered,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Padding {
    None,
    /// The leading dimension is padded, and is a multiple of 16 bytes.
    Aligned,
    /// The leading dimension is odd, and the address is one element off alignment.
    Odd,
    /// Aligned strides, from an address that is not.
    Shifted,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Arrangement(pub Order, pub Padding);

pub(super) const BY_ROWS: Arrangement = Arrangement(Order::RowMajor, Padding::Aligned);
pub(super) const BY_COLUMNS: Arrangement = Arrangement(Order::ColumnMajor, Padding::Aligned);

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Arrangement {
    /// Mostly what the tuned kernels accept, since they have the most to get wrong.
    pub fn random(rng: &mut Rng) -> Self {
        match rng.usize(..12) {
            0 => Self(Order::Scattered, Padding::None),
            1 => Self(Order::Interleaved, Padding::Aligned),
            2 => Self(pick(rng, &[Order::RowMajor, Order::ColumnMajor]), Padding::None),
            3 => Self(pick(rng, &[Order::RowMajor, Order::ColumnMajor]), Padding::Odd),
            _ => pick(rng, &[BY_ROWS, BY_COLUMNS]),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct OffsetsFormat {
    pub on_device: bool,
    pub are_sizes: bool,
    pub is_64_bit: bool,
}

/// A problem for the suite. Unless `is_real`, its values are small integers and fractions, whose
/// result must be exact.
#[derive(Debug, Clone)]
pub struct Spec {
    pub(super) call: Call,
    /// Sums the columns of `b` instead, as a bias gradient does. For `Wgrad`, `Batched` and `List`.
    pub(super) is_bias_gradient: bool,
    /// Along the ragged dimension. They are a list's rows, and a batch only counts them.
    pub(super) sizes: Vec<usize>,
    /// Rows past the last group. They hold NaN.
    pub(super) tail: usize,
    /// The other two dimensions. Ragged K takes `k` as its M, and a batch has `m` rows.
    pub(super) m: usize,
    pub(super) n: usize,
    pub(super) k: usize,
    pub(super) input: DType,
    /// Present if `input` is an FP8 format.
    pub(super) fp8: Option<Fp8>,
    /// Present if the weights alone are quantised. `k` and `n` then grow to fit the format.
    pub(super) packing: Option<Packing>,
    /// If set, the workspace has room to widen only about so many groups at a time.
    pub(super) widened_groups: Option<usize>,
    pub(super) f32_output: bool,
    pub(super) a: Arrangement,
    pub(super) b: Arrangement,
    pub(super) d: Arrangement,
    /// Whether per-group operands are lists instead of stacks.
    pub(super) as_lists: bool,
    /// The group whose entry in each list has an odd address and odd strides.
    pub(super) odd_group: Option<usize>,
    /// Where an operand may be N-D and this divides its rows, its outer dimensions are [fold, rows
    /// / fold].
    pub(super) fold: Option<usize>,
    /// Whether there is a bias, and if so whether it is f32.
    pub(super) bias: Option<bool>,
    pub(super) offsets: OffsetsFormat,
    /// A group whose inputs are all NaN.
    pub(super) poisoned: Option<usize>,
    pub(super) is_real: bool,
    pub(super) options: Options,
    pub(super) seed: u64,
}

impl Spec {
    pub(super) fn new(call: Call, sizes: &[usize]) -> Self {
        Self {
            call,
            is_bias_gradient: false,
            sizes: sizes.into(),
            tail: 0,
            m: 40,
            n: 64,
            k: 64,
            input: DType::Bf16,
            fp8: None,
            packing: None,
            widened_groups: None,
            f32_output: false,
            a: BY_ROWS,
            b: BY_ROWS,
            d: BY_ROWS,
            as_lists: false,
            odd_group: None,
            fold: None,
            bias: None,
            offsets: OffsetsFormat { on_device: true, are_sizes: false, is_64_bit: false },
            poisoned: None,
            is_real: false,
            options: Options::default(),
            seed: 0,
        }
    }

    /// One spec for each call, and for each form of bias gradient.
    pub(super) fn every_call(sizes: &[usize]) -> impl Iterator<Item = Self> + Clone + use<> {
        let bias_gradients = [Call::Wgrad, Call::Batched, Call::List]
            .map(|call| Self { is_bias_gradient: true, ..Self::new(call, sizes) });
        Call::ALL.map(|call| Self::new(call, sizes)).into_iter().chain(bias_gradients)
    }

    pub(super) fn accumulating(mut self, accumulate: bool) -> Self {
        self.options.accumulate = accumulate;
        self
    }

    /// A kernel that takes only one layout, multiple of K or output type would refuse most
    /// problems, so this adapts the problem to it. A layout that the case chose is kept.
    pub(super) fn suit(&mut self, kernel: &Kernel) {
        let [a, b, _] = kernel.rules;
        if let Some(fp8) =
            self.fp8.as_mut().filter(|fp8| !kernel.outputs.contains(&fp8.default_output))
        {
            fp8.default_output = kernel.outputs[0];
        }
        self.f32_output ^= !kernel.outputs.contains(&self.output());
        self.bias = self.bias.filter(|_| kernel.takes(Features::BIAS));
        self.options.accumulate &= kernel.takes(Features::ACCUMULATE);
        self.options.max_sms = kernel.fit_sms(self.options.max_sms);
        self.n = kernel.rules[2].fit(self.n);
        self.k = a.fit(self.k);
        if self.packing.is_some() && b.layout == Some(Layout::ColumnMajor) {
            self.k = b.fit(self.k);
        }
        let keeps_operand_order = !matches!(self.call, Call::Columns | Call::Wgrad);
        if keeps_operand_order && (self.a, self.b) == (BY_ROWS, BY_ROWS) {
            let arrangement = |rule: OperandRule| match rule.layout {
                Some(Layout::ColumnMajor) => BY_COLUMNS,
                _ => BY_ROWS,
            };
            (self.a, self.b) = (arrangement(a), arrangement(b));
        }
    }

    /// These sizes, with all else drawn from `seed`.
    pub fn random(sizes: &[usize], n: usize, k: usize, seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let calls: Vec<_> = Self::every_call(sizes).collect();
        Self {
            tail: pick(rng, &[0, 0, 1, 70]),
            m: pick(rng, &[1, 17, 64, 130, 257]),
            n,
            k,
            input: pick(rng, &DType::FLOATS),
            f32_output: rng.bool(),
            a: Arrangement::random(rng),
            b: Arrangement::random(rng),
            d: Arrangement::random(rng),
            as_lists: rng.bool(),
            fold: pick(rng, &[None, None, Some(2), Some(3)]),
            bias: pick(rng, &[None, None, Some(false), Some(true)]),
            offsets: OffsetsFormat {
                on_device: rng.bool(),
                are_sizes: rng.bool(),
                is_64_bit: rng.bool(),
            },
            poisoned: pick(rng, &[None, None, Some(0), Some(1)]),
            is_real: rng.usize(..4) == 0,
            options: Options {
                alpha: pick(rng, &[1.0, 1.0, -0.5, 3.015_625]),
                accumulate: rng.usize(..3) == 0,
                keep_tail: rng.bool(),
                batch_invariant: rng.usize(..4) == 0,
                allow_tf32: rng.bool(),
                max_sms: pick(rng, &[None, None, None, Some(1), Some(5)]),
                rows_hint: pick(rng, &[None, None, Some(0), Some(1000)]),
                kernel: None,
                forced_repacking: None,
            },
            seed,
            ..rng.choice(calls).expect("there are calls")
        }
    }

    /// The type of a bias and of the output, where they are not f32.
    pub(super) fn default_output(&self) -> DType {
        self.fp8.map_or(self.input, |fp8| fp8.default_output)
    }

    pub(super) fn output(&self) -> DType {
        if self.f32_output { DType::F32 } else { self.default_output() }
    }

    pub(super) fn total(&self) -> usize {
        self.sizes.iter().sum::<usize>() + self.tail
    }
}
