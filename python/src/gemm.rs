//! A `Gemm`, from Python's arguments to its launch.

use groupmm::{Groups, Operand, Plan, Product, Scaling, Tensor};
use pyo3::prelude::*;

use crate::call::{launch, options, output};
use crate::errors::{bad_type, bad_value, raise_as};
use crate::field::{Field, field};
use crate::tensors::{Held, Object, check_group_count, map_each};
use crate::weights::Weights;

pub const SCALINGS: &[(&str, Scaling)] =
    &[("tensor", Scaling::Tensor), ("row", Scaling::Row), ("block", Scaling::Block)];

/// What the core and Python call the operands A and B of a form.
fn operand_names(form: &str) -> &'static [(&'static str, &'static str); 2] {
    match form {
        "grouped_wgrad" => &[("a", "x"), ("b", "dy")],
        "list_mm" => &[("a", "mats_a"), ("b", "mats_b")],
        "column_sums" => &[("x", "dy"), ("b", "b")],
        _ => &[("a", "mat_a"), ("b", "mat_b")],
    }
}

/// Offsets or sizes.
pub enum Table<'py> {
    Tensor(Held<'py>),
    Integers(Vec<i64>),
}

impl<'py> Table<'py> {
    pub fn read(field: &Field<'py>) -> PyResult<Self> {
        if field.is_tensor()? {
            return field.tensor().map(Self::Tensor);
        }
        let kind = "a tensor or a sequence of 64-bit integers";
        let len = field.value.len().map_err(|cause| field.must_be(kind, &cause))?;
        check_group_count(field.name, len)?;
        field.convert(kind).map(Self::Integers)
    }

    pub fn tensor(&self) -> PyResult<Tensor<'_>> {
        match self {
            Self::Tensor(held) => held.input(),
            Self::Integers(integers) => Ok(integers.into()),
        }
    }
}

/// Of the forms that take no quantised weights.
fn product<'a>(
    form: &str,
    [a, b]: [Operand<Tensor<'a>>; 2],
    groups: Option<Groups<'a>>,
) -> PyResult<groupmm::Result<Product<'a>>> {
    match (form, a, b, groups) {
        ("column_sums", x, _, groups) => Ok(Product::column_sums(x, groups)),
        ("list_mm", Operand::List(a), Operand::List(b), _) => Ok(Product::list(a, b)),
        ("list_mm", ..) => Err(bad_type("`mats_a` and `mats_b` must be lists of tensors")),
        (_, Operand::One(x), Operand::One(dy), Some(groups)) => Ok(Product::wgrad(x, dy, groups)),
        (.., Some(_)) => Err(bad_type("`x` and `dy` must be tensors, not lists")),
        (.., None) => Err(bad_value("a weight gradient needs `offs` or `sizes`")),
    }
}

/// Plans the call and lends the plan, with one of its tensors, to `finish`. Returns the output too.
fn with_plan<'py, R>(
    call: &Object<'py>,
    has_scales: bool,
    finish: impl FnOnce(Plan<'_>, Option<&Held<'py>>) -> PyResult<R>,
) -> PyResult<(Object<'py>, R)> {
    let form = field!(call, "form").value;
    let (form, names) = form.extract().map(|form| (form, operand_names(form)))?;
    let raise = |error| raise_as(error, names);
    let a = Weights::read(&Field { name: names[0].1, ..field!(call, "a") })?;
    let b = Weights::read(&Field { name: names[1].1, ..field!(call, "b") })?;
    let bias = field!(call, "bias").given().map(Field::operand).transpose()?;
    let offs = field!(call, "offs").given().map(Table::read).transpose()?;
    let sizes = field!(call, "sizes").given().map(Table::read).transpose()?;
    let groups = match (&offs, &sizes) {
        (Some(_), Some(_)) => return Err(bad_value("pass `offs` or `sizes`, not both")),
        (Some(offs), _) => Some(Groups::offsets(offs.tensor()?)),
        (_, Some(sizes)) => Some(Groups::sizes(sizes.tensor()?)),
        _ => None,
    };
    let first = a.first().or(b.first());
    let options = options(call, first)?;

    let plain = || Ok::<_, PyErr>([a.plain(names[0].1)?, b.plain(names[1].1)?]);
    let scales;
    let product = match (has_scales, groups) {
        (false, groups) if form == "grouped_mm" => {
            Product::grouped_mm(a.input()?, b.input()?, groups)
        }
        (false, groups) => product(form, plain()?, groups)?,
        (true, Some(groups)) => {
            let [Operand::One(a), b] = plain()? else {
                return Err(bad_type("`mat_a` must be a tensor, not a list"));
            };
            scales = (field!(call, "scale_a").tensor()?, field!(call, "scale_b").tensor()?);
            let scaling = field!(call, "scaling").pick(SCALINGS)?;
            Product::fp8((a, scales.0.input()?), (b, scales.1.input()?), groups, scaling)
        }
        (true, None) => return Err(bad_value("an FP8 GEMM needs `offs` or `sizes`")),
    };
    let mut product = product.map_err(raise)?;
    if let Some(bias) = &bias {
        product = product.with_bias(map_each(bias, Held::input)?).map_err(raise)?;
    }
    let (out, outputs) = output(call, product.result_shape(), first)?;
    let plan = product.plan(map_each(&outputs, Held::output)?, &options).map_err(raise)?;
    Ok((out, finish(plan, first)?))
}

/// Runs the call on PyTorch's current stream, and returns its output.
#[pyfunction]
#[pyo3(signature = (call, has_scales=false))]
pub fn multiply<'py>(call: &Object<'py>, has_scales: bool) -> PyResult<Object<'py>> {
    with_plan(call, has_scales, |plan, like| like.map_or(Ok(()), |like| launch(plan, like)))
        .map(|(out, ())| out)
}

/// The fields of `groupmm.torch.Explanation`.
pub type Explanation = (&'static str, String, bool, bool, usize, String);

/// The kernel is that of the plan's first GEMM. The rest covers all of its steps.
pub fn describe(plan: &Plan<'_>) -> Explanation {
    let (choice, steps) = (plan.explain(), plan.explain_steps());
    (
        choice.kernel.name.as_str(),
        choice.reason,
        choice.kernel.is_tuned,
        steps.iter().any(|step| step.is_fallback),
        plan.workspace_bytes(),
        Vec::from_iter(steps.iter().map(ToString::to_string)).join("\n"),
    )
}

#[pyfunction]
pub fn explain(call: &Object<'_>, has_scales: bool) -> PyResult<Explanation> {
    with_plan(call, has_scales, |plan, _| Ok(describe(&plan))).map(|(_, fields)| fields)
}
