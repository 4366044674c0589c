//! Low-rank adapters inside a layer. This checks them. `factors` plans one adapter for all tokens,
//! and `banks` one for each.

mod banks;
mod factors;

use std::marker::PhantomData;

pub(super) use self::factors::{Rows, Update};
use super::{Form, Moe, take_column};
use crate::error::{refuse, require};
use crate::ir::{Axis, Bank, Matrix, Offsets, Typed};
use crate::ops::table::host_values;
use crate::view::View;
use crate::{DType, Error, MAX_GROUPS, Result, Tensor, TensorMut};

/// The names of A and B, for each of the two GEMMs.
const NAMES: [[&str; 2]; 2] = [["lora_in[0]", "lora_in[1]"], ["lora_out[0]", "lora_out[1]"]];
const GRADIENTS: [[&str; 2]; 2] =
    [["d_lora_in[0]", "d_lora_in[1]"], ["d_lora_out[0]", "d_lora_out[1]"]];

/// The rank is saved in a multiple of so many columns, which keeps saved rows on cache lines.
const SAVED_MULTIPLE: usize = 64;

/// Low-rank adapters for a layer's GEMMs. One of `rows * w` gains `(scale * rows * a) * b`, whose
/// first product is rounded to the type of `x`.
///
/// For weights of `[E, K, N]`, `a` is `[E, K, r]` and `b` is `[E, r, N]`, with any strides. With 1
/// in place of E, all experts share a factor. Each has the type of `x`, or is f32 and is rounded to
/// that. Both may instead be as PEFT stores them: `a` of `[E * r, K]`, with the experts outermost, and
/// `b` of `[N, r * E]`, with them innermost.
///
/// ```
/// use groupmm::{Activation, Device, Experts, Lora, Moe, Options, Stream, Tensor, TensorMut};
///
/// let (one, three, ids, mut y) = ([1.0f32], [3.0f32], [0], [0.0f32]);
/// let [x, w, b] = [(&one, 2), (&one, 3), (&three, 3)].map(|(it, rank)| Tensor::new(it, &[1; 3][..rank]));
/// let (w, ids) = (w?, Tensor::new(&ids, &[1, 1])?);
/// Moe::unweighted(x?, &Experts::new(w.clone(), w.clone(), Activation::Relu), ids)?
///     .with_lora(&Lora::default().factors_in(w, b?, 0.5))?
///     .forward(TensorMut::new(&mut y, &[1, 1])?, None, &Options::default())?
///     .run(&mut Stream::new(Device::cpu())?)?;
/// assert_eq!(y, [1.0 + 0.5 * 3.0]);
/// # Ok::<(), groupmm::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
pub struct Lora<'a> {
    factors: [Option<([View; 2], f32)>; 2],
    ids: Option<View>,
    tensors: PhantomData<Tensor<'a>>,
}

impl<'a> Lora<'a> {
    /// Adapts the first GEMM, before the activation.
    #[must_use]
    pub fn factors_in(mut self, a: Tensor<'a>, b: Tensor<'a>, scale: f32) -> Self {
        self.factors[0] = Some(([a.0, b.0], scale));
        self
    }

    /// Adapts the second GEMM, before its rows are weighted.
    #[must_use]
    pub fn factors_out(mut self, a: Tensor<'a>, b: Tensor<'a>, scale: f32) -> Self {
        self.factors[1] = Some(([a.0, b.0], scale));
        self
    }

    /// Gives each token an adapter of its own, for inference. Each factor is then a bank of S
    /// adapters: `[S, E, K, r]` or `[S, E, r, N]`. The ids are i32 or i64, and have the device of
    /// `x` and its shape less H. A token has no adapter if its id is negative. One of S or more is
    /// an error on the CPU, and counts as negative on a GPU.
    #[must_use]
    pub fn ids(self, ids: Tensor<'a>) -> Self {
        Self { ids: Some(ids.0), ..self }
    }
}

/// A or B, or the gradient of one. Without ids there is one adapter.
#[derive(Debug, Clone, Copy)]
pub(super) struct Factor {
    bank: Bank,
    /// Adapters, experts or 1, rows and columns.
    shape: [usize; 4],
}

impl Factor {
    /// The view has three dimensions or four.
    fn of(view: &View) -> Self {
        let mut axes = [Axis { len: 1, stride: 0 }; 4];
        axes[4 - view.axes.len()..].copy_from_slice(&view.axes);
        let outer_strides = [0, 1].map(|at| if axes[at].len > 1 { axes[at].stride } else { 0 });
        let first = Matrix::at(view.address, [axes[2].stride, axes[3].stride]);
        Self {
            bank: Bank { first, dtype: view.dtype, outer_strides },
            shape: axes.map(|it| it.len),
        }
    }

    fn transposed(self) -> Self {
        let [adapters, experts, rows, cols] = self.shape;
        Self { bank: self.bank.transposed(), shape: [adapters, experts, cols, rows] }
    }
}

/// PEFT's A or B, or the gradient of one, as a matrix for each of the experts.
fn unflattened(view: &View, side: usize, [experts, rank]: [usize; 2]) -> View {
    let (joined, other) = (view.axes[side], view.axes[1 - side]);
    let every = |len, step: usize| Axis { len, stride: step.saturating_mul(joined.stride) };
    let axes = match side {
        0 => [every(experts, rank), other, every(rank, 1)],
        _ => [every(experts, 1), every(rank, experts), other],
    };
    View { axes: axes.into_iter().collect(), ..*view }
}

/// The adapter of one of the two GEMMs.
#[derive(Debug, Clone, Copy)]
pub(super) struct Adapter {
    a: Factor,
    b: Factor,
    scale: f32,
}

impl Adapter {
    fn rank(&self) -> usize {
        self.a.shape[3]
    }

    /// That of the transposed weights.
    pub fn transposed(self) -> Self {
        Self { a: self.b.transposed(), b: self.a.transposed(), ..self }
    }
}

/// Adapters that have been checked.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct CheckedLora {
    /// For each of the two GEMMs.
    pub adapters: [Option<Adapter>; 2],
    /// For each of them, whether its factors were given as PEFT stores them.
    are_flat: [bool; 2],
    /// A column with each token's adapter.
    ids: Option<Typed>,
}

impl CheckedLora {
    pub fn is_given(&self) -> bool {
        self.adapters.iter().any(Option::is_some)
    }

    /// What the first GEMM's adapter adds to each saved row.
    pub fn saved_cols(&self) -> usize {
        self.adapters[0].map_or(0, |it| it.rank().next_multiple_of(SAVED_MULTIPLE))
    }

    pub fn check_differentiable(&self) -> Result<()> {
        require!(self.ids.is_none(), "`lora_ids` is set, but banks of adapters have no gradients");
        Ok(())
    }
}

impl<'a> Moe<'a> {
    /// Adds adapters to the experts' GEMMs, in place of any that they had.
    pub fn with_lora(mut self, lora: &Lora<'a>) -> Result<Self> {
        let (mut checked, mut count) = (CheckedLora::default(), None);
        for (gemm, given) in lora.factors.iter().enumerate() {
            let Some((factors, scale)) = given else { continue };
            if DType::FP8.contains(&self.x.dtype) {
                let rule = "adapters need tokens that have not been quantised";
                return Err(Error::InvalidType(format!("`x` is {}, but {rule}", self.x.dtype)));
            }
            require!(scale.is_finite(), "`lora_scale` is {scale}, but must be finite");
            checked.are_flat[gemm] = lora.ids.is_none() && factors[0].axes.len() == 2;
            let stacked =
                checked.are_flat[gemm].then(|| self.stacked(gemm, factors)).transpose()?;
            let [a, b] = stacked.as_ref().unwrap_or(factors);
            // A bank's first length, and A's last, are whatever the first factor has.
            let length = |axis: Option<&Axis>| axis.map_or(0, |axis| axis.len);
            let adapters = lora.ids.as_ref().map(|_| *count.get_or_insert(length(a.axes.first())));
            let (projection, rank) = ([&self.first, &self.second][gemm], length(a.axes.last()));
            let (k, n, [of_a, of_b]) = (projection.k, projection.n, NAMES[gemm]);
            let a = self.take_factor((of_a, a), adapters, [k, rank])?;
            let b = self.take_factor((of_b, b), adapters, [rank, n])?;
            checked.adapters[gemm] = Some(Adapter { a, b, scale: *scale });
        }
        if let Some(ids) = &lora.ids {
            require!(checked.is_given(), "`lora_ids` is set, but `lora_in` and `lora_out` are not");
            let (shape, integers) = (self.x_shape(), &[DType::I32, DType::I64]);
            let (named, shape) = (("lora_ids", ids), &shape[..shape.len() - 1]);
            checked.ids = Some(take_column(&mut self.validator, named, integers, shape)?);
            self.check_host_ids(ids, count.unwrap_or(0))?;
        }
        Ok(Self { lora: checked, ..self })
    }

    /// Factors as PEFT stores them, as a matrix for each expert.
    fn stacked(&self, gemm: usize, [a, b]: &[View; 2]) -> Result<[View; 2]> {
        let (projection, experts) = ([&self.first, &self.second][gemm], self.experts);
        let (k, n, rank) = (projection.k, projection.n, a.axes[0].len / experts.max(1));
        require!(
            a.has_shape(&[experts * rank, k]) && b.has_shape(&[n, rank * experts]),
            "`{}` and `{}` have shapes {:?} and {:?}, but must be [{experts}, {k}, r] and \
             [{experts}, r, {n}], or [{experts} * r, {k}] and [{n}, r * {experts}] as PEFT stores them",
            NAMES[gemm][0],
            NAMES[gemm][1],
            a.shape(),
            b.shape()
        );
        Ok([unflattened(a, 0, [experts, rank]), unflattened(b, 1, [experts, rank])])
    }

    /// Refuses an id past the bank, on the CPU. That of a token with no expert may be anything.
    fn check_host_ids(&self, ids: &View, adapters: usize) -> Result<()> {
        let check = |line: usize, len: usize| {
            let address = ids.address + ids.dtype.bytes_of(line * ids.axes[0].stride);
            let axes = [Axis { len, ..ids.axes[ids.axes.len() - 1] }].into_iter().collect();
            let line = View { address, axes, ..*ids };
            match host_values::<i64>(&line).find(|&id| id >= adapters as i64) {
                Some(id) => refuse!("`lora_ids` has {id}, but the banks have {adapters} adapters"),
                None => Ok(()),
            }
        };
        match &self.form {
            Form::Ids { .. } => check(0, self.tokens),
            Form::Sorted(Offsets::Host(ends)) => {
                check(0, ends.last().map_or(0, |&end| end as usize))
            }
            Form::Batched { offsets: Offsets::Host(ends), .. } => {
                let sizes =
                    ends.iter().zip([0].iter().chain(ends.iter())).map(|(end, start)| end - start);
                sizes.enumerate().try_for_each(|(expert, size)| check(expert, size as usize))
            }
            Form::Sorted(_) | Form::Batched { .. } => Ok(()),
        }
    }

    /// A bank has so many `adapters`.
    fn take_factor(
        &mut self,
        (name, view): (&'static str, &View),
        adapters: Option<usize>,
        [rows, cols]: [usize; 2],
    ) -> Result<Factor> {
        let shape = |experts| Vec::from_iter(adapters.into_iter().chain([experts, rows, cols]));
        require!(
            view.has_shape(&shape(self.experts)) || view.has_shape(&shape(1)),
            "`{name}` has shape {:?}, but {} `lora_ids` must be {:?}, or {:?} for all experts; \
             A ends in K x r, and B in r x N",
            view.shape(),
            if adapters.is_some() { "with" } else { "without" },
            shape(self.experts),
            shape(1)
        );
        self.validator.take_among(name.into(), view, self.dtype.outputs())?;
        let factor = Factor::of(view);
        let count = factor.shape[0] * factor.shape[1];
        require!(
            count <= MAX_GROUPS,
            "`{name}` has {count} matrices; the limit is {MAX_GROUPS} (2^20)"
        );
        // Strides of 0 can give it more elements than a copy could have addresses.
        let elements = count.saturating_mul(rows * cols);
        require!(elements < 1 << 56, "`{name}` has shape {:?}, which is too large", view.shape());
        Ok(factor)
    }

    /// Those of A and of B that are wanted, for one of the two GEMMs.
    pub(super) fn take_factor_gradients(
        &mut self,
        gemm: usize,
        wanted: [Option<TensorMut<'a>>; 2],
    ) -> Result<[Option<Factor>; 2]> {
        let mut taken = [None; 2];
        for (index, view) in wanted.iter().enumerate() {
            let (Some(view), name) = (view.as_ref().map(|it| &it.0), GRADIENTS[gemm][index]) else {
                continue;
            };
            let Some(Adapter { a, b, .. }) = self.lora.adapters[gemm] else {
                refuse!("`{name}` is wanted, but the layer has no `{}`", NAMES[gemm][index]);
            };
            let ([_, experts, k, rank], n) = (a.shape, b.shape[3]);
            let (flat, is_flat) =
                ([[experts * rank, k], [n, rank * experts]], self.lora.are_flat[gemm]);
            let (stacked, found) = ([a.shape, b.shape][index], view.shape());
            let shape = if is_flat { &flat[index][..] } else { &stacked[1..] };
            require!(view.has_shape(shape), "`{name}` has shape {found:?}, but must be {shape:?}");
            self.validator.take_among(name.into(), view, self.dtype.outputs())?;
            let stacked = is_flat.then(|| unflattened(view, index, [experts, rank]));
            taken[index] = Some(Factor::of(stacked.as_ref().unwrap_or(view)));
        }
        Ok(taken)
    }
}
