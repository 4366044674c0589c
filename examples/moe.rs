//! One grouped GEMM of an expert layer, on a GPU if there is one, checked against a plain loop.

use groupmm::{Device, Groups, Options, Product, Stream, Tensor, TensorMut, bf16};

/// How many tokens each expert gets: uneven, and some get none.
const SIZES: [i32; 8] = [301, 0, 17, 96, 1, 0, 554, 55];
const HIDDEN: usize = 512;
const INNER: usize = 768;

/// Values from {-1, 0, 1}, so that every sum is exact.
fn values(len: usize, seed: usize) -> Vec<bf16> {
    (0..len).map(|i| bf16::from_f32(((i * seed + i / 7) % 101 % 3) as f32 - 1.0)).collect()
}

fn main() -> groupmm::Result<()> {
    let (experts, tokens) = (SIZES.len(), SIZES.iter().sum::<i32>() as usize);
    let (x, w) = (values(tokens * HIDDEN, 13), values(experts * INNER * HIDDEN, 29));

    let mut stream = Stream::new(Device::preferred()?)?;
    let (x_buffer, w_buffer, sizes) =
        (stream.upload(&x)?, stream.upload(&w)?, stream.upload(&SIZES)?);
    let mut y_buffer = stream.zeros::<bf16>(tokens * INNER)?;

    // The weights are stored as a linear layer's are, and transposed by their strides.
    let rows = Tensor::new(&x_buffer, &[tokens, HIDDEN])?;
    let weights = Tensor::new(&w_buffer, &[experts, INNER, HIDDEN])?.transposed();
    let out = TensorMut::new(&mut y_buffer, &[tokens, INNER])?;
    let mut plan = Product::ragged_rows(rows, weights, Groups::sizes(&sizes))?
        .plan(out, &Options::default())?;
    println!("{}", plan.explain());
    plan.run(&mut stream)?;
    let y = stream.download(&y_buffer)?;

    let [x, w] = [x, w].map(|values| Vec::from_iter(values.into_iter().map(f32::from)));
    let owners = SIZES.iter().zip(w.chunks(INNER * HIDDEN));
    let weights_of_each_token = owners.flat_map(|(&size, weights)| vec![weights; size as usize]);
    for ((token, weights), result) in
        x.chunks(HIDDEN).zip(weights_of_each_token).zip(y.chunks(INNER))
    {
        for (column, &found) in weights.chunks(HIDDEN).zip(result) {
            assert_eq!(found, bf16::from_f32(token.iter().zip(column).map(|(x, w)| x * w).sum()));
        }
    }
    println!("All {} elements match a plain loop.", y.len());
    Ok(())
}
