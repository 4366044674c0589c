//! The reference for a layer: naive loops, which round where its documentation says.

use std::iter::repeat;

use super::activation::activate;
use super::fixture::Fixture;
use super::layer::Layer;
use super::lora::{self, Update};
use crate::DType;
use crate::conformance::bounds::{Bounds, RightOperand, Sum};
use crate::conformance::fp8::scaled_sums;
use crate::ir::BLOCK;

/// What the two passes must give. Matrices lie row after row, and expert after expert.
#[derive(Default)]
pub(super) struct Reference {
    pub y: Vec<Sum>,
    /// In the order of the experts, and then of their slots.
    pub saved: Vec<Bounds>,
    pub dx: Vec<Sum>,
    pub d_expert_weights: Vec<Sum>,
    /// One for each of the two GEMMs.
    pub d_weights: [Vec<Sum>; 2],
    pub d_biases: [Vec<Sum>; 2],
    /// Of A and of B, for each.
    pub d_factors: [[Vec<Sum>; 2]; 2],
}

/// One expert's part in one of the two GEMMs.
struct Projection<'a> {
    fixture: &'a Fixture,
    expert: usize,
    gemm: usize,
    forward: RightOperand,
    backward: RightOperand,
}

impl<'a> Projection<'a> {
    fn new(fixture: &'a Fixture, expert: usize, gemm: usize) -> Self {
        let [k, n] = fixture.layer.extents()[gemm];
        let (array, places) = fixture.weights_of(gemm, expert);
        let forward = RightOperand::new(array.gather(&places), n);
        let mut transposed = array.gather(&places.transposed());
        // Gradients go through the values that FP8 weights stand for, in the tokens' type.
        if let Some(scales) = fixture.scales.as_ref().map(|scales| &scales[gemm]) {
            for (index, value) in transposed.iter_mut().enumerate() {
                let [down, across] = fixture.layer.blocks[gemm].place([index % k, index / k], n);
                let scale = scales.values[scales.place(&[expert, down, across])];
                *value = fixture.layer.input.round(*value as f32 * scale).into();
            }
        }
        let backward = RightOperand::new(transposed, k);
        Self { fixture, expert, gemm, forward, backward }
    }

    /// A token's row in FP8, and the scale of each part of it that the weights' scales cover.
    fn quantized(&self, row: &[Bounds], token: usize, format: DType) -> [Vec<Bounds>; 2] {
        let (layer, depth) = (&self.fixture.layer, self.fixture.layer.blocks[self.gemm].depth);
        let given = self.fixture.x_scale.as_ref().zip(layer.x_blocks);
        if let Some((scales, blocks)) = given.filter(|_| self.gemm == 0) {
            let places = scales.places(None);
            let covering = (0..row.len()).step_by(depth).map(|col| {
                let [down, across] = blocks.place([token, col], row.len());
                scales.exact_value(places.rows[down] + places.cols[across])
            });
            return [row.into(), covering.collect()];
        }
        let (mut codes, mut own_scales) = (Vec::new(), Vec::new());
        let divide = |a: f64, b: f64| f64::from(a as f32 / b as f32);
        for block in row.chunks(depth) {
            let least = Bounds::around(block.iter().map(|v| v.low.max(-v.high))).high;
            let most = Bounds::around(block.iter().flat_map(|v| v.ends().map(f64::abs))).high;
            let scale = [least, most].map(|size| {
                let scale = divide(size, format.largest().into());
                scale.clamp(f32::MIN_POSITIVE.into(), f64::INFINITY)
            });
            codes.extend(block.iter().map(|value| {
                let quotients = value.ends().map(|end| scale.map(|scale| divide(end, scale)));
                Bounds::around(quotients.into_iter().flatten()).rounded(format)
            }));
            own_scales.push(Bounds::around(scale));
        }
        [codes, own_scales]
    }

    fn sums_in_fp8(&self, row: &[Bounds], token: usize) -> Option<Vec<Sum>> {
        let layer = &self.fixture.layer;
        let (scales, blocks) = (&self.fixture.scales.as_ref()?[self.gemm], layer.blocks[self.gemm]);
        let [codes, own_scales] = self.quantized(row, token, layer.fp8?);
        let (n, depth) = (layer.extents()[self.gemm][1], blocks.depth.min(BLOCK));
        Some(scaled_sums(&codes, (&self.forward, n), depth, |part, col| {
            let [down, across] = blocks.place([part * depth, col], n);
            [own_scales[down], scales.exact_value(scales.place(&[self.expert, down, across]))]
        }))
    }

    fn bias(&self, col: usize) -> Option<Bounds> {
        let bias = self.fixture.biases[self.gemm].as_ref()?;
        Some(bias.exact_value(bias.place(&[self.expert, col])))
    }

    /// What a token's adapter adds to it, and to its transpose.
    fn updates(&self, token: usize) -> Option<[Update; 2]> {
        self.fixture.factors.updates(&self.fixture.layer, [self.gemm, self.expert, token])
    }

    /// Before it is rounded. A backend may round the weights' own part to `dtype`.
    fn project_back(&self, row: &[Bounds], token: usize, dtype: DType) -> Vec<Bounds> {
        let update = self.updates(token).map(|[_, backward]| backward);
        Update::add(update, row, self.backward.sums(row, 0), dtype)
    }

    fn project(&self, row: &[Bounds], token: usize, dtype: DType) -> Vec<Bounds> {
        let sums = self.sums_in_fp8(row, token).unwrap_or_else(|| self.forward.sums(row, 0));
        let biased = |(col, sum): (usize, Sum)| self.bias(col).into_iter().fold(sum, Sum::plus);
        let sums = sums.into_iter().enumerate().map(biased).collect();
        let update = self.updates(token).map(|[forward, _]| forward);
        Update::add(update, row, sums, dtype).into_iter().map(|it| it.stored(dtype)).collect()
    }
}

/// What one expert's slots leave for the gradients of its weights: a row of each for each slot.
#[derive(Default)]
struct Trace {
    x: Vec<f64>,
    dy: Vec<f64>,
    weighted_activations: Vec<Vec<Bounds>>,
    weighted_dy: Vec<Vec<Bounds>>,
    d_hidden: Vec<Vec<Bounds>>,
}

fn column(rows: &[Vec<Bounds>], col: usize) -> Vec<Bounds> {
    rows.iter().map(|row| row[col]).collect()
}

fn add_row(sums: &mut [Sum], row: impl IntoIterator<Item = Bounds>) {
    sums.iter_mut().zip(row).for_each(|(sum, term)| *sum = sum.plus(term));
}

impl Reference {
    pub fn new(fixture: &Fixture) -> Self {
        let layer = &fixture.layer;
        let [y, dx, d_expert_weights] = [&fixture.y, &fixture.x, &fixture.expert_weights]
            .map(|like| vec![Sum::EMPTY; like.places(None).each().count()]);
        let inputs = [&fixture.x, &fixture.dy, &fixture.expert_weights]
            .map(|array| array.exact_values(&array.places(None)));
        let d_factors = lora::zero_gradients(layer);
        let mut reference = Self { y, dx, d_expert_weights, d_factors, ..Self::default() };
        for (expert, slots) in layer.slots_by_expert().into_iter().enumerate() {
            let projections = [0, 1].map(|gemm| Projection::new(fixture, expert, gemm));
            let mut trace = Trace::default();
            for slot in slots {
                reference.add_slot((layer, &inputs), &projections, slot, &mut trace);
            }
            if layer.gradients.is_some() {
                reference.add_expert(layer.extents(), trace);
            }
        }
        reference
    }

    fn add_slot(
        &mut self,
        (layer, [x, dy, weights]): (&Layer, &[Vec<Bounds>; 3]),
        [first, second]: &[Projection; 2],
        slot: usize,
        trace: &mut Trace,
    ) {
        let (dtype, token, width) = (layer.input, slot / layer.top_k, layer.hidden);
        let (weight, result) = (weights[slot], slot / layer.slots_per_result());
        let [x, dy] =
            [(x, token), (dy, result)].map(|(all, row)| all[row * width..][..width].to_vec());

        // What has yet to be weighted is never rounded to f16.
        let unweighted = if dtype == DType::F16 { DType::F32 } else { dtype };
        let hidden = first.project(&x, token, dtype);
        let activate = |col| activate(layer.activation, &hidden, col, layer.inner);
        let activated = Vec::from_iter((0..layer.inner).map(activate));
        let activations = Vec::from_iter(activated.iter().map(|one| one.value.stored(dtype)));
        let weighted = second
            .project(&activations, token, unweighted)
            .into_iter()
            .map(|value| value.times(weight));
        add_row(&mut self.y[result * width..], weighted);
        if layer.gradients.is_none() {
            return;
        }

        // The padding of a saved row stays as it was.
        let shrunk = first.updates(token).into_iter().flat_map(|[forward, _]| forward.shrunk(&x));
        let row = hidden.iter().copied().chain(shrunk).chain(repeat(Bounds::exactly(f64::NAN)));
        self.saved.extend(row.take(layer.saved_cols()));
        let (mut d_hidden, mut weighted, mut d_weight) = (hidden, Vec::new(), Sum::EMPTY);
        for (one, gradient) in
            activated.into_iter().zip(second.project_back(&dy, token, unweighted))
        {
            let value = one.value.perhaps_stored(dtype);
            let gradient = gradient.perhaps_stored(unweighted);
            d_weight = d_weight.plus(value.times(gradient));
            weighted.push(value.times(weight).stored(dtype));
            for (col, slope) in [one.gate].into_iter().chain(one.up) {
                d_hidden[col] = gradient.times(weight).times(slope).stored(dtype);
            }
        }
        let biased = (0..width).filter_map(|col| Some(second.bias(col)?.times(dy[col])));
        self.d_expert_weights[slot] = biased.fold(d_weight, Sum::plus);
        let dx = first.project_back(&d_hidden, token, dtype).into_iter();
        add_row(&mut self.dx[token * width..], dx.map(|value| value.stored(dtype)));
        for (projection, rows) in [(first, [&x[..], &d_hidden]), (second, [&weighted, &dy])] {
            if let Some(updates) = projection.updates(token) {
                let sums = &mut self.d_factors[projection.gemm];
                lora::add_to_gradients(sums, (&updates, projection.expert), rows);
            }
        }

        trace.x.extend(x.iter().map(|exact| exact.low));
        trace.dy.extend(dy.iter().map(|exact| exact.low));
        trace.weighted_activations.push(weighted);
        let weighted_dy = dy.iter().map(|value| value.times(weight).stored(layer.output()));
        trace.weighted_dy.push(weighted_dy.collect());
        trace.d_hidden.push(d_hidden);
    }

    fn add_expert(&mut self, [[width, n_in], [inner, _]]: [[usize; 2]; 2], trace: Trace) {
        let [x, dy] = [trace.x, trace.dy].map(|rows| RightOperand::new(rows, width));
        let columns = Vec::from_iter((0..n_in).map(|j| x.sums(&column(&trace.d_hidden, j), 0)));
        self.d_weights[0].extend((0..width).flat_map(|i| columns.iter().map(move |sums| sums[i])));
        let rows = (0..inner).flat_map(|i| dy.sums(&column(&trace.weighted_activations, i), 0));
        self.d_weights[1].extend(rows);
        let summed = [(trace.d_hidden, n_in), (trace.weighted_dy, width)];
        for (sums, (rows, cols)) in self.d_biases.iter_mut().zip(summed) {
            sums.extend(
                (0..cols).map(|j| column(&rows, j).into_iter().fold(Sum::EMPTY, Sum::plus)),
            );
        }
    }
}
