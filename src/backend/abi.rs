//! Made by bindgen from `include/groupmm_shim.h`; see `tests/abi.rs`.
#![allow(non_camel_case_types, dead_code, unsafe_code)]
#![allow(clippy::undocumented_unsafe_blocks)]

pub const GMM_SPLIT_K_MULTIPLE: u32 = 64;
pub const GMM_BLOCK: u32 = 128;
pub const GMM_WHOLE: u32 = 0;
pub const GMM_SPAN_COLS: u32 = 256;
pub const GMM_MOST_MAXIMA: u32 = 1024;
pub const GMM_MAX_RANK: u32 = 32;
pub const GMM_WORKSPACE_ALIGNMENT: u32 = 256;
pub const GMM_N_LOOP_K_BLOCKS: u32 = 6;
pub const GMM_N_LOOP_MOST_TILES: u32 = 4;
pub const GMM_STREAM_K_MOST_GROUPS: u32 = 1024;
pub const GMM_STREAM_K_MOST_SLOTS: u32 = 128;
pub const GMM_BF16: gmm_dtype = 0;
pub const GMM_F16: gmm_dtype = 1;
pub const GMM_F32: gmm_dtype = 2;
pub const GMM_E4M3: gmm_dtype = 3;
pub const GMM_E4M3_FNUZ: gmm_dtype = 4;
pub const GMM_I32: gmm_dtype = 5;
pub const GMM_I64: gmm_dtype = 6;
pub const GMM_U8: gmm_dtype = 7;
pub const GMM_E8M0: gmm_dtype = 8;
pub const GMM_E2M1: gmm_dtype = 9;
pub const GMM_U4: gmm_dtype = 10;
pub type gmm_dtype = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_format {
    pub element: gmm_dtype,
    pub has_scales: u32,
    pub scale: gmm_dtype,
    pub block_rows: u32,
    pub block_cols: u32,
    pub has_zero_points: u32,
    pub split_col: u32,
    pub split_row: u32,
    pub has_global_scales: u32,
}
impl Default for gmm_format {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GMM_STRIDED: gmm_layout = 0;
pub const GMM_ROW_MAJOR: gmm_layout = 1;
pub const GMM_COLUMN_MAJOR: gmm_layout = 2;
pub type gmm_layout = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_matrix {
    pub data: *mut ::std::os::raw::c_void,
    pub row_stride: i64,
    pub col_stride: i64,
}
impl Default for gmm_matrix {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_typed {
    pub matrix: gmm_matrix,
    pub dtype: gmm_dtype,
}
impl Default for gmm_typed {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_stack {
    pub first: gmm_matrix,
    pub group_stride: i64,
}
impl Default for gmm_stack {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_table {
    pub data: *const ::std::os::raw::c_void,
    pub stride: i64,
    pub on_device: u32,
    pub is_64_bit: u32,
}
impl Default for gmm_table {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_operand {
    pub format: gmm_format,
    pub first: gmm_matrix,
    pub group_stride: i64,
    pub list: *const gmm_matrix,
    pub addresses: gmm_table,
    pub layout: gmm_layout,
    pub alignment_bytes: u32,
    pub scales: gmm_stack,
    pub zero_points: gmm_stack,
    pub global_scales: gmm_stack,
    pub row_index: *const i32,
}
impl Default for gmm_operand {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct gmm_shape {
    pub m: i32,
    pub n: i32,
    pub k: i32,
}
pub const GMM_RAGGED_ROWS: gmm_form = 0;
pub const GMM_RAGGED_K: gmm_form = 1;
pub const GMM_BATCHED: gmm_form = 2;
pub const GMM_LIST: gmm_form = 3;
pub type gmm_form = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_offsets {
    pub data: *const ::std::os::raw::c_void,
    pub stride: i64,
    pub on_device: u32,
    pub is_64_bit: u32,
    pub are_sizes: u32,
    pub has_start: u32,
}
impl Default for gmm_offsets {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_segments {
    pub adapters: u32,
    pub ids: gmm_table,
    pub ranks: gmm_table,
    pub scales: gmm_table,
    pub rank_limits_k: u32,
    pub has_ids_per_row: u32,
    pub grouping: *mut i32,
    pub is_grouped: u32,
}
impl Default for gmm_segments {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_slots {
    pub tokens: i32,
    pub top_k: i32,
    pub experts: i32,
    pub id_count: i32,
    pub ids: gmm_typed,
    pub expert_map: gmm_typed,
    pub weights: gmm_typed,
}
impl Default for gmm_slots {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_slot_rows {
    pub slots: gmm_slots,
    pub quantizes: u32,
}
impl Default for gmm_slot_rows {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GMM_SIGMOID_WEIGHTED: gmm_function = 0;
pub const GMM_GELU: gmm_function = 1;
pub const GMM_RELU: gmm_function = 2;
pub const GMM_SQUARED_RELU: gmm_function = 3;
pub const GMM_SOFT_CAPPED_SILU: gmm_function = 4;
pub type gmm_function = ::std::os::raw::c_uint;
pub const GMM_UNGATED: gmm_gating = 0;
pub const GMM_HALVES: gmm_gating = 1;
pub const GMM_INTERLEAVED: gmm_gating = 2;
pub type gmm_gating = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_formula {
    pub function: gmm_function,
    pub gating: gmm_gating,
    pub linear: f32,
    pub cubic: f32,
    pub limit: f32,
    pub up_offset: f32,
    pub clamps_after: u32,
    pub gate_softcap: f32,
    pub up_softcap: f32,
}
impl Default for gmm_formula {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_activation {
    pub formula: gmm_formula,
    pub width: i32,
    pub hidden: gmm_matrix,
    pub is_backward: u32,
    pub weight_of_row: *const f32,
    pub hidden_gradient: gmm_matrix,
    pub partials: gmm_matrix,
}
impl Default for gmm_activation {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_epilogue {
    pub alpha: f32,
    pub has_bias: u32,
    pub bias: gmm_operand,
    pub accumulate: u32,
    pub keep_tail: u32,
    pub activation: *const gmm_activation,
    pub token_dtype: gmm_dtype,
}
impl Default for gmm_epilogue {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct gmm_grid {
    pub heads: i32,
    pub block: i32,
    pub blocks: i32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct gmm_entry {
    pub col: i32,
    pub block: i32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct gmm_span {
    pub row: i32,
    pub first: i32,
    pub end: i32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_block_rows {
    pub per_head: i32,
    pub entries: *mut gmm_entry,
    pub by_length: *mut gmm_span,
    pub spans: *mut gmm_span,
    pub span_count: *mut i32,
}
impl Default for gmm_block_rows {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_sparsity {
    pub grid: gmm_grid,
    pub rows: gmm_block_rows,
    pub is_output_sparse: u32,
    pub batches: i32,
    pub a_batch_stride: i64,
    pub b_batch_stride: i64,
    pub d_batch_stride: i64,
}
impl Default for gmm_sparsity {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_extra_k {
    pub k: i32,
    pub a: gmm_operand,
    pub b: gmm_operand,
}
impl Default for gmm_extra_k {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_gemm {
    pub form: gmm_form,
    pub groups: u32,
    pub shape: gmm_shape,
    pub shapes: *const gmm_shape,
    pub offsets: gmm_offsets,
    pub a: gmm_operand,
    pub b: gmm_operand,
    pub d: gmm_operand,
    pub epilogue: gmm_epilogue,
    pub segments: *const gmm_segments,
    pub sparsity: *const gmm_sparsity,
    pub slots: *const gmm_slot_rows,
    pub extra: *const gmm_extra_k,
    pub next_output: *const gmm_gemm,
    pub split_k: u32,
    pub hot_splits: u32,
}
impl Default for gmm_gemm {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_routing {
    pub tokens: i32,
    pub top_k: i32,
    pub experts: i32,
    pub bounds: *mut i32,
    pub row_of_slot: *mut i32,
    pub token_of_row: *mut i32,
    pub weight_of_row: *mut f32,
}
impl Default for gmm_routing {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_route {
    pub routing: gmm_routing,
    pub slots: gmm_slots,
    pub parts: i32,
    pub counts: *mut i32,
    pub ends: gmm_matrix,
    pub row_of_slot: gmm_matrix,
    pub expert_of_row: gmm_matrix,
}
impl Default for gmm_route {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_route_sorted {
    pub routing: gmm_routing,
    pub offsets: gmm_offsets,
    pub capacity: i32,
    pub weights: gmm_typed,
}
impl Default for gmm_route_sorted {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_permutation {
    pub tokens: i32,
    pub top_k: i32,
    pub experts: i32,
    pub row_of_slot: gmm_matrix,
    pub ends: gmm_typed,
    pub weights: gmm_typed,
    pub has_tail: u32,
    pub is_per_slot: u32,
    pub token_of_row: *const i32,
}
impl Default for gmm_permutation {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_permute {
    pub permutation: gmm_permutation,
    pub cols: i32,
    pub tokens: gmm_typed,
    pub rows: gmm_typed,
}
impl Default for gmm_permute {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_activate {
    pub routing: gmm_routing,
    pub activation: gmm_activation,
    pub gradient: gmm_matrix,
    pub activations: gmm_matrix,
}
impl Default for gmm_activate {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_routing_gradient {
    pub permutation: gmm_permutation,
    pub partials: gmm_matrix,
    pub partials_per_row: i32,
    pub cols: i32,
    pub dy: gmm_matrix,
    pub factors: gmm_typed,
    pub are_bias: u32,
    pub gradient: gmm_typed,
}
impl Default for gmm_routing_gradient {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_quantize {
    pub rows: i32,
    pub cols: i32,
    pub live_rows: *const i32,
    pub from: gmm_matrix,
    pub from_format: gmm_format,
    pub from_scales: gmm_matrix,
    pub row_of_slot: *const i32,
    pub top_k: i32,
    pub has_activation: u32,
    pub activation: gmm_activation,
    pub format: gmm_format,
    pub to: gmm_matrix,
    pub scales: gmm_matrix,
    pub maxima: *mut u32,
}
impl Default for gmm_quantize {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_widen {
    pub groups: i32,
    pub rows: i32,
    pub cols: i32,
    pub from: gmm_operand,
    pub to: gmm_stack,
    pub bounds: *const i32,
}
impl Default for gmm_widen {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_convert {
    pub shape: [i32; 4usize],
    pub from_dtype: gmm_dtype,
    pub to_dtype: gmm_dtype,
    pub from: *const ::std::os::raw::c_void,
    pub to: *mut ::std::os::raw::c_void,
    pub from_strides: [i64; 4usize],
    pub to_strides: [i64; 4usize],
}
impl Default for gmm_convert {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_adapter_ids {
    pub routing: gmm_routing,
    pub ids: gmm_typed,
    pub adapters: i32,
    pub adapter_of_row: *mut i32,
    pub matrix_of_row: *mut i32,
}
impl Default for gmm_adapter_ids {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_index {
    pub grid: gmm_grid,
    pub row_starts: gmm_table,
    pub columns: gmm_table,
    pub rows: gmm_block_rows,
    pub cols: gmm_block_rows,
    pub clamped_starts: *mut i32,
    pub row_of_block: *mut i32,
    pub sort: gmm_route,
}
impl Default for gmm_index {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GMM_OK: gmm_status = 0;
pub const GMM_OUT_OF_MEMORY: gmm_status = 1;
pub const GMM_FAILED: gmm_status = 2;
pub type gmm_status = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_error {
    pub message: [::std::os::raw::c_char; 256usize],
}
impl Default for gmm_error {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_device {
    pub name: [::std::os::raw::c_char; 256usize],
    pub architecture: [::std::os::raw::c_char; 32usize],
    pub architecture_id: u32,
    pub sms: u32,
    pub shared_bytes: u64,
    pub memory_bytes: u64,
}
impl Default for gmm_device {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GMM_GEMM: gmm_operation = 0;
pub const GMM_BIAS_GRADIENT: gmm_operation = 1;
pub const GMM_ACTIVATED_GEMM: gmm_operation = 2;
pub const GMM_SPARSE_GEMM: gmm_operation = 3;
pub const GMM_SLOT_GEMM: gmm_operation = 4;
pub const GMM_AUX: gmm_operation = 5;
pub type gmm_operation = ::std::os::raw::c_uint;
pub const GMM_TAKES_RAGGED_ROWS: gmm_feature = 1;
pub const GMM_TAKES_RAGGED_K: gmm_feature = 2;
pub const GMM_TAKES_BATCHED: gmm_feature = 4;
pub const GMM_TAKES_LIST: gmm_feature = 8;
pub const GMM_TAKES_SEGMENTS: gmm_feature = 16;
pub const GMM_TAKES_OPERAND_LISTS: gmm_feature = 32;
pub const GMM_TAKES_ALPHA: gmm_feature = 64;
pub const GMM_TAKES_BIAS: gmm_feature = 128;
pub const GMM_TAKES_ACCUMULATE: gmm_feature = 256;
pub const GMM_TAKES_SPLIT_K: gmm_feature = 512;
pub const GMM_TAKES_GATHER: gmm_feature = 1024;
pub const GMM_TAKES_SCATTER: gmm_feature = 2048;
pub const GMM_TAKES_NARROW_SCALES: gmm_feature = 4096;
pub const GMM_TAKES_WIDE_COLUMN_SCALES: gmm_feature = 8192;
pub const GMM_TAKES_ANY_BLOCK_COLS: gmm_feature = 16384;
pub const GMM_TAKES_HIDDEN: gmm_feature = 32768;
pub const GMM_TAKES_UNQUANTIZED_A: gmm_feature = 65536;
pub const GMM_TAKES_EXTRA_K: gmm_feature = 131072;
pub const GMM_TAKES_ANY_BLOCK_ROWS: gmm_feature = 262144;
pub type gmm_feature = ::std::os::raw::c_uint;
pub const GMM_ONLY_COMPILED: gmm_support = 0;
pub const GMM_INTERPRETED: gmm_support = 1;
pub const GMM_RUN_ON_HARDWARE: gmm_support = 2;
pub type gmm_support = ::std::os::raw::c_uint;
pub const GMM_PERSISTENT: gmm_schedule = 0;
pub const GMM_CTA_PER_TILE: gmm_schedule = 1;
pub const GMM_N_LOOP: gmm_schedule = 2;
pub const GMM_STREAM_K: gmm_schedule = 3;
pub const GMM_ROUND_ROBIN: gmm_schedule = 4;
pub type gmm_schedule = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_operand_rule {
    pub layout: gmm_layout,
    pub contiguous_multiple: u32,
    pub max_leading_dimension_bytes: u32,
}
impl Default for gmm_operand_rule {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_format_pair {
    pub a: gmm_format,
    pub b: gmm_format,
}
impl Default for gmm_format_pair {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_kernel {
    pub name: *const ::std::os::raw::c_char,
    pub architecture: *const ::std::os::raw::c_char,
    pub first_architecture_id: u32,
    pub last_architecture_id: u32,
    pub excluded_architecture_id: u32,
    pub support: gmm_support,
    pub operation: gmm_operation,
    pub formats: *const gmm_format_pair,
    pub format_count: u32,
    pub outputs: u32,
    pub features: u32,
    pub is_tuned: u32,
    pub uses_tf32: u32,
    pub upcasts: u32,
    pub alignment_bytes: u32,
    pub a: gmm_operand_rule,
    pub b: gmm_operand_rule,
    pub d: gmm_operand_rule,
    pub shared_bytes: u32,
    pub sms_per_tile: u32,
    pub tile: gmm_shape,
    pub schedule: gmm_schedule,
    pub macs_per_cycle: u32,
    pub trims_rows: u32,
    pub row_overhead: u32,
    pub ctas_per_sm: u32,
}
impl Default for gmm_kernel {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_queue {
    pub device: i32,
    pub keeps_programmatic_edges: u32,
    pub stream: *mut ::std::os::raw::c_void,
}
impl Default for gmm_queue {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GMM_LAUNCH_GEMM: gmm_launch_kind = 0;
pub const GMM_LAUNCH_ROUTE: gmm_launch_kind = 1;
pub const GMM_LAUNCH_ROUTE_SORTED: gmm_launch_kind = 2;
pub const GMM_LAUNCH_GATHER: gmm_launch_kind = 3;
pub const GMM_LAUNCH_ACTIVATE: gmm_launch_kind = 4;
pub const GMM_LAUNCH_COMBINE: gmm_launch_kind = 5;
pub const GMM_LAUNCH_ROUTING_GRADIENT: gmm_launch_kind = 6;
pub const GMM_LAUNCH_QUANTIZE: gmm_launch_kind = 7;
pub const GMM_LAUNCH_INDEX: gmm_launch_kind = 8;
pub const GMM_LAUNCH_WIDEN: gmm_launch_kind = 9;
pub const GMM_LAUNCH_CONVERT: gmm_launch_kind = 10;
pub const GMM_LAUNCH_ADAPTER_IDS: gmm_launch_kind = 11;
pub type gmm_launch_kind = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Copy, Clone)]
pub union gmm_work {
    pub gemm: gmm_gemm,
    pub route: gmm_route,
    pub route_sorted: gmm_route_sorted,
    pub permute: gmm_permute,
    pub activate: gmm_activate,
    pub routing_gradient: gmm_routing_gradient,
    pub quantize: gmm_quantize,
    pub index: gmm_index,
    pub widen: gmm_widen,
    pub convert: gmm_convert,
    pub adapter_ids: gmm_adapter_ids,
}
impl Default for gmm_work {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Copy, Clone)]
pub struct gmm_launch {
    pub kernel: u32,
    pub sms: u32,
    pub is_sm_limited: u32,
    pub workspace: *mut ::std::os::raw::c_void,
    pub kind: gmm_launch_kind,
    pub work: gmm_work,
}
impl Default for gmm_launch {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_strided_copy {
    pub to: *mut ::std::os::raw::c_void,
    pub from: *const ::std::os::raw::c_void,
    pub element_bytes: u32,
    pub rank: u32,
    pub shape: [i64; 32usize],
    pub to_strides: [i64; 32usize],
    pub from_strides: [i64; 32usize],
}
impl Default for gmm_strided_copy {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_shim {
    pub runtime_version: u32,
    pub kernel_count: u32,
    pub kernels: *const gmm_kernel,
    pub attach: ::std::option::Option<
        unsafe extern "C" fn(
            runtime: *mut ::std::os::raw::c_void,
            arg1: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub device_count: ::std::option::Option<
        unsafe extern "C" fn(count: *mut i32, arg1: *mut gmm_error) -> gmm_status,
    >,
    pub device_info: ::std::option::Option<
        unsafe extern "C" fn(
            device: i32,
            info: *mut gmm_device,
            arg1: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub init: ::std::option::Option<
        unsafe extern "C" fn(arg1: gmm_queue, arg2: *mut gmm_error) -> gmm_status,
    >,
    pub take_flag: ::std::option::Option<
        unsafe extern "C" fn(arg1: gmm_queue, flag: *mut u32, arg2: *mut gmm_error) -> gmm_status,
    >,
    pub poll_flag: ::std::option::Option<
        unsafe extern "C" fn(arg1: gmm_queue, flag: *mut u32, arg2: *mut gmm_error) -> gmm_status,
    >,
    pub context_id: ::std::option::Option<
        unsafe extern "C" fn(arg1: gmm_queue, id: *mut u64, arg2: *mut gmm_error) -> gmm_status,
    >,
    pub largest_cluster: ::std::option::Option<
        unsafe extern "C" fn(arg1: gmm_queue, ctas: *mut u32, arg2: *mut gmm_error) -> gmm_status,
    >,
    pub workspace_bytes:
        ::std::option::Option<unsafe extern "C" fn(arg1: *const gmm_launch) -> usize>,
    pub launch: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            arg2: *const gmm_launch,
            arg3: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub copy_strided: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            arg2: *const gmm_strided_copy,
            arg3: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub fill: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            to: *mut ::std::os::raw::c_void,
            byte: u8,
            bytes: usize,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub allocate: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            bytes: usize,
            memory: *mut *mut ::std::os::raw::c_void,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub release: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            memory: *mut ::std::os::raw::c_void,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub copy: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            to: *mut ::std::os::raw::c_void,
            from: *const ::std::os::raw::c_void,
            bytes: usize,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub create_stream: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            stream: *mut *mut ::std::os::raw::c_void,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub destroy_stream: ::std::option::Option<
        unsafe extern "C" fn(arg1: gmm_queue, arg2: *mut gmm_error) -> gmm_status,
    >,
    pub synchronize: ::std::option::Option<
        unsafe extern "C" fn(arg1: gmm_queue, arg2: *mut gmm_error) -> gmm_status,
    >,
    pub record_event: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            event: *mut *mut ::std::os::raw::c_void,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub elapsed_ms: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            start: *mut ::std::os::raw::c_void,
            end: *mut ::std::os::raw::c_void,
            ms: *mut f32,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub destroy_event: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            event: *mut ::std::os::raw::c_void,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub begin_capture: ::std::option::Option<
        unsafe extern "C" fn(arg1: gmm_queue, arg2: *mut gmm_error) -> gmm_status,
    >,
    pub end_capture: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            graph: *mut *mut ::std::os::raw::c_void,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub launch_graph: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            graph: *mut ::std::os::raw::c_void,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub destroy_graph: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            graph: *mut ::std::os::raw::c_void,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub outside_capture: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            work: ::std::option::Option<unsafe extern "C" fn(arg1: *mut ::std::os::raw::c_void)>,
            argument: *mut ::std::os::raw::c_void,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
    pub free_bytes: ::std::option::Option<
        unsafe extern "C" fn(
            arg1: gmm_queue,
            bytes: *mut usize,
            arg2: *mut gmm_error,
        ) -> gmm_status,
    >,
}
impl Default for gmm_shim {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
