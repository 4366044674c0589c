//! Makes quantised weights from plain ones, or from another layout. That happens once, as a model is
//! loaded, so only the host does it.
#![allow(unsafe_code)]

use super::{QuantizedWeights, WeightFormat, by_columns};
use crate::backend::cpu::conversions::{self, Int4Source};
use crate::backend::cpu::elements::Elements;
use crate::error::{refuse, require};
use crate::ir::{Matrix, U4};
use crate::ops::validator::Validator;
use crate::view::View;
use crate::{DType, Result, Tensor, TensorMut};

/// How other libraries store int4 weights. All have `scales` of `[E, K / g, N]`, and i32 `qzeros` of
/// `[E, K / g, ⌈N / 8⌉]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Int4Layout {
    /// `qweight` is i32 `[E, K / 8, N]`, and each zero point is stored less one.
    Gptq,
    /// The same, with the zero points as they are.
    GptqV2,
    /// `qweight` is i32 `[E, K, N / 8]`. A word has the columns 0, 2, 4, 6, 1, 3, 5 and 7.
    Awq,
}

fn check_shape(name: &str, view: &View, shape: [usize; 3]) -> Result<()> {
    require!(
        view.has_shape(&shape),
        "`{name}` has shape {:?}, but the output needs {shape:?}",
        view.shape()
    );
    Ok(())
}

impl<'a> QuantizedWeights<'a> {
    /// Checks its tensors as the outputs of a conversion, whose inputs `validator` has taken.
    fn check_as_outputs(&self, mut validator: Validator) -> Result<()> {
        let (device, inputs) = (validator.device(), validator.regions.len());
        require!(
            device.is_cpu(),
            "the tensors are on {device}, but weights are converted on the CPU"
        );
        validator.quantized("to", self)?;
        validator.check_overlap(inputs)
    }

    /// Rounds finite `weights` of `[E, K, N]` on the host to the nearest values of `format`. It fills the
    /// other tensors, which are as that format's constructor takes them, and returns what they stand for.
    ///
    /// The shape of `scales` decides the size of a block. A scale takes its block's largest weight to the
    /// end of the codes' range, and in E8M0 it is the least that clips none. int4 gets no zero points.
    pub fn quantize(
        weights: Tensor<'_>,
        format: WeightFormat,
        (packed, scales): (TensorMut<'a>, TensorMut<'a>),
        global_scales: Option<TensorMut<'a>>,
    ) -> Result<Self> {
        let lend = |tensor: TensorMut<'a>| Tensor::from_view(tensor.0);
        let to = Self::new(format, (lend(packed), lend(scales)), global_scales.map(lend), None)?;
        let (mut validator, from) = (Validator::default(), weights.0);
        validator.take_among("weights".into(), &from, &DType::FLOATS)?;
        check_shape("weights", &from, to.shape())?;
        to.check_as_outputs(validator)?;
        let source = (by_columns(&from).transposed(), from.dtype);
        // SAFETY: all are on the host and borrowed, the outputs exclusively, and they have that shape.
        unsafe { conversions::quantize(source, &to.operand, to.shape()) }.map(|()| to)
    }

    /// Rewrites int4 weights on the host as [`QuantizedWeights::int4`] takes them, in `packed`, `scales`
    /// and `zero_points`, and returns what those stand for.
    ///
    /// It refuses GPTQ's `g_idx`, of `[E, K]`, if that puts the groups out of order (act-order).
    pub fn repack(
        layout: Int4Layout,
        [qweight, scales, qzeros]: [Tensor<'_>; 3],
        g_idx: Option<Tensor<'_>>,
        to: [TensorMut<'a>; 3],
    ) -> Result<Self> {
        let [packed, to_scales, zero_points] = to.map(|tensor| Tensor::from_view(tensor.0));
        let (dtype, to) = (to_scales.dtype(), Self::int4(packed, to_scales, Some(zero_points))?);
        let (shape @ [groups, k, n], is_awq) = (to.shape(), layout == Int4Layout::Awq);
        let (blocks, words) = (to.views[1].axes[2].len, n.div_ceil(U4::PER_WORD));
        let of_codes =
            if is_awq { [groups, k, words] } else { [groups, k.div_ceil(U4::PER_WORD), n] };
        let mut validator = Validator::default();
        let mut take = |name: &'static str, tensor: &Tensor, dtype, shape| {
            let view = &tensor.0;
            validator.take_among(name.into(), view, &[dtype])?;
            check_shape(name, view, shape).map(|()| by_columns(view).transposed())
        };
        let source = Int4Source {
            codes: take("qweight", &qweight, DType::I32, of_codes)?,
            scales: take("scales", &scales, dtype, [groups, blocks, n])?,
            zero_points: take("qzeros", &qzeros, DType::I32, [groups, blocks, words])?,
            is_awq,
            zero_offset: (layout == Int4Layout::Gptq).into(),
        };
        if let Some(g_idx) = &g_idx {
            validator.take_among("g_idx".into(), &g_idx.0, &[DType::I32, DType::I64])?;
            let given = g_idx.0.shape();
            require!(
                given == [groups, k],
                "`g_idx` has shape {given:?}, but must be [{groups}, {k}]"
            );
        }
        to.check_as_outputs(validator)?;
        if let Some(view) = g_idx.map(|tensor| tensor.0) {
            let table = Matrix::at(view.address, [0, 1].map(|axis| view.axes[axis].stride));
            // SAFETY: it is on the host and borrowed, and has that type and shape.
            let table = unsafe { Elements::new(table.typed(view.dtype), 0) };
            let is_in_order =
                |group| (0..k).all(|i| table.integer(group, i) == (i / (k / blocks)) as i64);
            if let Some(group) = (0..groups).find(|&group| !is_in_order(group)) {
                refuse!(
                    "`g_idx[{group}]` puts the groups out of order, but act-order (desc_act) is not supported"
                );
            }
        }
        // SAFETY: as in `quantize`.
        unsafe { conversions::repack(source, &to.operand, shape) }.map(|()| to)
    }
}
