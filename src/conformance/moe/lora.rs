//! Layers with adapters: their description, their tensors, their part of the reference, and cases.

use fastrand::Rng;

use super::fixture::input;
use super::layer::{Form, Gradient, Layer};
use super::{GATINGS, each, varied, verify};
use crate::conformance::array::{Array, Places};
use crate::conformance::bounds::{Bounds, RightOperand, Sum};
use crate::conformance::packed::Packing;
use crate::conformance::spec::{Arrangement, BY_COLUMNS, BY_ROWS, Order, Padding, pick};
use crate::conformance::{Context, Verdict};
use crate::{DType, Lora, Result, Stream};

/// For each of the two GEMMs.
const SCALES: [f32; 2] = [0.5, -2.0];

#[derive(Debug, Clone, Copy)]
pub(super) struct Adapters {
    /// For each GEMM that has an adapter.
    pub ranks: [Option<usize>; 2],
    pub are_f32: bool,
    /// For each GEMM, whether all experts share its A, and its B.
    pub shared: [[bool; 2]; 2],
    /// How many adapters the tokens choose among, if they do.
    pub bank: Option<usize>,
    pub arrangement: Arrangement,
}

impl Adapters {
    fn of_rank(rank: usize) -> Self {
        let (ranks, shared) = ([Some(rank); 2], [[false; 2]; 2]);
        Self { ranks, are_f32: false, shared, bank: None, arrangement: BY_COLUMNS }
    }

    /// That of A or of B.
    fn shape(&self, layer: &Layer, gemm: usize, side: usize) -> Vec<usize> {
        let ([k, n], rank) = (layer.extents()[gemm], self.ranks[gemm].unwrap_or(0));
        let experts = if self.shared[gemm][side] { 1 } else { layer.sizes.len() };
        self.bank.into_iter().chain([experts]).chain([[k, rank], [rank, n]][side]).collect()
    }
}

impl Layer {
    /// If it trains, it asks for the factors' gradients too.
    fn adapted(mut self, adapters: Adapters) -> Self {
        let gemms = (0..2).filter(|&gemm| adapters.ranks[gemm].is_some());
        let factors = gemms.flat_map(|gemm| [0, 1].map(|side| Gradient::Factor { gemm, side }));
        self.gradients = self.gradients.filter(|_| adapters.bank.is_none());
        self.gradients.iter_mut().for_each(|all| all.extend(factors.clone()));
        Self { adapters: Some(adapters), ..self }
    }

    pub fn saved_cols(&self) -> usize {
        let rank = self.adapters.and_then(|it| it.ranks[0]).unwrap_or(0);
        self.extents()[0][1] + rank.next_multiple_of(64)
    }

    /// A token's adapter in a bank of so many, if it has one.
    fn adapter_of(&self, token: usize, count: usize) -> Option<usize> {
        ((token * token / 3 + token + self.seed as usize) % (count + 1)).checked_sub(1)
    }
}

/// The tensors of a layer's adapters.
#[derive(Default)]
pub(super) struct Factors {
    pairs: [Option<[Array; 2]>; 2],
    ids: Option<Array>,
}

impl Factors {
    pub fn new(stream: &Stream, layer: &Layer) -> Result<Self> {
        let Some(given) = layer.adapters else { return Ok(Self::default()) };
        let dtype = if given.are_f32 { DType::F32 } else { layer.input };
        let factor = |gemm, side| Self::one(stream, layer, dtype, [gemm, side]);
        let pair = |gemm: usize| -> Result<_> {
            given.ranks[gemm].map(|_| Ok([factor(gemm, 0)?, factor(gemm, 1)?])).transpose()
        };
        let ids =
            given.bank.map(|_| Array::new(stream, layer.ids, &layer.token_shape(), layer.tables));
        let mut ids = ids.transpose()?;
        if let Some(ids) = &mut ids {
            // Planning on the CPU checks them.
            ids.upload_integers(stream, &vec![-1; layer.kept_tokens()])?;
        }
        Ok(Self { pairs: [pair(0)?, pair(1)?], ids })
    }

    /// A factor, or its gradient.
    pub fn one(
        stream: &Stream,
        layer: &Layer,
        dtype: DType,
        [gemm, side]: [usize; 2],
    ) -> Result<Array> {
        let given = layer.adapters.expect("only a layer with adapters has factors");
        Array::new(stream, dtype, &given.shape(layer, gemm, side), given.arrangement)
    }

    pub fn refill(&mut self, stream: &Stream, layer: &Layer, rng: &mut Rng) -> Result<()> {
        for factor in self.pairs.iter_mut().flatten().flatten() {
            let mut number =
                || if layer.is_real { rng.f32() - 0.5 } else { rng.i32(-1..=1) as f32 };
            factor.fill(None, |_, _| number() * 0.25);
            factor.upload(stream)?;
        }
        let Some((ids, count)) = self.ids.as_mut().zip(layer.adapters.and_then(|it| it.bank))
        else {
            return Ok(());
        };
        // An id past the bank would set a flag of the device, which other cases read.
        let none = |token: usize| [-1, i32::MIN.into()][token % 2];
        let id = |token| layer.adapter_of(token, count).map_or(none(token), |id| id as i64);
        ids.upload_integers(stream, &Vec::from_iter((0..layer.kept_tokens()).map(id)))
    }

    pub fn lora(&self) -> Lora<'_> {
        let mut lora = Lora::default();
        if let Some([a, b]) = &self.pairs[0] {
            lora = lora.factors_in(input(a), input(b), SCALES[0]);
        }
        if let Some([a, b]) = &self.pairs[1] {
            lora = lora.factors_out(input(a), input(b), SCALES[1]);
        }
        self.ids.iter().fold(lora, |lora, ids| lora.ids(input(ids)))
    }

    /// What a token's adapter adds to an expert's GEMM, and to its transpose.
    pub fn updates(&self, layer: &Layer, [gemm, expert, token]: [usize; 3]) -> Option<[Update; 2]> {
        let (given, pair) = (layer.adapters?, self.pairs[gemm].as_ref()?);
        let adapter = match given.bank {
            Some(count) => layer.adapter_of(token, count)?,
            None => 0,
        };
        let matrix = |side: usize, is_transposed: bool| {
            let (array, shape) = (&pair[side], given.shape(layer, gemm, side));
            let [experts, rows, _] = shape[shape.len() - 3..] else { unreachable!() };
            let (all, first) = (array.places(None), (adapter * experts + expert % experts) * rows);
            let places = Places { rows: all.rows[first..first + rows].into(), cols: all.cols };
            let places = if is_transposed { places.transposed() } else { places };
            let rounded = array.gather(&places).into_iter().map(|it| layer.input.round(it as f32));
            RightOperand::new(rounded.map(f64::from).collect(), places.cols.len())
        };
        let update = |first: usize| {
            let [a, b] = [first, 1 - first].map(|side| matrix(side, first == 1));
            Update { a, b, scale: Bounds::exactly(SCALES[gemm].into()), dtype: layer.input }
        };
        Some([update(0), update(1)])
    }
}

pub(super) struct Update {
    a: RightOperand,
    b: RightOperand,
    scale: Bounds,
    dtype: DType,
}

impl Update {
    pub fn shrunk(&self, row: &[Bounds]) -> Vec<Bounds> {
        let sums = self.a.sums(row, 0).into_iter();
        sums.map(|sum| sum.bounds().times(self.scale).stored(self.dtype)).collect()
    }

    /// Adds any update to the weights' own result. A backend may have stored that in `dtype` first.
    pub fn add(update: Option<Self>, row: &[Bounds], own: Vec<Sum>, dtype: DType) -> Vec<Bounds> {
        let own = own.into_iter().map(Sum::bounds);
        let Some(update) = update else { return own.collect() };
        let expanded = update.b.sums(&update.shrunk(row), 0);
        own.zip(expanded).map(|(own, sum)| sum.plus(own.perhaps_stored(dtype)).bounds()).collect()
    }
}

/// Those of A and of B, for each of the two GEMMs.
pub(super) fn zero_gradients(layer: &Layer) -> [[Vec<Sum>; 2]; 2] {
    let len =
        |gemm, side| layer.adapters.map_or(0, |it| it.shape(layer, gemm, side).iter().product());
    [0, 1].map(|gemm| [0, 1].map(|side| vec![Sum::EMPTY; len(gemm, side)]))
}

/// Adds a slot's terms to the gradients of A and of B, of one of the two GEMMs.
pub(super) fn add_to_gradients(
    gradients: &mut [Vec<Sum>; 2],
    ([forward, backward], expert): (&[Update; 2], usize),
    [input, gradient]: [&[Bounds]; 2],
) {
    let terms = [[input, &backward.shrunk(gradient)], [&forward.shrunk(input), gradient]];
    for (sums, [left, right]) in gradients.iter_mut().zip(terms) {
        // A factor that all experts share has one matrix.
        let first = (expert * left.len() * right.len()).checked_rem(sums.len()).unwrap_or(0);
        let products = left.iter().flat_map(|x| right.iter().map(|&y| x.times(y)));
        sums[first..].iter_mut().zip(products).for_each(|(sum, term)| *sum = sum.plus(term));
    }
}

/// Gives the layer adapters that are drawn from its seed.
pub(super) fn random(layer: Layer) -> Layer {
    let rng = &mut Rng::with_seed(layer.seed);
    let ranks = [Some(pick(rng, &[3, 8, 16, 40])), pick(rng, &[None, Some(16)])];
    layer.adapted(Adapters {
        ranks: if rng.bool() { ranks } else { [ranks[1], ranks[0]] },
        are_f32: rng.bool(),
        shared: [[(); 2]; 2].map(|pair| pair.map(|()| rng.usize(..4) == 0)),
        bank: pick(rng, &[None, None, Some(3)]),
        arrangement: pick(rng, &[BY_ROWS, BY_COLUMNS]),
    })
}

/// Ranks around a vector, an MMA and a k-block, with an H and an I that end within a k-block.
pub fn moe_lora_ranks(context: &Context) -> Verdict {
    let full = [16, 1, 72, 8, 5, 64, 16, 130, 24, 0, 32, 16];
    let ranks = context.scaled(&full[..], &[16, 1, 72]);
    let layers = ranks.iter().zip(0..).map(|(&rank, index)| {
        let widths = context.scaled([[136, 72], [264, 200], [64, 8]][index % 3], [24, 16]);
        let layer = Layer::new(&[context.scaled(290, 9), 0, 5], 2, widths);
        layer.adapted(Adapters { are_f32: index % 2 == 1, ..Adapters::of_rank(rank) })
    });
    each(context, varied(layers, &GATINGS), verify)
}

/// Either adapter alone, shared factors, other layouts, and each form of the layer.
pub fn moe_lora_forms(context: &Context) -> Verdict {
    let layer = Layer::new(&[context.scaled(140, 9), 0, 5], 2, [context.scaled(72, 24), 16]);
    let plain = Adapters::of_rank(8);
    let arranged = |order, padding| Adapters { arrangement: Arrangement(order, padding), ..plain };
    let mut adding = Layer { f32_outputs: true, biases: [Some(true); 2], ..layer.clone() };
    adding.options.accumulate = true;
    let inference = Layer { gradients: None, ..layer.clone() };
    let frozen = Layer { gradients: Some(vec![Gradient::X]), is_real: true, ..layer.clone() };
    let layers = [
        frozen.adapted(Adapters { are_f32: true, ..arranged(Order::Interleaved, Padding::None) }),
        adding.adapted(Adapters { shared: [[true, false], [false, true]], ..plain }),
        Layer { fp8: Some(DType::E4m3), gradients: Some(vec![Gradient::X]), ..layer.clone() }
            .adapted(plain),
        layer.clone().packed([Some(Packing::MXFP4); 2]).adapted(plain),
        Layer { chunks: 2, ..layer.clone() }.packed([Some(Packing::NVFP4); 2]).adapted(plain),
        layer.clone().sorted(false, true).adapted(Adapters { ranks: [Some(3), None], ..plain }),
        layer.clone().batched(true).adapted(Adapters { ranks: [None, Some(16)], ..plain }),
        layer.clone().adapted(Adapters { shared: [[false, true], [true, false]], ..plain }),
        Layer { form: Form::Mapped, chunks: 3, ..inference }.adapted(plain),
        Layer { is_unsummed: true, ..layer.clone() }
            .adapted(arranged(Order::RowMajor, Padding::Odd)),
        Layer { as_lists: true, poisoned: Some(3), ..layer.clone() }.adapted(plain),
        Layer { rows: BY_COLUMNS, ..layer }.adapted(arranged(Order::Scattered, Padding::None)),
    ];
    let empty = [(&[0, 0][..], [16, 8]), (&[], [16, 8]), (&[3, 2], [0, 8]), (&[3, 2], [16, 0])];
    let shared = Adapters { shared: [[true, false]; 2], ..plain };
    let empty = empty.map(|(sizes, widths)| Layer::new(sizes, 2, widths).adapted(shared));
    // Its second GEMM could write the result itself, but in f16 must not add to that.
    let sorted = Layer::new(&[9, 5], 2, [24, 16]).sorted(false, false).unweighted();
    let sorted = Layer { input: DType::F16, is_real: true, ..sorted }.adapted(plain);
    each(context, varied(layers.into_iter().chain(empty), &GATINGS).chain([sorted]), verify)
}

/// With few rows for their adapters each is a segment, and with many they are sorted.
pub fn moe_lora_banks(context: &Context) -> Verdict {
    let few = Layer::new(&[3, 0, 5, 1], 2, [context.scaled(264, 24), 16]);
    let many = Layer::new(&[context.scaled(400, 15), 0, 5], 2, [24, context.scaled(136, 8)]);
    let bank = |count, rank| Adapters { bank: Some(count), ..Adapters::of_rank(rank) };
    let scattered = Arrangement(Order::Scattered, Padding::Odd);
    let layers = [
        few.clone().adapted(bank(5, 16)),
        many.clone().adapted(Adapters { shared: [[true, false], [false, true]], ..bank(2, 8) }),
        few.clone().adapted(Adapters { are_f32: true, arrangement: BY_ROWS, ..bank(3, 5) }),
        Layer { chunks: 3, ids: DType::I32, ..many.clone() }.adapted(bank(3, 16)),
        Layer { fp8: Some(DType::E4m3), ..few.clone() }.adapted(bank(2, 8)),
        many.clone().batched(false).adapted(Adapters { arrangement: scattered, ..bank(2, 3) }),
        many.clone()
            .sorted(false, false)
            .adapted(Adapters { ranks: [None, Some(8)], ..bank(1, 8) }),
        few.clone().packed([Some(Packing::MXFP4); 2]).adapted(bank(2, 16)),
        few.adapted(bank(0, 8)),
        many.adapted(bank(context.scaled(200, 9), 8)),
    ];
    each(context, varied(layers, &GATINGS), verify)
}
