//! Types, formats and kernels in the shim ABI's terms and in ours. A code that the core does not know
//! is an error, never another type.

use std::ffi::CStr;

use super::abi;
use crate::ir::{self, BackendKind, BlockRows, DType, Features, Format, Kernel, Layout};
use crate::ir::{OperandRule, Operation, ScaleFormat, Schedule, Shape, Support, WHOLE};

/// Gives both directions from one table, which the compiler holds to be complete.
macro_rules! codes {
    ($to:ident, $from:ident: $type:ident { $($variant:ident $code:ident),+ }) => {
        #[allow(dead_code, reason = "only the shim writes some codes")]
        pub(super) fn $to(value: $type) -> u32 {
            match value { $($type::$variant => abi::$code),+ }
        }

        fn $from(code: u32) -> Result<$type, String> {
            match code {
                $(abi::$code => Ok($type::$variant),)+
                _ => Err(format!("a kernel has the unknown {} {code}", stringify!($to))),
            }
        }
    };
}
codes!(dtype, read_dtype: DType {
    Bf16 GMM_BF16, F16 GMM_F16, F32 GMM_F32, E4m3 GMM_E4M3, E4m3Fnuz GMM_E4M3_FNUZ,
    I32 GMM_I32, I64 GMM_I64, U8 GMM_U8, E8m0 GMM_E8M0, E2m1 GMM_E2M1, U4 GMM_U4
});
codes!(layout, read_layout: Layout {
    Strided GMM_STRIDED, RowMajor GMM_ROW_MAJOR, ColumnMajor GMM_COLUMN_MAJOR
});
codes!(support, read_support: Support {
    OnlyCompiled GMM_ONLY_COMPILED, RunOnInterpreter GMM_INTERPRETED,
    RunOnHardware GMM_RUN_ON_HARDWARE
});
codes!(operation, read_operation: Operation {
    Gemm GMM_GEMM, BiasGradient GMM_BIAS_GRADIENT, ActivatedGemm GMM_ACTIVATED_GEMM,
    SparseGemm GMM_SPARSE_GEMM, SlotGemm GMM_SLOT_GEMM, Aux GMM_AUX
});

macro_rules! assert_agree {
    ($($ours:expr => $theirs:ident),+) => { $(const _: () = assert!($ours as u32 == abi::$theirs);)+ };
}
assert_agree!(
    ir::WORKSPACE_ALIGNMENT => GMM_WORKSPACE_ALIGNMENT, ir::BLOCK => GMM_BLOCK,
    ir::SPLIT_K_MULTIPLE => GMM_SPLIT_K_MULTIPLE, ir::MOST_MAXIMA => GMM_MOST_MAXIMA,
    ir::SPAN_COLS => GMM_SPAN_COLS, ir::N_LOOP_K_BLOCKS => GMM_N_LOOP_K_BLOCKS,
    ir::N_LOOP_MOST_TILES => GMM_N_LOOP_MOST_TILES,
    ir::STREAM_K_MOST_GROUPS => GMM_STREAM_K_MOST_GROUPS,
    ir::STREAM_K_MOST_SLOTS => GMM_STREAM_K_MOST_SLOTS,
    Features::RAGGED_ROWS.bits() => GMM_TAKES_RAGGED_ROWS,
    Features::RAGGED_K.bits() => GMM_TAKES_RAGGED_K,
    Features::BATCHED.bits() => GMM_TAKES_BATCHED, Features::LIST.bits() => GMM_TAKES_LIST,
    Features::SEGMENTS.bits() => GMM_TAKES_SEGMENTS,
    Features::OPERAND_LISTS.bits() => GMM_TAKES_OPERAND_LISTS,
    Features::ALPHA.bits() => GMM_TAKES_ALPHA, Features::BIAS.bits() => GMM_TAKES_BIAS,
    Features::ACCUMULATE.bits() => GMM_TAKES_ACCUMULATE,
    Features::SPLIT_K.bits() => GMM_TAKES_SPLIT_K,
    Features::GATHER.bits() => GMM_TAKES_GATHER, Features::SCATTER.bits() => GMM_TAKES_SCATTER,
    Features::NARROW_SCALES.bits() => GMM_TAKES_NARROW_SCALES,
    Features::WIDE_COLUMN_SCALES.bits() => GMM_TAKES_WIDE_COLUMN_SCALES,
    Features::ANY_BLOCK_COLS.bits() => GMM_TAKES_ANY_BLOCK_COLS,
    Features::HIDDEN.bits() => GMM_TAKES_HIDDEN,
    Features::UNQUANTIZED_A.bits() => GMM_TAKES_UNQUANTIZED_A,
    Features::EXTRA_K.bits() => GMM_TAKES_EXTRA_K,
    Features::ANY_BLOCK_ROWS.bits() => GMM_TAKES_ANY_BLOCK_ROWS
);
const _: () = assert!(size_of::<abi::gmm_entry>() == BlockRows::ENTRY_LEN * size_of::<i32>());
const _: () = assert!(size_of::<abi::gmm_span>() == BlockRows::SPAN_LEN * size_of::<i32>());

pub(super) fn format(Format { element, scales }: Format) -> abi::gmm_format {
    let plain = abi::gmm_format { element: dtype(element), ..Default::default() };
    let side = |side| if side == WHOLE { abi::GMM_WHOLE } else { side as u32 };
    scales.map_or(plain, |scales| abi::gmm_format {
        has_scales: 1,
        scale: dtype(scales.dtype),
        block_rows: side(scales.block[0]),
        block_cols: side(scales.block[1]),
        has_zero_points: scales.has_zero_points.into(),
        split_col: scales.split_col as u32,
        split_row: scales.split_row as u32,
        has_global_scales: scales.has_global_scales.into(),
        ..plain
    })
}

fn read_format(given: abi::gmm_format) -> Result<Format, String> {
    let side = |side| if side == abi::GMM_WHOLE { WHOLE } else { side as usize };
    let scales = ScaleFormat {
        dtype: read_dtype(given.scale)?,
        block: [given.block_rows, given.block_cols].map(side),
        has_zero_points: given.has_zero_points != 0,
        split_col: given.split_col as usize,
        split_row: given.split_row as usize,
        has_global_scales: given.has_global_scales != 0,
    };
    Ok(Format {
        element: read_dtype(given.element)?,
        scales: (given.has_scales != 0).then_some(scales),
    })
}

fn read_rule(rule: abi::gmm_operand_rule) -> Result<OperandRule, String> {
    let given = |value: u32| (value > 0).then_some(value as usize);
    Ok(OperandRule {
        layout: Some(read_layout(rule.layout)?).filter(|&layout| layout != Layout::Strided),
        contiguous_multiple: given(rule.contiguous_multiple),
        max_leading_dimension_bytes: given(rule.max_leading_dimension_bytes),
    })
}

/// # Safety
/// The descriptor's strings and formats are valid.
pub(super) unsafe fn read_kernel(
    backend: BackendKind,
    row: &abi::gmm_kernel,
) -> Result<Kernel, String> {
    // SAFETY: the caller's promise.
    let string = |text| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned();
    // SAFETY: likewise.
    let pairs = (0..row.format_count as usize).map(|index| unsafe { *row.formats.add(index) });
    let formats = pairs.map(|pair| Ok([read_format(pair.a)?, read_format(pair.b)?]));
    let (name, formats) = (string(row.name), formats.collect::<Result<Vec<_>, String>>()?);
    let outputs = (0..u32::BITS).filter(|code| row.outputs >> code & 1 != 0).map(read_dtype);
    let has_packed_weights = formats.iter().any(|[_, b]| b.element.is_packed());
    let decode =
        |has_n_loop| Schedule::Decode { ctas_per_sm: row.ctas_per_sm as usize, has_n_loop };
    Ok(Kernel {
        backend,
        architecture: string(row.architecture),
        input: formats.first().ok_or_else(|| format!("{name} takes no format"))?[0].element,
        outputs: outputs.collect::<Result<_, _>>()?,
        support: read_support(row.support)?,
        is_tuned: row.is_tuned != 0,
        architecture_ids: row.first_architecture_id..=row.last_architecture_id,
        excluded_architecture_id: Some(row.excluded_architecture_id).filter(|&id| id > 0),
        operation: read_operation(row.operation)?,
        formats,
        features: Features::from_bits(row.features).ok_or("a kernel has an unknown feature")?,
        uses_tf32: row.uses_tf32 != 0,
        upcasts: row.upcasts != 0,
        alignment_bytes: row.alignment_bytes as usize,
        rules: [read_rule(row.a)?, read_rule(row.b)?, read_rule(row.d)?],
        shared_bytes: row.shared_bytes as usize,
        sms_per_tile: row.sms_per_tile as usize,
        tile: Shape { m: row.tile.m as usize, n: row.tile.n as usize, k: row.tile.k as usize },
        macs_per_cycle: row.macs_per_cycle as usize,
        schedule: match row.schedule {
            abi::GMM_PERSISTENT => Schedule::Persistent {
                trims_rows: row.trims_rows != 0,
                row_overhead: row.row_overhead as usize,
            },
            abi::GMM_CTA_PER_TILE => decode(false),
            // With packed weights, a CTA keeps its A while it goes through the N-tiles.
            abi::GMM_N_LOOP if has_packed_weights => Schedule::AStationary,
            abi::GMM_N_LOOP => decode(true),
            abi::GMM_STREAM_K => Schedule::StreamK,
            abi::GMM_ROUND_ROBIN => Schedule::RoundRobin,
            code => return Err(format!("{name} has the unknown schedule {code}")),
        },
        name,
        fitted: None,
        index: 0,
    })
}
