//! PyTorch's tensors, allocator and streams, reached through Python so that one wheel serves
//! every build of PyTorch.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;

use groupmm::{
    BackendKind, DType, Device, Error, MAX_DIMENSION, MAX_GROUPS, Operand, Tensor, TensorMut, raw,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyTuple};
use smallvec::SmallVec;

use crate::dry_run;
use crate::errors::{bad_value, raise, raise_quoting};

pub type Object<'py> = Bound<'py, PyAny>;
pub type Lengths = SmallVec<[usize; 4]>;

const DTYPES: [(&str, DType); 8] = [
    ("bfloat16", DType::Bf16),
    ("float16", DType::F16),
    ("float32", DType::F32),
    ("float8_e4m3fn", DType::E4m3),
    ("float8_e4m3fnuz", DType::E4m3Fnuz),
    ("float8_e8m0fnu", DType::E8m0),
    ("int32", DType::I32),
    ("int64", DType::I64),
];

/// The types in which checkpoints keep bytes.
const BYTES: [&str; 3] = ["uint8", "int8", "float4_e2m1fn_x2"];

/// No storage is as large as this (32 TiB), and most addresses are higher.
const MAX_STORAGE_BYTES: usize = 1 << 45;

pub struct Torch {
    module: Py<PyModule>,
    tensor: Py<PyAny>,
    methods: Methods,
    /// From a GPU's number to the handle of its current stream.
    raw_stream: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, DType)>,
    bytes: Vec<Py<PyAny>>,
    /// PyTorch for ROCm calls its GPUs `cuda` too.
    gpus: BackendKind,
}

/// Those of `Tensor`, unbound: binding one costs as much as calling it.
struct Methods {
    get_device: Py<PyAny>,
    is_neg: Py<PyAny>,
    data_ptr: Py<PyAny>,
    storage_offset: Py<PyAny>,
    stride: Py<PyAny>,
}

/// An operand, or one entry of a list.
#[derive(Clone, Copy)]
pub struct Name(pub &'static str, pub Option<usize>);

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(name, None) => write!(f, "`{name}`"),
            Self(name, Some(index)) => write!(f, "`{name}[{index}]`"),
        }
    }
}

/// A tensor's description, with a reference that keeps its memory alive.
pub struct Held<'py> {
    pub object: Object<'py>,
    pub device: Device,
    /// PyTorch's number for a GPU.
    ordinal: usize,
    pub address: usize,
    pub dtype: DType,
    shape: Lengths,
    strides: Lengths,
}

pub fn dense_strides(shape: &[usize]) -> Lengths {
    let mut strides = SmallVec::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = shape[axis].saturating_mul(strides[axis]);
    }
    strides
}

fn lengths(tuple: &Object<'_>) -> PyResult<Lengths> {
    tuple.cast::<PyTuple>()?.iter_borrowed().map(|length| length.extract()).collect()
}

/// A list may be long, and `collect` would abort the process if the host had no room for it.
pub fn collect_list<T>(entries: impl ExactSizeIterator<Item = PyResult<T>>) -> PyResult<Vec<T>> {
    groupmm::try_collect_with(entries, raise)
}

/// As `Operand::try_map`, but a host with no room for the list gives an error.
pub fn map_each<'a, T, U>(
    operand: &'a Operand<T>,
    convert: impl Fn(&'a T) -> PyResult<U>,
) -> PyResult<Operand<U>> {
    match operand {
        Operand::One(one) => convert(one).map(Operand::One),
        Operand::List(list) => collect_list(list.iter().map(convert)).map(Operand::List),
    }
}

/// What an operand breaks by having a type that no call takes.
fn type_rule(Name(name, _): Name, dtype: &Object<'_>) -> &'static str {
    let is_packed = ["int8", "float4"].iter().any(|kind| dtype.to_string().contains(kind));
    match name {
        "w_in" | "w_out" | "mat_b" if is_packed => {
            "MXFP4 and other packed weights need their scales, in a QuantizedWeights"
        }
        "offs" | "sizes" | "ids" | "ranks" | "counts" | "expert_ids" | "expert_map"
        | "lora_ids" | "row_starts" | "columns" => "must be int32 or int64",
        "scale_in" | "scale_out" | "x_scale" => {
            "must be float32, bfloat16, float16 or float8_e8m0fnu"
        }
        "packed" => "must be uint8, or int32 for int4",
        "zero_points" => "must be int32",
        "global_scales" => "must be float32",
        _ if name.starts_with("scale") => "must be float32",
        _ => "matrices must be bfloat16, float16 or float32, or with scales FP8 E4M3",
    }
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let module = py.import("torch")?;
            let dtypes =
                DTYPES.iter().map(|&(name, dtype)| Ok((module.getattr(name)?.unbind(), dtype)));
            let is_rocm = !module.getattr("version")?.getattr("hip")?.is_none();
            let tensor = module.getattr("Tensor")?;
            let method = |name| tensor.getattr(name).map(Bound::unbind);
            Ok(Self {
                methods: Methods {
                    get_device: method("get_device")?,
                    is_neg: method("is_neg")?,
                    data_ptr: method("data_ptr")?,
                    storage_offset: method("storage_offset")?,
                    stride: method("stride")?,
                },
                raw_stream: py
                    .import("groupmm._pytorch")?
                    .call_method0("raw_stream_getter")?
                    .unbind(),
                tensor: tensor.unbind(),
                dtypes: dtypes.collect::<PyResult<_>>()?,
                bytes: BYTES
                    .iter()
                    .flat_map(|name| module.getattr(name))
                    .map(Bound::unbind)
                    .collect(),
                gpus: if is_rocm { BackendKind::Ck } else { BackendKind::Cutlass },
                module: module.unbind(),
            })
        })
    }

    pub fn is_tensor(&self, object: &Object<'_>) -> PyResult<bool> {
        object.is_instance(self.tensor.bind(object.py()))
    }

    pub fn dtype(&self, name: Name, dtype: &Object<'_>) -> PyResult<DType> {
        let known = self.dtypes.iter().find(|(known, _)| dtype.is(known));
        known.map(|&(_, dtype)| dtype).ok_or_else(|| {
            let rule = format!("{name} is {{}}, but {}", type_rule(name, dtype));
            raise_quoting(Error::InvalidType(rule), dtype)
        })
    }

    pub fn tensor<'py>(&self, name: Name, object: &Object<'py>) -> PyResult<Held<'py>> {
        self.read(name, object, false)
    }

    /// One of a checkpoint's quantised weights, which may be bytes and is never a table.
    pub fn stored<'py>(&self, name: Name, object: &Object<'py>) -> PyResult<Held<'py>> {
        self.read(name, object, true)
    }

    fn dtype_of(&self, name: Name, object: &Object<'_>, is_stored: bool) -> PyResult<DType> {
        let dtype = object.getattr(intern!(object.py(), "dtype"))?;
        if is_stored && self.bytes.iter().any(|bytes| dtype.is(bytes)) {
            return Ok(DType::U8);
        }
        match self.dtype(name, &dtype) {
            Err(_) if is_stored && name.0 == "scales" => {
                let rule = format!("{name} is {{}}, but no format has such scales");
                Err(raise_quoting(Error::InvalidType(rule), dtype))
            }
            known => known,
        }
    }

    fn read<'py>(&self, name: Name, object: &Object<'py>, is_stored: bool) -> PyResult<Held<'py>> {
        let py = object.py();
        if !self.is_tensor(object)? {
            let rule = format!("{name} is a {{}}, but must be a tensor");
            return Err(raise_quoting(Error::InvalidType(rule), object.get_type().name()?));
        }
        if let Some(held) = self.without_memory(name, object, is_stored)? {
            return Ok(held);
        }
        let (methods, itself) = (&self.methods, PyTuple::new(py, [object])?);
        let call = |method: &Py<PyAny>| method.bind(py).call1(&itself);
        let (device, ordinal) = if object.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            let ordinal = call(&methods.get_device)?.extract()?;
            (Device::new(self.gpus, ordinal).map_err(raise)?, ordinal)
        } else if object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            (Device::cpu(), 0)
        } else {
            let device = object.getattr("device")?;
            return Err(bad_value(format!("{name} is on {device}, but must be on cpu or cuda")));
        };
        if call(&methods.is_neg)?.is_truthy()? {
            if matches!(name.0, "out" | "y") {
                return Err(bad_value(format!("{name} is a lazily negated view")));
            }
            return self.read(name, &object.call_method0("resolve_neg")?, is_stored);
        }
        let dtype = self.dtype_of(name, object, is_stored)?;
        let read = || {
            let address: usize = call(&methods.data_ptr)?.extract()?;
            // A view of freed storage, such as FSDP leaves, has only its offset for an address.
            let offset = || call(&methods.storage_offset)?.extract::<usize>();
            let is_freed = address < MAX_STORAGE_BYTES && address == offset()? * dtype.bytes();
            let address = if is_freed { 0 } else { address };
            let shape = lengths(&object.getattr(intern!(py, "shape"))?)?;
            let strides = lengths(&call(&methods.stride)?)?;
            Ok(Held { object: object.clone(), device, ordinal, address, dtype, shape, strides })
        };
        read().map_err(|cause: PyErr| {
            raise_quoting(Error::InvalidType(format!("{name} must be a dense tensor: {{}}")), cause)
        })
    }

    /// In a dry run, a meta or fake tensor passes for one on the CPU.
    fn without_memory<'py>(
        &self,
        name: Name,
        object: &Object<'py>,
        is_stored: bool,
    ) -> PyResult<Option<Held<'py>>> {
        if !dry_run::is_active() {
            return Ok(None);
        }
        let dtype = self.dtype_of(name, object, is_stored)?;
        let Some(address) = dry_run::address(object, dtype)? else { return Ok(None) };
        let shape = lengths(&object.getattr("shape")?)?;
        let (address, strides) = match dry_run::table_entry(name.0, dtype).filter(|_| !is_stored) {
            Some(entry) => (entry, SmallVec::from_elem(0, shape.len())),
            None => (address, lengths(&object.call_method0("stride")?)?),
        };
        let (object, device) = (object.clone(), Device::cpu());
        Ok(Some(Held { object, device, ordinal: 0, address, dtype, shape, strides }))
    }

    /// A tensor, or a list of them.
    pub fn operand<'py>(
        &self,
        name: &'static str,
        object: &Object<'py>,
    ) -> PyResult<Operand<Held<'py>>> {
        let Ok(list) = object.cast::<PyList>() else {
            return self.tensor(Name(name, None), object).map(Operand::One);
        };
        check_group_count(name, list.len())?;
        let entries =
            list.iter().enumerate().map(|(i, entry)| self.tensor(Name(name, Some(i)), &entry));
        collect_list(entries).map(Operand::List)
    }

    /// From PyTorch's allocator, on the device of `like`.
    pub fn empty<'py>(
        &self,
        like: &Held<'py>,
        shape: &[usize],
        dtype: DType,
    ) -> PyResult<Held<'py>> {
        let py = like.object.py();
        check_result(shape)?;
        let keywords = (dtype != like.dtype).then(|| PyDict::new(py));
        if let Some(keywords) = &keywords {
            let (dtype, _) =
                self.dtypes.iter().find(|(_, known)| *known == dtype).expect("it is listed");
            keywords.set_item(intern!(py, "dtype"), dtype)?;
        }
        // PyTorch parses separate lengths faster than a tuple, but a scalar has none.
        let lengths = PyTuple::new(py, shape)?;
        let lengths = if shape.is_empty() { PyTuple::new(py, [lengths])? } else { lengths };
        let object =
            like.object.call_method(intern!(py, "new_empty"), lengths, keywords.as_ref())?;
        // All else is known, and cheaper not to ask.
        let address = match dry_run::address(&object, dtype)? {
            Some(address) => address,
            None => self.methods.data_ptr.bind(py).call1((&object,))?.extract()?,
        };
        Ok(Held {
            object,
            address,
            dtype,
            shape: shape.into(),
            strides: dense_strides(shape),
            ..*like
        })
    }

    /// A dense output for a plan that never runs. It has no memory, and each `index` lies apart.
    pub fn placeholder<'py>(
        like: &Held<'py>,
        index: usize,
        shape: &[usize],
        dtype: DType,
    ) -> Held<'py> {
        let (object, address) = (like.object.clone(), dry_run::FIRST_ADDRESS * (index + 1));
        Held { object, address, dtype, shape: shape.into(), strides: dense_strides(shape), ..*like }
    }

    /// Bytes from PyTorch's allocator, on the device of `like`. Storage costs half of a tensor.
    pub fn workspace<'py>(&self, like: &Held<'py>, bytes: usize) -> PyResult<Object<'py>> {
        let (py, keywords) = (like.object.py(), PyDict::new(like.object.py()));
        keywords.set_item(intern!(py, "device"), like.object.getattr(intern!(py, "device"))?)?;
        self.module.bind(py).call_method(intern!(py, "UntypedStorage"), (bytes,), Some(&keywords))
    }

    /// The handle of the current stream on the device of `tensor`.
    pub fn current_stream(&self, tensor: &Held<'_>) -> PyResult<usize> {
        if tensor.is_on_cpu() {
            return Ok(0);
        }
        self.raw_stream.bind(tensor.object.py()).call1((tensor.ordinal,))?.extract()
    }

    /// What PyTorch's own GEMMs on a GPU do.
    pub fn allows_tf32(&self, py: Python<'_>) -> PyResult<bool> {
        let path = ["backends", "cuda", "matmul", "fp32_precision"];
        let module = self.module.bind(py).clone().into_any();
        path.into_iter().try_fold(module, |object, name| object.getattr(name))?.eq("tf32")
    }
}

/// The core checks this too, but only after the result has been allocated.
fn check_result(shape: &[usize]) -> PyResult<()> {
    if shape.iter().all(|&len| len <= MAX_DIMENSION) {
        return Ok(());
    }
    Err(bad_value(format!(
        "the result would have shape {shape:?}; the limit for a dimension is {MAX_DIMENSION} (2^30)"
    )))
}

/// The core checks this too, but only after every entry has been read.
pub fn check_group_count(name: &str, groups: usize) -> PyResult<()> {
    if groups <= MAX_GROUPS {
        return Ok(());
    }
    Err(bad_value(format!("`{name}` has {groups} groups; the limit is {MAX_GROUPS} (2^20)")))
}

impl Held<'_> {
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Swaps the last two dimensions, if it has two.
    pub fn transpose(&mut self) {
        if let Some(rows) = self.shape.len().checked_sub(2) {
            self.shape.swap(rows, rows + 1);
            self.strides.swap(rows, rows + 1);
        }
    }

    /// From its first byte to the end of its last element.
    pub fn span(&self) -> Range<usize> {
        let reaches = self
            .shape
            .iter()
            .zip(&self.strides)
            .map(|(len, stride)| Some(len.checked_sub(1)? * stride));
        let len = reaches.sum::<Option<usize>>().map_or(0, |reach| reach + 1);
        self.address..self.address + len * self.dtype.bytes()
    }

    pub fn is_on_cpu(&self) -> bool {
        self.device.backend_kind() == BackendKind::Cpu
    }

    pub fn input(&self) -> PyResult<Tensor<'_>> {
        // SAFETY: PyTorch keeps a tensor's elements within its storage, which `object` holds. On a
        // GPU its allocator reuses memory only in stream order, as for any of its own operators.
        // A dry run invents the addresses of matrices, which only a launch would follow.
        unsafe { raw::tensor(self.device, self.address, self.dtype, &self.shape, &self.strides) }
            .map_err(raise)
    }

    pub fn output(&self) -> PyResult<TensorMut<'_>> {
        // SAFETY: as in `input`. The core refuses an output that overlaps the call's other tensors.
        unsafe {
            raw::tensor_mut(self.device, self.address, self.dtype, &self.shape, &self.strides)
        }
        .map_err(raise)
    }
}
