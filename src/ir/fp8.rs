//! The 8-bit floating-point formats. shim-common converts them in the same way.

use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy)]
struct Encoding {
    is_fnuz: bool,
    exponent_bias: i32,
    largest: f32,
    nan: u8,
}

const OCP: Encoding = Encoding { is_fnuz: false, exponent_bias: 7, largest: 448.0, nan: 0x7f };
const FNUZ: Encoding = Encoding { is_fnuz: true, exponent_bias: 8, largest: 240.0, nan: 0x80 };

impl Encoding {
    /// Its subnormals are the multiples of this below 8 of them.
    #[inline]
    fn quantum(self) -> f32 {
        1.0 / (1 << (self.exponent_bias + 2)) as f32
    }

    fn encode(self, value: f32) -> u8 {
        if value.is_nan() {
            return self.nan;
        }
        let size = value.abs().min(self.largest) / self.quantum();
        let halvings = (size as u32 / 8).checked_ilog2().unwrap_or(0);
        let code = (8 * halvings) as u8 + (size / (1 << halvings) as f32).round_ties_even() as u8;
        let has_sign = value.is_sign_negative() && !(self.is_fnuz && code == 0);
        code | u8::from(has_sign) << 7
    }

    #[inline]
    fn decode(self, bits: u8) -> f32 {
        let code = u32::from(bits & 0x7f);
        let quanta = if code < 8 { code } else { (8 + code % 8) << (code / 8 - 1) };
        match if self.is_fnuz { bits } else { bits & 0x7f } {
            nan if nan == self.nan => f32::NAN,
            _ if bits < 0x80 => quanta as f32 * self.quantum(),
            _ => quanta as f32 * -self.quantum(),
        }
    }
}

macro_rules! element {
    ($(#[$doc:meta])* $name:ident, $encoding:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(
            /// Its bits.
            pub u8,
        );

        impl $name {
            /// Rounds to nearest even. What is too large becomes the largest value of its sign.
            pub fn from_f32(value: f32) -> Self {
                Self($encoding.encode(value))
            }

            /// It is exact.
            #[inline]
            pub fn to_f32(self) -> f32 {
                $encoding.decode(self.0)
            }
        }
    };
}
element! {
    /// OCP's E4M3, up to 448: PyTorch's `float8_e4m3fn`.
    E4m3, OCP
}
element! {
    /// The E4M3 of AMD's gfx942, up to 240 and with no -0: PyTorch's `float8_e4m3fnuz`.
    E4m3Fnuz, FNUZ
}

/// A scale that is a power of two, from 2^-127 to 2^127, or NaN: PyTorch's `float8_e8m0fnu`.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(transparent)]
pub struct E8m0(
    /// Its bits: 127 more than its exponent, or 255 for NaN.
    pub u8,
);

impl E8m0 {
    /// The nearest to the value's magnitude. A tie goes to the larger.
    pub fn from_f32(value: f32) -> Self {
        Self(match value.abs() {
            size if size.is_nan() => u8::MAX,
            size if size < 0.75 * f32::MIN_POSITIVE => 0,
            size => ((size.to_bits() + (1 << 22)) >> 23).min(254) as u8,
        })
    }

    /// It is exact.
    pub fn to_f32(self) -> f32 {
        match self.0 {
            0 => f32::MIN_POSITIVE / 2.0,
            u8::MAX => f32::NAN,
            exponent => f32::from_bits(u32::from(exponent) << 23),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_e8m0_is_its_power_of_two() {
        for code in 0..u8::MAX {
            let value = E8m0(code).to_f32();
            assert_eq!(f64::from(value), 2f64.powi(i32::from(code) - 127));
            assert_eq!([0.8, 1.0, 1.4].map(|by| E8m0::from_f32(by * value).0), [code; 3]);
        }
        assert!(E8m0::from_f32(f32::NAN).to_f32().is_nan());
    }

    #[test]
    fn the_formats_differ_where_they_should() {
        assert_eq!([0x01, 0x38, 0x7e, 0xfe].map(|b| OCP.decode(b)), [0.001953125, 1., 448., -448.]);
        assert_eq!([0x01, 0x38, 0x7f].map(|b| FNUZ.decode(b)), [0.0009765625, 0.5, 240.0]);
        assert!([OCP.decode(0x7f), OCP.decode(0xff), FNUZ.decode(0x80)].iter().all(|v| v.is_nan()));
        assert_eq!([OCP, FNUZ].map(|format| format.encode(-1e-9)), [0x80, 0]);
        assert_eq!([OCP, FNUZ].map(|format| format.encode(f32::INFINITY)), [0x7e, 0x7f]);
    }

    #[test]
    fn rounding_is_to_nearest_and_ties_go_to_even() {
        for format in [OCP, FNUZ] {
            for code in 0..format.encode(format.largest) {
                let (low, high) = (format.decode(code), format.decode(code + 1));
                let tie = (low + high) / 2.0;
                let rounded = [low, tie.next_down(), tie, tie.next_up()].map(|v| format.encode(v));
                assert_eq!(rounded, [code, code, code.next_multiple_of(2), code + 1]);
            }
        }
    }
}
