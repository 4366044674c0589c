//! One-dimensional arguments that may be on the host or the device: offsets, ids, ranks and so on.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::validator::Validator;
use crate::error::require;
use crate::ir::{Axis, Table};
use crate::view::View;
use crate::{DType, Error, Result, host};

pub(crate) trait Entry: Sized {
    const DTYPES: &[DType];

    /// # Safety
    /// The address holds a live, aligned `dtype`, which is one of `DTYPES` or a mask's u8.
    unsafe fn read(address: usize, dtype: DType) -> Self;
}

impl Entry for i64 {
    const DTYPES: &[DType] = &[DType::I32, DType::I64];

    unsafe fn read(address: usize, dtype: DType) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            match dtype {
                DType::U8 => std::ptr::with_exposed_provenance::<u8>(address).read().into(),
                DType::I32 => std::ptr::with_exposed_provenance::<i32>(address).read().into(),
                DType::I64 => std::ptr::with_exposed_provenance::<i64>(address).read(),
                other => unreachable!("no table of integers is {other}"),
            }
        }
    }
}

impl Entry for f32 {
    const DTYPES: &[DType] = &[DType::F32];

    unsafe fn read(address: usize, _: DType) -> Self {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::with_exposed_provenance::<f32>(address).read() }
    }
}

/// The values of a table that `Validator::take_table` has taken, or none unless it is on the host.
pub(super) fn host_values<T: Entry>(view: &View) -> impl ExactSizeIterator<Item = T> {
    let (&View { address, dtype, .. }, Axis { len, stride }) = (view, view.axes[0]);
    // SAFETY: the type and alignment were checked, and a view of the host is of live memory.
    let read = move |index| unsafe { T::read(address + index * stride * dtype.bytes(), dtype) };
    (0..if view.device.is_cpu() { len } else { 0 }).map(read)
}

impl Validator {
    /// As `take_table`, and it copies the values if they are on the host.
    pub fn table<T: Entry>(
        &mut self,
        name: &'static str,
        view: &View,
        beside: &str,
        check_length: impl FnOnce(usize) -> Result<()>,
    ) -> Result<Table<T>> {
        self.take_table::<T>(name, view, beside, check_length)?;
        if view.device.is_cpu() {
            return Ok(Table::Host(Arc::new(host::collect(host_values(view))?)));
        }
        let (address, stride) = (view.address, view.axes[0].stride);
        Ok(Table::Device { address, stride, is_64_bit: view.dtype == DType::I64 })
    }

    /// It is on the host or with `beside`, an operand that has been taken. No value is read.
    pub fn take_table<T: Entry>(
        &mut self,
        name: &'static str,
        view: &View,
        beside: &str,
        check_length: impl FnOnce(usize) -> Result<()>,
    ) -> Result<()> {
        let dtype = view.dtype;
        if !T::DTYPES.contains(&dtype) {
            let wanted = Vec::from_iter(T::DTYPES.iter().map(DType::to_string)).join(" or ");
            return Err(Error::InvalidType(format!("`{name}` is {dtype}, but must be {wanted}")));
        }
        require!(view.axes.len() == 1, "`{name}` has shape {:?}, but must be 1-D", view.shape());
        check_length(view.axes[0].len)?;
        self.record(name.into(), view)?;
        if view.device.is_cpu() {
            return Ok(());
        }
        let device = self.device();
        require!(
            view.device == device,
            "`{name}` is on {}, but must be on the host or with `{beside}` on {device}",
            view.device
        );
        Ok(())
    }
}
