//! Converts OCP's E4M3 to FNUZ on the host, exactly.
#![allow(unsafe_code)]

use rayon::prelude::*;

use crate::backend::cpu::elements::Elements;
use crate::backend::cpu::on_threads;
use crate::error::{refuse, require};
use crate::ir::{Axis, Matrix};
use crate::ops::output::check_shape;
use crate::ops::validator::Validator;
use crate::view::View;
use crate::{DType, Result, Tensor, TensorMut};

/// A tensor as lines along one of its axes. Its 8-bit numbers are read and written as their bytes.
struct Lines<'v> {
    view: &'v View,
    along: usize,
}

impl<'v> Lines<'v> {
    /// Those of two tensors of one shape, along the axis in which the second is the most dense.
    fn of(views: [&'v View; 2]) -> [Self; 2] {
        let axes = views[1].axes.iter().enumerate().filter(|(_, axis)| axis.len > 1);
        let along = axes.min_by_key(|(_, axis)| axis.stride).map_or(usize::MAX, |(at, _)| at);
        views.map(|view| Self { view, along })
    }

    fn line(&self) -> Axis {
        self.view.axes.get(self.along).copied().unwrap_or(Axis { len: 1, stride: 0 })
    }

    fn others(&self) -> impl Iterator<Item = &Axis> {
        self.view.axes.iter().enumerate().filter(|&(at, _)| at != self.along).map(|it| it.1)
    }

    fn count(&self) -> usize {
        if self.view.is_empty() { 0 } else { self.others().map(|axis| axis.len).product() }
    }

    /// # Safety
    /// As for [`Elements::new`], of that line.
    unsafe fn get(&self, mut index: usize) -> Elements {
        let View { mut address, dtype, .. } = *self.view;
        for axis in self.others() {
            address += dtype.bytes_of(index % axis.len * axis.stride);
            index /= axis.len;
        }
        let dtype = if dtype.bytes() == 1 { DType::U8 } else { dtype };
        // SAFETY: the caller's promise.
        unsafe { Elements::new(Matrix::at(address, [0, self.line().stride]).typed(dtype), 0) }
    }
}

/// # Safety
/// Both are on the host, alive and of one shape. Nothing else uses the second, which overlaps nothing.
unsafe fn map(views: [&View; 2], convert: impl Fn(f32) -> f32 + Sync) -> Result<()> {
    let [from, to] = Lines::of(views);
    let convert_line = |index| {
        // SAFETY: the caller's promise, and each line has one thread.
        let (source, target) = unsafe { (from.get(index), to.get(index)) };
        (0..to.line().len).for_each(|at| target.set(0, at, convert(source.get(0, at))));
    };
    on_threads(|| (0..to.count()).into_par_iter().for_each(convert_line))
}

/// The same bits stand for half the value, except that FNUZ has its NaN in the place of -0.
fn halved_code(code: u8) -> u8 {
    match code {
        0x80 => 0,
        0x7f | 0xff => 0x80,
        other => other,
    }
}

/// Writes FNUZ weights and their scales that stand for exactly the same values as the given ones, whose
/// weights are OCP's E4M3. The matrix cores of an MI300 take only those.
///
/// All are on the host, with any shape and strides. Each output has the shape of its input, and the scales
/// have one type: f32, bf16, f16, E8M0 or its bytes. Each code is halved and each scale doubled. NaN stays
/// NaN, and -0 becomes 0. If a scale would overflow, it is refused and nothing is written.
///
/// ```
/// use groupmm::{E4m3, E4m3Fnuz, Tensor, TensorMut, fp8_to_fnuz};
///
/// let (weights, scales) = ([E4m3::from_f32(448.0)], [0.25f32]);
/// let (mut halved, mut doubled) = ([E4m3Fnuz(0)], [0f32]);
/// fp8_to_fnuz(
///     (Tensor::new(&weights, &[1, 1, 1])?, Tensor::new(&scales, &[1])?),
///     (TensorMut::new(&mut halved, &[1, 1, 1])?, TensorMut::new(&mut doubled, &[1])?),
/// )?;
/// assert_eq!((halved[0].to_f32(), doubled[0]), (224.0, 0.5));
/// # Ok::<(), groupmm::Error>(())
/// ```
pub fn fp8_to_fnuz(
    (weights, scales): (Tensor<'_>, Tensor<'_>),
    (to_weights, to_scales): (TensorMut<'_>, TensorMut<'_>),
) -> Result<()> {
    let (codes, scales) = ([&weights.0, &to_weights.0], [&scales.0, &to_scales.0]);
    let (mut validator, dtype) = (Validator::default(), scales[0].dtype);
    let of_scales = [DType::F32, DType::Bf16, DType::F16, DType::E8m0, DType::U8];
    validator.take_among("weights".into(), codes[0], &[DType::E4m3])?;
    validator.take_among("scales".into(), scales[0], &of_scales)?;
    let (device, inputs) = (validator.device(), validator.regions.len());
    require!(device.is_cpu(), "the tensors are on {device}, but weights are converted on the CPU");
    for (name, [from, to], dtype) in
        [("to_weights", codes, DType::E4m3Fnuz), ("to_scales", scales, dtype)]
    {
        validator.take_among(name.into(), to, &[dtype])?;
        check_shape(name.into(), to, &from.shape())?;
    }
    validator.check_overlap(inputs)?;

    let is_exponent = dtype.bytes() == 1;
    let overflows = |scale: f32| match is_exponent {
        true => scale == 254.0,
        false => scale.is_finite() && dtype.round(2.0 * scale).is_infinite(),
    };
    let [lines, _] = Lines::of(scales);
    for index in 0..lines.count() {
        // SAFETY: it is on the host and borrowed.
        let line = unsafe { lines.get(index) };
        if let Some(scale) =
            (0..lines.line().len).map(|at| line.get(0, at)).find(|&it| overflows(it))
        {
            let scale = if is_exponent { crate::E8m0(scale as u8).to_f32() } else { scale };
            refuse!(
                "`scales` has {scale:e}, which is too large to be doubled in {dtype}, as FNUZ needs"
            );
        }
    }
    // SAFETY: all are on the host and borrowed, the outputs exclusively, and they have those shapes.
    unsafe {
        map(codes, |code| halved_code(code as u8).into())?;
        // E8M0's last code is NaN.
        map(scales, |scale| if is_exponent { (scale + 1.0).min(255.0) } else { 2.0 * scale })
    }
}
