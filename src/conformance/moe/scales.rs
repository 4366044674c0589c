//! The scales of a layer's FP8 weights and tokens, and the cases about those.

use super::layer::{ACTIVATIONS, Form, Layer};
use super::{each, verify};
use crate::conformance::spec::{Arrangement, BY_COLUMNS, Order, Padding};
use crate::conformance::{Context, Verdict};
use crate::ir::{BLOCK, WHOLE};
use crate::{Activation, DType};

/// Which weights of one GEMM share a scale.
#[derive(Debug, Clone, Copy)]
pub struct Blocks {
    /// Along K and along N. Either may be [`WHOLE`].
    pub depth: usize,
    pub width: usize,
    /// 2 if gates and ups have blocks apart, and else 1.
    pub parts: usize,
    pub dtype: DType,
}

impl Blocks {
    pub const USUAL: Self = Self::of(BLOCK, BLOCK);
    pub const CHANNEL: Self = Self::of(WHOLE, 1);
    pub const TENSOR: Self = Self::of(WHOLE, WHOLE);

    pub const fn of(depth: usize, width: usize) -> Self {
        Self { depth, width, parts: 1, dtype: DType::F32 }
    }

    pub const fn apart(self) -> Self {
        Self { parts: 2, ..self }
    }

    pub const fn in_type(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    fn across_part(self, n: usize) -> usize {
        if self.width == WHOLE { 1 } else { (n / self.parts).div_ceil(self.width) }
    }

    /// Of one expert's scales.
    pub fn shape(self, [k, n]: [usize; 2]) -> [usize; 2] {
        let down = if self.depth == WHOLE { 1 } else { k.div_ceil(self.depth) };
        [down, self.parts * self.across_part(n)]
    }

    /// The row and the column of the scale of a weight, in a matrix of `n` columns.
    pub fn place(self, [row, col]: [usize; 2], n: usize) -> [usize; 2] {
        let (part, within) = (col / (n / self.parts), col % (n / self.parts));
        [row / self.depth, part * self.across_part(n) + within / self.width]
    }
}

/// The activations are whole blocks, which the first GEMM may quantise itself. The rows end around
/// each 64 of a tile, and with few SMs a cluster's tiles follow each other.
pub fn moe_fp8_whole_blocks(context: &Context) -> Verdict {
    let full = [[1, 33, 0, 129, 256, 5], [64, 65, 193, 0, 2, 9], [128, 192, 3, 300, 0, 1]];
    let sizes = context.scaled(full, [[3, 0, 1, 0, 0, 0]; 3]);
    let widths = [[144, 128], [32, 384], [656, 128], [0, 128], [16, 256]].into_iter().cycle();
    let layers =
        ACTIVATIONS.into_iter().zip(widths).zip(0..).map(|((activation, widths), index)| {
            let layer = Layer {
                fp8: Some(DType::E4m3),
                blocks: [Blocks::USUAL.in_type([DType::F32, DType::E8m0][index / 2 % 2]); 2],
                activation,
                gradients: None,
                input: [DType::Bf16, DType::F16][index % 3 / 2],
                biases: [[Some(false), None, Some(true)][index % 3], None],
                as_lists: index % 5 == 4,
                poisoned: (index % 4 == 1).then_some(1),
                seed: index as u64,
                ..Layer::new(&sizes[index / 2 % 3], 2, widths)
            };
            if index % 3 == 0 { layer } else { layer.on_sms(index % 3 * 2) }
        });
    each(context, layers.take(context.scaled(ACTIVATIONS.len(), 1)), verify)
}

/// Each kind of scales in each type. Some widths end within a block, for gates and ups alike.
pub fn moe_fp8_scales(context: &Context) -> Verdict {
    use DType::{Bf16, E8m0, F16};
    let [usual, channel, tensor] = [Blocks::USUAL, Blocks::CHANNEL, Blocks::TENSOR];
    let [finer, finest, microscaled] = [(64, 64), (32, 32), (32, 1)].map(|(k, n)| Blocks::of(k, n));
    let cases = [
        ([tensor.apart().in_type(F16), channel.in_type(Bf16)], [144, 144]),
        ([usual.in_type(E8m0), usual.in_type(Bf16)], [144, 144]),
        ([finer.apart(), finest.in_type(E8m0)], [80, 80]),
        ([usual.apart(), usual], [256, 64]),
        ([tensor, tensor], [272, 144]),
        ([channel, channel], [1168, 272]),
        ([channel.in_type(E8m0), tensor.in_type(Bf16)], [131, 13]),
        ([usual.in_type(Bf16), usual.in_type(E8m0)], [1168, 656]),
        ([usual.in_type(F16), usual.in_type(F16)], [656, 128]),
        ([usual.apart().in_type(Bf16), finer], [400, 192]),
        ([finer, finer], [256, 192]),
        ([finest.in_type(Bf16), finest], [256, 96]),
        ([finest.apart(), finer], [67, 41]),
        ([microscaled.in_type(E8m0); 2], [160, 96]),
        ([usual, finer], [256, 64]),
        ([channel, tensor], [0, 8]),
        ([tensor, channel], [16, 0]),
    ];
    let cases = cases.into_iter().filter(|(_, [hidden, inner])| {
        context.is_full || context.device.is_cpu() || hidden * inner <= 144 * 144
    });
    let layers = cases.enumerate().flat_map(|(index, (blocks, widths))| {
        let layer = Layer {
            fp8: Some(DType::E4m3),
            blocks,
            gradients: None,
            input: DType::FLOATS[index % 3],
            seed: index as u64,
            ..Layer::new(&[context.scaled(133, 3), 0, 2], 2, widths)
        };
        let other = Layer {
            fp8: Some(DType::FP8[index % 2]),
            // It is exact, so that the second GEMM has no tolerance either.
            activation: Activation::named("reglu"),
            biases: [Some(false), Some(true)],
            tables: BY_COLUMNS,
            poisoned: Some(1),
            ..layer.clone()
        };
        let few = Layer { sizes: vec![1, 0, 2], tokens: 2, ..layer.clone() };
        [other, layer, few].into_iter().take(context.scaled(3, 1))
    });
    each(context, layers, verify)
}

/// Their scales are as fine as the weights' or coarser, in every form and with few tokens too.
pub fn moe_fp8_tokens(context: &Context) -> Verdict {
    use DType::{Bf16, E8m0, F16};
    let cases = [
        (Blocks::USUAL, Blocks::of(1, BLOCK)),
        (Blocks::of(64, 64), Blocks::of(1, BLOCK).in_type(E8m0)),
        (Blocks::CHANNEL, Blocks::of(1, WHOLE).in_type(Bf16)),
        (Blocks::TENSOR, Blocks::TENSOR),
        (Blocks::USUAL, Blocks::of(1, WHOLE).in_type(F16)),
        (Blocks::of(32, 1).in_type(E8m0), Blocks::of(1, 32).in_type(E8m0)),
        (Blocks::CHANNEL, Blocks::of(1, WHOLE)),
        (Blocks::USUAL, Blocks::of(1, WHOLE)),
    ];
    let layers = cases.into_iter().enumerate().flat_map(|(index, (blocks, x_blocks))| {
        let with = |top_k| Layer {
            fp8: Some(DType::FP8[usize::from(index == 4)]),
            blocks: [blocks; 2],
            x_blocks: Some(x_blocks),
            activation: Activation::named("reglu"),
            input: [Bf16, F16][index % 2],
            f32_outputs: index == 2,
            biases: [Some(false), Some(true)],
            gradients: None,
            seed: index as u64,
            ..Layer::new(
                &[context.scaled(133, 5), 0, 2],
                top_k,
                context.scaled([384, 128], [144, 48]),
            )
        };
        let rows = Arrangement(Order::RowMajor, Padding::Odd);
        let forms = [
            with(2),
            Layer { kept: Some(2), ..with(3) },
            Layer { form: Form::Mapped, chunks: 2, poisoned: Some(1), ..with(2) },
            with(1).unweighted().sorted(false, false),
            Layer { tables: BY_COLUMNS, ..with(1).batched(false) },
            Layer { rows, hidden: 131, ..with(2) },
        ];
        let count =
            if context.device.is_cpu() { forms.len() } else { context.scaled(forms.len(), 1) };
        forms.into_iter().cycle().skip(index).take(count)
    });
    each(context, layers, verify)
}
