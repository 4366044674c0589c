//! The fixture of a [`Layer`]: its tensors on a device, its calls, and its check.

use fastrand::Rng;

use super::layer::{Gradient, Layer};
use super::lora::Factors;
use super::oracle::Reference;
use super::scales::Blocks;
use super::tables::Tables;
use crate::conformance::array::{Array, Places};
use crate::conformance::bounds::{Bounds, Sum};
use crate::conformance::packed::Packed;
use crate::conformance::subject::Subject;
use crate::conformance::workspace::Workspace;
use crate::conformance::{Shortfall, Verdict};
use crate::{DType, Error, Experts, MoeGradients, Operand, Options, Plan, Result};
use crate::{GroupWeights, Stream, Tensor, TensorMut};

pub(super) struct Fixture {
    pub layer: Layer,
    pub x: Array,
    pub x_scale: Option<Array>,
    pub dy: Array,
    pub tables: Tables,
    pub expert_weights: Array,
    /// One for each of the two GEMMs, as are the next two fields.
    weights: [Operand<Array>; 2],
    pub biases: [Option<Array>; 2],
    pub scales: Option<[Array; 2]>,
    /// The layer takes any of these in place of its weights, which get the values that they stand for.
    packed: [Option<Packed>; 2],
    pub factors: Factors,
    pub y: Array,
    saved: Option<Array>,
    gradients: Vec<(Gradient, Operand<Array>)>,
    workspace: Workspace,
    workspace_limit: Option<usize>,
}

pub(super) fn input(array: &Array) -> Tensor<'_> {
    Tensor::from_view(array.view())
}

pub(super) fn output(array: &Array) -> TensorMut<'_> {
    TensorMut::from_view(array.view())
}

fn lend<'a, T>(operand: &'a Operand<Array>, view: fn(&'a Array) -> T) -> Operand<T> {
    operand.try_map(|array| Ok::<_, ()>(view(array))).expect("it cannot fail")
}

impl Gradient {
    fn is_of_experts(self) -> bool {
        !matches!(self, Self::X | Self::ExpertWeights)
    }
}

impl Fixture {
    pub fn new(stream: &Stream, layer: Layer) -> Result<Self> {
        let (tokens, experts, extents) = (layer.kept_tokens(), layer.sizes.len(), layer.extents());
        let wide = |dtype, outer: Vec<usize>| {
            Array::new(stream, dtype, &[outer, vec![layer.hidden]].concat(), layer.rows)
        };
        let rows = |dtype| wide(dtype, layer.token_shape());
        let results =
            |dtype| if layer.is_unsummed { wide(dtype, layer.slot_shape()) } else { rows(dtype) };
        let table = |dtype, shape: &[usize]| Array::new(stream, dtype, shape, layer.tables);
        let per_slot = |dtype| table(dtype, &layer.slot_shape());
        let by_expert = |dtype, [k, n]: [usize; 2], arrangement| {
            let shapes = match layer.as_lists {
                true => Operand::List(vec![vec![k, n]; experts]),
                false => Operand::One(vec![experts, k, n]),
            };
            shapes.try_map(|shape| Array::new(stream, dtype, shape, arrangement))
        };
        let weights =
            |i: usize| by_expert(layer.fp8.unwrap_or(layer.input), extents[i], layer.weights[i]);
        let bias = |i: usize| {
            let dtype = layer.biases[i].map(|is_f32| if is_f32 { DType::F32 } else { layer.input });
            dtype.map(|dtype| table(dtype, &[experts, extents[i][1]])).transpose()
        };
        let scales = |i: usize| {
            let [down, across] = layer.blocks[i].shape(extents[i]);
            table(layer.blocks[i].dtype, &[experts, down, across])
        };
        let packed = |i: usize| {
            let shape = [experts, extents[i][0], extents[i][1]];
            layer.packings[i].map(|packing| Packed::new(stream, packing, shape)).transpose()
        };
        let gradient = |&of: &Gradient| {
            let (dtype, [first, second]) = (layer.output(), layer.weight_gradients);
            let operand = match of {
                Gradient::X => rows(dtype)?.into(),
                Gradient::ExpertWeights => per_slot(layer.expert_weights)?.into(),
                Gradient::WIn => by_expert(dtype, extents[0], first)?,
                Gradient::WOut => by_expert(dtype, extents[1], second)?,
                Gradient::BiasIn => table(dtype, &[experts, extents[0][1]])?.into(),
                Gradient::BiasOut => table(dtype, &[experts, extents[1][1]])?.into(),
                Gradient::Factor { gemm, side } => {
                    Factors::one(stream, &layer, dtype, [gemm, side])?.into()
                }
            };
            Ok((of, operand))
        };
        let saved = |_| {
            Array::new(stream, layer.input, &[tokens * layer.top_k, layer.saved_cols()], layer.rows)
        };
        let x_scale = |blocks: Blocks| {
            let [_, across] = blocks.shape([tokens, layer.hidden]);
            let outer = if blocks.depth == 1 { layer.token_shape() } else { vec![] };
            table(blocks.dtype, &[outer, vec![across]].concat())
        };
        let mut fixture = Self {
            x: rows(layer.x_blocks.and(layer.fp8).unwrap_or(layer.input))?,
            x_scale: layer.x_blocks.map(x_scale).transpose()?,
            dy: results(layer.input)?,
            tables: Tables::new(stream, &layer)?,
            expert_weights: per_slot(layer.expert_weights)?,
            weights: [weights(0)?, weights(1)?],
            biases: [bias(0)?, bias(1)?],
            scales: match layer.fp8 {
                Some(_) => Some([scales(0)?, scales(1)?]),
                None => None,
            },
            packed: [packed(0)?, packed(1)?],
            factors: Factors::new(stream, &layer)?,
            y: results(layer.output())?,
            saved: layer.gradients.as_ref().map(saved).transpose()?,
            gradients: layer.gradients.iter().flatten().map(gradient).collect::<Result<_>>()?,
            workspace: Workspace::new(stream, 0)?,
            workspace_limit: None,
            layer,
        };
        fixture.limit_workspace()?;
        let bytes = fixture.plans()?.iter().map(Plan::workspace_bytes).fold(0, usize::max);
        fixture.workspace = Workspace::new(stream, bytes)?;
        Ok(fixture)
    }

    /// The limit grows from its share of the whole, since part of a workspace does not shrink.
    fn limit_workspace(&mut self) -> Result<()> {
        // Training has no chunks, but may widen fewer experts at a time.
        let may_widen = self.layer.fp8.is_some() || self.packed.iter().any(Option::is_some);
        if self.layer.chunks == 1 || (self.saved.is_some() && !may_widen) {
            return Ok(());
        }
        let whole = self.plans()?.iter().map(Plan::workspace_bytes).fold(0, usize::max);
        let mut limit = whole / self.layer.chunks;
        loop {
            self.workspace_limit = Some(limit.min(whole));
            match self.plans().map(drop) {
                Err(Error::InvalidArgument(_)) if limit < whole => limit += 1 + whole / 16,
                outcome => return outcome,
            }
        }
    }

    pub fn weights_of(&self, gemm: usize, expert: usize) -> (&Array, Places) {
        match &self.weights[gemm] {
            Operand::One(stack) => (stack, stack.places(Some(expert))),
            Operand::List(arrays) => (&arrays[expert], arrays[expert].places(None)),
        }
    }

    /// Uploads the values and the ids that `layer` now gives, and resets the outputs. Whatever
    /// belongs to no local slot is NaN. A value does not depend on which tokens are kept.
    pub fn refill(&mut self, stream: &Stream) -> Result<()> {
        let (layer, seeds) = (&self.layer, &mut Rng::with_seed(self.layer.seed));
        let (ids, slots) = (layer.slot_ids(), layer.slots_by_expert());
        let is_local = |slot: usize| (0..slots.len() as i64).contains(&ids[slot]);
        let has_slots = Vec::from_iter(
            (0..layer.kept_tokens())
                .map(|token| (0..layer.top_k).any(|place| is_local(token * layer.top_k + place))),
        );
        let or_nan = |is_used: bool, value: f32| if is_used { value } else { f32::NAN };
        let number = |rng: &mut Rng, most: i32, unit: f32| match layer.is_real {
            true => (rng.f32() + rng.f32() - 1.0) * most as f32 * unit,
            false => rng.i32(-most..=most) as f32 * unit,
        };

        let rng = &mut seeds.fork();
        self.x.fill(None, |token, col| {
            let value = match layer.fp8 {
                Some(_) if layer.x_blocks.is_some() => number(rng, 7, 1.0),
                Some(format) => quantisable(rng, format, layer.blocks[0].depth, [token, col]),
                None => number(rng, 1, 1.0),
            };
            or_nan(has_slots[token] && layer.poisoned != Some(token), value)
        });
        let rng = &mut seeds.fork();
        self.dy.fill(None, |row, _| {
            or_nan(
                if layer.is_unsummed { is_local(row) } else { has_slots[row] },
                number(rng, 1, 1.0),
            )
        });
        let rng = &mut seeds.fork();
        let mut next_slot = 0..;
        self.expert_weights.fill(None, |_, _| {
            let weight = [1.0, 0.5, -0.25, -1.0, 2.0][rng.usize(..5)];
            let weight = if layer.is_real { weight * rng.f32() } else { weight };
            let weight = if layer.is_weighted { weight / layer.gain } else { 1.0 };
            or_nan(next_slot.next().is_some_and(is_local), weight)
        });
        let is_used = |expert: usize| !slots[expert].is_empty();
        let rng = &mut seeds.fork();
        for ((weights, packed), gain) in
            self.weights.iter_mut().zip(&mut self.packed).zip([1.0, layer.gain])
        {
            if let Some(packed) = packed {
                packed.refill(stream, (rng, layer.is_real, 0.25 * gain), is_used)?;
            }
            for expert in 0..slots.len() {
                let value = |row, col| match packed {
                    Some(packed) => packed.value(expert, row, col),
                    None => or_nan(is_used(expert), number(rng, 1, 0.25 * gain)),
                };
                match weights {
                    Operand::One(stack) => stack.fill(Some(expert), value),
                    Operand::List(arrays) => arrays[expert].fill(None, value),
                }
            }
        }
        for bias in self.biases.iter_mut().flatten() {
            bias.fill(None, |expert, _| or_nan(is_used(expert), number(rng, 31, 1.0 / 32.0)));
        }
        for scales in self.scales.iter_mut().flatten() {
            for expert in 0..slots.len() {
                scales
                    .fill(Some(expert), |_, _| or_nan(is_used(expert), 2f32.powi(rng.i32(-2..2))));
            }
        }
        for (_, gradient) in self.gradients.iter_mut().filter(|(of, _)| of.is_of_experts()) {
            for array in gradient.as_mut_slice() {
                array.fill(None, |_, _| or_nan(layer.options.accumulate, number(rng, 31, 0.125)));
            }
        }

        if let Some((scales, blocks)) = self.x_scale.as_mut().zip(layer.x_blocks) {
            let is_used = |token: usize| blocks.depth > 1 || has_slots[token];
            scales.fill(None, |token, _| or_nan(is_used(token), 2f32.powi(rng.i32(-3..1))));
        }

        self.factors.refill(stream, layer, rng)?;
        self.tables.refill(stream, layer)?;
        let gradients = self.gradients.iter_mut().map(|(_, gradient)| gradient);
        [&mut self.x, &mut self.dy, &mut self.expert_weights, &mut self.y]
            .into_iter()
            .chain(self.weights.iter_mut().chain(gradients).flat_map(Operand::as_mut_slice))
            .chain(self.biases.iter_mut().flatten())
            .chain(self.scales.iter_mut().flatten())
            .chain(&mut self.x_scale)
            .chain(&mut self.saved)
            .try_for_each(|array| array.upload(stream))
    }

    /// The forward pass, and the backward one if it trains.
    pub fn plans(&self) -> Result<Vec<Plan<'_>>> {
        let weights = |i: usize| match &self.packed[i] {
            Some(packed) => packed.weights().map(GroupWeights::from),
            None => Ok(lend(&self.weights[i], input).into()),
        };
        let mut experts = Experts::new(weights(0)?, weights(1)?, self.layer.activation);
        if let Some(bias) = &self.biases[0] {
            experts = experts.bias_in(input(bias));
        }
        if let Some(bias) = &self.biases[1] {
            experts = experts.bias_out(input(bias));
        }
        if let Some([scale_in, scale_out]) = &self.scales {
            experts = experts.block_scales(input(scale_in), input(scale_out));
        }
        let mut moe = self.tables.moe(&self.layer, input(&self.x), &experts)?;
        moe = moe.with_lora(&self.factors.lora())?;
        if self.layer.is_weighted {
            moe = moe.with_expert_weights(input(&self.expert_weights))?;
        }
        if let Some(scales) = &self.x_scale {
            moe = moe.with_x_scale(input(scales))?;
        }
        if let Some(bytes) = self.workspace_limit {
            moe = moe.with_workspace_limit(bytes);
        }
        let options = Options { accumulate: false, ..self.layer.options.clone() };
        let saved = self.saved.as_ref();
        let forward = moe.clone().forward(output(&self.y), saved.map(output), &options)?;
        let Some(saved) = saved else { return Ok(vec![forward]) };

        let mut gradients = MoeGradients::default();
        for (of, arrays) in &self.gradients {
            let one = || arrays.as_slice().first().map(output);
            match of {
                Gradient::X => gradients.x = one(),
                Gradient::ExpertWeights => gradients.expert_weights = one(),
                Gradient::WIn => gradients.w_in = Some(lend(arrays, output)),
                Gradient::WOut => gradients.w_out = Some(lend(arrays, output)),
                Gradient::BiasIn => gradients.bias_in = one(),
                Gradient::BiasOut => gradients.bias_out = one(),
                &Gradient::Factor { gemm, side } => {
                    [&mut gradients.lora_in, &mut gradients.lora_out][gemm][side] = one();
                }
            }
        }
        let backward =
            moe.backward(input(&self.dy), input(saved), gradients, &self.layer.options)?;
        Ok(vec![forward, backward])
    }

    /// The bits of the result and of all gradients.
    pub fn bits(&self, stream: &Stream) -> Result<Vec<u32>> {
        let gradients = self.gradients.iter().flat_map(|(_, gradient)| gradient.as_slice());
        let outputs = gradients.chain([&self.y]).map(|array| array.download(stream));
        Ok(outputs.collect::<Result<Vec<_>>>()?.concat().into_iter().map(f32::to_bits).collect())
    }

    fn compare(&self, stream: &Stream, reference: &Reference) -> Verdict {
        let (layer, ids) = (&self.layer, self.layer.slot_ids());
        let is_kept = |row: usize| {
            let is_tail = || !(0..layer.sizes.len() as i64).contains(&ids[row]);
            layer.options.keep_tail && !layer.has_ids() && is_tail()
        };
        let check = |name: &str, arrays: &[Array], sums: &[Sum], of: Option<Gradient>| {
            let accumulates = layer.options.accumulate && of.is_some_and(Gradient::is_of_experts);
            let (has_tail, mut sums) = (of.is_none_or(|of| of == Gradient::X), sums.iter());
            arrays.iter().enumerate().try_for_each(|(index, array)| {
                let places = array.places(None);
                let expect = |(at, (place, sum)): (usize, (usize, &Sum))| -> Bounds {
                    match array.exact_value(place) {
                        old if has_tail && is_kept(at / layer.hidden) => old,
                        old if accumulates => sum.plus(old).bounds(),
                        _ => sum.bounds(),
                    }
                };
                let expected = Vec::from_iter(places.each().zip(&mut sums).enumerate().map(expect));
                array.verify(stream, &format!("{name} (allocation {index})"), &expected)
            })
        };
        if let Some(saved) = &self.saved {
            saved.verify(stream, "what is saved", &reference.saved)?;
        }
        check("the result", std::slice::from_ref(&self.y), &reference.y, None)?;
        self.gradients.iter().try_for_each(|(of, arrays)| {
            let sums = match of {
                Gradient::X => &reference.dx,
                Gradient::ExpertWeights => &reference.d_expert_weights,
                Gradient::WIn => &reference.d_weights[0],
                Gradient::WOut => &reference.d_weights[1],
                Gradient::BiasIn => &reference.d_biases[0],
                Gradient::BiasOut => &reference.d_biases[1],
                &Gradient::Factor { gemm, side } => &reference.d_factors[gemm][side],
            };
            check(&format!("the gradient of {of:?}"), arrays.as_slice(), sums, Some(*of))
        })
    }
}

/// An element of `x` that quantising often changes, but whose block has a power of two for a scale
/// and sums exactly in FP8 units. Otherwise the second GEMM's bounds would hide a fault.
fn quantisable(rng: &mut Rng, format: DType, depth: usize, [token, col]: [usize; 2]) -> f32 {
    let unit = if format.largest() > 256.0 { 8.0 } else { 4.0 };
    let most = (format.largest() / unit) as i32;
    let units = if col.is_multiple_of(depth) { most } else { rng.i32(-most..=most) };
    units as f32 / (16 << ((token + col / depth) % 3)) as f32
}

impl Subject for Fixture {
    fn workspaces(&mut self) -> &mut [Workspace] {
        std::slice::from_mut(&mut self.workspace)
    }

    fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the cases use a fixture on one stream, and keep it while a graph has it. Its
        // buffers wait for the device when they are dropped.
        let run = |plan| unsafe { self.workspace.run(plan, stream.queue().stream) };
        self.plans()?.iter_mut().try_for_each(run)
    }

    fn verify(&self, stream: &Stream) -> Verdict {
        self.compare(stream, &Reference::new(self)).map_err(|shortfall| {
            let Shortfall::Failed(what) = shortfall else { return shortfall };
            let mut layer = self.layer.clone();
            layer.sizes.truncate(16);
            Shortfall::Failed(format!("{what}, in {layer:?}"))
        })
    }
}
