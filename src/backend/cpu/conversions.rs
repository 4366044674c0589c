//! Fills quantised weights on the host, a group to a thread. They lie as checkpoints store them.

use rayon::prelude::*;

use super::elements::Elements;
use super::on_threads;
use crate::error::{Result, refuse};
use crate::host;
use crate::ir::{DType, E2m1, E8m0, Matrix, Operand, Placement, ScaleFormat, Stack, U4};

/// The nibble of one of AWQ's words that has each of its columns.
const AWQ_NIBBLES: [usize; U4::PER_WORD] = [0, 4, 1, 5, 2, 6, 3, 7];

/// One group's matrices. Made only by the functions below, whose callers answer for the memory.
struct Target {
    element: DType,
    format: ScaleFormat,
    /// Bytes, if the codes are packed.
    codes: Elements,
    scales: Elements,
    zero_points: Elements,
    global_scales: Elements,
}

/// # Safety
/// As for [`Elements::new`].
unsafe fn matrix(stack: Stack, group: usize, dtype: DType) -> Elements {
    // SAFETY: the caller's promise.
    unsafe { Elements::new(stack.get(group, dtype).typed(dtype), 0) }
}

impl Target {
    /// # Safety
    /// That group's part of each of the operand's tensors is this thread's to write.
    unsafe fn new(to: &Operand, group: usize) -> Self {
        let (Placement::Stack(stack), Some(format)) = (&to.placement, to.format.scales) else {
            unreachable!("quantised weights are a stack that has scales")
        };
        let (element, first) = (to.dtype(), stack.get(group, to.dtype()));
        let codes = match element.is_packed() {
            true => {
                Matrix { col_stride: element.bytes_of(first.col_stride), ..first }.typed(DType::U8)
            }
            false => first.typed(element),
        };
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                element,
                format,
                codes: Elements::new(codes, 0),
                scales: matrix(to.scales, group, format.dtype),
                zero_points: matrix(to.zero_points, group, DType::I32),
                global_scales: matrix(to.global_scales, group, DType::F32),
            }
        }
    }

    /// Rounds what `value` gives for each K to a column's codes.
    fn set_column(&self, col: usize, k: usize, value: impl Fn(usize) -> f32) {
        let nibble = match self.element {
            DType::E2m1 => |value| E2m1::from_f32(value).0,
            DType::U4 => |value| U4::from_f32(value).0,
            _ => return (0..k).for_each(|row| self.codes.set(row, col, value(row))),
        };
        for byte in 0..k / 2 {
            let [low, high] = [2 * byte, 2 * byte + 1].map(|row| nibble(value(row)));
            self.codes.set(byte, col, (low | high << 4).into());
        }
    }

    /// The scale that takes weights of type `source` in this range to the ends of the codes' range.
    fn scale_for(&self, [least, most]: [f32; 2], source: DType) -> f32 {
        let largest = self.element.largest();
        if self.element == DType::U4 {
            return (most / (largest - U4::USUAL_ZERO)).max(-least / U4::USUAL_ZERO).abs();
        }
        let exact = most.max(-least) / largest;
        if self.format.dtype != DType::E8m0 {
            return if self.format.has_global_scales {
                exact
            } else {
                exact.max(f32::MIN_POSITIVE)
            };
        }
        // It is rounded up, unless the largest code would then overflow the weights' type.
        let limit =
            if source == DType::F16 { half::f16::MAX.to_f32() } else { half::bf16::MAX.to_f32() };
        let exponent =
            exact.to_bits().div_ceil(1 << 23).clamp(1, (limit / largest).to_bits() >> 23);
        E8m0(exponent as u8).to_f32()
    }
}

/// # Safety
/// Both are on the host, alive and of that shape. Nothing else uses `to`, which overlaps nothing.
pub(crate) unsafe fn quantize(
    (from, dtype): (Stack, DType),
    to: &Operand,
    [groups, k, n]: [usize; 3],
) -> Result<()> {
    // Its scales may then be empty too, whatever blocks its format has.
    if k == 0 || n == 0 {
        return Ok(());
    }
    let places = || (0..n).flat_map(|col| (0..k).map(move |row| [row, col]));
    // SAFETY: the caller's promise.
    let weights = |group| unsafe { matrix(from, group, dtype) };
    let is_finite = |group| places().all(|[row, col]| weights(group).get(row, col).is_finite());
    let mut bad = None;
    on_threads(|| bad = (0..groups).into_par_iter().find_first(|&group| !is_finite(group)))?;
    if let Some(group) = bad {
        refuse!("`weights[{group}]` has a NaN or an infinity, which no code stands for");
    }
    let quantize_group = |group| {
        // SAFETY: the caller's promise, and each group has one thread.
        let (weights, target) = (weights(group), unsafe { Target::new(to, group) });
        let [down, across] = target.format.blocks((k, n));
        // A scale for the whole matrix is described as each column's, with no stride.
        let across = if to.scales.first.col_stride == 0 { 1 } else { across };
        let block = |at| {
            let [row, col] = target.format.place(at);
            [row, col.min(across - 1)]
        };
        let mut ranges: Vec<[f32; 2]> =
            host::collect(std::iter::repeat_n([0.0; 2], down * across))?;
        for at @ [row, col] in places() {
            let ([i, j], weight) = (block(at), weights.get(row, col));
            let [least, most] = &mut ranges[j * down + i];
            (*least, *most) = (least.min(weight), most.max(weight));
        }
        let (scales, mut global) =
            (ranges.iter().map(|&range| target.scale_for(range, dtype)), 1.0);
        if target.format.has_global_scales {
            global = (scales.clone().fold(0.0, f32::max) / target.format.dtype.largest())
                .max(f32::MIN_POSITIVE);
            let count = if to.global_scales.first.col_stride == 0 { 1 } else { n };
            (0..count).for_each(|col| target.global_scales.set(0, col, global));
        }
        for (index, scale) in scales.enumerate() {
            let (i, j, dtype) = (index % down, index / down, target.format.dtype);
            target.scales.set(i, j, scale / global);
            if !target.scales.get(i, j).is_finite() {
                refuse!("`weights[{group}]` needs a scale of {scale:e}, but `scales` is {dtype}");
            }
        }
        for col in 0..n {
            target.set_column(col, k, |row| {
                let [i, j] = block([row, col]);
                // A scale may have been rounded to zero.
                let scale = Some(target.scales.get(i, j) * global).filter(|&scale| scale > 0.0);
                let code = weights.get(row, col) / scale.unwrap_or(f32::INFINITY);
                if target.element == DType::U4 {
                    code.round_ties_even() + U4::USUAL_ZERO
                } else {
                    code
                }
            });
        }
        Ok(())
    };
    let mut outcome = Ok(());
    on_threads(|| outcome = (0..groups).into_par_iter().try_for_each(quantize_group))?;
    outcome
}

/// GPTQ's or AWQ's tensors, each with K before N.
pub(crate) struct Int4Source {
    pub codes: Stack,
    pub scales: Stack,
    pub zero_points: Stack,
    pub is_awq: bool,
    /// What is added to each stored zero point, modulo 16.
    pub zero_offset: u32,
}

/// # Safety
/// As for [`quantize`].
pub(crate) unsafe fn repack(
    from: Int4Source,
    to: &Operand,
    [groups, k, n]: [usize; 3],
) -> Result<()> {
    const EIGHT: usize = U4::PER_WORD;
    let nibble = |word: i64, index: usize| (word as u32) >> (4 * index) & 15;
    let of_column = |word, col: usize| {
        nibble(word, if from.is_awq { AWQ_NIBBLES[col % EIGHT] } else { col % EIGHT })
    };
    let repack_group = |group| {
        // SAFETY: the caller's promise, and each group has one thread.
        let (target, [codes, zero_points], scales) = unsafe {
            let target = Target::new(to, group);
            let scales = matrix(from.scales, group, target.format.dtype);
            (target, [from.codes, from.zero_points].map(|it| matrix(it, group, DType::I32)), scales)
        };
        for col in 0..n {
            target.set_column(col, k, |row| match from.is_awq {
                true => of_column(codes.integer(row, col / EIGHT), col) as f32,
                false => nibble(codes.integer(row / EIGHT, col), row % EIGHT) as f32,
            });
        }
        for block in 0..target.format.blocks((k, n))[0] {
            (0..n).for_each(|col| target.scales.set(block, col, scales.get(block, col)));
            for word in 0..n.div_ceil(EIGHT) {
                let given = zero_points.integer(block, word);
                let nibbles =
                    (0..EIGHT).map(|i| ((of_column(given, i) + from.zero_offset) & 15) << (4 * i));
                target.zero_points.set_integer(block, word, nibbles.sum::<u32>() as i32);
            }
        }
    };
    on_threads(|| (0..groups).into_par_iter().for_each(repack_group))
}
