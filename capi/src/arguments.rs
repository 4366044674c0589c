//! Reads the header's structs. It refuses only what Rust's types cannot hold; the core does the rest.

use std::fmt::Display;

use groupmm::{
    BackendKind, DType, Device, Error, Groups, MAX_GROUPS, Operand, Options, Plan, Product, Result,
    Tensor, raw,
};

use crate::sizes::sized;
use crate::types::*;
use crate::{fp8, quantized};

const RUNTIMES: [(groupmm_runtime, BackendKind); 3] = [
    (GROUPMM_CPU, BackendKind::Cpu),
    (GROUPMM_CUDA, BackendKind::Cutlass),
    (GROUPMM_HIP, BackendKind::Ck),
];

/// `raw::tensor` or `raw::tensor_mut`.
pub type Maker<T> = unsafe fn(Device, usize, DType, &[usize], &[usize]) -> Result<T>;

pub fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::InvalidArgument(message.into()))
}

pub fn null(name: impl Display) -> Error {
    Error::InvalidArgument(format!("`{name}` is NULL"))
}

pub fn count(name: impl Display, value: impl Into<i64>) -> Result<usize> {
    let value = value.into();
    usize::try_from(value)
        .or_else(|_| invalid(format!("`{name}` is {value}, but cannot be negative")))
}

/// Reads each entry of a list. `collect` would abort the process for want of memory.
pub fn list<T>(length: usize, entry: impl Fn(usize) -> Result<T>) -> Result<Vec<T>> {
    groupmm::try_collect_with((0..length).map(entry), |error| error)
}

pub fn device_from(groupmm_device { runtime, index }: groupmm_device) -> Result<Device> {
    match RUNTIMES.iter().find(|(known, _)| *known == runtime) {
        Some(&(_, kind)) => Device::new(kind, count("device.index", index)?),
        None => invalid(format!("`device.runtime` is {runtime}, which is no groupmm_runtime")),
    }
}

pub fn device_to(device: Device) -> Result<groupmm_device> {
    let index = device.index() as i32;
    let known = RUNTIMES.iter().find(|(_, kind)| *kind == device.backend_kind());
    known
        .map(|&(runtime, _)| groupmm_device { runtime, index })
        .ok_or_else(|| Error::Unavailable(format!("the C API cannot name {device}")))
}

/// # Safety
/// As for `make`, of the memory that `tensor` describes.
pub unsafe fn tensor<T>(
    name: impl Display,
    tensor: &groupmm_tensor,
    device: Device,
    make: Maker<T>,
) -> Result<T> {
    let rank = tensor.rank;
    if !(1..=GROUPMM_MAX_RANK as i32).contains(&rank) {
        return invalid(format!("`{name}.rank` is {rank}, but must be 1 to {GROUPMM_MAX_RANK}"));
    }
    let dtype = match tensor.dtype {
        GROUPMM_BF16 => DType::Bf16,
        GROUPMM_F16 => DType::F16,
        GROUPMM_F32 => DType::F32,
        GROUPMM_I32 => DType::I32,
        GROUPMM_I64 => DType::I64,
        GROUPMM_E4M3 => DType::E4m3,
        GROUPMM_E4M3_FNUZ => DType::E4m3Fnuz,
        GROUPMM_E8M0 => DType::E8m0,
        GROUPMM_U8 => DType::U8,
        other => {
            let message = format!("`{name}.dtype` is {other}, which is no groupmm_dtype");
            return Err(Error::InvalidType(message));
        }
    };
    let (rank, [mut shape, mut strides]) = (rank as usize, [[0; GROUPMM_MAX_RANK as usize]; 2]);
    for axis in 0..rank {
        shape[axis] = count(format_args!("{name}.shape[{axis}]"), tensor.shape[axis])?;
        strides[axis] = count(format_args!("{name}.strides[{axis}]"), tensor.strides[axis])?;
    }
    // SAFETY: the caller's promise.
    unsafe {
        make(device, tensor.data.expose_provenance(), dtype, &shape[..rank], &strides[..rank])
    }
    .or_else(|error| invalid(format!("`{name}`: {error}")))
}

/// One that may be left as zeros.
///
/// # Safety
/// As for [`tensor`].
pub unsafe fn optional<T>(
    name: &str,
    given: &groupmm_tensor,
    device: Device,
    make: Maker<T>,
) -> Result<Option<T>> {
    // SAFETY: the caller's promise.
    is_set(given).then(|| unsafe { tensor(name, given, device, make) }).transpose()
}

/// # Safety
/// As for [`tensor`], of each of them. A list that is not null has its length.
pub unsafe fn operand<T>(
    name: &str,
    operand: &groupmm_operand,
    device: Device,
    make: Maker<T>,
) -> Result<Operand<T>> {
    let length = count(format_args!("{name}.list_length"), operand.list_length)?;
    if operand.tensor.rank != 0 && length != 0 {
        return invalid(format!("`{name}` has both a tensor and a list"));
    }
    if is_set(&operand.tensor) {
        // SAFETY: the caller's promise.
        return unsafe { tensor(name, &operand.tensor, device, make) }.map(Operand::One);
    }
    if length > MAX_GROUPS {
        return invalid(format!("`{name}` has {length} groups; the limit is {MAX_GROUPS} (2^20)"));
    }
    if length != 0 && operand.list.is_null() {
        return Err(null(format_args!("{name}.list")));
    }
    // SAFETY: the caller's promise, for a list that is not null.
    let entry = |i| unsafe {
        tensor(format_args!("{name}[{i}]"), &operand.list.add(i).read_unaligned(), device, make)
    };
    list(length, entry).map(Operand::List)
}

/// # Safety
/// As for [`tensor`].
unsafe fn groups<'a>(problem: &groupmm_problem, device: Device) -> Result<Option<Groups<'a>>> {
    let device = if problem.groups_on_host != 0 { Device::cpu() } else { device };
    // SAFETY: the caller's promise.
    let read = |name, values| unsafe { tensor(name, values, device, raw::tensor) };
    match (is_set(&problem.sizes), is_set(&problem.offs)) {
        (false, false) => Ok(None),
        (true, false) => Ok(Some(Groups::sizes(read("sizes", &problem.sizes)?))),
        (false, true) => Ok(Some(Groups::offsets(read("offs", &problem.offs)?))),
        (true, true) => invalid("set `offs` or `sizes`, not both"),
    }
}

/// Data without a rank is a mistake to report, not an absent tensor.
pub fn is_set(tensor: &groupmm_tensor) -> bool {
    tensor.rank != 0 || !tensor.data.is_null()
}

pub fn is_absent<T>(operand: &Operand<T>) -> bool {
    operand.as_slice().is_empty()
}

fn one<'a>(name: &str, operand: Operand<Tensor<'a>>) -> Result<Tensor<'a>> {
    match operand {
        Operand::One(tensor) => Ok(tensor),
        Operand::List(_) => invalid(format!("this form needs a tensor in `{name}.tensor`")),
    }
}

fn product<'a>(
    form: groupmm_form,
    [a, b]: [Operand<Tensor<'a>>; 2],
    groups: Option<Groups<'a>>,
) -> Result<Product<'a>> {
    match (form, groups) {
        (GROUPMM_RAGGED_ROWS, Some(groups)) => Product::ragged_rows(one("a", a)?, b, groups),
        (GROUPMM_RAGGED_DEPTH, Some(groups)) => {
            Product::ragged_depth(one("a", a)?, one("b", b)?, groups)
        }
        (GROUPMM_RAGGED_COLUMNS, Some(groups)) => Product::ragged_columns(a, one("b", b)?, groups),
        (GROUPMM_RAGGED_ROWS | GROUPMM_RAGGED_DEPTH | GROUPMM_RAGGED_COLUMNS, None) => {
            invalid("a ragged form needs `offs` or `sizes`")
        }
        (GROUPMM_BATCHED | GROUPMM_LIST, Some(_)) => {
            invalid("only the ragged forms and column sums take `offs` or `sizes`")
        }
        (GROUPMM_BATCHED, None) => Product::batched(a, b),
        (GROUPMM_LIST, None) => match (a, b) {
            (Operand::List(a), Operand::List(b)) => Product::list(a, b),
            _ => invalid("GROUPMM_LIST needs lists in `a.list` and `b.list`"),
        },
        (GROUPMM_COLUMN_SUMS, groups) if is_absent(&b) => Product::column_sums(a, groups),
        (GROUPMM_COLUMN_SUMS, _) => invalid("GROUPMM_COLUMN_SUMS takes no `b`"),
        _ => invalid(format!("`form` is {form}, which is no groupmm_form")),
    }
}

/// # Safety
/// As for [`plan`].
unsafe fn quantized_product<'a>(problem: &groupmm_problem, device: Device) -> Result<Product<'a>> {
    let (a, b) = (("a", &problem.a), ("b", &problem.b));
    // SAFETY: the caller's promise covers each call.
    unsafe {
        let weights = |named| quantized::weights(named, problem.quantized, device);
        let rows = |(name, given)| operand(name, given, device, raw::tensor);
        match (problem.form, groups(problem, device)?) {
            (GROUPMM_RAGGED_ROWS, Some(groups)) => {
                Product::ragged_rows(one("a", rows(a)?)?, weights(b)?, groups)
            }
            (GROUPMM_RAGGED_COLUMNS, Some(groups)) => {
                Product::ragged_columns(weights(a)?, one("b", rows(b)?)?, groups)
            }
            (GROUPMM_BATCHED, None) => Product::batched(rows(a)?, weights(b)?),
            _ => invalid(
                "`quantized` needs ragged rows or ragged columns with `offs` or `sizes`, or a batch without",
            ),
        }
    }
}

/// # Safety
/// As for [`sized`]. Null means the defaults.
pub unsafe fn options(given: *const groupmm_options) -> Result<Options> {
    let mut options = Options::default();
    if given.is_null() {
        return Ok(options);
    }
    // SAFETY: the caller's promise.
    let given = unsafe { sized("options", given) }?;
    let unless_zero = |value| (value != 0).then_some(value);
    options.alpha = given.alpha;
    options.accumulate = given.accumulate != 0;
    options.keep_tail = given.keep_tail != 0;
    options.batch_invariant = given.batch_invariant != 0;
    options.allow_tf32 = given.allow_tf32 != 0;
    options.max_sms = unless_zero(count("max_sms", given.max_sms)?);
    options.rows_hint = unless_zero(count("rows_hint", given.rows_hint)?);
    Ok(options)
}

/// # Safety
/// Each pointer is null or as the header describes it, and the tensors' memory is as
/// [`raw::tensor`] and [`raw::tensor_mut`] ask.
pub unsafe fn plan<'a>(
    problem: *const groupmm_problem,
    settings: *const groupmm_options,
) -> Result<Plan<'a>> {
    // SAFETY: the caller's promise covers each call, and no null pointer is read.
    unsafe {
        let (problem, options) = (sized("problem", problem)?, options(settings)?);
        let device = device_from(problem.device)?;
        let input = |name, given| operand(name, given, device, raw::tensor);
        let operands = || Ok::<_, Error>([input("a", &problem.a)?, input("b", &problem.b)?]);
        let mut product = match (problem.is_scaled(), problem.quantized.is_null()) {
            (true, true) => fp8::product(&problem, device, operands()?, groups(&problem, device)?),
            (false, true) => product(problem.form, operands()?, groups(&problem, device)?),
            (false, false) => quantized_product(&problem, device),
            (true, false) => invalid(
                "`quantized` has its own scales, so set no `scaling`, `scale_a` or `scale_b`",
            ),
        }?;
        let bias = input("bias", &problem.bias)?;
        if !is_absent(&bias) {
            product = product.with_bias(bias)?;
        }
        product.plan(operand("out", &problem.out, device, raw::tensor_mut)?, &options)
    }
}
