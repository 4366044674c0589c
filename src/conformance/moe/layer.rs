//! A layer of experts for the suite, as plain data.

use fastrand::Rng;

use super::activation::has_gate;
use super::lora::Adapters;
use super::scales::Blocks;
use crate::conformance::packed::Packing;
use crate::conformance::spec::{Arrangement, BY_COLUMNS, BY_ROWS, pick};
use crate::{Activation, DType, Options};

/// The limit is low enough that small sums pass it.
pub(super) const GPT_OSS: Activation = Activation::GptOss { alpha: 1.702, limit: 1.5 };

pub(super) const ACTIVATIONS: [Activation; 16] = [
    Activation::SwiGlu,
    Activation::Relu2,
    GPT_OSS,
    Activation::GeGlu,
    Activation::Relu,
    Activation::GeGluTanh,
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::SwiGlu.gate_limit(1.5),
    Activation::named("swiglu_softcap").gate_softcap(1.25).up_softcap(2.5),
    Activation::named("swiglu_step").gate_limit(0.75),
    Activation::named("gpt_oss_halves").gate_alpha(1.25).gate_limit(1.5),
    Activation::named("reglu2"),
    Activation::named("swiglu_softcap").gate_softcap(50.0),
    Activation::named("reglu"),
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Gradient {
    X,
    ExpertWeights,
    WIn,
    WOut,
    BiasIn,
    BiasOut,
    /// A or B of an adapter.
    Factor {
        gemm: usize,
        side: usize,
    },
}

impl Gradient {
    pub const ALL: [Self; 6] =
        [Self::X, Self::ExpertWeights, Self::WIn, Self::WOut, Self::BiasIn, Self::BiasOut];
}

/// What gives each token its experts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Form {
    Ids,
    /// Ids under an expert map.
    Mapped,
    Sorted {
        on_host: bool,
        are_sizes: bool,
    },
    Batched {
        on_host: bool,
        capacity: usize,
    },
}

/// Unless `is_real`, its values are small integers and fractions, so that only a smooth activation
/// makes a result inexact.
#[derive(Debug, Clone)]
pub(super) struct Layer {
    /// How many slots each expert has. They are shuffled, so some tokens repeat an id.
    pub sizes: Vec<usize>,
    /// Slots that `sizes` does not fill have experts elsewhere, and NaN for a weight.
    pub tokens: usize,
    /// Only so many of the first tokens are kept, with the values and the ids that they had.
    pub kept: Option<usize>,
    pub top_k: usize,
    pub form: Form,
    pub is_weighted: bool,
    pub is_unsummed: bool,
    /// The forward pass gets a workspace for about so many chunks, if it can have chunks.
    pub chunks: usize,
    /// H and I.
    pub hidden: usize,
    pub inner: usize,
    pub activation: Activation,
    pub input: DType,
    /// The format of scaled weights, and for each GEMM their scales.
    pub fp8: Option<DType>,
    pub blocks: [Blocks; 2],
    /// Those of tokens that are FP8 already, with a `depth` of one token or all.
    pub x_blocks: Option<Blocks>,
    /// For each GEMM, the format of weights that alone are quantised.
    pub packings: [Option<Packing>; 2],
    pub adapters: Option<Adapters>,
    pub ids: DType,
    /// Of the slots' weights, and of their gradient.
    pub expert_weights: DType,
    /// Of the result and of the other gradients.
    pub f32_outputs: bool,
    /// For each GEMM, whether it has a bias, and if so whether that is f32.
    pub biases: [Option<bool>; 2],
    /// Of `x`, `y`, their gradients and what is saved.
    pub rows: Arrangement,
    pub weights: [Arrangement; 2],
    pub weight_gradients: [Arrangement; 2],
    /// Of ids, the slots' weights, biases, scales and their gradients.
    pub tables: Arrangement,
    /// Whether the weights and their gradients are lists instead of stacks.
    pub as_lists: bool,
    /// What the backward pass is asked for. Without one, the forward pass saves nothing.
    pub gradients: Option<Vec<Gradient>>,
    /// A token that is all NaN.
    pub poisoned: Option<usize>,
    pub is_real: bool,
    /// It multiplies `w_out`, and divides the slots' weights.
    pub gain: f32,
    pub options: Options,
    pub seed: u64,
}

impl Layer {
    /// It trains, in the layout of a linear layer, and has a few slots whose experts are elsewhere.
    pub fn new(sizes: &[usize], top_k: usize, [hidden, inner]: [usize; 2]) -> Self {
        Self {
            sizes: sizes.into(),
            tokens: (sizes.iter().sum::<usize>() + 6).div_ceil(top_k.max(1)),
            kept: None,
            top_k,
            form: Form::Ids,
            is_weighted: true,
            is_unsummed: false,
            chunks: 1,
            hidden,
            inner,
            activation: Activation::SwiGlu,
            input: DType::Bf16,
            fp8: None,
            blocks: [Blocks::USUAL; 2],
            x_blocks: None,
            packings: [None; 2],
            adapters: None,
            ids: DType::I64,
            expert_weights: DType::F32,
            f32_outputs: false,
            biases: [None; 2],
            rows: BY_ROWS,
            weights: [BY_COLUMNS; 2],
            weight_gradients: [BY_COLUMNS; 2],
            tables: BY_ROWS,
            as_lists: false,
            gradients: Some(Gradient::ALL.into()),
            poisoned: None,
            is_real: false,
            gain: 1.0,
            options: Options::default(),
            seed: 0,
        }
    }

    /// Experts of at most `longest` slots, with all else drawn from `seed`.
    pub fn random(longest: usize, widest: usize, seed: u64) -> Self {
        let rng = &mut Rng::with_seed(!seed);
        let size = |rng: &mut Rng| pick(rng, &[0, 1, 1, 1]) * rng.usize(..longest);
        let sizes = Vec::from_iter((0..=seed % 4).map(|_| size(rng)));
        // Mostly what the fused kernels accept.
        let is_odd = seed.is_multiple_of(3);
        let unit = if is_odd { 1 } else { 8 };
        let widths = [(); 2].map(|()| rng.usize(1..widest).next_multiple_of(unit));
        let layout = |rng: &mut Rng| match is_odd {
            true => Arrangement::random(rng),
            false => pick(rng, &[BY_ROWS, BY_COLUMNS]),
        };
        let wanted = Gradient::ALL.into_iter().filter(|_| rng.usize(..3) > 0).collect();
        let layer = Self {
            activation: pick(rng, &ACTIVATIONS),
            input: pick(rng, &DType::FLOATS),
            ids: pick(rng, &[DType::I32, DType::I64]),
            expert_weights: pick(rng, &DType::FLOATS),
            f32_outputs: rng.bool(),
            biases: [(); 2].map(|()| pick(rng, &[None, None, Some(false), Some(true)])),
            rows: if is_odd { layout(rng) } else { BY_ROWS },
            weights: [layout(rng), layout(rng)],
            weight_gradients: [layout(rng), layout(rng)],
            tables: Arrangement::random(rng),
            as_lists: rng.usize(..4) == 0,
            gradients: (rng.usize(..5) > 0).then_some(wanted),
            is_real: rng.usize(..3) == 0,
            options: Options {
                accumulate: rng.usize(..3) == 0,
                batch_invariant: rng.usize(..5) == 0,
                max_sms: pick(rng, &[None, None, Some(2), Some(5)]),
                ..Options::default()
            },
            seed,
            ..Self::new(&sizes, rng.usize(1..10), widths)
        };
        let layer = if rng.usize(..4) == 0 { layer.unweighted() } else { layer };
        let (on_host, are_sizes) = (rng.usize(..3) == 0, rng.bool());
        match rng.usize(..8) {
            0 => layer.sorted(on_host, are_sizes),
            1 => layer.batched(on_host),
            kind => Self {
                form: if kind < 4 { Form::Mapped } else { Form::Ids },
                is_unsummed: rng.usize(..4) == 0,
                chunks: rng.usize(1..4),
                ..layer
            },
        }
    }

    pub fn unweighted(mut self) -> Self {
        self.gradients.iter_mut().for_each(|all| all.retain(|&of| of != Gradient::ExpertWeights));
        Self { is_weighted: false, ..self }
    }

    /// Its widths grow to fit the formats, and quantised weights get no gradient.
    pub fn packed(mut self, packings @ [first, second]: [Option<Packing>; 2]) -> Self {
        while let grown = self.fitting(packings)
            && grown != [self.hidden, self.inner]
        {
            [self.hidden, self.inner] = grown;
        }
        let is_frozen = |of| {
            (of == Gradient::WIn && first.is_some()) || (of == Gradient::WOut && second.is_some())
        };
        self.gradients.iter_mut().for_each(|all| all.retain(|&of| !is_frozen(of)));
        Self { packings, ..self }
    }

    fn fitting(&self, [first, second]: [Option<Packing>; 2]) -> [usize; 2] {
        let widths = [self.hidden, self.inner];
        let [hidden, inner] = first.map_or(widths, |it| it.fit(widths));
        let [inner, hidden] = second.map_or([inner, hidden], |it| it.fit([inner, hidden]));
        [hidden, inner]
    }

    /// Its slots become sorted rows, with a tail.
    pub fn sorted(self, on_host: bool, are_sizes: bool) -> Self {
        let tokens = self.tokens * self.top_k;
        Self { form: Form::Sorted { on_host, are_sizes }, tokens, top_k: 1, ..self }
    }

    /// Its slots become batches, of which the longest is full.
    pub fn batched(self, on_host: bool) -> Self {
        let capacity = self.sizes.iter().copied().max().unwrap_or(3);
        let tokens = self.sizes.len() * capacity;
        Self { form: Form::Batched { on_host, capacity }, tokens, top_k: 1, ..self }
    }

    pub fn has_ids(&self) -> bool {
        matches!(self.form, Form::Ids | Form::Mapped)
    }

    /// That of `x`, without H.
    pub fn token_shape(&self) -> Vec<usize> {
        match self.form {
            Form::Batched { capacity, .. } => vec![self.sizes.len(), capacity],
            _ => vec![self.kept_tokens()],
        }
    }

    /// That of the routing weights.
    pub fn slot_shape(&self) -> Vec<usize> {
        if self.has_ids() { vec![self.kept_tokens(), self.top_k] } else { self.token_shape() }
    }

    /// How many slots a row of the result stands for.
    pub fn slots_per_result(&self) -> usize {
        if self.is_unsummed { 1 } else { self.top_k }
    }

    pub fn on_sms(mut self, sms: usize) -> Self {
        self.options.max_sms = Some(sms);
        self
    }

    pub fn kept_tokens(&self) -> usize {
        self.kept.unwrap_or(self.tokens)
    }

    /// Each slot's expert, token after token. It is out of range if that is elsewhere.
    pub fn slot_ids(&self) -> Vec<i64> {
        let experts = self.sizes.len() as i64;
        // The last two name expert 0 to a kernel that reads only half of an id.
        let foreign = [-1, experts, i32::MIN.into(), i32::MAX.into(), 1 << 32, i64::MIN];
        let foreign = &foreign[..if self.ids == DType::I64 { 6 } else { 4 }];
        let room =
            |size| if let Form::Batched { capacity, .. } = self.form { capacity } else { size };
        let local = self.sizes.iter().zip(0..).flat_map(|(&size, id)| {
            (0..room(size)).map(move |row| if row < size { id } else { -1 })
        });
        let ids = local.chain(foreign.iter().copied().cycle());
        let mut ids = Vec::from_iter(ids.take(self.tokens * self.top_k));
        if self.has_ids() {
            Rng::with_seed(self.seed).shuffle(&mut ids);
        }
        ids.truncate(self.kept_tokens() * self.top_k);
        ids
    }

    /// Each expert's slots, in order.
    pub fn slots_by_expert(&self) -> Vec<Vec<usize>> {
        let mut slots = vec![Vec::new(); self.sizes.len()];
        for (slot, id) in self.slot_ids().into_iter().enumerate() {
            if (0..slots.len() as i64).contains(&id) {
                slots[id as usize].push(slot);
            }
        }
        slots
    }

    /// K and N of each GEMM.
    pub fn extents(&self) -> [[usize; 2]; 2] {
        let has_gate = has_gate(self.activation);
        [[self.hidden, self.inner * (1 + usize::from(has_gate))], [self.inner, self.hidden]]
    }

    pub fn output(&self) -> DType {
        if self.f32_outputs { DType::F32 } else { self.input }
    }
}
