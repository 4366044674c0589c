//! Runs a layer of experts and a batch of LoRA adapters on candle's tensors, and checks both against
//! candle's own operations.

mod ops;

use candle_core::{D, DType, Device, IndexOp, Result, Tensor, bail};

const TOKENS: usize = 37;
const HIDDEN: usize = 64;

/// A stack of linear layers, whose outputs vary as much as their inputs.
fn weights(shape: [usize; 3], dtype: DType) -> Result<Tensor> {
    Tensor::randn(0f32, (shape[2] as f32).sqrt().recip(), &shape, &Device::Cpu)?.to_dtype(dtype)
}

fn rows(cols: usize, dtype: DType) -> Result<Tensor> {
    Tensor::randn(0f32, 1.0, (TOKENS, cols), &Device::Cpu)?.to_dtype(dtype)
}

/// The references are in f32, since candle does not multiply bf16 on the CPU.
fn upcast<const N: usize>(tensors: [&Tensor; N]) -> Result<[Tensor; N]> {
    let floats = tensors.iter().map(|tensor| tensor.to_dtype(DType::F32));
    Ok(floats.collect::<Result<Vec<_>>>()?.try_into().expect("there are N"))
}

fn compare(name: &str, found: &Tensor, expected: &Tensor) -> Result<()> {
    let norm = |tensor: &Tensor| tensor.sqr()?.sum(D::Minus1)?.sqrt();
    let errors = (norm(&(found.to_dtype(DType::F32)? - expected)?)? / norm(expected)?)?;
    // A few roundings to the type, or in f32 the order of the sums.
    let (dtype, errors) = (found.dtype(), errors.to_vec1::<f32>()?);
    let bound = if dtype == DType::BF16 { 4.0 * groupmm::bf16::EPSILON.to_f32() } else { 1e-5 };
    if let Some(row) = errors.iter().position(|error| error.is_nan() || *error > bound) {
        bail!("{name} in {dtype:?}: row {row} is {:e} of its length from candle's", errors[row]);
    }
    let worst = errors.into_iter().fold(0.0, f32::max);
    println!("{name} in {dtype:?}: each row is within {worst:.1e} of candle's");
    Ok(())
}

fn check_moe(dtype: DType) -> Result<()> {
    let (experts, top_k, inner) = (8, 2, 48);
    let x = rows(HIDDEN, dtype)?;
    // They are stored as linear layers' are, and transposed by their strides.
    let w_in = weights([experts, 2 * inner, HIDDEN], dtype)?.t()?;
    let w_out = weights([experts, HIDDEN, inner], dtype)?.t()?;
    let scores = rows(experts, DType::F32)?.exp()?;
    let (best, order) = scores.broadcast_div(&scores.sum_keepdim(1)?)?.sort_last_dim(false)?;
    let (ids, shares) = (order.narrow(1, 0, top_k)?, best.narrow(1, 0, top_k)?);

    let y = ops::moe(&x, [&w_in, &w_out], &ids, &shares)?;

    let [x, w_in, w_out] = upcast([&x, &w_in, &w_out])?;
    let mut expected = x.zeros_like()?;
    for expert in 0..experts {
        let hidden = x.matmul(&w_in.i(expert)?)?;
        let activations = (hidden.i((.., ..inner))?.silu()? * hidden.i((.., inner..))?)?;
        let share = (ids.eq(expert as u32)?.to_dtype(DType::F32)? * &shares)?.sum_keepdim(1)?;
        expected = (expected + activations.matmul(&w_out.i(expert)?)?.broadcast_mul(&share)?)?;
    }
    compare("moe", &y, &expected)
}

fn check_lora(dtype: DType) -> Result<()> {
    let (rank, scales) = (16, [2f32, 0.5, 1.0]);
    let x = rows(HIDDEN, dtype)?;
    let a = weights([scales.len(), rank, HIDDEN], dtype)?.t()?;
    let b = weights([scales.len(), HIDDEN, rank], dtype)?.t()?;
    // Every fourth row has no adapter.
    let ids = Tensor::from_iter((0..TOKENS as i64).map(|row| row % 4 - 1), &Device::Cpu)?;
    // The base model's Q, K and V, of which only K is adapted.
    let qkv = rows(3 * HIDDEN, dtype)?;
    let [q, k, v] = [0, 1, 2].map(|part| qkv.copy()?.narrow(1, part * HIDDEN, HIDDEN));

    let keys = qkv.narrow(1, HIDDEN, HIDDEN)?;
    ops::add_lora(&keys, &x, [&a, &b], &ids, &Tensor::new(&scales, &Device::Cpu)?)?;

    let [x, a, b, q, mut k, v] = upcast([&x, &a, &b, &q?, &k?, &v?])?;
    for (adapter, scale) in scales.into_iter().enumerate() {
        let uses = ids.eq(adapter as i64)?.to_dtype(DType::F32)?.unsqueeze(1)?;
        let update = (x.matmul(&a.i(adapter)?)?.matmul(&b.i(adapter)?)? * f64::from(scale))?;
        k = (k + update.broadcast_mul(&uses)?)?;
    }
    compare("lora", &qkv, &Tensor::cat(&[q, k, v], 1)?)
}

fn main() -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        check_moe(dtype)?;
        check_lora(dtype)?;
    }
    Ok(())
}
