//! An expert layer's sort, gather and combine as calls of their own, and the checks of a routing that
//! they share with the layer.

use std::marker::PhantomData;

use super::output;
use super::product::check_matrix;
use super::validator::{Role, Validator, check_group_count};
use crate::error::require;
use crate::ir::{Aux, AuxKind, Axis, Matrix, Permutation, Permute, Route, RoutingGradient, Slots};
use crate::ir::{SortTables, Typed, Work};
use crate::view::View;
use crate::{DType, MAX_DIMENSION, Options, Plan, Result, Tensor, TensorMut};

const INTEGERS: &[DType] = &[DType::I32, DType::I64];
const I32: &[DType] = &[DType::I32];

fn check_shape((name, view): (&'static str, &View), shape: &[usize]) -> Result<()> {
    require!(view.has_shape(shape), "`{name}` has shape {:?}, but must be {shape:?}", view.shape());
    Ok(())
}

/// A tensor of one of these types and of that shape, as rows x last dimension.
pub(super) fn take_typed(
    validator: &mut Validator,
    (name, view): (&'static str, &View),
    dtypes: &'static [DType],
    shape: impl AsRef<[usize]>,
) -> Result<Typed> {
    check_shape((name, view), shape.as_ref())?;
    validator.role = Role::Among(dtypes);
    Ok(validator.matrix(name, view)?.0)
}

/// The same, as one column.
pub(super) fn take_column(
    validator: &mut Validator,
    (name, view): (&'static str, &View),
    dtypes: &'static [DType],
    shape: &[usize],
) -> Result<Typed> {
    check_shape((name, view), shape)?;
    let mut column = view.clone();
    column.axes.push(Axis { len: 1, stride: 1 });
    validator.role = Role::Among(dtypes);
    Ok(validator.matrix(name, &column)?.0)
}

/// A 1-D tensor of any length, which it returns too.
fn take_vector(
    validator: &mut Validator,
    (name, view): (&'static str, &View),
    dtypes: &'static [DType],
) -> Result<(Typed, usize)> {
    require!(view.axes.len() == 1, "`{name}` has shape {:?}, but must be 1-D", view.shape());
    let len = view.axes[0].len;
    Ok((take_column(validator, (name, view), dtypes, &[len])?, len))
}

/// A matrix with an entry for each slot, of so many `tokens` if that is known. Returns `top_k` too.
fn take_slots(
    validator: &mut Validator,
    (name, view): (&'static str, &View),
    dtypes: &'static [DType],
    tokens: Option<usize>,
) -> Result<(Typed, usize)> {
    check_matrix(name, view)?;
    let (tokens, top_k) = (tokens.unwrap_or(view.axes[0].len), view.axes[1].len);
    let taken = take_typed(validator, (name, view), dtypes, [tokens, top_k])?;
    require!(
        tokens * top_k <= MAX_DIMENSION,
        "`{name}` has {tokens} x {top_k} slots; the limit is {MAX_DIMENSION} (2^30)"
    );
    Ok((taken, top_k))
}

pub(super) fn take_ids(
    validator: &mut Validator,
    ids: &View,
    tokens: Option<usize>,
) -> Result<(Typed, usize)> {
    take_slots(validator, ("expert_ids", ids), INTEGERS, tokens)
}

pub(super) fn take_expert_map(validator: &mut Validator, map: &View) -> Result<(Typed, usize)> {
    take_vector(validator, ("expert_map", map), INTEGERS)
}

/// Plans one auxiliary kernel, whose outputs came after so many `inputs`.
fn plan<'a>(
    validator: Validator,
    inputs: usize,
    (dtype, kind): (DType, AuxKind),
    options: &Options,
) -> Result<Plan<'a>> {
    output::check_options(options)?;
    require!(
        options.alpha == 1.0 && !options.accumulate && !options.keep_tail,
        "`alpha`, `accumulate` or `keep_tail` is set, but the steps of a routing take none of them"
    );
    validator.check_overlap(inputs)?;
    validator.plan([Work::Aux(Aux { dtype, kind, max_sms: options.max_sms })], options)
}

/// The sort, the gather and the combine of a layer, for code that runs its own steps between them.
///
/// [`Routing::sort`] gives each slot a row, and a `Routing` borrows the tables that it wrote. The row of a
/// slot whose expert is elsewhere lies past the last offset. It is gathered as zeros, and never read.
/// A gather and a combine are each other's gradient, with the same routing weights.
///
/// ```
/// use groupmm::{Device, Options, Routing, Stream, Tensor, TensorMut};
///
/// let (stream, options) = (&mut Stream::new(Device::cpu())?, &Options::default());
/// let (x, ids) = ([1.0f32, 2.0], [1, 0, 0, -1]);
/// let (mut offs, mut row_of_slot, mut rows) = ([0; 2], [0; 4], [9.0f32; 4]);
///
/// let tables = (TensorMut::new(&mut offs, &[2])?, TensorMut::new(&mut row_of_slot, &[2, 2])?);
/// Routing::sort(Tensor::new(&ids, &[2, 2])?, None, tables, None, options)?.run(stream)?;
/// Routing::new(Tensor::from(&offs), Tensor::new(&row_of_slot, &[2, 2])?)?
///     .gather(Tensor::new(&x, &[2, 1])?, TensorMut::new(&mut rows, &[4, 1])?, options)?
///     .run(stream)?;
/// assert_eq!((offs, rows), ([2, 3], [1.0, 2.0, 1.0, 0.0]));
/// # Ok::<(), groupmm::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Routing<'a> {
    validator: Validator,
    permutation: Permutation,
    tensors: PhantomData<Tensor<'a>>,
}

impl<'a> Routing<'a> {
    /// Sorts the slots of `expert_ids` `[T, top_k]` stably by expert, under a map as
    /// [`Moe::with_expert_map`](crate::Moe::with_expert_map) has it. It writes these i32 tables:
    ///
    /// - `offs` `[E]`: where each expert's rows end. Its length says how many experts there are.
    /// - `row_of_slot` `[T, top_k]`.
    /// - `row_experts` `[T * top_k]`, if given: each row's expert, or E past the last offset.
    pub fn sort(
        expert_ids: Tensor<'a>,
        expert_map: Option<Tensor<'a>>,
        (offs, row_of_slot): (TensorMut<'a>, TensorMut<'a>),
        row_experts: Option<TensorMut<'a>>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        let mut validator = Validator::default();
        let (ids, top_k) = take_ids(&mut validator, &expert_ids.0, None)?;
        let expert_map =
            expert_map.map(|map| take_expert_map(&mut validator, &map.0)).transpose()?;
        let (tokens, inputs) = (expert_ids.0.axes[0].len, validator.regions.len());
        let (ends, experts) = take_vector(&mut validator, ("offs", &offs.0), I32)?;
        check_group_count("offs", experts)?;
        let row_of_slot = ("row_of_slot", &row_of_slot.0);
        let row_of_slot = take_typed(&mut validator, row_of_slot, I32, [tokens, top_k])?.matrix;
        let expert_of_row = row_experts
            .map(|to| take_column(&mut validator, ("row_experts", &to.0), I32, &[tokens * top_k]));
        let expert_of_row = expert_of_row.transpose()?.map(|column| column.matrix);

        let slots = Slots { expert_map, ..Slots::new([tokens, top_k, experts], ids) };
        let tables = SortTables { ends: ends.matrix, row_of_slot, expert_of_row };
        let route = Route::new(&mut validator.scratch, slots, Some(tables));
        plan(validator, inputs, (DType::F32, AuxKind::Route(route)), options)
    }

    /// From the tables of [`Routing::sort`]. Other values never lead outside a tensor, but may leave
    /// rows of a gather unwritten.
    pub fn new(offs: Tensor<'a>, row_of_slot: Tensor<'a>) -> Result<Self> {
        let mut validator = Validator::default();
        let (rows, top_k) = take_slots(&mut validator, ("row_of_slot", &row_of_slot.0), I32, None)?;
        let (ends, experts) = take_vector(&mut validator, ("offs", &offs.0), INTEGERS)?;
        let permutation = Permutation {
            tokens: row_of_slot.0.axes[0].len,
            top_k,
            experts,
            row_of_slot: rows.matrix,
            ends,
            weights: None,
            has_tail: true,
            is_per_slot: false,
            token_of_row: None,
        };
        Ok(Self { validator, permutation, tensors: PhantomData })
    }

    /// Gives each slot a weight in place of 1. They are `[T, top_k]`, of any floating-point type.
    pub fn with_expert_weights(mut self, expert_weights: Tensor<'a>) -> Result<Self> {
        self.permutation.weights = Some(self.take_per_slot(("expert_weights", &expert_weights.0))?);
        Ok(self)
    }

    fn take_per_slot(&mut self, named: (&'static str, &View)) -> Result<Typed> {
        let Permutation { tokens, top_k, .. } = self.permutation;
        take_typed(&mut self.validator, named, &DType::FLOATS, [tokens, top_k])
    }

    /// The first matrix of values, which has so many rows. Returns its width too.
    fn take_first(&mut self, named: (&'static str, &View), rows: usize) -> Result<(Typed, usize)> {
        check_matrix(named.0, named.1)?;
        let cols = named.1.axes[1].len;
        Ok((take_typed(&mut self.validator, named, &DType::FLOATS, [rows, cols])?, cols))
    }

    /// Makes each of `rows` `[T * top_k, H]` its token of `tokens` `[T, H]`, times its slot's weight.
    /// They have the tokens' type, or are f32.
    pub fn gather(
        mut self,
        tokens: Tensor<'a>,
        rows: TensorMut<'a>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        let permutation = self.permutation;
        let (tokens, cols) = self.take_first(("tokens", &tokens.0), permutation.tokens)?;
        let (inputs, shape) = (self.validator.regions.len(), [permutation.slots(), cols]);
        let rows =
            take_typed(&mut self.validator, ("rows", &rows.0), tokens.dtype.outputs(), shape)?;
        let kind = AuxKind::Gather(Permute { permutation, cols, tokens, rows });
        plan(self.validator, inputs, (tokens.dtype, kind), options)
    }

    /// Makes each of `tokens` `[T, H]` the weighted sum of its `rows`, in the order of its slots and
    /// in f32. They have the rows' type, or are f32.
    pub fn combine(
        mut self,
        rows: Tensor<'a>,
        tokens: TensorMut<'a>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        let permutation = self.permutation;
        let (rows, cols) = self.take_first(("rows", &rows.0), permutation.slots())?;
        let (inputs, shape) = (self.validator.regions.len(), [permutation.tokens, cols]);
        let tokens =
            take_typed(&mut self.validator, ("tokens", &tokens.0), rows.dtype.outputs(), shape)?;
        let kind = AuxKind::Combine(Permute { permutation, cols, tokens, rows });
        plan(self.validator, inputs, (rows.dtype, kind), options)
    }

    /// Writes the routing weights' gradient: for each slot, the dot product of its token of `tokens`
    /// and its row of `rows`. One of the two is a gather's or a combine's input, and the other
    /// is the gradient of its output. The rows have the tokens' type, or are f32.
    pub fn weights_gradient(
        mut self,
        tokens: Tensor<'a>,
        rows: Tensor<'a>,
        d_expert_weights: TensorMut<'a>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        let permutation = self.permutation;
        let (dy, cols) = self.take_first(("tokens", &tokens.0), permutation.tokens)?;
        let shape = [permutation.slots(), cols];
        let rows = take_typed(&mut self.validator, ("rows", &rows.0), dy.dtype.outputs(), shape)?;
        let inputs = self.validator.regions.len();
        let kind = AuxKind::RoutingGradient(RoutingGradient {
            permutation,
            partials: Matrix::default(),
            partials_per_row: 0,
            cols,
            dy: dy.matrix,
            factors: Some(rows),
            are_bias: false,
            gradient: self.take_per_slot(("d_expert_weights", &d_expert_weights.0))?,
        });
        plan(self.validator, inputs, (dy.dtype, kind), options)
    }
}
