//! The 4-bit types. Each of these holds one element, in the low nibble of a byte.

use bytemuck::{Pod, Zeroable};

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct E2m1(pub u8);

impl E2m1 {
    const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

    /// Rounds to nearest even, and saturates. It has no NaN, which becomes 0.
    pub fn from_f32(value: f32) -> Self {
        let is_passed = |&code: &usize| {
            let tie = (Self::MAGNITUDES[code - 1] + Self::MAGNITUDES[code]) / 2.0;
            value.abs() > tie || (value.abs() == tie && code % 2 == 0)
        };
        Self((1..8).filter(is_passed).count() as u8 | u8::from(value.is_sign_negative()) << 3)
    }

    /// Unlike a look-up, this vectorises. From 1 on, a code is the top of an f32 with another bias.
    #[inline]
    pub fn to_f32(self) -> f32 {
        let (code, half) = (u32::from(self.0), 0.5f32.to_bits());
        let size = if code & 7 < 2 { (code & 1) * half } else { ((code & 7) << 22) + half };
        f32::from_bits(size | (code & 8) << 28)
    }
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct U4(pub u8);

impl U4 {
    /// The zero point of a format that stores none.
    pub const USUAL_ZERO: f32 = 8.0;
    /// How many an i32 holds, from its lowest bits up.
    pub const PER_WORD: usize = 8;

    /// Rounds to nearest even, and saturates.
    pub fn from_f32(value: f32) -> Self {
        Self((value.round_ties_even() as u8).min(15))
    }

    pub fn to_f32(self) -> f32 {
        f32::from(self.0 & 15)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e2m1_rounds_to_nearest_and_ties_go_to_even() {
        for code in 0..7 {
            let (low, high) = (E2m1(code).to_f32(), E2m1(code + 1).to_f32());
            let tie = (low + high) / 2.0;
            let rounded = [low, tie.next_down(), tie, tie.next_up()].map(|it| E2m1::from_f32(it).0);
            assert_eq!(rounded, [code, code, code.next_multiple_of(2), code + 1]);
        }
        assert_eq!(E2m1::from_f32(f32::NEG_INFINITY).to_f32(), -6.0);
    }
}
