//! Where a tensor's elements lie, with no claim on them. `Tensor` adds the borrow.

use crate::device::Device;
use crate::error::{Result, require};
use crate::host;
use crate::ir::{Axes, Axis, DType};

#[derive(Debug, Clone)]
pub(crate) struct View {
    pub device: Device,
    pub address: usize,
    pub dtype: DType,
    pub axes: Axes,
}

impl View {
    /// Ensures that no element's address overflows, which all later arithmetic relies on.
    pub fn new(
        device: Device,
        address: usize,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        require!(
            shape.len() == strides.len(),
            "shape {shape:?} and strides {strides:?} must have the same length"
        );
        // A stride that leads to no element may be anything, so the check below does not bound it.
        let is_empty = shape.contains(&0);
        let axis = |(&len, &stride): (&usize, &usize)| {
            let is_wild = (is_empty || len == 1) && stride > u32::MAX as usize;
            Axis { len, stride: if is_wild { 0 } else { stride } }
        };
        let axes = host::collect(shape.iter().zip(strides).map(axis))?;
        let view = Self { device, address, dtype, axes };
        require!(
            address.saturating_add(view.span_bytes()) <= isize::MAX as usize,
            "shape {shape:?} with strides {strides:?} reaches past the end of the address space"
        );
        Ok(view)
    }

    /// For an entry of a list, whose axes may be on the heap.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self { axes: host::collect(self.axes.iter().copied())?, ..*self })
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.len).collect()
    }

    pub fn has_shape(&self, shape: &[usize]) -> bool {
        self.axes.iter().map(|axis| &axis.len).eq(shape)
    }

    pub fn is_empty(&self) -> bool {
        self.axes.iter().any(|axis| axis.len == 0)
    }

    /// From the first element's first byte to the last one's end.
    pub fn span_bytes(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let reaches = self.axes.iter().map(|axis| (axis.len - 1).saturating_mul(axis.stride));
        self.dtype.bytes_of(reaches.fold(1, usize::saturating_add))
    }

    /// Swaps the last two axes, if there are two.
    pub fn transposed(mut self) -> Self {
        if let [.., rows, cols] = &mut self.axes[..] {
            std::mem::swap(rows, cols);
        }
        self
    }
}
