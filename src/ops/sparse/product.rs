//! `sdd`, `dsd` and `dds`. The last is the transpose of the second, so backends see only two.

use super::BlockLayout;
use crate::error::{refuse, require};
use crate::ir::{self, Axis, BlockRows, Form, Gemm, Geometry, Grid, Matrix, Offsets, Placement};
use crate::ir::{Shape, Sparsity, Stack, Work};
use crate::ops::output;
use crate::ops::validator::{Role, Validator};
use crate::view::View;
use crate::{DType, Options, Plan, Result, Tensor, TensorMut};

/// Under this, a block's row of 16-bit elements is shorter than a cache line.
const CACHE_LINE_BLOCK: usize = 64;

/// A [`Tensor`] or [`TensorMut`] of blocks, `[batch, blocks, block, block]` or without the batch,
/// with the layout that places them. It stands for `[batch, heads, rows * block, cols * block]`.
#[derive(Debug, Clone)]
pub struct Sparse<'a, T> {
    blocks: T,
    layout: &'a BlockLayout,
    is_transposed: bool,
}

impl<'a, T> Sparse<'a, T> {
    /// A call checks that the two fit each other.
    pub fn new(blocks: T, layout: &'a BlockLayout) -> Self {
        Self { blocks, layout, is_transposed: false }
    }

    /// Stands for the transpose of each head. No data moves.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }
}

/// An operand, as the matrix of one head that it stands for.
#[derive(Clone, Copy)]
struct Side<'v> {
    name: &'static str,
    view: &'v View,
    batch: Axis,
    /// Its heads, or its blocks.
    group: Axis,
    /// Of that matrix, but with the strides of what is stored.
    rows: Axis,
    cols: Axis,
    /// A sparse operand's block rows and block columns.
    tables: Option<[BlockRows; 2]>,
}

const ABSENT: Axis = Axis { len: 1, stride: 0 };

impl<'v> Side<'v> {
    fn dense(name: &'static str, view: &'v View, grid: Grid) -> Result<Self> {
        let [batch, group, rows, cols] = match view.axes[..] {
            [rows, cols] => [ABSENT, ABSENT, rows, cols],
            [heads, rows, cols] => [ABSENT, heads, rows, cols],
            [batch, heads, rows, cols] => [batch, heads, rows, cols],
            _ => refuse!(
                "`{name}` has shape {:?}, but must be [batch, heads, rows, cols], or lack the \
                 first one or two of those",
                view.shape()
            ),
        };
        require!(
            group.len == grid.heads,
            "`{name}` of shape {:?} has {} heads, but the layout has {}",
            view.shape(),
            group.len,
            grid.heads
        );
        Ok(Self { name, view, batch, group, rows, cols, tables: None })
    }

    fn sparse(name: &'static str, view: &'v View, grid: Grid, is_transposed: bool) -> Result<Self> {
        let Grid { block, blocks, .. } = grid;
        let [batch, group, rows, cols] = match view.axes[..] {
            [group, rows, cols] => [ABSENT, group, rows, cols],
            [batch, group, rows, cols] => [batch, group, rows, cols],
            _ => [ABSENT; 4],
        };
        require!(
            [group.len, rows.len, cols.len] == [blocks, block, block],
            "`{name}` has shape {:?}, but the layout has {blocks} blocks of {block}, so it must be \
             [{blocks}, {block}, {block}], after a batch if there is one",
            view.shape()
        );
        let rows = Axis { len: grid.rows * block, ..rows };
        let cols = Axis { len: grid.cols * block, ..cols };
        let side = Self { name, view, batch, group, rows, cols, tables: Some(grid.block_rows()) };
        Ok(if is_transposed { side.transposed() } else { side })
    }

    fn transposed(self) -> Self {
        let tables = self.tables.map(|[rows, cols]| [cols, rows]);
        Self { rows: self.cols, cols: self.rows, tables, ..self }
    }

    /// In an error's words.
    fn size(&self) -> String {
        let by = if self.tables.is_some() { " by the layout" } else { "" };
        format!("`{}` is {} x {}{by}", self.name, self.rows.len, self.cols.len)
    }

    /// The stride of an axis that may have nothing to lead to.
    fn step(&self, axis: Axis) -> usize {
        if axis.len > 1 && !self.view.is_empty() { axis.stride } else { 0 }
    }

    fn operand(&self) -> ir::Operand {
        let first = Matrix::at(self.view.address, [self.rows.stride, self.cols.stride]);
        let stack = Stack { first, group_stride: self.step(self.group) };
        ir::Operand::new(self.view.dtype, Placement::Stack(stack))
    }
}

fn check_fit([a, b, d]: &[Side; 3]) -> Result<()> {
    require!(
        a.cols.len == b.rows.len,
        "{} and {}, but their inner dimensions must be equal",
        a.size(),
        b.size()
    );
    let (m, n) = (a.rows.len, b.cols.len);
    require!((d.rows.len, d.cols.len) == (m, n), "{}, but the result is {m} x {n}", d.size());
    if let Some(other) = [b, d].into_iter().find(|side| side.batch.len != a.batch.len) {
        refuse!("`{}` has a batch of {}, but `a` has {}", other.name, other.batch.len, a.batch.len);
    }
    Ok(())
}

fn take([a, b, d]: &[Side; 3], layout: &BlockLayout) -> Result<Validator> {
    let mut validator = Validator::default();
    validator.take(a.name.into(), a.view)?;
    validator.take(b.name.into(), b.view)?;
    validator.take_among("layout".into(), &layout.table, &[DType::I32])?;
    let inputs = validator.regions.len();
    validator.role = Role::Output;
    validator.take(d.name.into(), d.view)?;
    validator.check_overlap(inputs).map(|()| validator)
}

/// Whether backends get the transpose of the whole GEMM. They gather the columns of `b` for a
/// sparse result, which is fastest if those are contiguous and long.
fn is_better_transposed([a, b, d]: &[Side; 3], block: usize) -> bool {
    let has_short_rows = block < CACHE_LINE_BLOCK && b.cols.stride == 1;
    b.tables.is_some() || d.tables.is_some() && has_short_rows && a.cols.stride == 1
}

/// Which operand is sparse, with its layout, and whether it is transposed.
type Pattern<'a> = (Mode, &'a BlockLayout, bool);

/// The place of the sparse operand among `a`, `b` and `out`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Dsd,
    Dds,
    Sdd,
}

fn plan<'a>(
    views: [&View; 3],
    (mode, layout, is_transposed): Pattern,
    options: &Options,
) -> Result<Plan<'a>> {
    output::check_options(options)?;
    let side = |place, name| match place == mode as usize {
        true => Side::sparse(name, views[place], layout.grid, is_transposed),
        false => Side::dense(name, views[place], layout.grid),
    };
    let sides = [side(0, "a")?, side(1, "b")?, side(2, "out")?];
    let validator = take(&sides, layout)?;
    check_fit(&sides)?;
    let (grid, [a, b, d]) = (layout.grid, sides);
    let sides = if is_better_transposed(&sides, grid.block) {
        [b, a, d].map(Side::transposed)
    } else {
        sides
    };
    let [a, b, d] = sides;

    let shape = Shape { m: a.rows.len, n: b.cols.len, k: a.cols.len };
    let geometry = Geometry::new(Form::Batched, (grid.heads, Offsets::None), shape);
    let sparsity = Sparsity {
        grid,
        table: Matrix::at(layout.table.address, [1, 0]),
        rows: a.tables.or(d.tables).expect("one operand is sparse")[0],
        is_output_sparse: d.tables.is_some(),
        batches: d.batch.len,
        batch_strides: sides.map(|side| side.step(side.batch)),
    };
    let operands = sides.map(|side| side.operand());
    let gemm = Gemm::new(geometry, operands, options.epilogue(), options.hints());
    let gemm = Gemm { is_noop: d.view.is_empty(), ..gemm.with_sparsity(sparsity) };
    validator.plan([Work::Gemm(gemm)], options)
}

/// Computes only those blocks of `a * b` that the layout has.
///
/// In all three GEMMs, a dense operand is `[batch, heads, rows, cols]`, and may lack the first one
/// or two of those. `out` is in the inputs' type or f32. `keep_tail`, `batch_invariant` and
/// `rows_hint` have no effect.
pub fn sdd<'a>(
    a: Tensor<'a>,
    b: Tensor<'a>,
    out: Sparse<'a, TensorMut<'a>>,
    options: &Options,
) -> Result<Plan<'a>> {
    plan([&a.0, &b.0, &out.blocks.0], (Mode::Sdd, out.layout, out.is_transposed), options)
}

/// A sparse matrix times a dense one, as [`sdd`] describes them. An empty block row gives zeros.
///
/// ```
/// use groupmm::{BlockLayout, Device, Options, Sparse, Stream, Tensor, TensorMut, dsd};
///
/// let mut stream = Stream::new(Device::preferred()?)?;
/// let layout = BlockLayout::from_mask(&mut stream, Tensor::new(&[0u8, 0, 1, 1], &[2, 2])?, 16)?;
/// let (blocks, column) = (stream.upload(&[1.0f32; 2 * 16 * 16])?, stream.upload(&[0.5f32; 32])?);
/// let mut out = stream.zeros::<f32>(32)?;
///
/// let a = Sparse::new(Tensor::new(&blocks, &[2, 16, 16])?, &layout);
/// let b = Tensor::new(&column, &[32, 1])?;
/// dsd(a, b, TensorMut::new(&mut out, &[32, 1])?, &Options::default())?.run(&mut stream)?;
/// assert_eq!(stream.download(&out)?, [[0.0; 16], [16.0; 16]].concat());
/// # Ok::<(), groupmm::Error>(())
/// ```
pub fn dsd<'a>(
    a: Sparse<'a, Tensor<'a>>,
    b: Tensor<'a>,
    out: TensorMut<'a>,
    options: &Options,
) -> Result<Plan<'a>> {
    plan([&a.blocks.0, &b.0, &out.0], (Mode::Dsd, a.layout, a.is_transposed), options)
}

/// A dense matrix times a sparse one, as [`sdd`] describes them. An empty block column gives zeros.
pub fn dds<'a>(
    a: Tensor<'a>,
    b: Sparse<'a, Tensor<'a>>,
    out: TensorMut<'a>,
    options: &Options,
) -> Result<Plan<'a>> {
    plan([&a.0, &b.blocks.0, &out.0], (Mode::Dds, b.layout, b.is_transposed), options)
}
