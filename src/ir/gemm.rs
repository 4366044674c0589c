//! A grouped GEMM: for each group, D receives the epilogue of A times B.

use std::fmt;
use std::sync::Arc;

use super::{ActivationArgs, Adapters, Features, Format, Layout, Operand, Placement, Sparsity};
use super::{DType, ExtraK, Slots};

/// The kind of work that a kernel is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Gemm,
    /// A GEMM whose `a` is absent and stands for one row of ones.
    BiasGradient,
    /// A GEMM of ragged rows with [`Epilogue::activation`].
    ActivatedGemm,
    /// A batched GEMM with [`Gemm::sparsity`].
    SparseGemm,
    /// A GEMM of ragged rows with [`Gemm::slots`].
    SlotGemm,
    /// Every [`Aux`](super::Aux).
    Aux,
}

/// Ragged columns are transposed into ragged rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    RaggedRows,
    RaggedK,
    Batched,
    List,
}

/// `a` is m x k, `b` is k x n, and `d` is m x n.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// Where the groups of a ragged dimension end.
#[derive(Debug, Clone)]
pub(crate) enum Offsets {
    None,
    /// Valid ends.
    Host(Arc<Vec<i32>>),
    /// Valid ends of type i32, which an earlier step leaves at this offset in the workspace.
    /// Those of ragged rows follow a 0.
    Scratch(usize),
    /// The same for a later range of ragged rows' groups, so they follow the first one's start.
    Range(usize),
    /// Anything at all. The stride counts elements.
    Device {
        address: usize,
        stride: usize,
        is_64_bit: bool,
        are_sizes: bool,
    },
}

/// The groups and their sizes.
#[derive(Debug, Clone)]
pub(crate) struct Geometry {
    pub form: Form,
    pub groups: usize,
    /// A ragged dimension holds its total. Unused by a list.
    pub shape: Shape,
    /// A list's, one for each group.
    pub shapes: Vec<Shape>,
    pub offsets: Offsets,
    /// Whether `a` is absent, as in [`Operation::BiasGradient`].
    pub a_is_ones: bool,
}

impl Geometry {
    pub fn new(form: Form, (groups, offsets): (usize, Offsets), shape: Shape) -> Self {
        Self { form, groups, shape, shapes: Vec::new(), offsets, a_is_ones: false }
    }

    pub fn list(shapes: Vec<Shape>) -> Self {
        let groups = (shapes.len(), Offsets::None);
        Self { shapes, ..Self::new(Form::List, groups, Shape::default()) }
    }

    /// Of a ragged GEMM, this is still the total.
    pub fn shape_of(&self, group: usize) -> Shape {
        if self.form == Form::List { self.shapes[group] } else { self.shape }
    }
}

/// `d = alpha * accumulators + bias`, plus the old `d` when accumulating.
#[derive(Debug, Clone)]
pub(crate) struct Epilogue {
    pub alpha: f32,
    /// One row for each group.
    pub bias: Option<Operand>,
    pub accumulate: bool,
    /// Whether rows past the last offset are left alone, or else zeroed.
    pub keep_tail: bool,
    /// If set, `d` receives what it makes of the result.
    pub activation: Option<ActivationArgs>,
    /// Of a layer's GEMM with slots or an activation: the tokens' type, to which its result is rounded.
    pub token_dtype: Option<DType>,
}

impl Default for Epilogue {
    fn default() -> Self {
        Self {
            alpha: 1.0,
            bias: None,
            accumulate: false,
            keep_tail: false,
            activation: None,
            token_dtype: None,
        }
    }
}

/// Ragged rows that are a layer's slots, unsorted and with no offsets. With an activation, `a` has a
/// row for each token and `d` for each slot. Without one it is the reverse, and each token gets the
/// weighted sum of its slots.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SlotRows {
    pub slots: Slots,
    /// Whether `a` lies in memory in the tokens' type, and the kernel quantises it to its format.
    pub quantizes: bool,
}

/// Which groups of ragged K are summed in splits.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum SplitK {
    /// All, in splits of at most this length.
    All { k: usize },
    /// Those that have more than `1 / count` of K, in at most `count` splits together.
    Hot { count: usize },
}

/// The caller's options that bear on which kernel runs, and on how many SMs.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Hints {
    pub batch_invariant: bool,
    pub allow_tf32: bool,
    pub max_sms: Option<usize>,
    pub rows_hint: Option<usize>,
}

#[derive(Debug, Clone)]
pub(crate) struct Gemm {
    pub geometry: Geometry,
    pub a: Operand,
    pub b: Operand,
    pub d: Operand,
    pub epilogue: Epilogue,
    pub hints: Hints,
    /// Set for segments, whose `b` has a matrix for each adapter.
    pub adapters: Option<Adapters>,
    /// Further work on those segments, which differs only in its operands and their n and k.
    pub other_outputs: Vec<Gemm>,
    pub sparsity: Option<Sparsity>,
    pub slots: Option<SlotRows>,
    pub extra: Option<Box<ExtraK>>,
    /// Chosen with the kernel.
    pub split_k: Option<SplitK>,
    /// Whether there is neither an element to write nor a device offset to check.
    pub is_noop: bool,
}

impl Gemm {
    /// It classifies the operands.
    pub fn new(
        geometry: Geometry,
        [mut a, mut b, mut d]: [Operand; 3],
        epilogue: Epilogue,
        hints: Hints,
    ) -> Self {
        let shape = |group| geometry.shape_of(group);
        let width = epilogue.activation.map(|activation| activation.width);
        a.classify(0, |g| if geometry.a_is_ones { (0, 0) } else { (shape(g).m, shape(g).k) });
        b.classify(0, |g| (shape(g).k, shape(g).n));
        d.classify(0, |g| (shape(g).m, width.unwrap_or(shape(g).n)));
        Self {
            geometry,
            a,
            b,
            d,
            epilogue,
            hints,
            adapters: None,
            other_outputs: Vec::new(),
            sparsity: None,
            slots: None,
            extra: None,
            split_k: None,
            is_noop: false,
        }
    }

    /// Makes it sparse. The sparse operand is a stack of blocks, and a dense one of heads.
    #[must_use]
    pub fn with_sparsity(mut self, sparsity: Sparsity) -> Self {
        let (Shape { m, n, k }, grid) = (self.geometry.shape, sparsity.grid);
        let mut extents = [(m, k), (k, n), (m, n)].map(|extent| (extent, grid.heads));
        extents[if sparsity.is_output_sparse { 2 } else { 0 }] =
            ((grid.block, grid.block), grid.blocks);
        let operands = [&mut self.a, &mut self.b, &mut self.d].into_iter().zip(extents);
        for ((operand, (extent, count)), stride) in operands.zip(sparsity.batch_strides) {
            operand
                .classify(stride, |_| if count * sparsity.batches > 0 { extent } else { (0, 0) });
        }
        Self { sparsity: Some(sparsity), ..self }
    }

    /// Kernels store rows fastest, so this computes the transpose where the form allows it.
    #[must_use]
    pub fn with_row_major_output(mut self) -> Self {
        let is_symmetric = self.operation() == Operation::Gemm
            && self.geometry.form != Form::RaggedRows
            && self.epilogue.bias.is_none()
            && !self.has_quantized_weights();
        if !is_symmetric || self.d.layout != Layout::ColumnMajor {
            return self;
        }
        for shape in self.geometry.shapes.iter_mut().chain([&mut self.geometry.shape]) {
            std::mem::swap(&mut shape.m, &mut shape.n);
        }
        Self { a: self.b.transposed(), b: self.a.transposed(), d: self.d.transposed(), ..self }
    }

    /// Itself, and then its other outputs.
    pub fn outputs(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.other_outputs)
    }

    pub fn operation(&self) -> Operation {
        match self {
            Self { sparsity: Some(_), .. } => Operation::SparseGemm,
            Self { slots: Some(_), .. } => Operation::SlotGemm,
            _ if self.epilogue.activation.is_some() => Operation::ActivatedGemm,
            _ if self.geometry.a_is_ones => Operation::BiasGradient,
            _ => Operation::Gemm,
        }
    }

    /// Whether it does the work of another launch too, so that a layer can do without it.
    pub fn is_fused(&self) -> bool {
        self.epilogue.activation.is_some()
            || self.slots.is_some()
            || self.gathers()
            || self.extra.is_some()
    }

    /// Whether only `b` has scales.
    pub fn has_quantized_weights(&self) -> bool {
        self.a.format.scales.is_none() && self.b.format.scales.is_some()
    }

    pub fn gathers(&self) -> bool {
        self.a.row_index.is_some() || self.b.row_index.is_some()
    }

    pub fn has_lists(&self) -> bool {
        let mut operands = [&self.a, &self.b, &self.d].into_iter().chain(&self.epilogue.bias);
        operands.any(|operand| matches!(operand.placement, Placement::List(_)))
    }

    /// What a kernel must have declared to get it.
    pub fn features(&self) -> Features {
        let Self { a, b, d, epilogue, .. } = self;
        let mut features = match self.geometry.form {
            Form::RaggedRows => Features::RAGGED_ROWS,
            Form::RaggedK => Features::RAGGED_K,
            Form::Batched => Features::BATCHED,
            Form::List => Features::LIST,
        };
        features.set(Features::SEGMENTS, self.adapters.is_some());
        features.set(Features::OPERAND_LISTS, self.has_lists());
        features.set(Features::ALPHA, epilogue.alpha != 1.0);
        features.set(Features::BIAS, epilogue.bias.is_some());
        features.set(Features::ACCUMULATE, epilogue.accumulate);
        features.set(Features::GATHER, self.gathers());
        features.set(Features::EXTRA_K, self.extra.is_some());
        features.set(Features::SCATTER, d.row_index.is_some());
        features.set(Features::HIDDEN, epilogue.activation.is_some_and(|it| it.hidden.is_some()));
        features.set(Features::UNQUANTIZED_A, self.slots.is_some_and(|it| it.quantizes));
        features | Format::listed([a.format, b.format]).1
    }
}

impl fmt::Display for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Geometry { form, groups, shape: Shape { m, n, k }, a_is_ones, .. } = self.geometry;
        if a_is_ones {
            write!(f, "bias gradient, ")?;
        }
        if let Some(sparsity) = self.sparsity {
            write!(f, "{sparsity}, ")?;
        }
        match form {
            _ if self.sparsity.is_some() => write!(f, "m = {m}, n = {n}, k = {k}"),
            _ if self.adapters.is_some() => write!(f, "segments of {m} rows, n = {n}, k = {k}"),
            _ if self.slots.is_some() => {
                write!(f, "{m} unsorted slots of {groups} experts, n = {n}, k = {k}")
            }
            Form::RaggedRows => write!(f, "{m} ragged rows in {groups} groups, n = {n}, k = {k}"),
            Form::RaggedK => write!(f, "ragged K of {k} in {groups} groups, m = {m}, n = {n}"),
            Form::Batched => write!(f, "a batch of {groups}, m = {m}, n = {n}, k = {k}"),
            Form::List => write!(f, "a list of {groups}"),
        }?;
        if let Some(extra) = &self.extra {
            write!(f, " + {}", extra.k)?;
        }
        if let Some(scales) = self.b.format.scales {
            write!(f, ", {scales} scales")?;
        }
        match [&self.a, &self.b, &self.d].map(Operand::dtype) {
            [a, b, d] if a == b => write!(f, ", {a} -> {d}"),
            [a, b, d] => write!(f, ", {a} x {b} -> {d}"),
        }
    }
}
