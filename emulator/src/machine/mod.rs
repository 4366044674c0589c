//! The state that instructions act on, and the loop that runs a grid of workgroups over it.
//!
//! Workgroups run one after another. Within one, each wave runs alone up to its next barrier.

mod dispatch;
mod lds;
pub mod memory;
mod wave;

pub use dispatch::{Dispatch, Entry, Program};
pub use lds::Lds;
pub use wave::{EXEC, LANES, Lanes, M0, SPARE_VGPR, VCC, VGPRS, Wave, active_lanes};

/// A decoded instruction, with its operands and modifiers bound.
pub type Instruction = Box<dyn Fn(&mut Wave, &mut Context) -> Result<Flow, Fault> + Send + Sync>;

/// What a wave can reach besides its registers.
pub struct Context<'a> {
    pub lds: &'a mut Lds,
    pub memory: memory::View<'a>,
    /// Where the code object is loaded.
    pub image_base: u64,
}

/// Where a wave goes after an instruction.
pub enum Flow {
    Next,
    /// To the instruction with this index.
    Branch(usize),
    /// To this address in the loaded image.
    Jump(u64),
    Barrier,
    End,
}

/// Why a kernel was stopped.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("access of {bytes} bytes at {address:#x} is outside every allocation")]
    Unallocated { address: u64, bytes: usize },
    #[error("access of {bytes} bytes at offset {offset} overruns an allocation of {size} bytes")]
    Overrun { offset: u64, bytes: usize, size: u64 },
    #[error("access at {address:#x} is in the memory of device {owner}")]
    OtherDevice { address: u64, owner: usize },
    #[error("write to read-only memory at {address:#x}")]
    ReadOnly { address: u64 },
    #[error("address {address:#x} is not a multiple of {alignment}")]
    Misaligned { address: u64, alignment: u64 },
    #[error("buffer access at offset {offset} straddles num_records = {records}")]
    StraddlesBuffer { offset: u32, records: u32 },
    #[error("LDS access of {bytes} bytes at {address} is out of bounds ({size} bytes)")]
    LdsBounds { address: usize, bytes: usize, size: usize },
    #[error("read of unwritten LDS at {address}")]
    LdsUnwritten { address: usize },
    #[error("LDS race at {address}: another wave {other} it since the last barrier")]
    LdsRace { address: usize, other: &'static str },
    #[error("control left the kernel's code")]
    LeftKernel,
    #[error("{0}")]
    Other(&'static str),
}
