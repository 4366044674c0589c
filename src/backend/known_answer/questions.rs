//! What a kernel that multiplies is asked, by what it claims to do.

use std::mem::discriminant;

use crate::problem::{Layout, Operation};
use crate::{DType, Kernel, Scaling};

/// Work on tokens `x` of `[ROWS, k]`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Work {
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
pub(super) type Question = (Work, Layout);

pub(super) const PRODUCTS: [Question; 4] = [
    (Work::Rows, Layout::RowMajor),
    (Work::Rows, Layout::ColumnMajor),
    (Work::WeightGradient, Layout::RowMajor),
    (Work::WeightGradient, Layout::ColumnMajor),
];

/// A tuned kernel has code of its own for each pair of layouts that it takes.
pub(super) fn questions(kernel: &Kernel) -> Vec<Question> {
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

/// Which operands are lists.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Lists {
    None,
    /// Those that have a matrix or a row for each group.
    Stacks,
    /// All of them, so that each group has a shape of its own.
    All,
}

/// One launch on a question's factors.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Variant {
    pub output: DType,
    pub alpha: f32,
    pub bias: Option<DType>,
    pub accumulate: bool,
    pub keep_tail: bool,
    pub lists: Lists,
}

impl Variant {
    pub fn plain(output: DType) -> Self {
        let (accumulate, keep_tail) = (false, false);
        Self { output, alpha: 1.0, bias: None, accumulate, keep_tail, lists: Lists::None }
    }
}

impl Work {
    pub fn is_gradient(self) -> bool {
        matches!(self, Self::WeightGradient | Self::InPieces)
    }

    /// With all options that the kernel takes: in the narrower of its types, and in the wider.
    fn with_options(self, kernel: &Kernel) -> [Variant; 2] {
        let has_bias = kernel.adds_bias && self != Self::Segments;
        let narrow = Variant {
            output: kernel.outputs[0],
            alpha: -0.5,
            bias: has_bias.then_some(kernel.input.outputs()[0]),
            accumulate: kernel.accumulates && self.is_gradient(),
            keep_tail: true,
            lists: Lists::Stacks,
        };
        let takes_shapes = matches!(self, Self::ColumnSums | Self::Rows | Self::WeightGradient)
            && !kernel.only_ragged_rows;
        let wide = Variant {
            output: kernel.outputs[kernel.outputs.len() - 1],
            alpha: 2.0,
            bias: has_bias.then_some(DType::F32),
            accumulate: kernel.accumulates,
            keep_tail: false,
            lists: if takes_shapes { Lists::All } else { Lists::None },
        };
        [narrow, wide]
    }
}

/// Each question with its variants. An epilogue does not depend on the factors' layouts, so only the
/// first question of each kind of work has options.
pub(super) fn with_variants(kernel: &Kernel) -> Vec<(Question, Vec<Variant>)> {
    let mut asked = Vec::<(Question, _)>::new();
    let outputs = kernel.outputs.iter().rev().cycle();
    for ((work, layout), &output) in questions(kernel).into_iter().zip(outputs) {
        let mut variants = vec![Variant::plain(output)];
        // Training adds weight gradients to f32, for which a kernel may have code of its own.
        if work == Work::WeightGradient && output == DType::F32 && kernel.accumulates {
            variants.push(Variant { accumulate: true, ..Variant::plain(output) });
        }
        if asked.iter().all(|((earlier, _), _)| discriminant(earlier) != discriminant(&work)) {
            variants.extend(work.with_options(kernel));
        }
        asked.push(((work, layout), variants));
    }
    asked
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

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
    fn no_kernel_of_the_build_is_asked_about_weights_in_a_layout_that_it_lacks() {
        for kernel in crate::kernels().into_iter().filter(|k| k.operation == Operation::Product) {
            let asked = questions(kernel);
            let suits =
                |&(_, layout): &Question| kernel.factors[1].layout.unwrap_or(layout) == layout;
            assert!(!asked.is_empty() && asked.iter().all(suits), "{}: {asked:?}", kernel.name);
        }
    }
}
