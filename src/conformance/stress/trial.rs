//! One random problem of a stress run.

use fastrand::Rng;

use crate::backend::shim::Graph;
use crate::conformance::fixture::Fixture;
use crate::conformance::spec::{Call, Spec, pick};
use crate::conformance::subject::Subject;
use crate::conformance::{Context, Shortfall, Verdict, fp8, moe, packed, segments, shapes, sparse};
use crate::ir::Features;
use crate::ir::Operation;
use crate::{Kernel, Stream};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Gemm,
    LongK,
    ManyGroups,
    Fp8,
    Packed,
    Segments,
    Layer,
    Sparse,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gemm => "products",
            Self::LongK => "long weight gradients",
            Self::ManyGroups => "thousands of groups",
            Self::Fp8 => "FP8 products",
            Self::Packed => "products of quantised weights",
            Self::Segments => "segments and LoRA",
            Self::Layer => "expert layers",
            Self::Sparse => "block-sparse products",
        }
    }

    fn random(rng: &mut Rng) -> Self {
        match rng.usize(..32) {
            0 => Self::ManyGroups,
            1..3 => Self::LongK,
            3..6 => Self::Fp8,
            6..11 => Self::Segments,
            11..14 => Self::Layer,
            14..18 => Self::Sparse,
            18..21 => Self::Packed,
            _ => Self::Gemm,
        }
    }

    fn suits(self, kernel: &Kernel) -> bool {
        match kernel.operation {
            _ if kernel.always_gathers() => self == Self::Layer,
            Operation::Gemm if kernel.has_quantized_weights() => {
                matches!(self, Self::Packed | Self::Layer)
            }
            Operation::Gemm if !kernel.is_quantized() && self == Self::Packed => true,
            Operation::Gemm if kernel.is_quantized() => {
                self == Self::Fp8 || self == Self::Layer && kernel.is_for_decode()
            }
            Operation::Gemm if kernel.takes(Features::SEGMENTS) && self == Self::Segments => true,
            Operation::Gemm | Operation::BiasGradient => {
                matches!(self, Self::Gemm | Self::LongK | Self::ManyGroups)
            }
            Operation::ActivatedGemm | Operation::SlotGemm | Operation::Aux => self == Self::Layer,
            Operation::SparseGemm => self == Self::Sparse,
        }
    }
}

/// Corrupts some of a ragged problem's device offsets and returns them, if they are then bad. The
/// spec gets the groups that the contract makes of them: a running maximum, clamped to the tensor.
fn corrupt(spec: &mut Spec, rng: &mut Rng) -> Option<Vec<i64>> {
    let (offsets, total) = (spec.offsets, spec.total() as i128);
    if !offsets.on_device || matches!(spec.call, Call::Batched | Call::List) {
        return None;
    }
    let extremes = if offsets.is_64_bit { 1 << 40 } else { i32::MAX.into() };
    let (mut given, mut is_bad) = (Vec::new(), false);
    let (mut honest, mut claimed, mut end, count) = (0, 0, 0, spec.sizes.len());
    for size in &mut spec.sizes {
        honest += *size as i64;
        let value = match rng.usize(..count.max(2)) {
            0 => pick(rng, &[-1, extremes, -extremes, total as i64 + 1, 0]),
            _ if offsets.are_sizes => *size as i64,
            _ => honest,
        };
        given.push(value);
        claimed = i128::from(value) + if offsets.are_sizes { claimed } else { 0 };
        let clamped = claimed.clamp(end, total);
        (*size, end) = ((clamped - end) as usize, clamped);
        is_bad |= clamped != claimed;
    }
    spec.tail = (total - end) as usize;
    is_bad.then_some(given)
}

pub struct Trial {
    pub kind: Kind,
    pub is_captured: bool,
    pub has_bad_offsets: bool,
    subject: Box<dyn Subject>,
    graph: Option<Graph>,
}

impl Trial {
    /// Half of them force a kernel, if it accepts the problem.
    pub fn random(
        context: &Context,
        stream: &mut Stream,
        rng: &mut Rng,
        is_hostile: bool,
    ) -> Verdict<Self> {
        let (kind, seed) = (Kind::random(rng), rng.u64(..1 << 60));
        let kernels = Vec::from_iter(context.device.kernels().filter(|kernel| kind.suits(kernel)));
        let kernel = rng.choice(kernels).filter(|_| rng.bool());
        let forcing = Context::new(context.device, kernel, !context.is_full);
        let mut trial = match Self::new(&forcing, stream, kind, seed, is_hostile) {
            Err(Shortfall::Unsupported) => Self::new(context, stream, kind, seed, is_hostile),
            made => made,
        }?;
        trial
            .subject
            .workspaces()
            .iter_mut()
            .try_for_each(|workspace| workspace.add_guards(stream))?;
        Ok(Self { is_captured: !context.device.is_cpu() && rng.usize(..3) == 0, ..trial })
    }

    fn new(
        context: &Context,
        stream: &mut Stream,
        kind: Kind,
        seed: u64,
        is_hostile: bool,
    ) -> Verdict<Self> {
        let (corrupts, rng) = (is_hostile && seed >> 32 & 1 == 0, &mut Rng::with_seed(seed));
        let mut has_bad_offsets = false;
        let mut gemm = |mut spec: Spec| {
            let given = corrupts.then(|| corrupt(&mut spec, rng)).flatten();
            let mut fixture = context.fixture(stream, spec)?;
            if let Some(given) = given {
                fixture.write_offsets(stream, &given)?;
                has_bad_offsets = true;
            }
            Verdict::<Box<Fixture>>::Ok(fixture.into())
        };
        let mut subject: Box<dyn Subject> = match kind {
            Kind::Gemm => gemm(shapes::random_problem(seed))?,
            Kind::LongK => gemm(shapes::random_long_k(context, seed))?,
            Kind::ManyGroups => gemm(shapes::random_with_many_groups(seed))?,
            Kind::Fp8 => gemm(fp8::random_problem(context, seed))?,
            Kind::Packed => gemm(packed::random_problem(context, seed))?,
            Kind::Segments => segments::random_subject(context, stream, seed)?,
            Kind::Layer => moe::random_subject(context, stream, seed)?,
            Kind::Sparse => sparse::random_subject(context, stream, seed)?,
        };
        has_bad_offsets |= corrupts && subject.corrupt(stream, rng)?;
        Ok(Self { kind, is_captured: false, has_bad_offsets, subject, graph: None })
    }

    pub fn launch(&mut self, stream: &Stream) -> Verdict {
        let mut enqueue = || self.subject.update(stream).and_then(|()| self.subject.launch(stream));
        if !self.is_captured {
            return Ok(enqueue()?);
        }
        let graph = match &self.graph {
            Some(graph) => graph,
            None => self.graph.insert(stream.capture(enqueue)?),
        };
        // SAFETY: the graph captured this subject, whose buffers wait for the device when dropped.
        Ok(unsafe { graph.replay(stream.queue()) }?)
    }

    /// After the first launch only, since a later one may add to the output again.
    pub fn verify(&mut self, stream: &Stream) -> Verdict {
        self.subject.verify(stream)?;
        self.verify_guards(stream)
    }

    pub fn verify_guards(&mut self, stream: &Stream) -> Verdict {
        self.subject.workspaces().iter().try_for_each(|workspace| workspace.verify_guards(stream))
    }
}
