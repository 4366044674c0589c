//! A workgroup's local data share, with byte-exact checks for stale reads and races.
//!
//! A *turn* is one wave's run from one barrier to the next. Turns are numbered as they happen, so
//! comparing a byte's stamp with the first turn of the workgroup, or of the *phase* since the last
//! barrier, tells who touched it. Nothing has to be cleared in between. A phase's first turn is
//! no wave's: it stamps the loads from global memory, which may land at any time in the phase.

use std::hint;

use super::Fault;

/// One byte per stamp keeps the check of a 16-byte access within one vector register.
type Turn = u8;

/// The most that any supported architecture has.
const CAPACITY: usize = 160 << 10;

pub struct Lds {
    bytes: Box<[u8; CAPACITY]>,
    /// The last turn that wrote each byte.
    written: Box<[Turn; CAPACITY]>,
    /// The first turn that read each byte, in the last phase that did.
    read: Box<[Turn; CAPACITY]>,
    size: usize,
    workgroup_start: Turn,
    phase_start: Turn,
    turn: Turn,
}

impl Lds {
    pub(super) fn new() -> Self {
        let zeroed = || vec![0; CAPACITY].try_into().expect("the length is CAPACITY");
        let (bytes, written, read) = (zeroed(), zeroed(), zeroed());
        Self { bytes, written, read, size: 0, workgroup_start: 1, phase_start: 1, turn: 1 }
    }

    pub(super) fn begin_workgroup(&mut self, size: usize) {
        self.size = size.min(CAPACITY);
        self.workgroup_start = self.turn + 1;
    }

    pub(super) fn begin_phase(&mut self, waves: usize) {
        if usize::from(self.turn) + waves + 1 >= usize::from(Turn::MAX) {
            self.renumber();
        }
        self.turn += 1;
        self.phase_start = self.turn;
    }

    pub(super) fn begin_turn(&mut self) {
        self.turn += 1;
    }

    /// Between phases, all that matters of a byte is whether this workgroup has written it.
    fn renumber(&mut self) {
        let start = self.workgroup_start;
        self.written.iter_mut().for_each(|stamp| *stamp = Turn::from(*stamp >= start));
        self.read.fill(0);
        (self.workgroup_start, self.turn) = (1, 1);
    }

    #[inline(always)]
    pub fn read<const N: usize>(&mut self, address: u32) -> Result<[u8; N], Fault> {
        let at = self.bounded(address, N)?;
        let is_unreadable = |stamp| (stamp < self.workgroup_start) | self.is_rival(stamp);
        if any(&self.written[at..at + N], is_unreadable) {
            return Err(self.diagnose_read(at, N));
        }
        let (phase_start, turn) = (self.phase_start, self.turn);
        for stamp in &mut self.read[at..at + N] {
            *stamp = hint::select_unpredictable(*stamp < phase_start, turn, *stamp);
        }
        Ok(self.bytes[at..at + N].try_into().expect("the range has N bytes"))
    }

    #[inline(always)]
    pub fn write<const N: usize>(&mut self, address: u32, bytes: [u8; N]) -> Result<(), Fault> {
        let at = self.bounded(address, N)?;
        for (stamps, other) in [(&self.written, "wrote"), (&self.read, "read")] {
            if any(&stamps[at..at + N], |stamp| self.is_rival(stamp)) {
                return Err(Fault::LdsRace { address: at, other });
            }
        }
        self.written[at..at + N].fill(self.turn);
        self.bytes[at..at + N].copy_from_slice(&bytes);
        Ok(())
    }

    /// For a load from global memory. It races with any access in its phase, even its own wave's.
    #[inline(always)]
    pub fn fill<const N: usize>(&mut self, address: u32, bytes: [u8; N]) -> Result<(), Fault> {
        let at = self.bounded(address, N)?;
        for (stamps, other) in [(&self.written, "wrote"), (&self.read, "read")] {
            if any(&stamps[at..at + N], |stamp| stamp >= self.phase_start) {
                return Err(Fault::LdsRace { address: at, other });
            }
        }
        self.written[at..at + N].fill(self.phase_start);
        self.bytes[at..at + N].copy_from_slice(&bytes);
        Ok(())
    }

    /// Returns the old word. It leaves no stamp, so atomics do not race with each other. One that
    /// races with a plain access shows in the order of waves that has that access first.
    pub fn add(&mut self, address: u32, term: u32) -> Result<u32, Fault> {
        let at = self.bounded(address, 4)?;
        let stamps = [&self.written, &self.read].map(|stamps| stamps[at..at + 4].to_vec());
        let old = u32::from_le_bytes(self.read(address)?);
        self.write(address, old.wrapping_add(term).to_le_bytes())?;
        self.written[at..at + 4].copy_from_slice(&stamps[0]);
        self.read[at..at + 4].copy_from_slice(&stamps[1]);
        Ok(old)
    }

    #[inline(always)]
    fn bounded(&self, address: u32, bytes: usize) -> Result<usize, Fault> {
        let address = address as usize;
        if address + bytes > self.size {
            return Err(Fault::LdsBounds { address, bytes, size: self.size });
        }
        Ok(address)
    }

    /// Whether the stamp is that of another wave in this phase.
    #[inline(always)]
    fn is_rival(&self, stamp: Turn) -> bool {
        stamp.wrapping_sub(self.phase_start) < self.turn - self.phase_start
    }

    #[cold]
    fn diagnose_read(&self, address: usize, bytes: usize) -> Fault {
        match (address..address + bytes).find(|&at| self.written[at] < self.workgroup_start) {
            Some(address) => Fault::LdsUnwritten { address },
            None => Fault::LdsRace { address, other: "wrote" },
        }
    }
}

/// Unlike `Iterator::any` it has no early exit, so it vectorises.
#[inline(always)]
fn any(stamps: &[Turn], test: impl Fn(Turn) -> bool) -> bool {
    stamps.iter().fold(false, |found, &stamp| found | test(stamp))
}
