//! The registers of one wave.

use std::iter;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

pub const LANES: usize = 64;

// Special scalar registers, numbered as instructions encode them.
pub const VCC: usize = 106;
pub const M0: usize = 124;
pub const EXEC: usize = 126;

/// The number of VGPRs. As many accumulation registers follow them.
pub const VGPRS: usize = 256;
/// A register that no instruction can name, for the interpreter's own use.
pub const SPARE_VGPR: usize = 2 * VGPRS;

/// A NaN in every float format, and an impossible address or size.
const JUNK: u32 = 0xffc5_ffc5;

/// One value for each lane, aligned so that loops over it vectorise well.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Lanes<T>([T; LANES]);

impl<T: Copy> Lanes<T> {
    #[inline(always)]
    pub fn splat(value: T) -> Self {
        Self([value; LANES])
    }

    /// Unlike `array::from_fn`, this is always inlined, without which it would not vectorise.
    #[allow(unsafe_code)]
    #[inline(always)]
    pub fn from_fn(of_lane: impl Fn(usize) -> T) -> Self {
        let mut lanes = MaybeUninit::<Self>::uninit();
        for lane in 0..LANES {
            // SAFETY: `Self` begins with an array of `LANES` values.
            unsafe { lanes.as_mut_ptr().cast::<T>().add(lane).write(of_lane(lane)) };
        }
        // SAFETY: every lane has been written.
        unsafe { lanes.assume_init() }
    }

    #[inline(always)]
    pub fn map<U: Copy>(&self, function: impl Fn(T) -> U) -> Lanes<U> {
        Lanes::from_fn(|lane| function(self[lane]))
    }
}

impl<T> Deref for Lanes<T> {
    type Target = [T; LANES];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for Lanes<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// The lanes whose bit is set, in ascending order.
#[inline]
pub fn active_lanes(mut mask: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(lane)
    })
}

pub struct Wave {
    pub vgprs: Box<[Lanes<u32>]>,
    pub sgprs: [u32; 128],
    pub scc: bool,
    /// The index of the instruction to resume at, or `None` once the wave has ended.
    pub(super) resume_at: Option<usize>,
}

impl Wave {
    pub(super) fn new() -> Self {
        let vgprs = vec![Lanes::splat(JUNK); SPARE_VGPR + 1].into();
        Self { vgprs, sgprs: [JUNK; 128], scc: true, resume_at: None }
    }

    /// As on hardware, the vector registers keep whatever the previous wave left in them.
    pub(super) fn restart(&mut self) {
        self.sgprs.fill(JUNK);
        self.resume_at = Some(0);
    }

    #[inline]
    pub fn sgpr_pair(&self, first: usize) -> u64 {
        u64::from(self.sgprs[first]) | u64::from(self.sgprs[first + 1]) << 32
    }

    #[inline]
    pub fn set_sgpr_pair(&mut self, first: usize, value: u64) {
        self.sgprs[first] = value as u32;
        self.sgprs[first + 1] = (value >> 32) as u32;
    }

    #[inline]
    pub fn exec(&self) -> u64 {
        self.sgpr_pair(EXEC)
    }

    /// Writes the active lanes of a vector register.
    #[inline(always)]
    pub fn set_vgpr(&mut self, index: usize, values: &Lanes<u32>) {
        match self.exec() {
            u64::MAX => self.vgprs[index] = *values,
            exec => blend(&mut self.vgprs[index], values, exec),
        }
    }
}

#[inline(never)]
fn blend(register: &mut Lanes<u32>, values: &Lanes<u32>, mask: u64) {
    for (half, bits) in [(0, mask as u32), (32, (mask >> 32) as u32)] {
        for lane in 0..32 {
            let taken = (bits >> lane & 1).wrapping_neg();
            register[half + lane] = values[half + lane] & taken | register[half + lane] & !taken;
        }
    }
}
