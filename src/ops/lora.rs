//! A shrink and an expand on the same segments, for one output or several.

use super::product::{check_k, with_cols};
use super::validator::{Name, PerGroup, Role, Validator, common_dtype};
use super::{Segments, Weights, output};
use crate::error::require;
use crate::host::{self, TryGrow};
use crate::ir::{Adapters, Epilogue, Gemm, Geometry, Shape, Table, Work};
use crate::{Options, Plan, RankDim, Result, Tensor, TensorMut};

/// The rows of the intermediate begin on multiples of this many elements, for vector loads.
const ROW_ALIGNMENT: usize = 8;

/// Adds `scale * x * a * b` into `y`, with each row's own adapter. A row that has none is left alone.
///
/// `x` is `[..., K]`. Each output, such as one of Q, K and V, is a `y` of `[..., N]`, an `a` of
/// `[S, K, R]` and a `b` of `[S, R, N]`, with an R and an N of its own. `x * a` is rounded to the
/// type of `x`. The options' `alpha` scales the sum too, and `accumulate` is taken as set.
pub fn lora<'a>(
    x: Tensor<'a>,
    outputs: impl IntoIterator<Item = (TensorMut<'a>, Weights<'a>, Weights<'a>)>,
    segments: &Segments<'a>,
    options: &Options,
) -> Result<Plan<'a>> {
    output::check_options(options)?;
    let outputs: Vec<_> = host::try_collect(outputs.into_iter().map(Ok))?;
    let mut validator = Validator::default();
    require!(!outputs.is_empty(), "`y` has no outputs, but needs at least one");
    let name = |name, place| Name(name, (outputs.len() > 1).then_some(place));
    let (rows, (m, k)) = validator.matrix("x", &x.0)?;
    let mut weights = Vec::new();
    for (_, a, b) in &outputs {
        weights
            .try_push([a.check(&mut validator, "lora_a")?, b.check(&mut validator, "lora_b")?])?;
    }
    let (first, count) = (name("lora_a", 0), weights[0][0].groups);
    let (geometry, adapters) = segments.check(&mut validator, m, ("lora_a", count), RankDim::N)?;
    let shrinking = Adapters { scales: Table::Absent, ..adapters.clone() };
    let expanding = Adapters { rank_dim: RankDim::K, is_grouped: true, ..adapters };

    let inputs = validator.regions.len();
    let (mut shrinks, mut expands) = (Vec::new(), Vec::new());
    validator.role = Role::Output;
    for (place, ((y, ..), [a, b])) in outputs.iter().zip(weights).enumerate() {
        let [y_name, a_name, b_name] = ["y", "lora_a", "lora_b"].map(|kind| name(kind, place));
        for (name, &PerGroup { groups, .. }) in [(a_name, &a), (b_name, &b)] {
            require!(groups == count, "{name} has {groups} adapters, but {first} has {count}");
        }
        let (d, (_, width)) = validator.matrix(y_name, &y.0)?;
        let (other_k, rank) = a.extent.unwrap_or((k, 0));
        let (inner, n) = b.extent.unwrap_or((rank, width));
        check_k("x", k, a_name, (other_k, rank))?;
        check_k(a_name, rank, b_name, (inner, n))?;
        output::check_shape(y_name, &y.0, &with_cols(&x.0, n)?)?;

        let shaped = |n, k| Geometry { shape: Shape { m, n, k }, ..geometry.clone() };
        let (shrink, expand) = (shaped(rank, k), shaped(n, rank));
        shrinking.check_weights(&validator, &shrink, (a_name, &a.operand))?;
        expanding.check_weights(&validator, &expand, (b_name, &b.operand))?;
        let between = validator.scratch.matrix(m, rank.next_multiple_of(ROW_ALIGNMENT), rows.dtype);
        shrinks.try_push((shrink, [rows.into(), a.operand, between.into()]))?;
        expands.try_push((expand, [between.into(), b.operand, d.into()]))?;
    }
    let ys: Vec<_> = host::try_collect(outputs.iter().map(|(y, ..)| y.0.try_clone()))?;
    common_dtype("y", &ys)?;
    validator.check_overlap(inputs)?;

    let step = |outputs: Vec<_>, adapters: Adapters, epilogue: Epilogue| {
        let mut gemms = outputs.into_iter().map(|(geometry, operands)| {
            let gemm = Gemm::new(geometry, operands, epilogue.clone(), options.hints());
            Gemm {
                adapters: Some(adapters.clone()),
                is_noop: validator.is_noop(inputs, &gemm),
                ..gemm
            }
        });
        let first = gemms.next().expect("there is an output");
        host::collect(gemms).map(|other_outputs| Work::Gemm(Gemm { other_outputs, ..first }))
    };
    let adding = Epilogue { accumulate: true, ..options.epilogue() };
    let works = [step(shrinks, shrinking, Epilogue::default())?, step(expands, expanding, adding)?];
    validator.plan(works, options)
}
