//! One product, from Python's arguments to its launch.
#![allow(unsafe_code)]

use groupmm::{DType, Error, Groups, Operand, Options, Plan, Product, Scaling, Tensor, raw};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyList};

use crate::experts::scaling;
use crate::tensors::{Held, Name, Object, Torch, check_group_count, map_each};
use crate::{dry_run, raise, raise_with};

/// `Call` of `groupmm/torch/_call.py`.
#[derive(FromPyObject)]
pub struct Call<'py>(
    /// The form.
    Object<'py>,
    /// The operands: a, b, offs, sizes and bias.
    [Object<'py>; 5],
    /// `out` and `out_dtype`.
    [Object<'py>; 2],
    /// `Settings`.
    [Object<'py>; 7],
);

/// `scale_a`, `scale_b` and `scaling`, which make a call one of `fp8_grouped_mm`.
type Scales<'py> = Option<[Object<'py>; 3]>;

pub fn given<'a, 'py>(object: &'a Object<'py>) -> Option<&'a Object<'py>> {
    (!object.is_none()).then_some(object)
}

fn must_be(name: &str, kind: &str, cause: &PyErr, py: Python<'_>) -> PyErr {
    let message = format!("`{name}` must be {kind}: {}", cause.value(py));
    match cause.is_instance_of::<PyTypeError>(py) {
        true => PyTypeError::new_err(message),
        false => PyValueError::new_err(message),
    }
}

pub fn convert<'py, T: FromPyObjectOwned<'py>>(
    name: &str,
    value: &Object<'py>,
    kind: &str,
) -> PyResult<T> {
    value.extract().map_err(Into::into).map_err(|cause| must_be(name, kind, &cause, value.py()))
}

pub fn number(name: &str, value: &Object<'_>) -> PyResult<f32> {
    if !value.is_instance_of::<PyFloat>() && Torch::get(value.py())?.is_tensor(value)? {
        // Reading it would wait for a GPU, and lose its gradient.
        return Err(PyTypeError::new_err(format!("`{name}` must be a number, not a tensor")));
    }
    convert(name, value, "a number")
}

pub fn options(
    torch: &Torch,
    settings: &[Object<'_>; 7],
    first: Option<&Held<'_>>,
    out: &Object<'_>,
) -> PyResult<Options> {
    let [alpha, accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint] = settings;
    let mut options = Options::default();
    options.alpha = number("alpha", alpha)?;
    options.accumulate = accumulate.is_truthy()?;
    options.keep_tail = keep_tail.is_truthy()?;
    if out.is_none() && (options.accumulate || options.keep_tail) {
        return Err(PyValueError::new_err("`accumulate` and `keep_tail` need `out`"));
    }
    options.batch_invariant = batch_invariant.is_truthy()?;
    options.max_sms = convert("max_sms", max_sms, "a positive integer or None")?;
    options.rows_hint = convert("rows_hint", rows_hint, "a non-negative integer or None")?;
    let could_use_tf32 = first.is_some_and(|first| first.dtype == DType::F32 && !first.is_on_cpu());
    options.allow_tf32 = match given(allow_tf32) {
        Some(allowed) => allowed.is_truthy()?,
        None => could_use_tf32 && torch.allows_tf32(alpha.py())?,
    };
    Ok(options)
}

/// Sizes or offsets.
enum Cuts<'py> {
    Tensor(Held<'py>),
    Integers(Vec<i64>),
}

impl<'py> Cuts<'py> {
    fn read(torch: &Torch, name: &'static str, object: &Object<'py>) -> PyResult<Self> {
        if torch.is_tensor(object)? {
            return torch.tensor(Name(name, None), object).map(Self::Tensor);
        }
        let kind = "a tensor or a sequence of 64-bit integers";
        let len = object.len().map_err(|cause| must_be(name, kind, &cause, object.py()))?;
        check_group_count(name, len)?;
        convert(name, object, kind).map(Self::Integers)
    }

    fn tensor(&self) -> PyResult<Tensor<'_>> {
        match self {
            Self::Tensor(held) => held.input(),
            Self::Integers(integers) => Ok(integers.into()),
        }
    }
}

fn product<'a>(
    form: &str,
    [a, b]: [Operand<Tensor<'a>>; 2],
    groups: Option<Groups<'a>>,
) -> PyResult<groupmm::Result<Product<'a>>> {
    match (form, a, b, groups) {
        ("grouped_mm", a, b, groups) => Ok(Product::grouped_mm(a, b, groups)),
        ("column_sums", x, _, groups) => Ok(Product::column_sums(x, groups)),
        ("list_mm", Operand::List(a), Operand::List(b), _) => Ok(Product::list(a, b)),
        ("list_mm", ..) => {
            Err(PyTypeError::new_err("`mats_a` and `mats_b` must be lists of tensors"))
        }
        (_, Operand::One(x), Operand::One(dy), Some(groups)) => Ok(Product::wgrad(x, dy, groups)),
        (.., Some(_)) => Err(PyTypeError::new_err("`x` and `dy` must be tensors, not lists")),
        (.., None) => Err(PyValueError::new_err("`grouped_wgrad` needs `offs` or `sizes`")),
    }
}

fn fp8_product<'a>(
    [a, b]: [Operand<Tensor<'a>>; 2],
    [scale_a, scale_b]: [Tensor<'a>; 2],
    groups: Option<Groups<'a>>,
    scaling: Scaling,
) -> PyResult<groupmm::Result<Product<'a>>> {
    match (a, groups) {
        (Operand::One(a), Some(groups)) => {
            Ok(Product::fp8((a, scale_a), (b, scale_b), groups, scaling))
        }
        (_, Some(_)) => Err(PyTypeError::new_err("`mat_a` must be a tensor, not a list")),
        (_, None) => Err(PyValueError::new_err("an FP8 product needs `offs` or `sizes`")),
    }
}

/// With no tensor to go by, as for two empty lists, the result is an empty list.
fn allocate<'py>(
    py: Python<'py>,
    shape: &Operand<Vec<usize>>,
    like: Option<&Held<'py>>,
    dtype: Option<DType>,
) -> PyResult<(Object<'py>, Operand<Held<'py>>)> {
    let Some(like) = like else { return Ok((PyList::empty(py).into_any(), Vec::new().into())) };
    let torch = Torch::get(py)?;
    let outputs = map_each(shape, |shape| torch.empty(like, shape, dtype.unwrap_or(like.dtype)))?;
    let result = match &outputs {
        Operand::One(held) => held.object.clone(),
        Operand::List(all) => PyList::new(py, all.iter().map(|held| &held.object))?.into_any(),
    };
    Ok((result, outputs))
}

pub fn output_dtype(
    torch: &Torch,
    out_dtype: &Object<'_>,
    first: Option<&Held<'_>>,
) -> PyResult<Option<DType>> {
    let out_dtype =
        given(out_dtype).map(|dtype| torch.dtype(Name("out_dtype", None), dtype)).transpose()?;
    let Some((asked, input)) = out_dtype.zip(first.map(|first| first.dtype)) else {
        return Ok(out_dtype);
    };
    let rule = match input {
        DType::E4m3 | DType::E4m3Fnuz if [DType::Bf16, DType::F16, DType::F32].contains(&asked) => {
            return Ok(out_dtype);
        }
        DType::E4m3 | DType::E4m3Fnuz => "bf16, f16 or f32".to_owned(),
        _ if [input, DType::F32].contains(&asked) => return Ok(out_dtype),
        _ => format!("f32 or the inputs' {input}"),
    };
    Err(PyTypeError::new_err(format!("`out_dtype` is {asked}, but must be {rule}")))
}

/// The given `out`, or else a new one.
pub fn output<'py>(
    out: &Object<'py>,
    shape: &Operand<Vec<usize>>,
    first: Option<&Held<'py>>,
    out_dtype: Option<DType>,
) -> PyResult<(Object<'py>, Operand<Held<'py>>)> {
    let (out, outputs) = match given(out) {
        Some(out) => (out.clone(), Torch::get(out.py())?.operand("out", out)?),
        None => allocate(out.py(), shape, first, out_dtype)?,
    };
    if let Some((asked, found)) = out_dtype.zip(outputs.as_slice().first().map(|out| out.dtype))
        && asked != found
    {
        let message = format!("`out_dtype` is {asked}, but `out` is {found}");
        return Err(PyTypeError::new_err(message));
    }
    Ok((out, outputs))
}

/// Runs the plan on PyTorch's current stream for the device of `like`.
pub fn launch(mut plan: Plan<'_>, like: &Held<'_>) -> PyResult<()> {
    if dry_run::is_active() {
        return Ok(());
    }
    let py = like.object.py();
    let torch = Torch::get(py)?;
    let (stream, bytes) = (torch.current_stream(like)?, plan.workspace_bytes());
    let scratch = (bytes > 0).then(|| torch.scratch(like, bytes)).transpose()?;
    let address = |scratch: &Object<'_>| scratch.call_method0(intern!(py, "data_ptr"))?.extract();
    let workspace = scratch.as_ref().map_or(Ok(0), address)?;
    // SAFETY: the stream is the device's current one. PyTorch reuses the scratch memory only
    // later on that stream, or keeps it in the pool of a graph that is being captured.
    py.detach(|| unsafe {
        raw::run(&mut plan, std::ptr::with_exposed_provenance_mut(stream), workspace, bytes)
    })
    .map_err(raise)
}

/// What Python calls the factors of a form. The core calls them `a` and `b`.
#[derive(Clone, Copy)]
struct FactorNames([&'static str; 2]);

impl FactorNames {
    fn of(form: &str) -> Self {
        Self(match form {
            "grouped_wgrad" => ["x", "dy"],
            "list_mm" => ["mats_a", "mats_b"],
            _ => ["mat_a", "mat_b"],
        })
    }

    fn raise(self, error: Error) -> PyErr {
        raise_with(error, |message| {
            let names = ["`a", "`b"].into_iter().zip(self.0);
            let ends = names.flat_map(|pair| ["`", "["].map(|end| (pair, end)));
            ends.fold(message, |message, ((core, ours), end)| {
                message.replace(&format!("{core}{end}"), &format!("`{ours}{end}"))
            })
        })
    }
}

/// Plans the call and lends the plan, with one of its tensors, to `finish`. Returns the output too.
fn with_plan<'py, R>(
    Call(form, [a, b, offs, sizes, bias], [out, out_dtype], settings): &Call<'py>,
    scales: &Scales<'py>,
    finish: impl FnOnce(Plan<'_>, Option<&Held<'py>>) -> PyResult<R>,
) -> PyResult<(Object<'py>, R)> {
    let (torch, form) = (Torch::get(form.py())?, form.extract::<&str>()?);
    let names = FactorNames::of(form);
    let raise = |error| names.raise(error);
    let (a, b) = (torch.operand(names.0[0], a)?, torch.operand(names.0[1], b)?);
    let bias = given(bias).map(|bias| torch.operand("bias", bias)).transpose()?;
    let offs = given(offs).map(|offs| Cuts::read(torch, "offs", offs)).transpose()?;
    let sizes = given(sizes).map(|sizes| Cuts::read(torch, "sizes", sizes)).transpose()?;
    let groups = match (&offs, &sizes) {
        (Some(_), Some(_)) => {
            return Err(PyValueError::new_err("pass `offs` or `sizes`, not both"));
        }
        (Some(offs), _) => Some(Groups::offsets(offs.tensor()?)),
        (_, Some(sizes)) => Some(Groups::sizes(sizes.tensor()?)),
        _ => None,
    };
    let first = a.as_slice().first().or(b.as_slice().first());
    let options = options(torch, settings, first, out)?;
    let is_usual = scales.is_some() && out.is_none();
    let out_dtype = output_dtype(torch, out_dtype, first)?.or(is_usual.then_some(DType::Bf16));

    let factors = [map_each(&a, Held::input)?, map_each(&b, Held::input)?];
    let held;
    let product = match scales {
        Some([of_a, of_b, kind]) => {
            let read = |name, scale| torch.tensor(Name(name, None), scale);
            held = [read("scale_a", of_a)?, read("scale_b", of_b)?];
            fp8_product(factors, [held[0].input()?, held[1].input()?], groups, scaling(kind)?)
        }
        None => product(form, factors, groups),
    };
    let mut product = product?.map_err(raise)?;
    if let Some(bias) = &bias {
        product = product.with_bias(map_each(bias, Held::input)?).map_err(raise)?;
    }
    let (out, outputs) = output(out, product.result_shape(), first, out_dtype)?;
    let plan = product.plan(map_each(&outputs, Held::output)?, &options).map_err(raise)?;
    Ok((out, finish(plan, first)?))
}

/// Runs the call on PyTorch's current stream, and returns its output.
#[pyfunction]
#[pyo3(signature = (call, scales=None))]
pub fn multiply<'py>(call: Call<'py>, scales: Scales<'py>) -> PyResult<Object<'py>> {
    with_plan(&call, &scales, |plan, like| like.map_or(Ok(()), |like| launch(plan, like)))
        .map(|(out, ())| out)
}

/// The fields of `groupmm.torch.Explanation`.
type Explanation = (&'static str, String, bool, bool, usize, String);

#[pyfunction]
#[pyo3(signature = (call, scales=None))]
pub fn explain<'py>(call: Call<'py>, scales: Scales<'py>) -> PyResult<Explanation> {
    let describe = |plan: Plan<'_>, _: Option<&Held<'_>>| {
        let choice = plan.explain();
        let report = choice.to_string();
        Ok((
            choice.kernel.name.as_str(),
            choice.reason,
            choice.kernel.is_tuned,
            choice.is_fallback,
            plan.workspace_bytes(),
            report,
        ))
    };
    with_plan(&call, &scales, describe).map(|(_, fields)| fields)
}
