//! Quantised operands, and the scales that give them their values.

use super::product::check_matrix;
use super::routing::{take_column, take_typed};
use super::validator::{Role, Validator};
use super::{GroupWeights, Groups, Product};
use crate::error::{refuse, require};
use crate::ir::{Extent, Matrix, ScaleFormat, Shape, Stack, Typed, WHOLE};
use crate::view::View;
use crate::{DType, Operand, Result, Scaling, Tensor};

/// The format of FP8 weights whose scales have this shape for one expert. Where two have one shape,
/// the earlier is meant. `half` is the first column of the ups, if they follow the gates.
fn weight_format(shape: &[usize], extent: Extent, half: Option<usize>) -> Option<ScaleFormat> {
    let fits = |format: &ScaleFormat| shape == format.blocks(extent);
    let square = ScaleFormat::SIDES.into_iter().find_map(|side| {
        let joined = ScaleFormat::new([side; 2]);
        let apart = half.map(|half| ScaleFormat {
            split_col: if half % side == 0 { 0 } else { half },
            ..joined
        });
        match *shape {
            [down, 2, across] => apart.filter(|it| it.blocks(extent) == [down, 2 * across]),
            _ => [joined].into_iter().chain(apart).find(fits),
        }
    });
    let widths = [1, WHOLE].into_iter().chain(half.filter(|&half| half > 0));
    let mut columns = widths.map(|width| ScaleFormat::new([WHOLE, width]));
    match *shape {
        [] => Some(ScaleFormat::new([WHOLE; 2])),
        [across] => columns.find(|it| it.blocks(extent) == [1, across]),
        _ => square.or_else(|| columns.chain([ScaleFormat::new([32, 1])]).find(fits)),
    }
}

/// The shapes of FP8 weights' scales, for an error. `order` arranges the blocks along K and N.
fn scale_shapes(
    experts: usize,
    extent: Extent,
    half: Option<usize>,
    order: fn([usize; 3]) -> [usize; 3],
) -> String {
    let [usual, finer, finest] = ScaleFormat::SIDES.map(|side| {
        let [down, across] = ScaleFormat::new([side; 2]).blocks(extent);
        let apart = half.map(|half| 2 * half.div_ceil(side)).filter(|&it| it != across);
        let apart = apart.map(|across| {
            format!(" ({:?} with gates and ups apart)", order([experts, down, across]))
        });
        format!(
            "{:?}{} for blocks of {side}",
            order([experts, down, across]),
            apart.unwrap_or_default()
        )
    });
    format!(
        "block scaling needs {usual}, {finer} or {finest}; a scale for each channel needs {:?}, and one \
         for each expert [{experts}]",
        [experts, extent.1]
    )
}

/// The shape of one expert's part, if the first dimension has so many.
fn of_one(view: &View, experts: usize) -> Option<Vec<usize>> {
    view.shape()
        .split_first()
        .filter(|&(&count, _)| count == experts)
        .map(|(_, shape)| shape.into())
}

/// Where the scales lie whose shape has given that format, and the format as kernels know it.
fn place_scales(
    (name, view): (&str, &View),
    format: ScaleFormat,
    extent: Extent,
) -> Result<(ScaleFormat, Stack)> {
    let given = view.shape();
    let stride = |axis: usize| if given[axis] > 1 { view.axes[axis].stride } else { 0 };
    let strides = match given[1..] {
        [] => [0, 0],
        [_] => [0, stride(1)],
        [_, _] | [_, _, 1] => [stride(1), stride(2)],
        _ => {
            require!(
                view.is_empty() || stride(2) == given[3] * stride(3),
                "`{name}` has a stride of {} from gates to ups, but it must be {}",
                stride(2),
                given[3] * stride(3)
            );
            [stride(1), stride(3)]
        }
    };
    // A scale that covers all of K is a column's, and more kernels take those than fine blocks.
    let is_usual = format == Scaling::Block.scale_formats()[1];
    let [depth, width] = format.block;
    let block = [
        if extent.0 <= depth && !is_usual { WHOLE } else { depth },
        if width == WHOLE { 1 } else { width },
    ];
    let scales = Stack { first: Matrix::at(view.address, strides), group_stride: stride(0) };
    Ok((ScaleFormat { dtype: view.dtype, block, ..format }, scales))
}

impl Validator {
    /// As [`Validator::weight_scales`], for scales as a checkpoint stores them, with K last.
    pub fn stored_scales(
        &mut self,
        stored: &View,
        experts: usize,
        extent @ (k, n): Extent,
    ) -> Result<(ScaleFormat, Stack)> {
        self.take_among("scales".into(), stored, &DType::SCALES)?;
        let (mut view, half) = (stored.clone(), n.is_multiple_of(2).then_some(n / 2));
        if let [_, of_one @ ..] = &mut view.axes[..]
            && !of_one.is_empty()
        {
            of_one.rotate_right(1);
        }
        let of_columns = |shape: &[usize]| match *shape {
            [down, across]
                if across == n && k > 0 && k.is_multiple_of(down * ScaleFormat::LISTED_DEPTH) =>
            {
                Some(ScaleFormat::new([k / down, 1]))
            }
            _ => None,
        };
        let format = of_one(&view, experts)
            .and_then(|shape| weight_format(&shape, extent, half).or_else(|| of_columns(&shape)));
        let Some(format) = format else {
            let shapes = scale_shapes(experts, extent, half, |[e, down, across]| [e, across, down]);
            refuse!("`scales` has shape {:?}, but {shapes}", stored.shape());
        };
        place_scales(("scales", &view), format, extent)
    }

    /// Takes the scales of so many experts' FP8 weights, whose shape says what each one covers.
    pub fn weight_scales(
        &mut self,
        (name, view): (&'static str, &View),
        experts: usize,
        extent: Extent,
        half: Option<usize>,
    ) -> Result<(ScaleFormat, Stack)> {
        self.take_among(name.into(), view, &DType::SCALES)?;
        let format = of_one(view, experts).and_then(|shape| weight_format(&shape, extent, half));
        let Some(format) = format else {
            let shapes = scale_shapes(experts, extent, half, |shape| shape);
            refuse!("`{name}` has shape {:?}, but {shapes}", view.shape());
        };
        place_scales((name, view), format, extent)
    }

    /// Takes the scales of FP8 tokens of that shape, as a matrix with a row for each token. Their
    /// blocks are no narrower than `finest`.
    pub fn token_scales(
        &mut self,
        named @ (name, view): (&'static str, &View),
        tokens: &[usize],
        finest: usize,
    ) -> Result<(ScaleFormat, Typed)> {
        let (&hidden, rows) = tokens.split_last().expect("tokens have a width");
        let format = |block| ScaleFormat { dtype: view.dtype, ..ScaleFormat::new(block) };
        // A GEMM steps through a token's scales along K, even if there is only one.
        let of = |format: ScaleFormat, mut scales: Typed| {
            scales.matrix.col_stride *= usize::from(format.block[1] != WHOLE);
            (format, scales)
        };
        if view.has_shape(&[]) || view.has_shape(&[1]) {
            self.take_among(name.into(), view, &DType::SCALES)?;
            return Ok((format([WHOLE; 2]), Matrix::at(view.address, [0; 2]).typed(view.dtype)));
        }
        if view.has_shape(rows) {
            return Ok(of(format([1, WHOLE]), take_column(self, named, &DType::SCALES, rows)?));
        }
        let widths = ScaleFormat::SIDES.into_iter().filter(|&side| side >= finest);
        let formats = [WHOLE].into_iter().chain(widths).map(|width| format([1, width]));
        let shape = |format: ScaleFormat| [rows, &format.blocks((1, hidden))[1..]].concat();
        let Some(found) = formats.clone().find(|&format| view.has_shape(&shape(format))) else {
            let blocks = formats
                .skip(1)
                .map(|it| format!(", or {:?} for blocks of {}", shape(it), it.block[1]));
            refuse!(
                "`{name}` has shape {:?}, but beside these `scale_in` it must be [], or {rows:?} for \
                 each token{}",
                view.shape(),
                String::from_iter(blocks)
            );
        };
        Ok(of(found, take_typed(self, named, &DType::SCALES, shape(found))?))
    }

    /// Takes the scales of a matrix of that extent, or with `groups` of so many.
    pub fn scales(
        &mut self,
        (name, view): (&'static str, &View),
        format: ScaleFormat,
        groups: Option<usize>,
        extent: Extent,
    ) -> Result<Stack> {
        self.take_among(name.into(), view, &[format.dtype])?;
        let shape = Vec::from_iter(groups.into_iter().chain(format.shape(extent)));
        require!(
            view.has_shape(&shape) || (shape.is_empty() && view.has_shape(&[1])),
            "`{name}` has shape {:?}, but {format} scaling needs {shape:?}",
            view.shape()
        );
        let mut strides = view.axes.iter().map(|axis| axis.stride);
        let group_stride = groups.and_then(|_| strides.next()).unwrap_or(0);
        Ok(Stack { first: Matrix::at(view.address, format.strides(strides)), group_stride })
    }
}

impl<'a> Product<'a> {
    /// [`Product::ragged_rows`] of `[T, K]` and `[G, K, N]` in one of the FP8 formats, each with its
    /// scales. The output and a bias may be bf16, f16 or f32.
    pub fn fp8(
        (a, scale_a): (Tensor<'a>, Tensor<'a>),
        (b, scale_b): (impl Into<Operand<Tensor<'a>>>, Tensor<'a>),
        groups: Groups<'a>,
        scaling: Scaling,
    ) -> Result<Self> {
        check_matrix("a", &a.0)?;
        let validator = Validator::for_role(Role::Input(&DType::FP8));
        let mut product =
            Self::of_ragged_rows(validator, &a.0, GroupWeights::Plain(b.into()), groups)?;
        let (Shape { m, n, k }, groups) = (product.geometry.shape, Some(product.geometry.groups));
        let ([of_a, of_b], validator) = (scaling.scale_formats(), &mut product.validator);
        let a = validator.scales(("scale_a", &scale_a.0), of_a, None, (m, k))?;
        let b = if product.has_unknown_shape {
            validator.take_among("scale_b".into(), &scale_b.0, &[of_b.dtype])?;
            Stack::default()
        } else {
            validator.scales(("scale_b", &scale_b.0), of_b, groups, (k, n))?
        };
        (product.a, product.b) = (product.a.with_scales(of_a, a), product.b.with_scales(of_b, b));
        Ok(product)
    }
}
