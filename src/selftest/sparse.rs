//! The trials of a block-sparse kernel. Every answer is exact.

use super::trial::{Trial, few_sms, values};
use crate::error::Result;
use crate::ir::{Aux, AuxKind, DType, Epilogue, Features, Form, Gemm, Geometry, Grid, Indexing};
use crate::ir::{Kernel, Layout, Offsets, Shape, Sparsity, Work};

const GRID: Grid = Grid { heads: 1, rows: 3, cols: 6, block: 32, blocks: COLUMNS.len() };
/// A block row of more than one tile, and an empty one.
const STARTS: [usize; GRID.rows + 1] = [0, 5, 5, 7];
const COLUMNS: [usize; 7] = [5, 0, 1, 3, 4, 2, 5];
/// The dimension that the layout does not give. Its last k-block, or tile, is partial.
const FREE: usize = 136;

/// A sparse result and a sparse operand, each plain and with options, and in both types.
pub(super) fn trials(kernel: &Kernel) -> impl Iterator<Item = Result<Trial>> {
    let cases = [(true, false), (false, false), (true, true), (false, true)].into_iter();
    cases.map(|(is_output_sparse, has_options)| trial(kernel, is_output_sparse, has_options))
}

fn trial(kernel: &Kernel, is_output_sparse: bool, has_options: bool) -> Result<Trial> {
    let (mut trial, input) = (Trial::default(), kernel.input);
    // A kernel that needs large blocks has a loop for each size.
    let block = GRID.block.max(kernel.tile.k << usize::from(has_options));
    let grid = Grid { block, ..GRID };
    // The CPU fills the tables, so that no other kernel takes part.
    let indices = [trial.table(STARTS), trial.table(COLUMNS)];
    let table = trial.blank([grid.table_len(), 1], DType::I32).matrix;
    let kind =
        AuxKind::Index(trial.reserve(|scratch| Indexing::new(scratch, grid, table, indices)));
    trial.memory = trial.on_the_cpu(&[Work::Aux(Aux { dtype: input, kind, max_sms: None })])?;

    let (m, across, blocks) = (grid.rows * block, grid.cols * block, [grid.blocks, block, block]);
    let (shape, a, b_layout, d) = match is_output_sparse {
        true => (Shape { m, n: across, k: FREE }, [1, m, FREE], Layout::ColumnMajor, blocks),
        false => (Shape { m, n: FREE, k: across }, blocks, Layout::RowMajor, [1, m, FREE]),
    };
    let features = if has_options { kernel.features } else { Features::empty() };
    let accumulate = features.contains(Features::ACCUMULATE);
    let output = if is_output_sparse == has_options { input } else { DType::F32 };
    let old = values(2).map(|value| if accumulate { value } else { f32::NAN });
    let operands = [
        trial.operand(input.into(), (a, Layout::RowMajor), values(1)),
        trial.operand(input.into(), ([1, shape.k, shape.n], b_layout), values(3)),
        trial.operand(output.into(), (d, Layout::RowMajor), old),
    ];
    trial.compare_stack(&operands[2], d[0] * d[1]);

    let alpha = if features.contains(Features::ALPHA) { -0.5 } else { 1.0 };
    let epilogue = Epilogue { alpha, accumulate, ..Epilogue::default() };
    let geometry = Geometry::new(Form::Batched, (grid.heads, Offsets::None), shape);
    let rows = grid.block_rows()[0];
    let sparsity =
        Sparsity { grid, table, rows, is_output_sparse, batches: 1, batch_strides: [0; 3] };
    let gemm = Gemm::new(geometry, operands, epilogue, few_sms(kernel));
    trial.steps.push(Work::Gemm(gemm.with_sparsity(sparsity)));
    Ok(trial)
}
