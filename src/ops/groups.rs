//! Sizes and offsets. Those on the host are checked here; those on a GPU are clamped there.

use std::sync::Arc;

use super::table::host_values;
use super::validator::{Validator, check_group_count};
use crate::error::require;
use crate::host::TryGrow;
use crate::ir::{Axis, Offsets};
use crate::view::View;
use crate::{DType, Result, Tensor};

/// How a ragged dimension is divided into groups: one dimension of `i32` or `i64`, on the host or on
/// the operands' device. The groups begin at 0 and may end before the dimension does.
#[derive(Debug, Clone)]
pub struct Groups<'a> {
    values: Tensor<'a>,
    pub(super) are_sizes: bool,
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

    /// Returns the number of groups too. `total` is the length of the ragged dimension of `ragged`,
    /// an operand that `validator` has taken.
    pub(super) fn check(
        &self,
        validator: &mut Validator,
        ragged: &str,
        total: usize,
    ) -> Result<(usize, Offsets)> {
        let name = self.name();
        check(validator, (name, &self.values.0, self.are_sizes), ragged, |index, value, end| {
            require!(
                end <= total as i64,
                "`{name}[{index}]` is {value}, which ends group {index} at {end}, past the \
                 {total} that `{ragged}` has"
            );
            Ok(())
        })
    }

    /// The same for the sizes of groups that each have room for `capacity` rows of `batched`.
    pub(super) fn check_counts(
        validator: &mut Validator,
        counts: &View,
        batched: &str,
        capacity: usize,
    ) -> Result<(usize, Offsets)> {
        let named = ("counts", counts, true);
        check(validator, named, batched, |index, count, _| {
            require!(
                count <= capacity as i64,
                "`counts[{index}]` is {count}, past the capacity of {capacity} that `{batched}` has"
            );
            Ok(())
        })
    }
}

/// On the host, `check_fit` gets each group's index, its value and its end.
fn check(
    validator: &mut Validator,
    (name, view, are_sizes): (&'static str, &View, bool),
    beside: &str,
    check_fit: impl Fn(usize, i64, i64) -> Result<()>,
) -> Result<(usize, Offsets)> {
    validator.take_table::<i64>(name, view, beside, |groups| check_group_count(name, groups))?;
    let Axis { len: groups, stride } = view.axes[0];
    if !view.device.is_cpu() {
        let (address, is_64_bit) = (view.address, view.dtype == DType::I64);
        return Ok((groups, Offsets::Device { address, stride, is_64_bit, are_sizes }));
    }

    let (mut ends, mut start) = (Vec::new(), 0i64);
    ends.make_room(groups)?;
    for (index, value) in host_values::<i64>(view).enumerate() {
        let end = if are_sizes { start.saturating_add(value) } else { value };
        require!(value >= 0, "`{name}[{index}]` is {value}, but cannot be negative");
        require!(end >= start, "`{name}[{index}]` is {value} after {start}, but cannot decrease");
        check_fit(index, value, end)?;
        ends.push(end as i32);
        start = end;
    }
    Ok((groups, Offsets::Host(Arc::new(ends))))
}
