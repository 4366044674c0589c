//! Where a tensor's elements lie, with no claim on them. `Tensor` adds the borrow.

use smallvec::SmallVec;

use crate::error::require;
use crate::{DType, Device, Result, host};

pub(crate) type Axes = SmallVec<[Axis; 3]>;

/// The stride counts elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Axis {
    pub len: usize,
    pub stride: usize,
}

#[derive(Debug, Clone)]
pub(crate) struct View {
    pub device: Device,
    pub address: usize,
    pub dtype: DType,
    pub axes: Axes,
}

/// The strides of a dense, row-major tensor. They saturate, for `View::new` to refuse.
pub(crate) fn dense_strides(shape: &[usize]) -> SmallVec<[usize; 3]> {
    let mut strides = SmallVec::<[usize; 3]>::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    strides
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
        reaches.fold(1, usize::saturating_add).saturating_mul(self.dtype.bytes())
    }

    /// Swaps the last two axes, if there are two.
    pub fn transposed(mut self) -> Self {
        if let [.., rows, cols] = &mut self.axes[..] {
            std::mem::swap(rows, cols);
        }
        self
    }
}
