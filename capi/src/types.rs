//! Made by bindgen from `include/groupmm.h`; see `tests/abi.rs`.
#![allow(non_camel_case_types, dead_code, unsafe_code)]
#![allow(clippy::undocumented_unsafe_blocks)]

pub const GROUPMM_MAX_RANK: u32 = 4;
pub const GROUPMM_OK: groupmm_status = 0;
pub const GROUPMM_INVALID_ARGUMENT: groupmm_status = 1;
pub const GROUPMM_INVALID_TYPE: groupmm_status = 2;
pub const GROUPMM_UNSUPPORTED: groupmm_status = 3;
pub const GROUPMM_UNAVAILABLE: groupmm_status = 4;
pub const GROUPMM_OUT_OF_MEMORY: groupmm_status = 5;
pub const GROUPMM_RUNTIME_ERROR: groupmm_status = 6;
pub const GROUPMM_BAD_OFFSETS: groupmm_status = 7;
pub const GROUPMM_INTERNAL_ERROR: groupmm_status = 8;
pub type groupmm_status = ::std::os::raw::c_uint;
pub const GROUPMM_CPU: groupmm_runtime = 1;
pub const GROUPMM_CUDA: groupmm_runtime = 2;
pub const GROUPMM_HIP: groupmm_runtime = 3;
pub type groupmm_runtime = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct groupmm_device {
    pub runtime: groupmm_runtime,
    pub index: i32,
}
impl Default for groupmm_device {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GROUPMM_BF16: groupmm_dtype = 1;
pub const GROUPMM_F16: groupmm_dtype = 2;
pub const GROUPMM_F32: groupmm_dtype = 3;
pub const GROUPMM_I32: groupmm_dtype = 4;
pub const GROUPMM_I64: groupmm_dtype = 5;
pub const GROUPMM_E4M3: groupmm_dtype = 6;
pub const GROUPMM_E4M3_FNUZ: groupmm_dtype = 7;
pub const GROUPMM_E8M0: groupmm_dtype = 8;
pub const GROUPMM_U8: groupmm_dtype = 9;
pub type groupmm_dtype = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct groupmm_tensor {
    pub data: *mut ::std::os::raw::c_void,
    pub dtype: groupmm_dtype,
    pub rank: i32,
    pub shape: [i64; 4usize],
    pub strides: [i64; 4usize],
}
impl Default for groupmm_tensor {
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
pub struct groupmm_operand {
    pub tensor: groupmm_tensor,
    pub list: *const groupmm_tensor,
    pub list_length: i64,
}
impl Default for groupmm_operand {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GROUPMM_RAGGED_ROWS: groupmm_form = 1;
pub const GROUPMM_RAGGED_DEPTH: groupmm_form = 2;
pub const GROUPMM_RAGGED_COLUMNS: groupmm_form = 3;
pub const GROUPMM_BATCHED: groupmm_form = 4;
pub const GROUPMM_LIST: groupmm_form = 5;
pub const GROUPMM_COLUMN_SUMS: groupmm_form = 6;
pub type groupmm_form = ::std::os::raw::c_uint;
pub const GROUPMM_TENSOR_SCALES: groupmm_scaling = 1;
pub const GROUPMM_ROW_SCALES: groupmm_scaling = 2;
pub const GROUPMM_BLOCK_SCALES: groupmm_scaling = 3;
pub type groupmm_scaling = ::std::os::raw::c_uint;
pub const GROUPMM_MXFP4: groupmm_weight_format = 1;
pub const GROUPMM_NVFP4: groupmm_weight_format = 2;
pub const GROUPMM_INT4: groupmm_weight_format = 3;
pub const GROUPMM_FP8: groupmm_weight_format = 4;
pub type groupmm_weight_format = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct groupmm_quantized {
    pub struct_size: usize,
    pub format: groupmm_weight_format,
    pub is_transposed: i32,
    pub packed: groupmm_tensor,
    pub scales: groupmm_tensor,
    pub global_scales: groupmm_tensor,
    pub zero_points: groupmm_tensor,
}
impl Default for groupmm_quantized {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GROUPMM_GPTQ: groupmm_int4_layout = 1;
pub const GROUPMM_GPTQ_V2: groupmm_int4_layout = 2;
pub const GROUPMM_AWQ: groupmm_int4_layout = 3;
pub type groupmm_int4_layout = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct groupmm_problem {
    pub struct_size: usize,
    pub form: groupmm_form,
    pub device: groupmm_device,
    pub a: groupmm_operand,
    pub b: groupmm_operand,
    pub out: groupmm_operand,
    pub bias: groupmm_operand,
    pub sizes: groupmm_tensor,
    pub offs: groupmm_tensor,
    pub groups_on_host: i32,
    pub scale_a: groupmm_tensor,
    pub scale_b: groupmm_tensor,
    pub scaling: groupmm_scaling,
    pub reserved: i32,
    pub quantized: *const groupmm_quantized,
}
impl Default for groupmm_problem {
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
pub struct groupmm_options {
    pub struct_size: usize,
    pub alpha: f32,
    pub accumulate: i32,
    pub keep_tail: i32,
    pub batch_invariant: i32,
    pub allow_tf32: i32,
    pub max_sms: i32,
    pub rows_hint: i64,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct groupmm_weights {
    pub matrices: groupmm_operand,
    pub addresses: groupmm_tensor,
    pub offset: i64,
    pub shape: [i64; 2usize],
    pub strides: [i64; 2usize],
}
impl Default for groupmm_weights {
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
pub struct groupmm_slice {
    pub out: groupmm_tensor,
    pub a: groupmm_weights,
    pub b: groupmm_weights,
}
impl Default for groupmm_slice {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GROUPMM_SHRINK: groupmm_segment_form = 1;
pub const GROUPMM_EXPAND: groupmm_segment_form = 2;
pub const GROUPMM_LORA: groupmm_segment_form = 3;
pub type groupmm_segment_form = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct groupmm_segments {
    pub struct_size: usize,
    pub form: groupmm_segment_form,
    pub device: groupmm_device,
    pub x: groupmm_tensor,
    pub slices: *const groupmm_slice,
    pub slice_count: i64,
    pub offs: groupmm_tensor,
    pub ids: groupmm_tensor,
    pub ranks: groupmm_tensor,
    pub scales: groupmm_tensor,
    pub tables_on_host: i32,
    pub reserved: i32,
}
impl Default for groupmm_segments {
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
pub struct groupmm_quantization {
    pub struct_size: usize,
    pub scaling: groupmm_scaling,
    pub device: groupmm_device,
    pub x: groupmm_tensor,
    pub out: groupmm_tensor,
    pub scales: groupmm_tensor,
}
impl Default for groupmm_quantization {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GROUPMM_SWIGLU: groupmm_activation = 1;
pub const GROUPMM_GEGLU: groupmm_activation = 2;
pub const GROUPMM_GEGLU_TANH: groupmm_activation = 3;
pub const GROUPMM_GPT_OSS: groupmm_activation = 4;
pub const GROUPMM_SILU: groupmm_activation = 5;
pub const GROUPMM_GELU: groupmm_activation = 6;
pub const GROUPMM_GELU_TANH: groupmm_activation = 7;
pub const GROUPMM_RELU: groupmm_activation = 8;
pub const GROUPMM_RELU2: groupmm_activation = 9;
pub const GROUPMM_GPT_OSS_HALVES: groupmm_activation = 10;
pub const GROUPMM_SWIGLU_STEP: groupmm_activation = 11;
pub const GROUPMM_SWIGLU_SOFTCAP: groupmm_activation = 12;
pub const GROUPMM_REGLU: groupmm_activation = 13;
pub const GROUPMM_REGLU2: groupmm_activation = 14;
pub type groupmm_activation = ::std::os::raw::c_uint;
pub const GROUPMM_FORWARD: groupmm_pass = 1;
pub const GROUPMM_BACKWARD: groupmm_pass = 2;
pub type groupmm_pass = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct groupmm_lora {
    pub a: groupmm_tensor,
    pub b: groupmm_tensor,
    pub da: groupmm_tensor,
    pub db: groupmm_tensor,
    pub scale: f32,
    pub reserved: i32,
}
impl Default for groupmm_lora {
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
pub struct groupmm_moe {
    pub struct_size: usize,
    pub pass: groupmm_pass,
    pub device: groupmm_device,
    pub activation: groupmm_activation,
    pub gate_alpha: f32,
    pub gate_limit: f32,
    pub x: groupmm_tensor,
    pub expert_ids: groupmm_tensor,
    pub expert_weights: groupmm_tensor,
    pub w_in: groupmm_operand,
    pub w_out: groupmm_operand,
    pub bias_in: groupmm_tensor,
    pub bias_out: groupmm_tensor,
    pub scale_in: groupmm_tensor,
    pub scale_out: groupmm_tensor,
    pub saved: groupmm_tensor,
    pub y: groupmm_tensor,
    pub dy: groupmm_tensor,
    pub dx: groupmm_tensor,
    pub d_expert_weights: groupmm_tensor,
    pub dw_in: groupmm_operand,
    pub dw_out: groupmm_operand,
    pub d_bias_in: groupmm_tensor,
    pub d_bias_out: groupmm_tensor,
    pub expert_map: groupmm_tensor,
    pub offs: groupmm_tensor,
    pub sizes: groupmm_tensor,
    pub counts: groupmm_tensor,
    pub groups_on_host: i32,
    pub is_unsummed: i32,
    pub workspace_limit: usize,
    pub gate_softcap: f32,
    pub up_softcap: f32,
    pub x_scale: groupmm_tensor,
    pub lora_in: groupmm_lora,
    pub lora_out: groupmm_lora,
    pub lora_ids: groupmm_tensor,
    pub quantized_in: *const groupmm_quantized,
    pub quantized_out: *const groupmm_quantized,
}
impl Default for groupmm_moe {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GROUPMM_SORT: groupmm_routing_step = 1;
pub const GROUPMM_GATHER: groupmm_routing_step = 2;
pub const GROUPMM_COMBINE: groupmm_routing_step = 3;
pub const GROUPMM_WEIGHTS_GRADIENT: groupmm_routing_step = 4;
pub type groupmm_routing_step = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct groupmm_routing {
    pub struct_size: usize,
    pub step: groupmm_routing_step,
    pub device: groupmm_device,
    pub reserved: i32,
    pub expert_ids: groupmm_tensor,
    pub expert_weights: groupmm_tensor,
    pub expert_map: groupmm_tensor,
    pub offs: groupmm_tensor,
    pub row_of_slot: groupmm_tensor,
    pub row_experts: groupmm_tensor,
    pub tokens: groupmm_tensor,
    pub rows: groupmm_tensor,
    pub d_expert_weights: groupmm_tensor,
}
impl Default for groupmm_routing {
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
pub struct groupmm_layout {
    pub heads: i64,
    pub rows: i64,
    pub cols: i64,
    pub block: i64,
    pub blocks: i64,
    pub tables: *mut ::std::os::raw::c_void,
}
impl Default for groupmm_layout {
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
pub struct groupmm_indexing {
    pub struct_size: usize,
    pub device: groupmm_device,
    pub layout: groupmm_layout,
    pub row_starts: groupmm_tensor,
    pub columns: groupmm_tensor,
}
impl Default for groupmm_indexing {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const GROUPMM_SDD: groupmm_sparse_mode = 1;
pub const GROUPMM_DSD: groupmm_sparse_mode = 2;
pub const GROUPMM_DDS: groupmm_sparse_mode = 3;
pub type groupmm_sparse_mode = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct groupmm_sparse {
    pub struct_size: usize,
    pub mode: groupmm_sparse_mode,
    pub device: groupmm_device,
    pub layout: groupmm_layout,
    pub a: groupmm_tensor,
    pub b: groupmm_tensor,
    pub out: groupmm_tensor,
    pub is_transposed: i32,
    pub reserved: i32,
}
impl Default for groupmm_sparse {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
