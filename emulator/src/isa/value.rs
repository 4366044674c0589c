//! The types of operands.

use half::f16;

use super::Decoded;
use super::syntax::Constant;

#[derive(PartialEq)]
pub enum Class {
    Unsigned,
    Signed,
    Float,
}

/// A number that lives in the low bits of one register, or in a pair.
pub trait Value: Copy + Send + Sync + 'static {
    const BITS: u32;
    const CLASS: Class;
    const REGISTERS: usize = Self::BITS.div_ceil(32) as usize;

    /// Ignores the bits above the type's width.
    fn from_raw(bits: u64) -> Self;
    /// Extends with zeros.
    fn to_raw(self) -> u64;

    /// The bits that a constant has in an operand of this type.
    fn constant(constant: Constant) -> Decoded<u64> {
        Ok(match (constant, Self::BITS, Self::CLASS) {
            (Constant::Integer(value), ..) => value as u64,
            (Constant::Float(value), 64, _) => value.to_bits(),
            (Constant::Float(value), 32, _) => (value as f32).to_bits().into(),
            (Constant::Float(value), _, Class::Float) => f16::from_f64(value).to_raw(),
            (Constant::Float(_), ..) => return Err("a float in a 16-bit integer operand".into()),
            (Constant::Literal(bits), 64, Class::Float) if bits >> 32 == 0 => bits << 32,
            (Constant::Literal(bits), 64, Class::Signed) => bits as i32 as u64,
            (Constant::Literal(bits), ..) => bits,
        })
    }
}

macro_rules! values {
    ($($type:ty: $class:ident in $raw:ty;)*) => {$(
        impl Value for $type {
            const BITS: u32 = <$raw>::BITS;
            const CLASS: Class = Class::$class;

            #[inline(always)]
            fn from_raw(bits: u64) -> Self {
                Self::from_ne_bytes((bits as $raw).to_ne_bytes())
            }

            #[inline(always)]
            fn to_raw(self) -> u64 {
                <$raw>::from_ne_bytes(self.to_ne_bytes()).into()
            }
        }
    )*};
}

values! {
    u16: Unsigned in u16;
    u32: Unsigned in u32;
    u64: Unsigned in u64;
    i16: Signed in u16;
    i32: Signed in u32;
    i64: Signed in u64;
    f16: Float in u16;
    f32: Float in u32;
    f64: Float in u64;
}

/// As an argument of an opcode's function: what the destination held before.
#[derive(Clone, Copy)]
pub struct Old<T>(pub T);
