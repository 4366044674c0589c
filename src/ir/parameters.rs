//! The parameters of the cost model. Each is positive, and a time is in cycles. Stored profiles know
//! them by name, so one whose meaning changes needs a new name.

use std::path::PathBuf;

use bytemuck::{Pod, Zeroable};

use super::{Kernel, Schedule};

/// A struct of numbers, which the fitter and the file format treat as a list.
pub(crate) trait Named: Pod {
    const NAMES: &[&str];

    fn values_mut(&mut self) -> &mut [f64] {
        bytemuck::cast_slice_mut(std::slice::from_mut(self))
    }
}

macro_rules! named {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $field:ident,)+ }) => {
        $(#[$about])*
        #[derive(Debug, Clone, Copy, PartialEq, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name {
            $($(#[$doc])* pub $field: f64,)+
        }

        impl Named for $name {
            const NAMES: &[&str] = &[$(stringify!($field)),+];
        }
    };
}

named! {
    /// Those that all kernels of a device share. `src/profile/built_in.json` has the usual values.
    Parameters {
        /// What memory gives each SM, before any waste.
        bytes_per_cycle,
        /// One SM can load at so many times its share of the memory's speed.
        lone_sm,

        /// What comes before the first tile and after the last.
        persistent_start,
        /// A tile's epilogue costs as much as this much more K would.
        persistent_k_overhead,
        /// These put its arithmetic and its traffic on the decode kernels' scale.
        persistent_arithmetic,
        persistent_traffic,
        /// The same for a fused kernel that gathers, whose tokens mostly come from L2.
        persistent_gathering_traffic,
        /// What an SM spends on an activation, and on its derivative, beside its MMAs. GELU and the
        /// soft caps take twice the instructions.
        persistent_activation,
        persistent_derivative,
        /// A kernel that quantises its activations stops its MMAs meanwhile, and gives them more warps.
        persistent_quantized_activation,

        /// Until a CTA's first MMA, and what a cluster adds to that.
        decode_start,
        decode_cluster,
        /// What a CTA costs the others on its SM, beside its k-blocks.
        decode_cta,
        /// A sliced-K CTA reduces this many accumulators in a cycle.
        decode_reduced_per_cycle,
        /// A lone CTA's k-blocks take this much longer, since nothing hides its waits.
        decode_alone,
        /// A GEMV kernel has no pipeline, so each later k-block and each later wave waits for memory.
        decode_gemv_k_block,
        decode_gemv_wave,
        /// The part of a CTA's time for which the chip runs down at the end.
        decode_drain,
        /// Each contiguous read of weights costs memory as many more bytes.
        decode_read_overhead_bytes,

        /// Until its loads are under way, and after the last. With ids it starts by prefetching.
        stream_k_start_on_slots,
        stream_k_start_on_offsets,
        /// This puts its traffic on the other decode kernels' scale.
        stream_k_traffic,
        /// The hottest groups have several times the mean of rows, which adds up to so many M-tiles
        /// to each group.
        stream_k_added_m_tiles,
        a_stationary_added_m_tiles,

        round_robin_start,
        /// Finding and storing a tile costs as much as this much more K would.
        round_robin_k_overhead,
        /// What a short last turn adds on average, in turns.
        round_robin_last_turn,

        /// What an auxiliary kernel adds to a chain of launches, beside its traffic.
        aux_start,
        /// These put its traffic, and that of widening, on the GEMM kernels' scale.
        aux_traffic,
        widening_traffic,
        /// What a further range of widened groups adds to the GEMM.
        widening_restart,
    }
}

named! {
    /// One kernel's own.
    KernelParameters {
        /// Of one SM.
        macs_per_cycle,
        /// A tile costs as much as so many more rows would.
        row_overhead,
        /// These multiply its schedule's start, its traffic, and what each tile costs beside its k-blocks.
        start,
        traffic,
        tile_overhead,
    }
}

impl KernelParameters {
    /// Those of a kernel that has not been timed.
    pub fn declared(kernel: &Kernel) -> Self {
        /// What dequantising a tile costs a round-robin kernel. No other decode kernel reads this.
        const DEQUANTIZING_ROWS: usize = 118;
        let row_overhead = match kernel.schedule {
            Schedule::Persistent { row_overhead, .. } => row_overhead,
            _ => DEQUANTIZING_ROWS,
        };
        let (macs_per_cycle, row_overhead) = (kernel.macs_per_cycle as f64, row_overhead as f64);
        Self { macs_per_cycle, row_overhead, start: 1.0, traffic: 1.0, tile_overhead: 1.0 }
    }
}

/// Parameters that were fitted to one kind of device.
#[derive(Debug, Clone)]
pub(crate) struct Profile {
    pub path: PathBuf,
    pub parameters: Parameters,
    /// For each of the backend's kernels, unless it was not timed.
    pub kernels: Vec<Option<KernelParameters>>,
}
