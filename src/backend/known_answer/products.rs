//! Puts its questions to a kernel that multiplies. Every answer is exact.

use super::questions::{Lists, Question, Variant, Work, with_variants};
use super::scales::{scale_tokens, scale_weights};
use super::{Bench, SMS, values, view};
use crate::problem::{Layout, Problem, Staging};
use crate::view::View;
use crate::{DType, Groups, Kernel, Operand, Options, Product, RankDim, Result};
use crate::{Segments, Tensor};

/// More than one tile of any kernel, an empty group and a tail.
pub(super) const SIZES: [i32; 3] = [261, 0, 7];
pub(super) const GROUPS: usize = SIZES.len();
pub(super) const ROWS: usize = 272;
pub(super) const N: usize = 264;
/// A kernel gets three steps or more. The last is partial, if the kernel allows it.
pub(super) const SHORTEST_K: usize = 136;
pub(super) const LONGEST_K: usize = 520;

const PIECE_DEPTH: usize = 128;
/// Enough for the results of those pieces, and for any kernel's tables.
pub(super) const SCRATCH_BYTES: usize =
    (GROUPS + ROWS / PIECE_DEPTH) * LONGEST_K * N * size_of::<f32>() + (1 << 16);

/// Each row's group, up to the tail.
pub(super) fn owners() -> impl Iterator<Item = usize> {
    SIZES.iter().enumerate().flat_map(|(group, &size)| vec![group; size as usize])
}

fn depth_for(kernel: &Kernel) -> usize {
    let aligned = (kernel.alignment_bytes / kernel.input.bytes()).max(1);
    let depth = (2 * kernel.tile.k + 8).clamp(SHORTEST_K, LONGEST_K);
    kernel.factors[0].fit(depth.next_multiple_of(aligned))
}

fn ranks(k: usize) -> [i32; GROUPS] {
    [k, k, k - 3].map(|rank| rank as i32)
}

/// Matrices of `[depth, cols]`, each stored by columns.
pub(super) fn by_columns(matrices: &[f32], depth: usize, cols: usize) -> Vec<f32> {
    let cells = || (0..cols).flat_map(|col| (0..depth).map(move |row| row * cols + col));
    matrices.chunks_exact(depth * cols).flat_map(|matrix| cells().map(|at| matrix[at])).collect()
}

/// The entries of a stack.
pub(super) fn unstack(View { address, axes, dtype, device }: View) -> Vec<View> {
    let starts = (0..GROUPS).map(|group| address + group * axes[0].stride * dtype.bytes());
    starts.map(|address| View { address, axes: axes[1..].into(), dtype, device }).collect()
}

/// Each group's rows.
fn cut(mut rest: View) -> Vec<View> {
    let take = |size: i32| {
        rest.axes[0].len = size as usize;
        let rows = rest.clone();
        rest.address += size as usize * rest.axes[0].stride * rest.dtype.bytes();
        rows
    };
    SIZES.map(take).into()
}

fn tensors<'a>(views: impl IntoIterator<Item = View>) -> Vec<Tensor<'a>> {
    views.into_iter().map(Tensor::from_view).collect()
}

impl Work {
    fn result_shape(self, k: usize) -> Vec<usize> {
        match self {
            Self::ColumnSums => vec![GROUPS, k],
            Self::Rows | Self::Segments | Self::Scaled(_) => vec![ROWS, N],
            Self::WeightGradient | Self::InPieces => vec![GROUPS, k, N],
        }
    }

    /// The group of each row of the result, up to the tail.
    fn owners(self, k: usize) -> Vec<usize> {
        match self {
            Self::ColumnSums => (0..GROUPS).collect(),
            Self::Rows | Self::Segments | Self::Scaled(_) => owners().collect(),
            Self::WeightGradient | Self::InPieces => (0..GROUPS * k).map(|row| row / k).collect(),
        }
    }

    fn width(self, k: usize) -> usize {
        if self == Self::ColumnSums { k } else { N }
    }

    fn sums(self, x: &[f32], other: &[f32], k: usize) -> Vec<f32> {
        let mut sums = vec![0.0; self.result_shape(k).iter().product()];
        let mut add_line = |to: usize, factor: f32, from: usize| {
            let terms = sums[to * N..][..N].iter_mut().zip(&other[from * N..]);
            terms.for_each(|(sum, value)| *sum += factor * value);
        };
        let cells = owners().enumerate().flat_map(|(row, g)| (0..k).map(move |i| (row, g, i)));
        let cells = cells.map(|(row, group, i)| (row, group, i, x[row * k + i]));
        match self {
            Self::ColumnSums => cells.for_each(|(_, g, i, x)| sums[g * k + i] += x),
            Self::Rows | Self::Segments | Self::Scaled(_) => cells
                .filter(|&(_, g, i, _)| self != Self::Segments || i < ranks(k)[g] as usize)
                .for_each(|(row, g, i, x)| add_line(row, x, g * k + i)),
            Self::WeightGradient | Self::InPieces => {
                cells.for_each(|(row, g, i, x)| add_line(g * k + i, x, row))
            }
        }
        sums
    }
}

impl Variant {
    /// What it leaves in an output that was `old`, before that is rounded.
    fn answer(&self, (work, k): (Work, usize), [sums, bias, old]: [&[f32]; 3]) -> Vec<f32> {
        let (owners, width) = (work.owners(k), work.width(k));
        let keeps_tail = self.accumulate || self.keep_tail || self.lists == Lists::All;
        let element = |at: usize| match owners.get(at / width) {
            Some(group) => {
                let bias = self.bias.map_or(0.0, |_| bias[group * width + at % width]);
                self.alpha * sums[at] + bias + if self.accumulate { old[at] } else { 0.0 }
            }
            None if keeps_tail => old[at],
            None => 0.0,
        };
        (0..sums.len()).map(element).collect()
    }
}

impl Bench {
    pub(super) fn multiplies_right(&mut self, index: usize) -> Result<bool> {
        for (question, variants) in with_variants(self.kernel(index)) {
            if !self.answers(index, question, &variants)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns the sums of the factors that it writes.
    fn write_factors(&mut self, kernel: &Kernel, (work, layout): Question) -> Result<Vec<f32>> {
        let k = depth_for(kernel);
        let depth = if work.is_gradient() { ROWS } else { k };
        let (mut x, mut other) = (values(ROWS * k, 1), values(GROUPS * k * N, 3));
        let stored =
            if layout == Layout::RowMajor { &other } else { &by_columns(&other, depth, N) };
        self.stream.write(&mut self.x, 0, &kernel.input.encode(&x))?;
        self.stream.write(&mut self.other, 0, &kernel.input.encode(stored))?;
        if let Work::Scaled(scaling) = work {
            let of_x = scale_tokens(scaling, &mut x, k);
            let of_other = scale_weights(scaling, &mut other, k);
            for (buffer, powers) in self.scales.iter_mut().zip([of_x, of_other]) {
                self.stream.write(buffer, 0, &powers)?;
            }
        }
        Ok(work.sums(&x, &other, k))
    }

    fn problem(
        &self,
        kernel: &Kernel,
        (work, layout): Question,
        variant: &Variant,
    ) -> Result<(Problem, Staging)> {
        let (k, &Variant { alpha, accumulate, keep_tail, lists, .. }) =
            (depth_for(kernel), variant);
        let (stack, depth): (&[usize], _) =
            if work.is_gradient() { (&[], ROWS) } else { (&[GROUPS], k) };
        let other = |shape: [usize; 2]| view(&self.other, kernel.input, &[stack, &shape].concat());
        let factor = match layout {
            Layout::RowMajor => other([depth, N])?,
            _ => other([N, depth])?.transposed(),
        };
        let stacked = |stack: View| match lists {
            Lists::None => Operand::One(stack),
            _ => Operand::List(unstack(stack)),
        };
        let input = |stack: &View| stacked(stack.clone()).map(Tensor::from_view);
        let x = view(&self.x, kernel.input, &[ROWS, k])?;
        let (rows, groups) = (Tensor::from_view(x.clone()), Groups::sizes(&SIZES));
        let ids = owners().map(|group| group as i32).chain(std::iter::repeat(-1));
        let (ids, ranks) = (Vec::from_iter(ids.take(ROWS)), ranks(k));
        let mut product = match (work, lists) {
            (Work::ColumnSums, Lists::All) => Product::column_sums(tensors(cut(x)), None),
            (Work::ColumnSums, _) => Product::column_sums(rows, Some(groups)),
            (Work::Rows, Lists::All) => Product::list(tensors(cut(x)), tensors(unstack(factor))),
            (Work::Rows, _) => Product::ragged_rows(rows, input(&factor), groups),
            (Work::Segments, _) => {
                let segments = Segments::per_row(&ids).ranks(&ranks);
                Product::segments(rows, input(&factor), &segments, RankDim::K)
            }
            (Work::Scaled(scaling), _) => {
                let scales = |side: usize, shape: Vec<usize>| {
                    view(&self.scales[side], DType::F32, &shape).map(Tensor::from_view)
                };
                let of_rows = scales(0, scaling.shape_for(ROWS, k))?;
                let of_factor = scales(1, scaling.shape_for_weights([GROUPS, k, N]))?;
                Product::fp8((rows, of_rows), (input(&factor), of_factor), groups, scaling)
            }
            (Work::WeightGradient | Work::InPieces, Lists::All) => {
                let turned = cut(x).into_iter().map(View::transposed);
                Product::list(tensors(turned), tensors(cut(factor)))
            }
            (Work::WeightGradient | Work::InPieces, _) => {
                Product::wgrad(rows, Tensor::from_view(factor), groups)
            }
        }?;
        if let Some(dtype) = variant.bias {
            product =
                product.with_bias(input(&view(&self.bias, dtype, &[GROUPS, work.width(k)])?))?;
        }
        let out = view(&self.out, variant.output, &work.result_shape(k))?;
        let out = match (work, lists) {
            (Work::Rows, Lists::All) => Operand::List(cut(out)),
            (Work::Rows | Work::Segments | Work::Scaled(_), _) => Operand::One(out),
            _ => stacked(out),
        };
        // A direct kernel has other code for a grid with a block for each tile.
        let is_limited =
            kernel.takes_segments || kernel.serving.is_none() || layout == Layout::RowMajor;
        let (max_sms, allow_tf32) = (kernel.fit_sms(is_limited.then_some(SMS)), true);
        let options =
            Options { alpha, accumulate, keep_tail, allow_tf32, max_sms, ..Options::default() };
        let (problem, staging) = product.into_problem(out, &options)?;
        let piece_depth = (work == Work::InPieces).then_some(PIECE_DEPTH);
        Ok((Problem { piece_depth, ..problem }, staging))
    }

    fn answers(&mut self, index: usize, question: Question, variants: &[Variant]) -> Result<bool> {
        let (kernel, work) = (self.kernel(index), question.0);
        let (sums, k) = (self.write_factors(kernel, question)?, depth_for(kernel));
        let (bias, old) = (values(GROUPS * work.width(k), 4), values(sums.len(), 2));
        for variant @ Variant { output, .. } in variants {
            if let Some(dtype) = variant.bias {
                self.stream.write(&mut self.bias, 0, &dtype.encode(&bias))?;
            }
            match *variant == Variant::plain(*output) {
                true => self.stream.fill(&mut self.out, 0xff),
                false => self.stream.write(&mut self.out, 0, &output.encode(&old)),
            }?;
            let (problem, staging) = self.problem(kernel, question, variant)?;
            self.launch(index, problem, staging)?;
            if !self.holds(0, *output, &variant.answer((work, k), [&sums, &bias, &old]), 0.0)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::super::questions::{PRODUCTS, questions};
    use super::*;
    use crate::backend::{DeviceInfo, select};
    use crate::problem::Operation;
    use crate::{Device, Support};

    #[test]
    fn every_kernel_of_the_build_gets_rows_that_it_can_load() {
        for kernel in crate::kernels().into_iter().filter(|k| k.operation == Operation::Product) {
            let (k, alignment) = (depth_for(kernel), kernel.alignment_bytes.max(1));
            let is_aligned = (k * kernel.input.bytes()).is_multiple_of(alignment);
            // Only one that does not rely on this test may have a step that the buffers cannot hold.
            let is_excused = kernel.tile.k > LONGEST_K && kernel.support == Support::RunOnHardware;
            let is_deep = k > 2 * kernel.tile.k || is_excused;
            assert!(k <= LONGEST_K && is_aligned && is_deep, "{} gets a depth of {k}", kernel.name);
        }
    }

    #[test]
    fn every_kernel_of_the_build_claims_what_it_is_asked() {
        let bench = Bench::new(Device::cpu()).unwrap();
        let multiplies = |kernel: &&Kernel| {
            matches!(kernel.operation, Operation::Product | Operation::ColumnSums)
        };
        for kernel in crate::kernels().into_iter().filter(multiplies) {
            let (architecture_id, shared_bytes) = (*kernel.architecture_ids.start(), usize::MAX);
            let device = DeviceInfo { architecture_id, shared_bytes, sms: 64, ..<_>::default() };
            for (question, variants) in with_variants(kernel) {
                for variant in variants {
                    let (problem, _) = bench.problem(kernel, question, &variant).unwrap();
                    let refusal = select::rate(kernel, &problem, &device).err();
                    assert_eq!(refusal, None, "{}: {question:?}, {variant:?}", kernel.name);
                }
            }
        }
    }

    #[test]
    fn the_cpu_agrees_with_every_answer() {
        let mut bench = Bench::new(Device::cpu()).unwrap();
        let (index, kernel) = Device::cpu().indexed_kernels().next().unwrap();
        let tuned = Kernel { is_tuned: true, ..kernel.clone() };
        assert_eq!(questions(&tuned), PRODUCTS);
        let serving = Kernel { only_ragged_rows: true, ..kernel.clone() };
        for (question, variants) in [tuned, serving].iter().flat_map(with_variants) {
            assert!(bench.answers(index, question, &variants).unwrap(), "{question:?}");
        }
    }
}
