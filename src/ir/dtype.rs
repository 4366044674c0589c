//! Element types.

use std::fmt;

use half::{bf16, f16};

use super::{E2m1, E4m3, E4m3Fnuz, E8m0, U4};

/// Evaluates `body` with `T` as the Rust type of `dtype`, which is a [`Number`]. It has no default
/// arm, so a new type cannot be read as another.
macro_rules! with_element {
    ($dtype:expr, |$T:ident| $body:expr) => {
        $crate::ir::with_element!($dtype, $T, $body; Bf16 half::bf16, F16 half::f16, F32 f32,
            E4m3 $crate::ir::E4m3, E4m3Fnuz $crate::ir::E4m3Fnuz, I32 i32, I64 i64, U8 u8,
            E8m0 $crate::ir::E8m0, E2m1 $crate::ir::E2m1, U4 $crate::ir::U4)
    };
    ($dtype:expr, $T:ident, $body:expr; $($variant:ident $element:ty),+) => {
        match $dtype {$(
            $crate::ir::DType::$variant => {
                type $T = $element;
                $body
            }
        )+}
    };
}
pub(crate) use with_element;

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
    /// OCP's FP8 E4M3.
    E4m3,
    /// The FP8 E4M3 of AMD's gfx942.
    E4m3Fnuz,
    /// For sizes and offsets.
    I32,
    /// For sizes and offsets.
    I64,
    /// For plain bytes.
    U8,
    /// A power of two, for scales.
    E8m0,
    /// OCP's FP4. No tensor has it: [`QuantizedWeights`](crate::QuantizedWeights) hold two in a byte.
    E2m1,
    /// An unsigned integer of 4 bits, which is held likewise.
    U4,
}

impl DType {
    pub(crate) const FLOATS: [Self; 3] = [Self::Bf16, Self::F16, Self::F32];
    pub(crate) const FP8: [Self; 2] = [Self::E4m3, Self::E4m3Fnuz];
    pub(crate) const SCALES: [Self; 4] = [Self::F32, Self::Bf16, Self::F16, Self::E8m0];

    pub(crate) const fn bits(self) -> usize {
        match self {
            Self::E2m1 | Self::U4 => 4,
            Self::U8 | Self::E4m3 | Self::E4m3Fnuz | Self::E8m0 => 8,
            Self::Bf16 | Self::F16 => 16,
            Self::F32 | Self::I32 => 32,
            Self::I64 => 64,
        }
    }

    /// Whether a byte holds several.
    pub(crate) const fn is_packed(self) -> bool {
        self.bits() < 8
    }

    /// The size of one element, rounded up.
    pub const fn bytes(self) -> usize {
        self.bytes_of(1)
    }

    /// The size of so many elements side by side. It saturates.
    pub(crate) const fn bytes_of(self, elements: usize) -> usize {
        match self.bits() {
            bits @ ..8 => elements.div_ceil(8 / bits),
            bits => elements.saturating_mul(bits / 8),
        }
    }

    /// The types in which a GEMM of such inputs may be written. The first is the usual one.
    pub(crate) fn outputs(self) -> &'static [Self] {
        match self {
            Self::Bf16 => &[Self::Bf16, Self::F32],
            Self::F16 => &[Self::F16, Self::F32],
            Self::F32 => &[Self::F32],
            Self::E4m3 | Self::E4m3Fnuz => &Self::FLOATS,
            Self::I32 | Self::I64 | Self::U8 | Self::E8m0 | Self::E2m1 | Self::U4 => &[],
        }
    }

    /// The nearest value of this type.
    pub(crate) fn round(self, value: f32) -> f32 {
        with_element!(self, |T| T::downcast(value).upcast())
    }

    /// The largest value of a quantised type, all of which saturate.
    pub(crate) fn largest(self) -> f32 {
        self.round(f32::MAX)
    }

    /// The bytes of `values`, rounded to this type.
    pub(crate) fn encode(self, values: &[f32]) -> Vec<u8> {
        let bytes = with_element!(self, |T| {
            let rounded = Vec::from_iter(values.iter().map(|&value| T::downcast(value)));
            bytemuck::cast_slice::<T, u8>(&rounded).to_vec()
        });
        let join = |pair: &[u8]| pair[0] | pair.get(1).unwrap_or(&0) << 4;
        if self.is_packed() { bytes.chunks(2).map(join).collect() } else { bytes }
    }

    /// The value of the element that `bytes` begins with.
    pub(crate) fn decode(self, bytes: &[u8]) -> f32 {
        with_element!(self, |T| bytemuck::pod_read_unaligned::<T>(&bytes[..size_of::<T>()])
            .upcast())
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::E4m3 => "e4m3",
            Self::E4m3Fnuz => "e4m3fnuz",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::E8m0 => "e8m0",
            Self::E2m1 => "e2m1",
            Self::U4 => "u4",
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

/// An element as an f32, in which all arithmetic is done.
pub(crate) trait Number: Element {
    fn upcast(self) -> f32;
    /// Rounds to nearest even.
    fn downcast(value: f32) -> Self;
}

macro_rules! elements {
    ($($element:ty => $dtype:ident, $upcast:expr, $downcast:expr;)+) => {$(
        impl sealed::Sealed for $element {}
        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }
        impl Number for $element {
            #[inline]
            fn upcast(self) -> f32 {
                $upcast(self)
            }
            #[inline]
            fn downcast(value: f32) -> Self {
                $downcast(value)
            }
        }
    )+};
}
elements! {
    // A shift vectorises; `to_f32` also tests for NaN.
    bf16 => Bf16, |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16), bf16::from_f32;
    f16 => F16, f16::to_f32, f16::from_f32;
    f32 => F32, f32::from, f32::from;
    E4m3 => E4m3, E4m3::to_f32, E4m3::from_f32;
    E4m3Fnuz => E4m3Fnuz, E4m3Fnuz::to_f32, E4m3Fnuz::from_f32;
    E8m0 => E8m0, E8m0::to_f32, E8m0::from_f32;
    E2m1 => E2m1, E2m1::to_f32, E2m1::from_f32;
    U4 => U4, U4::to_f32, U4::from_f32;
    i32 => I32, |x| x as f32, |x: f32| x.round_ties_even() as i32;
    i64 => I64, |x| x as f32, |x: f32| x.round_ties_even() as i64;
    u8 => U8, f32::from, |x: f32| x.round_ties_even() as u8;
}
