//! Element types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// For sizes and offsets.
    I32,
    /// For sizes and offsets.
    I64,
    /// For plain bytes.
    U8,
}

impl DType {
    pub(crate) const FLOATS: [Self; 3] = [Self::Bf16, Self::F16, Self::F32];

    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// What a product of this type may be written as.
    pub(crate) fn outputs(self) -> Vec<Self> {
        if self == Self::F32 { vec![self] } else { vec![self, Self::F32] }
    }

    /// The bytes of `values`, rounded to this floating-point type.
    pub(crate) fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::Bf16 => values.iter().flat_map(|&v| bf16::from_f32(v).to_ne_bytes()).collect(),
            Self::F16 => values.iter().flat_map(|&v| f16::from_f32(v).to_ne_bytes()).collect(),
            _ => bytemuck::cast_slice(values).to_vec(),
        }
    }

    /// The value of one element of this floating-point type, which `bytes` begins with.
    pub(crate) fn decode(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Bf16 => bytemuck::pod_read_unaligned::<bf16>(&bytes[..2]).to_f32(),
            Self::F16 => bytemuck::pod_read_unaligned::<f16>(&bytes[..2]).to_f32(),
            _ => bytemuck::pod_read_unaligned(&bytes[..4]),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
        })
    }
}

mod sealed {
    pub trait Sealed: bytemuck::Pod + Send + Sync {}
}

/// A Rust type that tensors can hold.
pub trait Element: sealed::Sealed {
    /// Its run-time name.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($element:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $element {}
        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}
elements!(bf16 => Bf16, f16 => F16, f32 => F32, i32 => I32, i64 => I64, u8 => U8);
