//! The work that adapters add to an expert layer.

use super::{DType, Epilogue, Gemm, Geometry, Matrix, Operand, Routing, Shape, Typed};

/// A second product of ragged rows, which joins a GEMM's accumulators as `k` more of K.
#[derive(Debug, Clone)]
pub(crate) struct ExtraK {
    pub k: usize,
    pub a: Operand,
    pub b: Operand,
}

impl Gemm {
    /// It classifies the operands.
    #[must_use]
    pub fn with_extra(self, mut extra: Option<Box<ExtraK>>) -> Self {
        let Shape { m, n, .. } = self.geometry.shape;
        if let Some(ExtraK { k, a, b }) = extra.as_deref_mut() {
            a.classify(0, |_| (m, *k));
            b.classify(0, |_| (*k, n));
        }
        Self { extra, ..self }
    }

    /// Itself without its extra K, and then a GEMM that adds that. An activation cannot be so divided.
    pub fn apart(&self) -> Option<[Self; 2]> {
        let extra = self.extra.clone().filter(|_| self.epilogue.activation.is_none())?;
        let shape = Shape { k: extra.k, ..self.geometry.shape };
        let geometry = Geometry { shape, ..self.geometry.clone() };
        let epilogue = Epilogue { bias: None, accumulate: true, ..self.epilogue };
        let adding = Self::new(geometry, [extra.a, extra.b, self.d.clone()], epilogue, self.hints);
        Some([Self { extra: None, ..self.clone() }, adding])
    }
}

/// Matrices along two more dimensions: adapters, and then experts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Bank {
    pub first: Matrix,
    pub dtype: DType,
    pub outer_strides: [usize; 2],
}

impl Bank {
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { first: self.first.transposed(), ..self }
    }

    pub fn get(&self, adapter: usize, expert: usize) -> Typed {
        let elements = adapter * self.outer_strides[0] + expert * self.outer_strides[1];
        let address = self.first.address + self.dtype.bytes_of(elements);
        Matrix { address, ..self.first }.typed(self.dtype)
    }
}

/// Copies a bank. If the two sides' types differ, each is f32 or the tokens' type, and one side is
/// row-major. Otherwise they may have any type and strides, and a null `from` stands for zeros.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Convert {
    pub shape: [usize; 4],
    pub from: Bank,
    pub to: Bank,
}

impl Convert {
    pub fn zeros(shape: [usize; 4], to: Bank) -> Self {
        Self { shape, from: Bank { first: Matrix::default(), outer_strides: [0; 2], ..to }, to }
    }
}

/// Finds each row's factors in a bank of adapters.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AdapterIds {
    pub routing: Routing,
    /// A column of integers with each token's adapter, which may hold anything.
    pub ids: Typed,
    pub adapters: usize,
    /// Where in the workspace it leaves an i32 for each slot. That is negative past the last
    /// expert's rows, and for a token that has no adapter.
    pub adapter_of_row: usize,
    /// The same, for `adapter * experts + expert`.
    pub matrix_of_row: usize,
}
