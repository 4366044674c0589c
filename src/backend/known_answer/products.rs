//! The questions for kernels that multiply. Every answer is exact.

use super::scales::Powers;
use super::{Bench, SMS, values};
use crate::problem::{Layout, Operation};
use crate::view::{View, dense_strides};
use crate::{Buffer, DType, Groups, Kernel, Operand, Options, Plan, Product, RankDim, Result};
use crate::{Scaling, Segments, Tensor};

/// More than one tile of any kernel, an empty group and a tail.
const SIZES: [i32; 3] = [261, 0, 7];
pub(super) const GROUPS: usize = SIZES.len();
pub(super) const ROWS: usize = 272;
pub(super) const N: usize = 264;
/// A kernel gets three steps or more. The last is partial, if the kernel allows it.
const SHORTEST_K: usize = 136;
pub(super) const LONGEST_K: usize = 520;

const PIECE_DEPTH: usize = 128;
/// Enough for the results of those pieces, and for any kernel's tables.
pub(super) const SCRATCH_BYTES: usize =
    (GROUPS + ROWS / PIECE_DEPTH) * LONGEST_K * N * size_of::<f32>() + (1 << 16);

/// Each row's group, up to the tail.
fn owners() -> impl Iterator<Item = usize> {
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

/// Work on tokens `x` of `[ROWS, k]`.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Work {
    ColumnSums,
    /// The other factor is `[GROUPS, k, N]`.
    Rows,
    /// The same, with an id for each row, and a rank that ends within a vector for the last group.
    Segments,
    /// The same as `Rows`, in FP8.
    Scaled(Scaling),
    /// It is `[ROWS, N]`.
    WeightGradient,
    /// The same, with its longest group summed in three pieces.
    InPieces,
}

/// The work, and the other factor's layout.
type Question = (Work, Layout);

const PRODUCTS: [Question; 4] = [
    (Work::Rows, Layout::RowMajor),
    (Work::Rows, Layout::ColumnMajor),
    (Work::WeightGradient, Layout::RowMajor),
    (Work::WeightGradient, Layout::ColumnMajor),
];

/// A tuned kernel has code of its own for each pair of layouts that it takes.
fn questions(kernel: &Kernel) -> Vec<Question> {
    if kernel.operation == Operation::ColumnSums {
        return vec![(Work::ColumnSums, Layout::RowMajor)];
    }
    if kernel.input.is_fp8() {
        let layout = kernel.factors[1].layout.unwrap_or(Layout::ColumnMajor);
        let scalings = [Scaling::Tensor, Scaling::Row].into_iter();
        let scalings = scalings.chain(kernel.takes_block_scales.then_some(Scaling::Block));
        return scalings.map(|scaling| (Work::Scaled(scaling), layout)).collect();
    }
    let suits = |&(work, other): &Question| {
        let by_rows = matches!(work, Work::Rows | Work::Segments);
        let tokens = if by_rows { Layout::RowMajor } else { Layout::ColumnMajor };
        let mut rules = kernel.factors.iter().zip([tokens, other]);
        rules.all(|(rule, layout)| rule.layout.is_none_or(|needed| needed == layout))
    };
    if kernel.only_ragged_rows {
        let second = if kernel.takes_segments { Work::Segments } else { Work::Rows };
        return [PRODUCTS[0], (second, Layout::ColumnMajor)].into_iter().filter(suits).collect();
    }
    let most = if kernel.is_tuned { PRODUCTS.len() } else { 1 };
    let in_pieces =
        kernel.can_sum_pieces().then_some((Work::InPieces, Layout::RowMajor)).filter(suits);
    PRODUCTS.into_iter().filter(suits).take(most).chain(in_pieces).collect()
}

/// Matrices of `[depth, N]`, each stored by columns.
fn by_columns(matrices: &[f32], depth: usize) -> Vec<f32> {
    let cells = || (0..N).flat_map(|col| (0..depth).map(move |row| row * N + col));
    matrices.chunks_exact(depth * N).flat_map(|matrix| cells().map(|at| matrix[at])).collect()
}

impl Work {
    fn answer(self, x: &[f32], other: &[f32], k: usize, len: usize) -> Vec<f32> {
        let mut sums = vec![0.0; len];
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

impl Bench {
    pub(super) fn multiplies_right(&mut self, index: usize) -> Result<bool> {
        let kernel = &self.stream.device().backend().kernels()[index];
        for (question, &output) in
            questions(kernel).into_iter().zip(kernel.outputs.iter().rev().cycle())
        {
            if !self.answers(index, question, output)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns their shapes.
    fn write_scales(&mut self, scales: [Powers; 2]) -> Result<[Vec<usize>; 2]> {
        for (buffer, powers) in self.scales.iter_mut().zip(&scales) {
            self.stream.write(buffer, 0, &powers.values)?;
        }
        Ok(scales.map(|powers| powers.shape))
    }

    fn answers(&mut self, index: usize, (work, layout): Question, output: DType) -> Result<bool> {
        let device = self.stream.device();
        let kernel = &device.backend().kernels()[index];
        let k = depth_for(kernel);
        let is_gradient = matches!(work, Work::WeightGradient | Work::InPieces);
        let (stack, depth): (&[usize], _) = if is_gradient { (&[], ROWS) } else { (&[GROUPS], k) };
        let (mut x, mut other) = (values(ROWS * k, 1), values(GROUPS * k * N, 3));
        let stored = if layout == Layout::RowMajor { &other } else { &by_columns(&other, depth) };
        self.stream.write(&mut self.x, 0, &kernel.input.encode(&x))?;
        self.stream.write(&mut self.other, 0, &kernel.input.encode(stored))?;
        self.stream.fill(&mut self.out, 0xff)?;
        let mut scale_shapes = [vec![], vec![]];
        if let Work::Scaled(scaling) = work {
            scale_shapes = self.write_scales([
                Powers::scale_tokens(scaling, &mut x, k),
                Powers::scale_weights(scaling, &mut other, k),
            ])?;
        }

        let view = |address, dtype, shape: &[usize]| {
            View::new(device, address, dtype, shape, &dense_strides(shape))
        };
        let input = |buffer: &Buffer<u8>, shape: &[usize]| {
            view(buffer.address(), kernel.input, shape).map(Tensor::from_view)
        };
        let scales = |side: usize| {
            view(self.scales[side].address(), DType::F32, &scale_shapes[side])
                .map(Tensor::from_view)
        };
        let shape = match work {
            Work::ColumnSums => vec![GROUPS, k],
            Work::Rows | Work::Segments | Work::Scaled(_) => vec![ROWS, N],
            Work::WeightGradient | Work::InPieces => vec![GROUPS, k, N],
        };
        // Training adds weight gradients to f32, so the second run does.
        let adds = work == Work::WeightGradient && output == DType::F32 && kernel.accumulates;
        let runs: &[bool] = if adds { &[false, true] } else { &[false] };
        let ids = owners().map(|group| group as i32).chain(std::iter::repeat(-1));
        let (ids, ranks) = (Vec::from_iter(ids.take(ROWS)), ranks(k));
        for &accumulate in runs {
            let (rows, groups) = (input(&self.x, &[ROWS, k])?, Groups::sizes(&SIZES));
            let factor = match layout {
                Layout::RowMajor => input(&self.other, &[stack, &[depth, N]].concat())?,
                _ => input(&self.other, &[stack, &[N, depth]].concat())?.transposed(),
            };
            let product = match work {
                Work::ColumnSums => Product::column_sums(rows, Some(groups)),
                Work::Rows => Product::ragged_rows(rows, factor, groups),
                Work::Segments => Product::segments(
                    rows,
                    factor,
                    &Segments::per_row(&ids).ranks(&ranks),
                    RankDim::K,
                ),
                Work::Scaled(scaling) => {
                    Product::fp8((rows, scales(0)?), (factor, scales(1)?), groups, scaling)
                }
                Work::WeightGradient | Work::InPieces => Product::wgrad(rows, factor, groups),
            };
            let out = Operand::One(view(self.out.address(), output, &shape)?);
            // A direct kernel has other code for a grid with a block for each tile.
            let is_limited =
                kernel.takes_segments || kernel.serving.is_none() || layout == Layout::RowMajor;
            let max_sms = kernel.fit_sms(is_limited.then_some(SMS));
            let options = Options { accumulate, allow_tf32: true, max_sms, ..Options::default() };
            let (mut problem, staging) = product?.into_problem(out, &options)?;
            problem.piece_depth = (work == Work::InPieces).then_some(PIECE_DEPTH);
            Plan::with_kernel([crate::problem::Work::Product(problem)], staging, index)?
                .run(&mut self.stream)?;
        }

        let mut sums = work.answer(&x, &other, k, shape.iter().product());
        sums.iter_mut().for_each(|sum| *sum *= runs.len() as f32);
        let expected = output.encode(&sums);
        let found = self.stream.read(&self.out, 0, expected.len())?;
        let values =
            |bytes: &[u8]| Vec::from_iter(bytes.chunks(output.bytes()).map(|x| output.decode(x)));
        Ok(values(&found) == values(&expected))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, Support};

    #[test]
    fn fp8_is_asked_about_each_scaling_that_it_takes() {
        let kernel = Device::cpu().kernels().find(|kernel| kernel.input.is_fp8()).unwrap();
        let works = |takes_block_scales| {
            let asked = questions(&Kernel { takes_block_scales, ..kernel.clone() });
            Vec::from_iter(asked.into_iter().map(|(work, _)| work))
        };
        let all = [Scaling::Tensor, Scaling::Row, Scaling::Block].map(Work::Scaled);
        assert_eq!([works(true), works(false)], [&all[..], &all[..2]]);
    }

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
    fn no_kernel_of_the_build_is_asked_about_weights_in_a_layout_that_it_lacks() {
        for kernel in crate::kernels().into_iter().filter(|k| k.operation == Operation::Product) {
            let asked = questions(kernel);
            let suits =
                |&(_, layout): &Question| kernel.factors[1].layout.unwrap_or(layout) == layout;
            assert!(!asked.is_empty() && asked.iter().all(suits), "{}: {asked:?}", kernel.name);
        }
    }

    #[test]
    fn the_cpu_agrees_with_every_answer() {
        let mut bench = Bench::new(Device::cpu()).unwrap();
        let (index, kernel) = Device::cpu().indexed_kernels().next().unwrap();
        assert_eq!(questions(&Kernel { is_tuned: true, ..kernel.clone() }), PRODUCTS);
        for question in PRODUCTS.into_iter().chain([(Work::Segments, Layout::ColumnMajor)]) {
            for &output in &kernel.outputs {
                assert!(
                    bench.answers(index, question, output).unwrap(),
                    "{question:?} in {output}"
                );
            }
        }
    }
}
