//! The architectures that groupmm can be built for, in their vendors' numbering. The build script
//! reads this file too.

pub(crate) const OLDEST_NVIDIA: u32 = 80;
pub(crate) const AMD: &[u32] = &[0x90a, 0x942, 0x950];
