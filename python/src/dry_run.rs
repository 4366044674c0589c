//! Calls on meta and fake tensors, which the core checks and plans but never runs.

use std::cell::RefCell;
use std::collections::HashMap;

use groupmm::DType;
use pyo3::prelude::*;

use crate::tensors::Object;

/// The addresses that stand in for storages without memory, so that overlaps show as on a device.
struct Addresses {
    by_storage: HashMap<usize, usize>,
    next: usize,
}

/// Past any memory that a process has.
pub const FIRST_ADDRESS: usize = 1 << 58;
const ALIGNMENT: usize = 256;

thread_local! {
    static ADDRESSES: RefCell<Option<Addresses>> = const { RefCell::new(None) };
}

pub fn is_active() -> bool {
    ADDRESSES.with_borrow(Option::is_some)
}

/// Calls `function`, whose calls of this module then launch nothing.
#[pyfunction]
pub fn dry_run(function: Object<'_>) -> PyResult<()> {
    let outer =
        ADDRESSES.replace(Some(Addresses { by_storage: HashMap::new(), next: FIRST_ADDRESS }));
    let result = function.call0();
    ADDRESSES.set(outer);
    result.map(drop)
}

/// Where `tensor` pretends to begin, if this is a dry run and it has no memory.
pub fn address(tensor: &Object<'_>, dtype: DType) -> PyResult<Option<usize>> {
    if !is_active() {
        return Ok(None);
    }
    let storage = tensor.call_method0("untyped_storage")?;
    if !storage.getattr("device")?.getattr("type")?.eq("meta")? {
        return Ok(None);
    }
    let key = tensor
        .py()
        .import("groupmm._pytorch")?
        .call_method1("storage_id", (&storage,))?
        .extract()?;
    let bytes: usize = storage.call_method0("nbytes")?.extract()?;
    let offset: usize = tensor.call_method0("storage_offset")?.extract()?;
    Ok(ADDRESSES.with_borrow_mut(|addresses| {
        let Addresses { by_storage, next } = addresses.as_mut()?;
        let first = *by_storage.entry(key).or_insert(*next);
        *next = first.saturating_add(bytes.next_multiple_of(ALIGNMENT)).max(*next);
        Some(first.saturating_add(offset * dtype.bytes()))
    }))
}

/// The core reads a table as it checks it. This is the address of one value that is valid in every
/// place of it, or `None` for what is no table.
pub fn table_entry(name: &str, dtype: DType) -> Option<usize> {
    static NO_ADAPTER: i64 = -1;
    static ZERO: i64 = 0;
    let is_table = name == "scales" || matches!(dtype, DType::I32 | DType::I64);
    let value = if matches!(name, "ids" | "lora_ids") { &NO_ADAPTER } else { &ZERO };
    is_table.then(|| std::ptr::from_ref(value).expose_provenance())
}
