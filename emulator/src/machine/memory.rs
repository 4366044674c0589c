//! The memory that kernels may touch. A device address is the host address of the same byte, except
//! in an [aliased](Region::aliased) region.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::RwLock;

use super::Fault;

/// Unused address space after each mapping, so that an overrun does not land in a neighbour.
const GAP_BYTES: usize = 64 << 10;

static REGIONS: RwLock<BTreeMap<u64, Region>> = RwLock::new(BTreeMap::new());

/// What a region was made for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Allocation { device: usize },
    Image { device: usize, writable: bool },
    Host,
}

/// A range of valid memory, which stays valid while any clone lives.
#[derive(Clone)]
pub struct Region {
    start: u64,
    size: u64,
    kind: Kind,
    /// What turns a device address into the host's.
    host_offset: u64,
    mapping: Option<Arc<MmapRaw>>,
}

impl Region {
    /// Maps zeroed memory, which costs nothing until it is touched, and lets `fill` initialise it.
    pub fn map(size: usize, kind: Kind, fill: impl FnOnce(&mut [u8])) -> io::Result<Self> {
        let mut mapping = MmapOptions::new().len(size + GAP_BYTES).no_reserve_swap().map_anon()?;
        fill(&mut mapping[..size]);
        let mapping = MmapRaw::from(mapping);
        let start = mapping.as_mut_ptr() as u64;
        Ok(Self {
            start,
            size: size as u64,
            kind,
            host_offset: 0,
            mapping: Some(Arc::new(mapping)),
        })
    }

    /// # Safety
    /// The range stays valid for as long as kernels or copies use it.
    pub unsafe fn host(start: u64, size: u64) -> Self {
        Self { start, size, kind: Kind::Host, host_offset: 0, mapping: None }
    }

    /// Memory that kernels see at `start`, and the host at `host_start`.
    ///
    /// # Safety
    /// The host's range stays valid for as long as kernels use it, and no copy uses it.
    pub unsafe fn aliased(start: u64, size: u64, host_start: u64, kind: Kind) -> Self {
        Self { start, size, kind, host_offset: host_start.wrapping_sub(start), mapping: None }
    }

    pub fn part(&self, offset: u64, size: u64, kind: Kind) -> Self {
        assert!(offset + size <= self.size, "a part lies within its region");
        Self { start: self.start + offset, size, kind, mapping: self.mapping.clone(), ..*self }
    }

    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Makes the region accessible, unless it overlaps one that is.
    #[must_use]
    pub fn publish(self) -> bool {
        let mut regions = REGIONS.write();
        let previous = regions.range(..self.start + self.size).next_back();
        let is_free = previous.is_none_or(|(_, other)| other.start + other.size <= self.start);
        if is_free {
            regions.insert(self.start, self);
        }
        is_free
    }

    /// Withdraws the region that begins at `start`, if `accepts` its kind.
    pub fn withdraw(start: u64, accepts: impl Fn(Kind) -> bool) -> Option<Self> {
        let mut regions = REGIONS.write();
        accepts(regions.get(&start)?.kind).then(|| regions.remove(&start))?
    }

    /// The published region that holds all of a range.
    pub fn find(address: u64, bytes: usize) -> Result<Self, Fault> {
        let regions = REGIONS.read();
        let nearest = regions.range(..=address).next_back().map(|(_, region)| region);
        match nearest {
            Some(region) if fits(address, bytes, region.start, region.size) => Ok(region.clone()),
            Some(region) if region.claims(address) => {
                Err(Fault::Overrun { offset: address - region.start, bytes, size: region.size })
            }
            _ => Err(Fault::Unallocated { address, bytes }),
        }
    }

    /// Whether an address at or after the start is in the region, or in the gap behind it.
    fn claims(&self, address: u64) -> bool {
        let gap = if matches!(self.kind, Kind::Allocation { .. }) { GAP_BYTES } else { 0 };
        address - self.start < self.size + gap as u64
    }
}

#[inline(always)]
fn fits(address: u64, bytes: usize, start: u64, size: u64) -> bool {
    address.wrapping_sub(start).saturating_add(bytes as u64) <= size
}

/// A range that has passed the checks.
#[derive(Clone, Copy, Default)]
struct CheckedRange {
    start: u64,
    size: u64,
    host_offset: u64,
    writable: bool,
}

impl CheckedRange {
    #[inline(always)]
    fn allows(&self, address: u64, bytes: usize, writes: bool) -> bool {
        fits(address, bytes, self.start, self.size) && (self.writable || !writes)
    }
}

/// Memory as one launch sees it. It remembers the regions that it has used, so that most accesses
/// cost one comparison and take no lock.
pub struct View<'a> {
    device: usize,
    arguments: &'a [u8],
    current: CheckedRange,
    recent: [Option<(CheckedRange, Region)>; 8],
    misses: usize,
}

impl<'a> View<'a> {
    /// `arguments` is readable besides the published regions.
    pub(super) fn new(device: usize, arguments: &'a [u8]) -> Self {
        Self {
            device,
            arguments,
            current: CheckedRange::default(),
            recent: Default::default(),
            misses: 0,
        }
    }

    #[inline(always)]
    pub fn read<const N: usize>(&mut self, address: u64) -> Result<[u8; N], Fault> {
        let on_host = self.check(address, N, false)?;
        // SAFETY: the range is in the arguments or in a region that `recent` keeps alive.
        Ok(unsafe { (on_host as *const [u8; N]).read() })
    }

    #[inline(always)]
    pub fn write<const N: usize>(&mut self, address: u64, bytes: [u8; N]) -> Result<(), Fault> {
        let on_host = self.check(address, N, true)?;
        // SAFETY: the range is in a writable region that `recent` keeps alive.
        unsafe { (on_host as *mut [u8; N]).write(bytes) };
        Ok(())
    }

    /// Atomically changes a value of 4 or 8 bytes, and returns the old one.
    pub fn update(
        &mut self,
        address: u64,
        bytes: usize,
        change: impl Fn(u64) -> u64,
    ) -> Result<u64, Fault> {
        assert!(matches!(bytes, 4 | 8));
        let on_host = self.check(address, bytes, true)?;
        if !address.is_multiple_of(bytes as u64) {
            return Err(Fault::Misaligned { address, alignment: bytes as u64 });
        }
        let order = Ordering::SeqCst;
        let (Ok(old) | Err(old)) = if bytes == 4 {
            // SAFETY: the value is aligned, and in a writable region that `recent` keeps alive.
            let value = unsafe { AtomicU32::from_ptr(on_host as *mut u32) };
            let old = value.fetch_update(order, order, |old| Some(change(old.into()) as u32));
            old.map(u64::from).map_err(u64::from)
        } else {
            // SAFETY: as above.
            let value = unsafe { AtomicU64::from_ptr(on_host as *mut u64) };
            value.fetch_update(order, order, |old| Some(change(old)))
        };
        Ok(old)
    }

    /// Gives the host's address.
    #[inline(always)]
    fn check(&mut self, address: u64, bytes: usize, writes: bool) -> Result<u64, Fault> {
        if !self.current.allows(address, bytes, writes) {
            self.select_range(address, bytes, writes)?;
        }
        Ok(address.wrapping_add(self.current.host_offset))
    }

    #[cold]
    fn select_range(&mut self, address: u64, bytes: usize, writes: bool) -> Result<(), Fault> {
        let (start, size) = (self.arguments.as_ptr() as u64, self.arguments.len() as u64);
        let recent = self.recent.iter().flatten().map(|(range, _)| *range);
        let mut known =
            recent.chain([CheckedRange { start, size, host_offset: 0, writable: false }]);
        self.current = match known.find(|range| range.allows(address, bytes, false)) {
            Some(range) => range,
            None => self.validate(Region::find(address, bytes)?, address)?,
        };
        if writes && !self.current.writable {
            return Err(Fault::ReadOnly { address });
        }
        Ok(())
    }

    fn validate(&mut self, region: Region, address: u64) -> Result<CheckedRange, Fault> {
        let (owner, writable) = match region.kind {
            Kind::Allocation { device } => (device, true),
            Kind::Image { device, writable } => (device, writable),
            Kind::Host => (self.device, true),
        };
        if owner != self.device {
            return Err(Fault::OtherDevice { address, owner });
        }
        let Region { start, size, host_offset, .. } = region;
        let range = CheckedRange { start, size, host_offset, writable };
        self.misses += 1;
        self.recent[self.misses % self.recent.len()] = Some((range, region));
        Ok(range)
    }
}
