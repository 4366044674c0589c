//! The cards and the GEMMs that both vendors' tests choose kernels for.

use crate::ir::DeviceInfo;
use crate::ir::dense_strides;
use crate::ir::{BLOCK, Gemm};
use crate::view::View;
use crate::{DType, Device, Groups, Operand, Options, Product, QuantizedWeights, Scaling, Tensor};

/// Its architecture, its SMs, and the KiB of shared memory that a CTA may have.
pub type Card = (u32, usize, usize);

pub fn described((architecture_id, sms, shared_kib): Card) -> DeviceInfo {
    DeviceInfo { architecture_id, sms, shared_bytes: shared_kib << 10, ..DeviceInfo::default() }
}

fn view(place: usize, dtype: DType, shape: &[usize]) -> View {
    View::new(Device::cpu(), place << 36, dtype, shape, &dense_strides(shape)).unwrap()
}

/// A linear layer whose weights are stored `[G, N, K]`, on addresses that are never read.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub sizes: &'a [i64],
    pub k: usize,
    pub n: usize,
    pub input: DType,
    pub has_bias: bool,
    /// As in Transformer Engine: lists of weights, and their gradients added into f32.
    pub has_lists: bool,
}

impl<'a> Layer<'a> {
    pub fn plain(sizes: &'a [i64], k: usize, n: usize) -> Self {
        Self { sizes, k, n, input: DType::Bf16, has_bias: false, has_lists: false }
    }

    /// The forward pass, the input gradient and the weight gradient.
    pub fn passes(self) -> [Gemm; 3] {
        let Self { sizes, k, n, input, has_bias, has_lists } = self;
        let (groups, rows) = (sizes.len(), sizes.iter().sum::<i64>() as usize);
        let stack = |place: usize, dtype, shape: &[usize]| match has_lists {
            true => Operand::List((0..groups).map(|g| view(place + g, dtype, shape)).collect()),
            false => Operand::One(view(place, dtype, &[&[groups], shape].concat())),
        };
        let tokens = |width| Tensor::from_view(view(1, input, &[rows, width]));
        let weights = stack(1000, input, &[n, k]).map(Tensor::from_view);
        let finish = |product: crate::Result<Product<'_>>, width, out, accumulate| {
            let options = Options { accumulate, ..Options::default() };
            let bias = stack(2000, input, &[width]).map(Tensor::from_view);
            let product = if has_bias { product.unwrap().with_bias(bias) } else { product };
            product.unwrap().into_gemm(out, &options)
        };
        let ragged = |k, weights, width| {
            let product = Product::ragged_rows(tokens(k), weights, Groups::sizes(sizes));
            finish(product, width, Operand::One(view(3000, input, &[rows, width])), false)
        };
        let wgrad = Product::wgrad(tokens(n), tokens(k), Groups::sizes(sizes));
        [
            ragged(k, weights.clone().map(Tensor::transposed), n),
            ragged(n, weights, k),
            finish(
                wgrad,
                k,
                stack(3000, if has_lists { DType::F32 } else { input }, &[n, k]),
                has_lists,
            ),
        ]
    }
}

/// Calls `visit` with the suite and the layer of each of the benchmark's workloads.
pub fn for_each_workload(mut visit: impl FnMut(&str, Layer<'_>)) {
    let workloads: Vec<serde_json::Value> =
        serde_json::from_str(include_str!("../../../bench/workloads.json")).unwrap();
    for workload in workloads {
        let sizes: Vec<i64> = serde_json::from_value(workload["sizes"].clone()).unwrap();
        let [k, n] = ["k", "n"].map(|key| workload[key].as_u64().unwrap() as usize);
        visit(workload["suite"].as_str().unwrap(), Layer::plain(&sizes, k, n));
    }
}

/// Calls `visit` with each layer of the suite `train`.
pub fn for_each_training_layer(mut visit: impl FnMut(Layer<'_>)) {
    let mut count = 0;
    for_each_workload(|suite, layer| {
        if suite == "train" {
            count += 1;
            visit(layer);
        }
    });
    assert_eq!(count, 7);
}

/// The layer's forward pass in FP8.
pub fn in_fp8(Layer { sizes, k, n, input, .. }: Layer, scaling: Scaling) -> Gemm {
    let (groups, rows) = (sizes.len(), sizes.iter().sum::<i64>() as usize);
    let tensor = |place, dtype, shape: &[usize]| Tensor::from_view(view(place, dtype, shape));
    let of_weights = match scaling {
        Scaling::Tensor => vec![groups],
        Scaling::Row => vec![groups, n],
        Scaling::Block => vec![groups, k.div_ceil(BLOCK), n.div_ceil(BLOCK)],
    };
    let a = (tensor(1, input, &[rows, k]), tensor(2, DType::F32, &scaling.shape_for(rows, k)));
    let b = (tensor(3, input, &[groups, n, k]).transposed(), tensor(4, DType::F32, &of_weights));
    let product = Product::fp8(a, b, Groups::sizes(sizes), scaling).unwrap();
    let out = Operand::One(view(5, DType::Bf16, &[rows, n]));
    product.into_gemm(out, &Options::default())
}

/// The layer's forward pass with MXFP4 weights. Their scales are contiguous along K, or else along N.
pub fn in_mxfp4(Layer { sizes, k, n, input, .. }: Layer, along_k: bool, options: &Options) -> Gemm {
    let (groups, rows) = (sizes.len(), sizes.iter().sum::<i64>() as usize);
    let tensor = |place, dtype, shape: &[usize]| Tensor::from_view(view(place, dtype, shape));
    let scales = match along_k {
        true => tensor(3, DType::U8, &[groups, n, k / 32]),
        false => tensor(3, DType::U8, &[groups, k / 32, n]).transposed(),
    };
    let b = QuantizedWeights::mxfp4(tensor(2, DType::U8, &[groups, n, k / 2]), scales).unwrap();
    let product = Product::ragged_rows(tensor(1, input, &[rows, k]), b, Groups::sizes(sizes));
    product.unwrap().into_gemm(Operand::One(view(4, input, &[rows, n])), options)
}
