//! Runs a grouped GEMM on memory and a stream that the program made with `hip-runtime-sys`.
#![allow(unsafe_code)]

use std::ptr;

use groupmm::raw::hip;
use groupmm::{DType, Groups, Options, Product};
use hip_runtime_sys::hipMemcpyKind::{hipMemcpyDeviceToHost, hipMemcpyHostToDevice};
use hip_runtime_sys::{
    hipDeviceptr_t, hipError_t, hipFree, hipMalloc, hipMemcpy, hipStreamCreate, hipStreamDestroy,
    hipStreamSynchronize,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn check(status: hipError_t) -> Result<()> {
    if status == hipError_t::hipSuccess { Ok(()) } else { Err(format!("{status:?}").into()) }
}

struct Memory(hipDeviceptr_t);

impl Memory {
    fn holding<T: Copy>(values: &[T]) -> Result<Self> {
        let (mut memory, bytes) = (Self(ptr::null_mut()), size_of_val(values));
        // SAFETY: the copy fills exactly what was allocated.
        unsafe {
            check(hipMalloc(&mut memory.0, bytes))?;
            check(hipMemcpy(memory.0, values.as_ptr().cast(), bytes, hipMemcpyHostToDevice))?;
        }
        Ok(memory)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it is ours, and freeing waits for the device.
        let _ = unsafe { hipFree(self.0) };
    }
}

fn main() -> Result<()> {
    let device = hip::current_device()?;

    // Three tokens of width 2. The first goes to expert 0, none to expert 1, and two to expert 2.
    let tokens = Memory::holding(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    let weights = Memory::holding(&[1.0f32, 1.0, 9.0, 9.0, 10.0, 0.0])?;
    let ends = Memory::holding(&[1i32, 1, 3])?;
    let mut result = [0.0f32; 3];
    let out = Memory::holding(&result)?;

    // SAFETY: each shape covers exactly its memory, which waits for the device when it is dropped.
    let (a, b, offsets, d) = unsafe {
        (
            hip::tensor(device, tokens.0, DType::F32, &[3, 2], &[2, 1])?,
            hip::tensor(device, weights.0, DType::F32, &[3, 2, 1], &[2, 1, 1])?,
            hip::tensor(device, ends.0, DType::I32, &[3], &[1])?,
            hip::tensor_mut(device, out.0, DType::F32, &[3, 1], &[1, 1])?,
        )
    };
    let product = Product::ragged_rows(a, b, Groups::offsets(offsets))?;
    let mut plan = product.plan(d, &Options::default())?;
    let bytes = plan.workspace_bytes();
    let workspace = Memory::holding(&vec![0u8; bytes])?;

    let mut stream = ptr::null_mut();
    // SAFETY: the stream is live and on that device, and has finished before the result is read.
    unsafe {
        check(hipStreamCreate(&mut stream))?;
        hip::run(&mut plan, stream, workspace.0, bytes)?;
        check(hipStreamSynchronize(stream))?;
        check(hipStreamDestroy(stream))?;
        let to = result.as_mut_ptr().cast();
        check(hipMemcpy(to, out.0, size_of_val(&result), hipMemcpyDeviceToHost))?;
    }
    assert_eq!(result, [3.0, 30.0, 50.0]);
    println!("{result:?} from {} on {device}", plan.kernel().name);
    Ok(())
}
