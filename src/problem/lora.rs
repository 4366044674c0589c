//! A shrink and an expand on the same segments, for one output or several.

use super::intake::{Intake, Name, PerGroup, Role};
use super::product::{check_depth, common_dtype, with_cols};
use super::{Adapters, Geometry, Matrix, Placement, Problem, RankDim, Segments, Shape, Table};
use super::{Weights, Work, output, overlap};
use crate::error::require;
use crate::host::{self, TryGrow};
use crate::{Operand, Options, Plan, Result, Tensor, TensorMut};

/// The rows of the intermediate begin on multiples of this many elements, for vector loads.
const ROW_ALIGNMENT: usize = 8;

/// Adds `scale * x * a * b` into `y`, with each row's own adapter. A row that has none is left alone.
///
/// `x` is `[..., K]`. Each slice, such as one of Q, K and V, is a `y` of `[..., N]`, an `a` of
/// `[S, K, R]` and a `b` of `[S, R, N]`, with an R and an N of its own. `x * a` is rounded to the
/// type of `x`. The options' `alpha` scales the sum too, and `accumulate` is taken as set.
pub fn lora<'a>(
    x: Tensor<'a>,
    slices: impl IntoIterator<Item = (TensorMut<'a>, Weights<'a>, Weights<'a>)>,
    segments: &Segments<'a>,
    options: &Options,
) -> Result<Plan<'a>> {
    output::check_options(options)?;
    let slices: Vec<_> = host::try_collect(slices.into_iter().map(Ok))?;
    let mut intake = Intake::default();
    require!(!slices.is_empty(), "`y` has no slices, but needs at least one");
    let name = |name, slice| Name(name, (slices.len() > 1).then_some(slice));
    let (rows, (m, k)) = intake.matrix("x", &x.0)?;
    let mut factors = Vec::new();
    for (_, a, b) in &slices {
        factors.try_push([a.check(&mut intake, "lora_a")?, b.check(&mut intake, "lora_b")?])?;
    }
    let (first, count) = (name("lora_a", 0), factors[0][0].groups);
    let (geometry, adapters) = segments.check(&mut intake, m, ("lora_a", count), RankDim::N)?;
    let shrinking = Adapters { scales: Table::Absent, ..adapters.clone() };
    let expanding = Adapters { rank_dim: RankDim::K, is_grouped: true, ..adapters };

    let inputs = intake.regions.len();
    let (device, input) = intake.device_and_dtype().expect("`x` was taken");
    let (mut shrinks, mut expands) = (Vec::new(), Vec::new());
    intake.role = Role::Output;
    for (slice, ((y, ..), [a, b])) in slices.iter().zip(factors).enumerate() {
        let [y_name, a_name, b_name] = ["y", "lora_a", "lora_b"].map(|kind| name(kind, slice));
        for (name, &PerGroup { groups, .. }) in [(a_name, &a), (b_name, &b)] {
            require!(groups == count, "{name} has {groups} adapters, but {first} has {count}");
        }
        let (d, (_, width)) = intake.matrix(y_name, &y.0)?;
        let (depth, rank) = a.extent.unwrap_or((k, 0));
        let (inner, n) = b.extent.unwrap_or((rank, width));
        check_depth("x", k, a_name, (depth, rank))?;
        check_depth(a_name, rank, b_name, (inner, n))?;
        output::check_shape(y_name, &y.0, &with_cols(&x.0, n)?)?;

        let shaped = |n, k| Geometry { shape: Shape { m, n, k }, ..geometry.clone() };
        let (shrink, expand) = (shaped(rank, k), shaped(n, rank));
        shrinking.check_weights(&intake, &shrink, (a_name, &a.placement))?;
        expanding.check_weights(&intake, &expand, (b_name, &b.placement))?;
        let row_stride = rank.next_multiple_of(ROW_ALIGNMENT);
        let address = intake.reserve(m * row_stride * input.bytes());
        let between = Matrix { address, is_staged: true, row_stride, col_stride: 1 };
        let [rows, between, d] = [rows, between, d].map(Placement::single);
        shrinks.try_push((shrink, [rows, a.placement, between.clone()]))?;
        expands.try_push((expand, [between, b.placement, d]))?;
    }
    let outputs = Operand::List(host::try_collect(slices.iter().map(|(y, ..)| y.0.try_clone()))?);
    let output = common_dtype("y", &outputs)?.expect("there is a slice");
    overlap::check(&intake.regions, inputs, device)?;

    let step = |slices: Vec<_>, output, adapters: Adapters, options: Options| {
        let mut problems = slices.into_iter().map(|(geometry, operands)| Problem {
            adapters: Some(adapters.clone()),
            ..Problem::classify(&intake, inputs, geometry, operands, output, &options)
        });
        let first = problems.next().expect("there is a slice");
        host::collect(problems).map(|later_slices| Work::Product(Problem { later_slices, ..first }))
    };
    let plain = Options { alpha: 1.0, accumulate: false, keep_tail: false, ..options.clone() };
    let adding = Options { accumulate: true, ..options.clone() };
    let works =
        [step(shrinks, input, shrinking, plain)?, step(expands, output, expanding, adding)?];
    Plan::new(works, intake.staging)
}
