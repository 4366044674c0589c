//! One suite for every backend and each of its kernels. `groupmm check` and `cargo test` run it.
//!
//! A case builds [`Spec`]s. Their tensors are surrounded and padded by NaN, their workspace is
//! dirty, and every element of the output's allocation is compared with a naive f64 loop.
#![allow(unsafe_code)]

mod array;
mod bounds;
mod decode;
mod fixture;
mod fp8;
mod huge;
mod moe;
mod offsets;
mod oracle;
mod packed;
pub(crate) mod periodic;
mod quantize;
mod repacking;
mod segments;
mod shapes;
mod sparse;
mod spec;
mod streams;
pub(crate) mod stress;
mod subject;
mod workspace;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

pub use spec::Spec;

use self::fixture::Fixture;
use self::packed::Packing;
use self::spec::Call;
use self::subject::Subject;
use crate::ir::Operation;
use crate::{DType, Device, Error, Kernel, Stream, settings};

/// Why a case did not pass.
#[derive(Debug, Clone, PartialEq)]
pub enum Shortfall {
    /// The kernel rightly refuses all of the case's problems.
    Unsupported,
    /// The device cannot run the case, for this reason.
    Skipped(String),
    /// A wrong result or an error.
    Failed(String),
}

impl From<Error> for Shortfall {
    fn from(error: Error) -> Self {
        match error {
            Error::Unsupported(_) => Self::Unsupported,
            error => Self::Failed(error.to_string()),
        }
    }
}

/// The outcome of a case, or of one of its problems.
pub type Verdict<T = ()> = Result<T, Shortfall>;

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::conformance::Shortfall::Failed(format!($($message)+)));
        }
    };
}
use ensure;

/// Runs the problems that the kernel accepts.
fn each_accepted<T>(
    problems: impl IntoIterator<Item = T>,
    run: impl FnMut(T) -> Verdict,
) -> Verdict {
    problems
        .into_iter()
        .map(run)
        .filter(|verdict| *verdict != Err(Shortfall::Unsupported))
        .collect()
}

/// One run of a case.
pub struct Context {
    device: Device,
    /// `None` leaves the choice to the library.
    kernel: Option<&'static Kernel>,
    /// Whether sizes and repeats are as large as those that broke other libraries.
    is_full: bool,
    /// As in [`Options`](crate::Options), for every problem.
    forced_repacking: Option<usize>,
    checked: AtomicUsize,
}

impl Context {
    /// `quick` scales sizes and repeats down, as they always are on the CPU.
    pub fn new(device: Device, kernel: Option<&'static Kernel>, quick: bool) -> Self {
        let is_full = !quick && !device.is_cpu();
        Self { device, kernel, is_full, forced_repacking: None, checked: AtomicUsize::new(0) }
    }

    fn scaled<T>(&self, full: T, quick: T) -> T {
        if self.is_full { full } else { quick }
    }

    fn needs_gpu(&self) -> Verdict {
        if self.device.is_cpu() { Err(Shortfall::Skipped("it needs a GPU".into())) } else { Ok(()) }
    }

    /// Whether a call since the last check has set the device's flag, which this clears.
    fn take_flag(&self) -> bool {
        matches!(self.device.check(), Err(Error::BadOffsets(_)))
    }

    /// Adapts `spec` to the kernel under test, if that kernel does this kind of work.
    fn adapt(&self, mut spec: Spec) -> Verdict<Spec> {
        spec.options.forced_repacking = self.forced_repacking;
        let Some(kernel) = self.kernel else { return Ok(spec) };
        let operation =
            if spec.is_bias_gradient { Operation::BiasGradient } else { Operation::Gemm };
        let serves = kernel.operation == operation && !kernel.always_gathers();
        let lacks_packing = kernel.has_quantized_weights() && spec.packing.is_none();
        if !serves || kernel.is_quantized() != spec.fp8.is_some() || lacks_packing {
            return Err(Shortfall::Unsupported);
        }
        spec.input = kernel.input;
        spec.suit(kernel);
        spec.options.allow_tf32 = kernel.uses_tf32;
        spec.options.kernel = Some(kernel.name.clone());
        Ok(spec)
    }

    fn fixture(&self, stream: &Stream, spec: Spec) -> Verdict<Fixture> {
        let fixture = Fixture::new(stream, self.adapt(spec)?)?;
        self.checked.fetch_add(1, Ordering::Relaxed);
        Ok(fixture)
    }

    /// Runs and verifies each problem that the kernel accepts.
    pub fn check(&self, specs: impl IntoIterator<Item = Spec>) -> Verdict {
        let stream = Stream::new(self.device)?;
        each_accepted(specs.into_iter().enumerate(), |(turn, mut spec)| {
            if spec.call == Call::Rows && spec.fp8.is_none() {
                spec.packing = spec.packing.or_else(|| self.packing(turn));
            }
            let fixture = self.fixture(&stream, spec)?;
            fixture.launch(&stream)?;
            fixture.verify(&stream)
        })
    }

    /// Formats in turn for a kernel that takes only quantised weights.
    fn packing(&self, turn: usize) -> Option<Packing> {
        let kernel = self.kernel.filter(|kernel| kernel.has_quantized_weights())?;
        Some(Packing::for_kernel(kernel, turn))
    }

    fn input(&self) -> DType {
        self.kernel.map_or(DType::Bf16, |kernel| kernel.input)
    }
}

/// A kind of fault, and the problems that would show it.
pub struct Case {
    /// What `groupmm check` prints and filters by.
    pub name: &'static str,
    body: fn(&Context) -> Verdict,
    /// The case captures a graph, reads the device's bad-offsets flag or fills its memory, so it
    /// tests one kernel at a time.
    is_exclusive: bool,
}

macro_rules! cases {
    ($($exclusive:literal => [$($module:ident::$name:ident),+ $(,)?]),+ $(,)?) => {
        &[$($(Case { name: stringify!($name), body: $module::$name, is_exclusive: $exclusive }),+),+]
    };
}

/// All cases. `first_call_under_capture` leads because it needs a process that has launched nothing
/// yet.
pub const CASES: &[Case] = cases! {
    true => [streams::first_call_under_capture],
    false => [
        shapes::no_tokens,
        shapes::empty_groups,
        shapes::no_groups,
        shapes::zero_k_or_n,
        shapes::tails,
        shapes::outer_dimensions,
        shapes::odd_k,
        shapes::padded_layouts,
        shapes::sizes_around_tiles,
        shapes::widths_around_tiles,
        shapes::mismatched_k,
        shapes::many_groups,
        shapes::many_groups_of_any_form,
        shapes::long_weight_gradients,
        shapes::long_lists,
        shapes::one_rounding,
        shapes::nan_stays_in_its_group,
        shapes::real_values,
        shapes::few_sms,
        shapes::short_tour,
        shapes::changing_row_count,
        shapes::batch_invariance,
        shapes::random_problems,
        decode::few_rows,
        decode::long_k,
        decode::large_n,
        segments::random_segments,
        segments::lora_ranks,
        segments::mixed_outputs,
        segments::unaligned_adapters,
        segments::many_adapters,
        segments::identical_lora_bits,
        segments::invariant_segments,
        moe::moe_activations,
        moe::moe_empty,
        moe::moe_lopsided_routing,
        moe::moe_sizes_around_tiles,
        moe::moe_widths_around_tiles,
        moe::moe_few_sms,
        moe::moe_hot_experts,
        moe::moe_layouts,
        moe::moe_gradients,
        moe::moe_nan_stays_in_its_token,
        moe::moe_f16_range,
        moe::moe_many_experts,
        moe::moe_fp8_weights,
        moe::moe_fp8_whole_blocks,
        moe::moe_fp8_scales,
        moe::moe_fp8_tokens,
        moe::moe_decode,
        moe::moe_decode_fp8,
        moe::moe_fp8_gradients,
        moe::moe_packed,
        moe::moe_packed_decode,
        moe::moe_packed_halves,
        moe::moe_packed_forms,
        moe::moe_lora_ranks,
        moe::moe_lora_forms,
        moe::moe_lora_banks,
        moe::moe_random,
        moe::moe_identical_bits,
        moe::moe_batch_invariance,
        moe::moe_expert_map,
        moe::moe_unsummed,
        moe::moe_sorted_rows,
        moe::moe_batched_rows,
        moe::moe_chunks,
        moe::moe_routing_steps,
        fp8::fp8_empty,
        fp8::fp8_sizes_around_tiles,
        fp8::fp8_widths_around_blocks,
        fp8::fp8_epilogues,
        fp8::fp8_layouts,
        fp8::fp8_few_sms,
        fp8::fp8_nan_stays_in_its_group,
        fp8::fp8_tiny_scales,
        fp8::fp8_every_code,
        fp8::fp8_long_sums,
        fp8::fp8_random,
        packed::packed_dequantize,
        packed::packed_every_code,
        packed::packed_empty,
        packed::packed_shapes,
        packed::packed_long_k,
        packed::packed_forms,
        packed::packed_ranges,
        packed::packed_random,
        packed::packed_batch_invariance,
        quantize::quantize_shapes,
        quantize::quantize_layouts,
        quantize::quantize_ties,
        quantize::quantize_extremes,
        sparse::sparse_empty_rows_and_columns,
        sparse::sparse_nothing,
        sparse::sparse_any_k,
        sparse::sparse_many_heads,
        sparse::sparse_tour,
        sparse::sparse_epilogues,
        sparse::sparse_long_and_wide,
        sparse::sparse_unsorted,
        sparse::sparse_large_layouts,
        sparse::sparse_random,
        sparse::sparse_identical_bits,
        repacking::repacked_forms,
        repacking::repacked_long_lines,
        repacking::repacked_parts,
        repacking::repacked_lists,
        repacking::repacked_random,
        repacking::repacked_batch_invariance,
        repacking::repacked_fp8,
        repacking::repacked_segments,
        repacking::repacked_layers,
        repacking::repacked_sparse,
        streams::new_thread,
        streams::unsynchronised_rounds,
        streams::identical_bits,
    ],
    true => [
        streams::graphs_share_nothing,
        offsets::bad_device_offsets,
        offsets::bad_offsets_fail_one_call,
        offsets::offsets_changed_mid_launch,
        decode::one_bad_offset,
        streams::self_test_under_capture,
        streams::self_tests,
        segments::segments_replay,
        segments::bad_device_adapters,
        moe::moe_replay,
        moe::moe_bad_device_offsets,
        fp8::fp8_replay,
        fp8::fp8_bad_device_offsets,
        packed::packed_replay,
        packed::packed_bad_device_offsets,
        repacking::repacked_replay,
        sparse::sparse_replay,
        sparse::sparse_bad_device_indices,
        sparse::sparse_over_4_gib,
        huge::after_running_out_of_memory,
        huge::over_4_gib,
        huge::extreme_aspect,
    ],
};

/// How one kernel did in one case.
pub struct Report {
    /// `None` for the library's own choice.
    pub kernel: Option<&'static Kernel>,
    /// How many problems it ran.
    pub problems: usize,
    /// How that ended.
    pub verdict: Verdict,
}

fn is_disabled(device: Device, kernel: &Kernel) -> bool {
    device
        .indexed_kernels()
        .any(|(index, other)| other.name == kernel.name && device.has_disabled(index))
}

impl Case {
    /// Runs it with the library's own choice of kernels, and with each of the device's forced.
    /// If `GROUPMM_KERNEL` is set, only that kernel runs.
    pub fn run(&self, device: Device, quick: bool) -> Vec<Report> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let report = |kernel| {
            let context = Context::new(device, kernel, quick);
            let (verdict, problems) = ((self.body)(&context), context.checked.into_inner());
            let verdict =
                verdict.and(if problems > 0 { Ok(()) } else { Err(Shortfall::Unsupported) });
            let failure = match kernel {
                None if verdict == Err(Shortfall::Unsupported) => Some("no kernel served"),
                // It then refuses every problem, which must not pass for being unsupported.
                Some(kernel) if is_disabled(device, kernel) => Some("it failed its self-test"),
                _ => None,
            };
            let verdict = failure.map_or(verdict, |what| Err(Shortfall::Failed(what.into())));
            Report { kernel, problems, verdict }
        };
        let forced =
            device.kernels().find(|kernel| Some(&kernel.name) == settings::kernel().as_ref());
        let choices = [None].into_iter().chain(device.kernels().map(Some));
        let choices = choices
            .filter(|choice| forced.is_none_or(|only| choice.is_some_and(|k| k.name == only.name)));
        // compute-sanitizer's racecheck stalls when several threads launch at once.
        if self.is_exclusive || quick {
            return choices.map(report).collect();
        }
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                choices.map(|kernel| scope.spawn(move || report(kernel))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("a case does not panic"))
                .collect()
        })
    }
}
