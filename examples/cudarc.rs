//! Runs a grouped GEMM on buffers and a stream that cudarc owns.
#![allow(unsafe_code)]

use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};
use groupmm::{BackendKind, DType, Device, Groups, Options, Product, raw};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // This comes first: it reports a missing driver as an error, where cudarc would panic.
    let device = Device::new(BackendKind::Cutlass, 0)?;
    let stream = CudaContext::new(0)?.new_stream()?;

    // Three tokens of width 2. The first goes to expert 0, none to expert 1, and two to expert 2.
    let tokens = stream.clone_htod(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    let weights = stream.clone_htod(&[1.0f32, 1.0, 9.0, 9.0, 10.0, 0.0])?;
    let ends = stream.clone_htod(&[1i32, 1, 3])?;
    let mut out = stream.alloc_zeros::<f32>(3)?;
    {
        // While these guards live, cudarc counts the buffers as in use on the stream.
        let (tokens, _reading) = tokens.device_ptr(&stream);
        let (weights, _reading) = weights.device_ptr(&stream);
        let (ends, _reading) = ends.device_ptr(&stream);
        let (out, _writing) = out.device_ptr_mut(&stream);

        // SAFETY: each shape covers exactly its buffer, and cudarc frees none under queued work.
        let (a, b, ends, d) = unsafe {
            (
                raw::tensor(device, tokens as usize, DType::F32, &[3, 2], &[2, 1])?,
                raw::tensor(device, weights as usize, DType::F32, &[3, 2, 1], &[2, 1, 1])?,
                raw::tensor(device, ends as usize, DType::I32, &[3], &[1])?,
                raw::tensor_mut(device, out as usize, DType::F32, &[3, 1], &[1, 1])?,
            )
        };
        let mut plan =
            Product::ragged_rows(a, b, Groups::offsets(ends))?.plan(d, &Options::default())?;

        let bytes = plan.workspace_bytes();
        let mut buffer = stream.alloc_zeros::<u8>(bytes)?;
        let (workspace, _writing) = buffer.device_ptr_mut(&stream);
        // SAFETY: the stream is live and on that device, and frees the workspace in stream order.
        unsafe { raw::run(&mut plan, stream.cu_stream().cast(), workspace as usize, bytes) }?;
    }

    let result = stream.clone_dtoh(&out)?;
    assert_eq!(result, [3.0, 30.0, 50.0]);
    println!("{result:?}");
    Ok(())
}
