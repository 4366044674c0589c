//! Runs the workgroups of one launch.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::memory::View;
use super::{Context, EXEC, Fault, Flow, Instruction, LANES, Lanes, Lds, Wave};

/// Compute units that no launch is using. Each is too large to build per launch.
static IDLE: Mutex<Vec<ComputeUnit>> = Mutex::new(Vec::new());

struct ComputeUnit {
    waves: Vec<Wave>,
    lds: Lds,
}

/// A decoded kernel.
#[derive(Default)]
pub struct Program {
    pub instructions: Vec<Instruction>,
    /// Each instruction's address in the code object.
    pub addresses: Vec<u64>,
    /// Each instruction's text, for reports.
    pub listing: Vec<String>,
    pub launches: AtomicUsize,
}

/// What a kernel expects when a wave starts.
pub struct Entry {
    pub lds_bytes: usize,
    pub packet_sgpr: Option<usize>,
    pub arguments_sgpr: Option<usize>,
    /// The registers of the workgroup's x, y and z.
    pub workgroup_sgprs: [Option<usize>; 3],
}

/// One launch of a kernel over a one-dimensional grid.
pub struct Dispatch<'a> {
    pub program: &'a Program,
    pub entry: &'a Entry,
    pub device: usize,
    pub image_base: u64,
    pub workgroups: u32,
    pub threads: usize,
    /// The HSA dispatch packet, then the kernarg segment.
    pub arguments: &'a [u8],
}

/// A fault and where it happened.
#[derive(Debug, thiserror::Error)]
#[error("workgroup {workgroup}, wave {wave}, `{instruction}` at {address:#x}: {fault}")]
pub struct Report {
    workgroup: u32,
    wave: usize,
    instruction: String,
    address: u64,
    fault: Fault,
}

impl Dispatch<'_> {
    pub const PACKET_BYTES: usize = 64;

    pub fn run(&self) -> Result<(), Report> {
        let idle = IDLE.lock().pop();
        let mut unit = idle.unwrap_or_else(|| ComputeUnit { waves: Vec::new(), lds: Lds::new() });
        let count = self.threads.div_ceil(LANES);
        unit.waves.resize_with(count.max(unit.waves.len()), Wave::new);
        let memory = View::new(self.device, self.arguments);
        let mut context = Context { lds: &mut unit.lds, memory, image_base: self.image_base };

        // Any four launches of a kernel in a row take each workgroup through both orders of its
        // waves, and both orders of the grid.
        let launch = self.program.launches.fetch_add(1, Ordering::Relaxed);
        let result =
            in_order(self.workgroups as usize, launch & 2 != 0).try_for_each(|workgroup| {
                let reversed = (launch + workgroup) & 1 != 0;
                self.run_workgroup(
                    workgroup as u32,
                    &mut unit.waves[..count],
                    reversed,
                    &mut context,
                )
            });
        IDLE.lock().push(unit);
        result
    }

    fn run_workgroup(
        &self,
        workgroup: u32,
        waves: &mut [Wave],
        reversed: bool,
        context: &mut Context,
    ) -> Result<(), Report> {
        for (index, wave) in waves.iter_mut().enumerate() {
            self.start(wave, index, workgroup);
        }
        context.lds.begin_workgroup(self.entry.lds_bytes);
        while waves.iter().any(|wave| wave.resume_at.is_some()) {
            context.lds.begin_phase(waves.len());
            for wave in in_order(waves.len(), reversed) {
                context.lds.begin_turn();
                self.run_to_barrier(&mut waves[wave], context).map_err(|(index, fault)| {
                    let instruction = self.program.listing[index].clone();
                    let address = self.program.addresses[index];
                    Report { workgroup, wave, instruction, address, fault }
                })?;
            }
        }
        Ok(())
    }

    fn start(&self, wave: &mut Wave, index: usize, workgroup: u32) {
        wave.restart();
        let packet = self.arguments.as_ptr() as u64;
        if let Some(sgpr) = self.entry.packet_sgpr {
            wave.set_sgpr_pair(sgpr, packet);
        }
        if let Some(sgpr) = self.entry.arguments_sgpr {
            wave.set_sgpr_pair(sgpr, packet + Self::PACKET_BYTES as u64);
        }
        for (sgpr, coordinate) in self.entry.workgroup_sgprs.into_iter().zip([workgroup, 0, 0]) {
            if let Some(sgpr) = sgpr {
                wave.sgprs[sgpr] = coordinate;
            }
        }
        let first_thread = index * LANES;
        let absent = (first_thread + LANES).saturating_sub(self.threads);
        wave.set_sgpr_pair(EXEC, u64::MAX >> absent);
        wave.vgprs[0] = Lanes::from_fn(|lane| (first_thread + lane) as u32);
    }

    /// A fault comes with the index of its instruction.
    #[inline(never)]
    fn run_to_barrier(&self, wave: &mut Wave, context: &mut Context) -> Result<(), (usize, Fault)> {
        let Some(mut index) = wave.resume_at.take() else { return Ok(()) };
        let Program { instructions, addresses, .. } = self.program;
        while let Some(instruction) = instructions.get(index) {
            index = match instruction(wave, context).map_err(|fault| (index, fault))? {
                Flow::Next => index + 1,
                Flow::Branch(target) => target,
                Flow::Jump(address) => addresses
                    .binary_search(&address.wrapping_sub(self.image_base))
                    .map_err(|_| (index, Fault::LeftKernel))?,
                Flow::Barrier => {
                    wave.resume_at = Some(index + 1);
                    return Ok(());
                }
                Flow::End => return Ok(()),
            };
        }
        Err((index - 1, Fault::LeftKernel))
    }
}

fn in_order(count: usize, reversed: bool) -> impl Iterator<Item = usize> {
    (0..count).map(move |index| if reversed { count - 1 - index } else { index })
}
