//! Made by bindgen from `include/groupmm_shim_sparse.h`; see `tests/abi.rs`.
#![allow(non_camel_case_types, dead_code, unsafe_code)]
#![allow(clippy::undocumented_unsafe_blocks)]

pub const GMM_ABI_VERSION: u32 = 9;
pub const GMM_MAX_RANK: u32 = 32;
pub const GMM_WORKSPACE_ALIGNMENT: u32 = 256;
pub const GMM_PIECE_GRANULE: u32 = 64;
pub const GMM_BLOCK: u32 = 128;
pub const GMM_MOST_MAXIMA: u32 = 1024;
pub const GMM_RUN_COLS: u32 = 256;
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
pub const GMM_BF16: gmm_dtype = 0;
pub const GMM_F16: gmm_dtype = 1;
pub const GMM_F32: gmm_dtype = 2;
pub const GMM_E4M3: gmm_dtype = 3;
pub const GMM_E4M3_FNUZ: gmm_dtype = 4;
pub const GMM_I32: gmm_dtype = 5;
pub const GMM_I64: gmm_dtype = 6;
pub type gmm_dtype = ::std::os::raw::c_uint;
pub const GMM_PRODUCT: gmm_operation = 0;
pub const GMM_COLUMN_SUMS: gmm_operation = 1;
pub const GMM_ACTIVATED_PRODUCT: gmm_operation = 2;
pub const GMM_PASS: gmm_operation = 3;
pub const GMM_SPARSE_PRODUCT: gmm_operation = 4;
pub type gmm_operation = ::std::os::raw::c_uint;
pub const GMM_RAGGED_ROWS: gmm_form = 0;
pub const GMM_RAGGED_DEPTH: gmm_form = 1;
pub const GMM_BATCHED: gmm_form = 2;
pub const GMM_LIST: gmm_form = 3;
pub type gmm_form = ::std::os::raw::c_uint;
pub const GMM_STRIDED: gmm_layout = 0;
pub const GMM_ROW_MAJOR: gmm_layout = 1;
pub const GMM_COLUMN_MAJOR: gmm_layout = 2;
pub type gmm_layout = ::std::os::raw::c_uint;
pub const GMM_ONLY_COMPILED: gmm_support = 0;
pub const GMM_INTERPRETED: gmm_support = 1;
pub const GMM_RUN_ON_HARDWARE: gmm_support = 2;
pub type gmm_support = ::std::os::raw::c_uint;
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
pub const GMM_EITHER_TYPE: gmm_outputs = 0;
pub const GMM_ONLY_INPUT_TYPE: gmm_outputs = 1;
pub const GMM_ONLY_F32: gmm_outputs = 2;
pub type gmm_outputs = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_operand_rule {
    pub layout: gmm_layout,
    pub line_granule: u32,
    pub max_line_stride_bytes: u32,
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
pub struct gmm_kernel {
    pub name: *const ::std::os::raw::c_char,
    pub architecture: *const ::std::os::raw::c_char,
    pub first_architecture_id: u32,
    pub last_architecture_id: u32,
    pub excluded_architecture_id: u32,
    pub support: gmm_support,
    pub operation: gmm_operation,
    pub input: gmm_dtype,
    pub tuned: u32,
    pub uses_tf32: u32,
    pub alignment_bytes: u32,
    pub a: gmm_operand_rule,
    pub b: gmm_operand_rule,
    pub d: gmm_operand_rule,
    pub outputs: gmm_outputs,
    pub lacks_bias: u32,
    pub lacks_accumulate: u32,
    pub lacks_block_scales: u32,
    pub widens: u32,
    pub is_for_segments: u32,
    pub tile_m: u32,
    pub tile_n: u32,
    pub tile_k: u32,
    pub trims_rows: u32,
    pub row_overhead: u32,
    pub shared_bytes: u32,
    pub sms_per_tile: u32,
    pub macs_per_cycle: u32,
    pub blocks_per_sm: u32,
    pub sweeps: u32,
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
pub struct gmm_operand {
    pub first: gmm_matrix,
    pub group_stride: i64,
    pub list: *const gmm_matrix,
    pub layout: gmm_layout,
    pub alignment_bytes: u32,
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
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_offsets {
    pub data: *const ::std::os::raw::c_void,
    pub stride: i64,
    pub on_device: u32,
    pub is_64_bit: u32,
    pub are_sizes: u32,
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
pub struct gmm_segments {
    pub adapters: u32,
    pub ids: gmm_table,
    pub ranks: gmm_table,
    pub scales: gmm_table,
    pub rank_limits_depth: u32,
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
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_launch {
    pub struct_size: u32,
    pub kernel: u32,
    pub form: gmm_form,
    pub input: gmm_dtype,
    pub output: gmm_dtype,
    pub bias_dtype: gmm_dtype,
    pub groups: u32,
    pub shape: gmm_shape,
    pub shapes: *const gmm_shape,
    pub a: gmm_operand,
    pub b: gmm_operand,
    pub d: gmm_operand,
    pub bias: gmm_operand,
    pub offsets: gmm_offsets,
    pub alpha: f32,
    pub has_bias: u32,
    pub accumulate: u32,
    pub keep_tail: u32,
    pub sms: u32,
    pub shares_sms: u32,
    pub workspace: *mut ::std::os::raw::c_void,
    pub segments: *const gmm_segments,
    pub addresses: gmm_table,
    pub next_slice: *const gmm_launch,
    pub scales: *const gmm_scales,
    pub activating: *const gmm_activating,
    pub pass: *const gmm_pass,
    pub sparsity: *const gmm_sparsity,
    pub piece_depth: u32,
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
    pub abi_version: u32,
    pub struct_size: u32,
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
        unsafe extern "C" fn(arg1: gmm_queue, blocks: *mut u32, arg2: *mut gmm_error) -> gmm_status,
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
pub const GMM_PER_TENSOR: gmm_scaling = 0;
pub const GMM_PER_ROW: gmm_scaling = 1;
pub const GMM_PER_BLOCK: gmm_scaling = 2;
pub type gmm_scaling = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_scales {
    pub scaling: gmm_scaling,
    pub a: gmm_matrix,
    pub b: gmm_matrix,
    pub b_group_stride: i64,
}
impl Default for gmm_scales {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GMM_SIGMOID_WEIGHTED: gmm_curve = 0;
pub const GMM_GELU: gmm_curve = 1;
pub const GMM_RELU: gmm_curve = 2;
pub const GMM_SQUARED_RELU: gmm_curve = 3;
pub type gmm_curve = ::std::os::raw::c_uint;
pub const GMM_UNGATED: gmm_gating = 0;
pub const GMM_HALVES: gmm_gating = 1;
pub const GMM_INTERLEAVED: gmm_gating = 2;
pub type gmm_gating = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_activation {
    pub curve: gmm_curve,
    pub gating: gmm_gating,
    pub linear: f32,
    pub cubic: f32,
    pub limit: f32,
    pub up_offset: f32,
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
pub struct gmm_activating {
    pub activation: gmm_activation,
    pub width: i32,
    pub hidden: gmm_matrix,
    pub is_backward: u32,
    pub weight_of_row: *const f32,
    pub hidden_gradient: gmm_matrix,
    pub dots: gmm_matrix,
}
impl Default for gmm_activating {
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
pub const GMM_ROUTE: gmm_pass_kind = 0;
pub const GMM_GATHER: gmm_pass_kind = 1;
pub const GMM_ACTIVATE: gmm_pass_kind = 2;
pub const GMM_COMBINE: gmm_pass_kind = 3;
pub const GMM_SCORE: gmm_pass_kind = 4;
pub const GMM_QUANTIZE: gmm_pass_kind = 5;
pub const GMM_INDEX: gmm_pass_kind = 6;
pub type gmm_pass_kind = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_pass {
    pub kind: gmm_pass_kind,
    pub rows: i32,
    pub cols: i32,
    pub routing: *const gmm_routing,
    pub activating: *const gmm_activating,
    pub from: gmm_typed,
    pub to: gmm_typed,
    pub is_weighted: u32,
    pub ids: gmm_typed,
    pub bias: gmm_typed,
    pub scaling: gmm_scaling,
    pub scales: gmm_matrix,
    pub scratch: *mut ::std::os::raw::c_void,
    pub parts: i32,
    pub indexing: *const gmm_indexing,
}
impl Default for gmm_pass {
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
pub struct gmm_entry {
    pub place: i32,
    pub block: i32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct gmm_run {
    pub line: i32,
    pub first: i32,
    pub end: i32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct gmm_lines {
    pub per_head: i32,
    pub entries: *mut gmm_entry,
    pub by_length: *mut gmm_run,
    pub runs: *mut gmm_run,
    pub run_count: *mut i32,
}
impl Default for gmm_lines {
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
#[derive(Debug, Copy, Clone)]
pub struct gmm_sparsity {
    pub grid: gmm_grid,
    pub lines: gmm_lines,
    pub samples: u32,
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
pub struct gmm_indexing {
    pub grid: gmm_grid,
    pub row_starts: gmm_table,
    pub columns: gmm_table,
    pub rows: gmm_lines,
    pub cols: gmm_lines,
    pub mended_starts: *mut i32,
    pub row_of_block: *mut i32,
}
impl Default for gmm_indexing {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
