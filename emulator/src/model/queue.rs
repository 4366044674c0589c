//! A thread for each of HSA's queues, which serves its AQL packets one after another.
//!
//! The layouts are those of hsa.h, hsa_ext_amd.h and amd_hsa_signal.h.

use std::sync::Arc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU16, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, UNIX_EPOCH};
use std::{panic, slice};

use super::{DEVICE, abort, loader, on_host, set_event};
use crate::code::Unusable;
use crate::machine::Dispatch;

const AQL_QUEUE: u32 = 2;
// The types of packet, and the formats of the vendor's own.
const VENDOR: u8 = 0;
const INVALID: u8 = 1;
const KERNEL_DISPATCH: u8 = 2;
const BARRIER_AND: u8 = 3;
const PM4_COMMANDS: u8 = 1;
const BARRIER_VALUE: u8 = 2;

const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

/// `hsakmt_model_queue_info`, whose addresses are the GPU's.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct QueueInfo {
    ring: u64,
    write_index: u64,
    read_index: u64,
    doorbell: u64,
    ring_bytes: u32,
    kind: u32,
}

/// The start of `amd_signal_t`.
#[repr(C)]
struct Signal {
    kind: i64,
    value: AtomicI64,
    mailbox: u64,
    event: u32,
    reserved: u32,
    /// When its packet started and ended.
    times: [AtomicU64; 2],
}

#[derive(Clone, Copy)]
struct Packet([u8; Dispatch::PACKET_BYTES]);

impl Packet {
    /// The number in `BYTES` bytes from an offset on.
    fn field<const BYTES: usize>(&self, offset: usize) -> u64 {
        let mut bytes = [0; 8];
        bytes[..BYTES].copy_from_slice(&self.0[offset..][..BYTES]);
        u64::from_le_bytes(bytes)
    }

    fn signal(&self, offset: usize) -> Option<&Signal> {
        let address = self.field::<8>(offset);
        // SAFETY: a packet's signals live until it has completed.
        (address != 0).then(|| unsafe { &*on_host(address) })
    }
}

pub struct Queue {
    is_stopping: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Queue {
    /// # Safety
    /// The queue's memory stays mapped until [`Self::stop`].
    pub unsafe fn start(info: QueueInfo) -> Self {
        if info.kind != AQL_QUEUE {
            abort("there is no DMA engine; set HSA_ENABLE_SDMA=0");
        }
        let is_stopping = Arc::new(AtomicBool::new(false));
        let mut server = Server { info, is_stopping: is_stopping.clone(), last_event: 0 };
        // Without its thread, the program would wait for ever.
        let serve = move || panic::catch_unwind(move || while server.serve_next().is_some() {});
        let thread = thread::spawn(|| serve().unwrap_or_else(|_| abort("a queue has panicked")));
        Self { is_stopping, thread }
    }

    pub fn stop(self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.thread.join().expect("a panic ends the process");
    }
}

struct Server {
    info: QueueInfo,
    is_stopping: Arc<AtomicBool>,
    last_event: u32,
}

impl Server {
    /// It gives nothing once the queue is stopped.
    fn serve_next(&mut self) -> Option<()> {
        let QueueInfo { ring, read_index, ring_bytes, .. } = self.info;
        // SAFETY: the index is aligned and mapped, and only atomic operations reach it.
        let read_index = unsafe { AtomicU64::from_ptr(on_host(read_index)) };
        let offset = read_index.load(Ordering::Relaxed) * Dispatch::PACKET_BYTES as u64;
        let slot = on_host::<Packet>(ring + offset % u64::from(ring_bytes));
        // SAFETY: so is the header, with which a packet begins.
        let header = unsafe { AtomicU16::from_ptr(slot.cast()) };
        self.wait_until(|| header.load(Ordering::Acquire) as u8 != INVALID)?;
        // SAFETY: a packet is ours from when its header is valid until the index has passed it.
        let packet = unsafe { slot.read() };

        let started = now();
        let [kind, _, format, ..] = packet.0;
        let value = |signal: &Signal| signal.value.load(Ordering::Acquire);
        match (kind, format) {
            (KERNEL_DISPATCH, _) => dispatch(&packet).unwrap_or_else(|cause| abort(cause)),
            (BARRIER_AND, _) => {
                for signal in (1..=5).filter_map(|word| packet.signal(8 * word)) {
                    self.wait_until(|| value(signal) == 0)?;
                }
            }
            (VENDOR, BARRIER_VALUE) => {
                let [wanted, mask] = [16, 24].map(|offset| packet.field::<8>(offset) as i64);
                let holds = [i64::eq, i64::ne, i64::lt, i64::ge][packet.field::<4>(32) as usize];
                if let Some(signal) = packet.signal(8) {
                    self.wait_until(|| holds(&(value(signal) & mask), &wanted))?;
                }
            }
            // ROCr sends these to invalidate caches, and the interpreter has none.
            (VENDOR, PM4_COMMANDS) => {}
            _ => abort(format_args!("unknown AQL packet of type {kind} and format {format}")),
        }

        header.store(INVALID.into(), Ordering::Release);
        read_index.fetch_add(1, Ordering::Release);
        if let Some(completion) = packet.signal(56) {
            self.last_event = completion.event;
            completion.times[0].store(started, Ordering::Relaxed);
            completion.times[1].store(now(), Ordering::Relaxed);
            completion.value.fetch_sub(1, Ordering::AcqRel);
            set_event(self.last_event);
        }
        Some(())
    }

    /// It polls, since a doorbell is plain memory here.
    fn wait_until(&mut self, is_ready: impl Fn() -> bool) -> Option<()> {
        let mut pause = SHORTEST_PAUSE;
        while !is_ready() {
            if self.is_stopping.load(Ordering::Relaxed) {
                return None;
            }
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(2 * pause);
            // ROCr sets an event without its lock, so a thread that was about to wait may miss it.
            if pause == LONGEST_PAUSE {
                set_event(self.last_event);
            }
        }
        Some(())
    }
}

/// ROCr complains of a time of zero. It reads no clock in this mode, so the unit means nothing.
fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(1, |since| since.as_micros() as u64)
}

fn dispatch(packet: &Packet) -> Result<(), Unusable> {
    let (kernel, image_base) = loader::kernel_at(packet.field::<8>(32))?;
    let blame = |cause: &dyn std::fmt::Display| kernel.blame(cause);
    let (entry, program) = kernel.decoded().map_err(|cause| blame(&cause))?;
    let workgroup = [4, 6, 8].map(|offset| packet.field::<2>(offset));
    let grid = [12, 16, 20].map(|offset| packet.field::<4>(offset));
    let has_static_lds = packet.field::<4>(28) == entry.lds_bytes as u64;
    let ([threads, 1, 1], [all_threads, 1, 1], true) = (workgroup, grid, has_static_lds) else {
        return Err(blame(&"a launch must be 1-D, with static LDS only").into());
    };
    if !all_threads.is_multiple_of(threads) {
        return Err(blame(&"a launch must have whole workgroups").into());
    }
    // SAFETY: the runtime keeps the kernarg segment until the packet has completed.
    let segment =
        unsafe { slice::from_raw_parts(on_host(packet.field::<8>(40)), kernel.segment_bytes()) };
    let dispatch = Dispatch {
        program,
        entry,
        device: DEVICE,
        image_base,
        workgroups: (all_threads / threads) as u32,
        threads: threads as usize,
        arguments: &[&packet.0, segment].concat(),
    };
    // Kernels of different queues take turns. A program may race a copy against a kernel that reads its
    // offsets. Waves that then disagree on a tile read unwritten LDS, which here would end the process.
    static RUNNING: Mutex<()> = Mutex::new(());
    let _turn = RUNNING.lock();
    dispatch.run().map_err(|report| blame(&report).into())
}
