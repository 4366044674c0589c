//! Sizes and offsets. Those on the host are checked here; those on a GPU are clamped there.
#![allow(unsafe_code)]

use super::intake::{Intake, check_group_count};
use crate::error::require;
use crate::view::{Axis, View};
use crate::{DType, Error, Result, Tensor};

/// How a ragged dimension is cut into groups: one dimension of `i32` or `i64`, on the host or on
/// the operands' device. The groups begin at 0 and may end before the dimension does.
#[derive(Debug, Clone)]
pub struct Groups<'a> {
    values: Tensor<'a>,
    pub(super) are_sizes: bool,
}

/// [`Groups`], once checked.
#[derive(Debug, Clone)]
pub(crate) enum Offsets {
    None,
    /// Valid ends.
    Host(Vec<i32>),
    /// Anything at all. The stride counts elements.
    Device {
        address: usize,
        stride: usize,
        is_64_bit: bool,
        are_sizes: bool,
    },
}

/// # Safety
/// The view holds `i32` or `i64` in live host memory, and `index` is within it.
unsafe fn read(view: &View, index: usize) -> i64 {
    let address = view.address + index * view.axes[0].stride * view.dtype.bytes();
    // SAFETY: the caller's promise, and `Intake::record` has checked the alignment.
    unsafe {
        match view.dtype {
            DType::I32 => std::ptr::with_exposed_provenance::<i32>(address).read().into(),
            _ => std::ptr::with_exposed_provenance::<i64>(address).read(),
        }
    }
}

impl<'a> Groups<'a> {
    /// Each group's length.
    pub fn sizes(sizes: impl Into<Tensor<'a>>) -> Self {
        Self { values: sizes.into(), are_sizes: true }
    }

    /// Where each group ends, with no leading zero: PyTorch's `offs`.
    pub fn offsets(ends: impl Into<Tensor<'a>>) -> Self {
        Self { values: ends.into(), are_sizes: false }
    }

    pub(super) fn name(&self) -> &'static str {
        if self.are_sizes { "sizes" } else { "offs" }
    }

    /// Returns the number of groups too. `total` is the length of the ragged dimension of `cut`,
    /// an operand that `intake` has taken.
    pub(super) fn check(
        &self,
        intake: &mut Intake,
        cut: &str,
        total: usize,
    ) -> Result<(usize, Offsets)> {
        let (name, view, are_sizes) = (self.name(), &self.values.0, self.are_sizes);
        if !matches!(view.dtype, DType::I32 | DType::I64) {
            let dtype = view.dtype;
            return Err(Error::InvalidType(format!("`{name}` is {dtype}, but must be i32 or i64")));
        }
        require!(view.axes.len() == 1, "`{name}` has shape {:?}, but must be 1-D", view.shape());
        let Axis { len: groups, stride } = view.axes[0];
        check_group_count(name, groups)?;
        intake.record(name.into(), view)?;

        if !view.device.is_cpu() {
            let (device, _) = intake.device_and_dtype().expect("the operand was taken first");
            require!(
                view.device == device,
                "`{name}` is on {}, but must be on the host or with `{cut}` on {device}",
                view.device
            );
            let is_64_bit = view.dtype == DType::I64;
            return Ok((
                groups,
                Offsets::Device { address: view.address, stride, is_64_bit, are_sizes },
            ));
        }

        let (mut ends, mut start) = (Vec::with_capacity(groups), 0i64);
        for index in 0..groups {
            // SAFETY: the type and place were checked above, and `self` borrows the memory.
            let value = unsafe { read(view, index) };
            let end = if are_sizes { start.saturating_add(value) } else { value };
            require!(value >= 0, "`{name}[{index}]` is {value}, but cannot be negative");
            require!(
                end >= start,
                "`{name}[{index}]` is {value} after {start}, but cannot decrease"
            );
            require!(
                end <= total as i64,
                "`{name}[{index}]` is {value}, which ends group {index} at {end}, past the \
                 {total} that `{cut}` has"
            );
            ends.push(end as i32);
            start = end;
        }
        Ok((groups, Offsets::Host(ends)))
    }
}
