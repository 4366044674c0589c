//! Weights in 4 or 8 bits, as checkpoints store them, for rows that stay in 16 or 32.

mod conversions;
mod fnuz;

use std::marker::PhantomData;

pub use conversions::Int4Layout;
pub use fnuz::fp8_to_fnuz;

use smallvec::{SmallVec, smallvec};

use super::output;
use super::product::views;
use super::validator::{PerGroup, Role, Validator, check_group_count};
use crate::error::{refuse, require};
use crate::ir::{self, Aux, AuxKind, Extent, Matrix, Placement, ScaleFormat, Stack, U4, WHOLE};
use crate::ir::{Widen, Work};
use crate::view::View;
use crate::{DType, Error, MAX_DIMENSION, Operand, Options, Plan, Result, Tensor, TensorMut};

/// The K of a block of NVFP4.
const NVFP4_DEPTH: usize = 16;

/// A kind of [`QuantizedWeights`]. Each has a constructor of its name, which says what its tensors are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightFormat {
    /// FP4, with a power of two for each 32 weights.
    Mxfp4,
    /// FP4, with an FP8 scale for each 16 weights, and global scales.
    Nvfp4,
    /// Integers of 4 bits, with scales and perhaps zero points.
    Int4,
    /// E4M3, with scales.
    Fp8,
}

/// Stands for a stack `[E, K, N]`, and borrows a checkpoint's tensors. Those have K as their last
/// dimension, and a byte of 4-bit codes has the even K in its low nibble.
///
/// A weight is `(code - zero point) * (scale * global scale)` in f32, rounded to the type of the rows
/// that it multiplies. A kernel may instead apply global scales, or those of FP8, to its accumulators.
///
/// ```
/// use groupmm::{Device, Groups, Options, Product, QuantizedWeights, Stream, Tensor, TensorMut, bf16};
///
/// // One expert with one column. Its codes stand for 1 and 2 in turn, and its scale for 2^-1.
/// let (packed, scales) = ([0x42u8; 16], [126u8]);
/// let weights =
///     QuantizedWeights::mxfp4(Tensor::new(&packed, &[1, 1, 16])?, Tensor::new(&scales, &[1, 1, 1])?)?;
/// let (x, mut y) = ([bf16::ONE; 32], [0.0f32]);
/// Product::ragged_rows(Tensor::new(&x, &[1, 32])?, &weights, Groups::sizes(&[1]))?
///     .plan(TensorMut::new(&mut y, &[1, 1])?, &Options::default())?
///     .run(&mut Stream::new(Device::cpu())?)?;
/// assert_eq!(y, [24.0]);
/// # Ok::<(), groupmm::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct QuantizedWeights<'a> {
    operand: ir::Operand,
    groups: usize,
    extent: Extent,
    /// Every tensor that `operand` reaches.
    views: SmallVec<[View; 3]>,
    tensors: PhantomData<Tensor<'a>>,
}

/// A matrix of weights for each group. Every call that takes one converts to it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum GroupWeights<'a> {
    /// A stack or a list.
    Plain(Operand<Tensor<'a>>),
    /// A stack that has no gradient.
    Quantized(Box<QuantizedWeights<'a>>),
}

impl<'a, T: Into<Operand<Tensor<'a>>>> From<T> for GroupWeights<'a> {
    fn from(weights: T) -> Self {
        Self::Plain(weights.into())
    }
}

impl<'a> From<QuantizedWeights<'a>> for GroupWeights<'a> {
    fn from(weights: QuantizedWeights<'a>) -> Self {
        Self::Quantized(Box::new(weights))
    }
}

impl<'a> From<&QuantizedWeights<'a>> for GroupWeights<'a> {
    fn from(weights: &QuantizedWeights<'a>) -> Self {
        weights.clone().into()
    }
}

/// The transpose of each matrix of a 3-D tensor.
fn by_columns(view: &View) -> Stack {
    let [group_stride, col_stride, row_stride] =
        [0, 1, 2].map(|axis| if view.axes[axis].len > 1 { view.axes[axis].stride } else { 0 });
    Stack { first: Matrix::at(view.address, [row_stride, col_stride]), group_stride }
}

/// Checkpoints keep 8-bit scales as bytes.
fn bytes_as(dtype: DType, view: View) -> View {
    View { dtype: if view.dtype == DType::U8 { dtype } else { view.dtype }, ..view }
}

/// Weights that have yet to get their scales.
struct Builder<'a> {
    weights: QuantizedWeights<'a>,
    validator: Validator,
}

impl<'a> Builder<'a> {
    /// `codes` is `[E, N, K]`, but for the elements that share one of its own.
    fn new((name, codes): (&'static str, View), dtypes: &[DType], element: DType) -> Result<Self> {
        let mut validator = Validator::default();
        validator.take_among(name.into(), &codes, dtypes)?;
        let per_code = codes.dtype.bits() / element.bits();
        let [groups, n, k] = codes.axes[..] else {
            let last = if per_code == 1 { "K".to_owned() } else { format!("K / {per_code}") };
            refuse!("`{name}` has shape {:?}, but must be [E, N, {last}]", codes.shape());
        };
        check_group_count(name, groups.len)?;
        let extent = (k.len * per_code, n.len);
        require!(
            extent.0 <= MAX_DIMENSION,
            "`{name}` has a K of {}; the limit is {MAX_DIMENSION} (2^30)",
            extent.0
        );
        require!(
            per_code == 1 || k.stride == 1 || k.len == 1 || codes.is_empty(),
            "`{name}` has a stride of {} along K, but packed codes must be contiguous along it",
            k.stride
        );
        let strides = [if per_code > 1 { 1 } else { k.stride }, n.stride * per_code];
        let group_stride = by_columns(&codes).group_stride * per_code;
        let stack = Stack { first: Matrix::at(codes.address, strides), group_stride };
        let operand = ir::Operand::new(element, Placement::Stack(stack));
        let (groups, views, tensors) = (groups.len, smallvec![codes], PhantomData);
        Ok(Self {
            weights: QuantizedWeights { operand, groups, extent, views, tensors },
            validator,
        })
    }

    fn take(&mut self, name: &'static str, view: &View, dtypes: &[DType]) -> Result<()> {
        self.validator.take_among(name.into(), view, dtypes)?;
        self.weights.views.push(view.clone());
        Ok(())
    }

    /// Takes a scale for each `depth` of a column.
    fn with_scales(mut self, scales: &View, dtypes: &[DType], depth: usize) -> Result<Self> {
        self.take("scales", scales, dtypes)?;
        let QuantizedWeights { groups, extent: (k, n), .. } = self.weights;
        require!(
            depth == WHOLE || k % depth == 0,
            "`packed` has shape {:?}, so K is {k}, but it must be a multiple of the blocks' {depth}",
            self.weights.views[0].shape()
        );
        let format = ScaleFormat { dtype: scales.dtype, ..ScaleFormat::new([depth, 1]) };
        let shape = [groups, n, format.blocks((k, n))[0]];
        require!(
            scales.has_shape(&shape),
            "`scales` has shape {:?}, but must be {shape:?}, which is [E, N, K / {depth}]",
            scales.shape()
        );
        self.weights.operand = self.weights.operand.with_scales(format, by_columns(scales));
        Ok(self)
    }

    fn scale_format(&mut self) -> &mut ScaleFormat {
        self.weights.operand.format.scales.as_mut().expect("it has taken its scales")
    }
}

impl<'a> QuantizedWeights<'a> {
    /// Calls the constructor of `format`, and refuses a tensor that it lacks.
    pub fn new(
        format: WeightFormat,
        (packed, scales): (Tensor<'a>, Tensor<'a>),
        global_scales: Option<Tensor<'a>>,
        zero_points: Option<Tensor<'a>>,
    ) -> Result<Self> {
        match (format, global_scales, zero_points) {
            (WeightFormat::Mxfp4, None, None) => Self::mxfp4(packed, scales),
            (WeightFormat::Nvfp4, Some(global), None) => Self::nvfp4(packed, scales, global),
            (WeightFormat::Int4, None, zero_points) => Self::int4(packed, scales, zero_points),
            (WeightFormat::Fp8, None, None) => Self::fp8(packed, scales),
            (WeightFormat::Nvfp4, None, _) => refuse!("NVFP4 needs `global_scales`"),
            (WeightFormat::Nvfp4, ..) | (_, None, _) => {
                refuse!("`zero_points` is given, but only int4 has them")
            }
            _ => refuse!("`global_scales` is given, but only NVFP4 has them"),
        }
    }

    /// E2M1 codes in u8 `[E, N, K / 2]`, and E8M0 `scales` or their bytes, `[E, N, K / 32]`.
    pub fn mxfp4(packed: Tensor<'a>, scales: Tensor<'a>) -> Result<Self> {
        let builder = Builder::new(("packed", packed.0), &[DType::U8], DType::E2m1)?;
        let scales = bytes_as(DType::E8m0, scales.0);
        Ok(builder.with_scales(&scales, &[DType::E8m0], ScaleFormat::LISTED_DEPTH)?.weights)
    }

    /// E2M1 codes in u8 `[E, N, K / 2]`, E4M3 `scales` or their bytes, `[E, N, K / 16]`, and f32
    /// multipliers of those, `[E]` or `[E, N]`.
    pub fn nvfp4(
        packed: Tensor<'a>,
        scales: Tensor<'a>,
        global_scales: Tensor<'a>,
    ) -> Result<Self> {
        let builder = Builder::new(("packed", packed.0), &[DType::U8], DType::E2m1)?;
        let (scales, global) = (bytes_as(DType::E4m3, scales.0), global_scales.0);
        let mut builder = builder.with_scales(&scales, &[DType::E4m3], NVFP4_DEPTH)?;
        builder.take("global_scales", &global, &[DType::F32])?;
        let Self { groups, extent: (_, n), .. } = builder.weights;
        require!(
            global.has_shape(&[groups]) || global.has_shape(&[groups, n]),
            "`global_scales` has shape {:?}, but must be [{groups}] or [{groups}, {n}]",
            global.shape()
        );
        let first = Matrix::at(global.address, [0, global.axes.get(1).map_or(0, |it| it.stride)]);
        builder.weights.operand.global_scales =
            Stack { first, group_stride: global.axes[0].stride };
        builder.scale_format().has_global_scales = true;
        Ok(builder.weights)
    }

    /// Unsigned codes in i32 `[E, N, K / 8]` or in its bytes, and bf16, f16 or f32 `scales` of
    /// `[E, N, K / g]`, where g is K or a multiple of 32.
    ///
    /// `zero_points` are i32 `[E, ⌈N / 8⌉, K / g]`, packed along N. Without them, each is 8.
    pub fn int4(
        packed: Tensor<'a>,
        scales: Tensor<'a>,
        zero_points: Option<Tensor<'a>>,
    ) -> Result<Self> {
        const UNIT: usize = ScaleFormat::LISTED_DEPTH;
        let builder = Builder::new(("packed", packed.0), &[DType::I32, DType::U8], DType::U4)?;
        let Self { groups, extent: (k, n), .. } = builder.weights;
        let (depth, blocks) = match scales.0.shape()[..] {
            [e, cols, blocks] if [e, cols] == [groups, n] && k == 0 && blocks == 0 => (UNIT, 0),
            [e, cols, blocks]
                if [e, cols] == [groups, n]
                    && k > 0
                    && k.is_multiple_of(blocks.saturating_mul(UNIT)) =>
            {
                (k / blocks, blocks)
            }
            [e, cols, 1] if [e, cols] == [groups, n] => (WHOLE, 1),
            ref shape => refuse!(
                "`scales` has shape {shape:?}, but must be [{groups}, {n}, {k} / g], where g is {k} \
                 or a multiple of {UNIT} that divides it"
            ),
        };
        let mut builder = builder.with_scales(&scales.0, &DType::FLOATS, depth)?;
        if let Some(zero_points) = zero_points.map(|tensor| tensor.0) {
            builder.take("zero_points", &zero_points, &[DType::I32])?;
            let shape = [groups, n.div_ceil(U4::PER_WORD), blocks];
            require!(
                zero_points.has_shape(&shape),
                "`zero_points` has shape {:?}, but must be {shape:?}, with eight columns in a word",
                zero_points.shape()
            );
            builder.weights.operand.zero_points = by_columns(&zero_points);
            builder.scale_format().has_zero_points = true;
        }
        Ok(builder.weights)
    }

    /// E4M3 `weights` of either kind, `[E, N, K]`, for rows that are not quantised. `scales` have a type
    /// and a shape of [`Experts::block_scales`](crate::Experts::block_scales) with K last, or are
    /// `[E, N, K / g]` for a multiple g of 32. The halves of N stand for gates and ups.
    pub fn fp8(weights: Tensor<'a>, scales: Tensor<'a>) -> Result<Self> {
        let (element, scales) = (weights.dtype(), bytes_as(DType::E8m0, scales.0));
        let Builder { mut weights, mut validator } =
            Builder::new(("weights", weights.0), &DType::FP8, element)?;
        let (format, stack) = validator.stored_scales(&scales, weights.groups, weights.extent)?;
        weights.views.push(scales);
        Ok(Self { operand: weights.operand.with_scales(format, stack), ..weights })
    }

    /// The shape that it stands for.
    pub fn shape(&self) -> [usize; 3] {
        [self.groups, self.extent.0, self.extent.1]
    }

    /// Swaps the last two dimensions, as the gradient of a product's rows needs. No data moves.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { operand: self.operand.transposed(), extent: (self.extent.1, self.extent.0), ..self }
    }

    /// Writes the weights that it stands for to `out`, which has its shape and is bf16, f16 or f32. Of
    /// the options, only `max_sms` counts.
    pub fn dequantize(&self, out: TensorMut<'a>, options: &Options) -> Result<Plan<'a>> {
        output::check_options(options)?;
        output::check_shape("out".into(), &out.0, &self.shape())?;
        let mut validator = Validator::for_role(Role::Among(&DType::FLOATS));
        let PerGroup { operand: mut from, .. } = validator.quantized("weights", self)?;
        let (inputs, dtype) = (validator.regions.len(), out.dtype());
        let Placement::Stack(to) = validator.per_group("out", &out.0.into(), 3)?.operand.placement
        else {
            unreachable!("it is one tensor")
        };
        validator.check_overlap(inputs)?;
        from.classify(0, |_| self.extent);
        let kind = AuxKind::Widen(Widen::new(self.groups, self.extent, from, to));
        validator.plan([Work::Aux(Aux { dtype, kind, max_sms: options.max_sms })], options)
    }
}

impl<'a> GroupWeights<'a> {
    /// The tensors, or else an error that names the operand and says why it cannot be quantised.
    pub(super) fn plain(self, name: &str, rule: &str) -> Result<Operand<Tensor<'a>>> {
        match self {
            Self::Plain(tensors) => Ok(tensors),
            Self::Quantized(_) => {
                Err(Error::InvalidType(format!("`{name}` is quantised, but {rule}")))
            }
        }
    }
}

impl Validator {
    fn quantized(&mut self, name: &'static str, weights: &QuantizedWeights) -> Result<PerGroup> {
        weights
            .views
            .iter()
            .try_for_each(|view| self.take_among(name.into(), view, &[view.dtype]))?;
        let QuantizedWeights { ref operand, groups, extent, .. } = *weights;
        Ok(PerGroup { operand: operand.clone(), groups, extent: Some(extent) })
    }

    /// Quantised weights must not be the first that it takes, since they have no type for the call.
    pub fn weights(&mut self, name: &'static str, weights: GroupWeights) -> Result<PerGroup> {
        match weights {
            GroupWeights::Plain(tensors) => self.per_group(name, &views(tensors), 3),
            GroupWeights::Quantized(weights) => self.quantized(name, &weights),
        }
    }
}
