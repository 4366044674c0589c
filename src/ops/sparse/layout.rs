//! A sparse layout, from a mask or from BSR indices.

use crate::error::{refuse, require};
use crate::host::{self, TryGrow};
use crate::ir::{Aux, AuxKind, Axis, Grid, Indexing, Matrix, Typed, Work};
use crate::ops::table::{Entry, host_values};
use crate::ops::validator::Validator;
use crate::view::View;
use crate::{
    Buffer, DType, Device, MAX_DIMENSION, MAX_GROUPS, Options, Plan, Result, Stream, Tensor,
};

const BLOCKS: [usize; 4] = [16, 32, 64, 128];

/// Which blocks a [`Sparse`](crate::Sparse) tensor stores. It is checked once, and serves any number
/// of GEMMs on its device, transposed ones too.
///
/// Its shape is `[heads, rows, cols]`, in square blocks of 16, 32, 64 or 128.
#[derive(Debug)]
pub struct BlockLayout {
    pub(super) grid: Grid,
    pub(super) table: View,
    /// Absent if the tables are another library's.
    _memory: Option<Buffer<i32>>,
}

pub(crate) fn checked_grid(shape: [usize; 3], block: usize, blocks: usize) -> Result<Grid> {
    let [heads, rows, cols] = shape;
    require!(BLOCKS.contains(&block), "`block` is {block}, but must be 16, 32, 64 or 128");
    let longest = heads.max(1).saturating_mul(rows.max(cols).max(1));
    require!(
        longest <= MAX_GROUPS,
        "the layout has shape {shape:?}; the limit is {MAX_GROUPS} (2^20) block rows, and as \
             many block columns, in all heads together"
    );
    require!(
        blocks <= MAX_DIMENSION / block,
        "the layout has {blocks} blocks of {block}; the limit is {}",
        MAX_DIMENSION / block
    );
    require!(
        blocks == 0 || !shape.contains(&0),
        "the layout has {blocks} blocks, but its shape {shape:?} has no place for one"
    );
    Ok(Grid { heads, rows, cols, block, blocks })
}

/// Takes one of the BSR indices.
fn take(
    validator: &mut Validator,
    (name, view): (&'static str, &View),
    (len, reason): (usize, &str),
) -> Result<Typed> {
    validator.take_among(name.into(), view, i64::DTYPES)?;
    let has_len = |found| {
        require!(found == len, "`{name}` has {found} elements, but needs {len}: {reason}");
        Ok(())
    };
    validator.take_table::<i64>(name, view, name, has_len)?;
    Ok(Matrix::at(view.address, [view.axes[0].stride, 0]).typed(view.dtype))
}

fn check_starts(mut starts: impl Iterator<Item = i64>, blocks: usize) -> Result<()> {
    let Some(mut last) = starts.next() else { return Ok(()) };
    require!(last == 0, "`row_starts[0]` is {last}, but must be 0");
    for (i, value) in (1..).zip(starts) {
        require!(
            value >= last,
            "`row_starts[{i}]` is {value}, which is less than the {last} before it"
        );
        last = value;
    }
    require!(
        last == blocks as i64,
        "`row_starts` ends at {last}, but `columns` has {blocks} blocks"
    );
    Ok(())
}

/// Takes both indices, and checks their values if they are on the host.
fn take_bsr(
    validator: &mut Validator,
    grid: Grid,
    [row_starts, columns]: [&View; 2],
) -> Result<[Typed; 2]> {
    let starts_len =
        (grid.heads * grid.rows + 1, "one for each block row of each head, and the end");
    let indices = [
        take(validator, ("row_starts", row_starts), starts_len)?,
        take(validator, ("columns", columns), (grid.blocks, "one for each block"))?,
    ];
    check_starts(host_values(row_starts), grid.blocks)?;
    let cols = grid.cols as i64;
    if let Some((i, col)) = (0..).zip(host_values(columns)).find(|(_, c)| !(0..cols).contains(c)) {
        refuse!("`columns[{i}]` is {col}, but the layout has {cols} block columns");
    }
    Ok(indices)
}

/// The shape of a mask, and its BSR indices.
fn read_mask(mask: &View, block: usize) -> Result<([usize; 3], Vec<i32>, Vec<i32>)> {
    let mut validator = Validator::default();
    validator.take_among("mask".into(), mask, &[DType::U8, DType::I32, DType::I64])?;
    require!(mask.device.is_cpu(), "`mask` is on {}, but must be on the host", mask.device);
    let shape = match mask.shape()[..] {
        [rows, cols] => [1, rows, cols],
        [heads, rows, cols] => [heads, rows, cols],
        ref other => refuse!("`mask` has shape {other:?}, but must be [H, R, C] or [R, C]"),
    };
    checked_grid(shape, block, 0)?;
    let strides = Vec::from_iter(mask.axes.iter().rev().map(|axis| axis.stride).chain([0]));
    let (mut starts, mut columns, most) = (vec![0], Vec::new(), MAX_DIMENSION / block);
    for block_row in 0..shape[0] * shape[1] {
        let (head, row) = (block_row / shape[1], block_row % shape[1]);
        for col in 0..shape[2] {
            let index = col * strides[0] + row * strides[1] + head * strides[2];
            #[allow(unsafe_code)]
            // SAFETY: the type and alignment were checked, and a view of the host is of live memory.
            match unsafe { i64::read(mask.address + index * mask.dtype.bytes(), mask.dtype) } {
                0 => {}
                1 if columns.len() == most => {
                    refuse!("`mask` has over {most} blocks of {block}, the limit")
                }
                1 => columns.try_push(col as i32)?,
                other => refuse!(
                    "`mask` has {other} at head {head}, row {row}, column {col}, but must hold \
                     only 0 and 1"
                ),
            }
        }
        starts.try_push(columns.len() as i32)?;
    }
    Ok((shape, starts, columns))
}

impl BlockLayout {
    /// From a mask of 0 and 1 on the host, `[heads, rows, cols]` or `[rows, cols]`, in u8, i32 or
    /// i64. Blocks are stored by head, then row, then column. The layout is on the stream's device.
    pub fn from_mask(stream: &mut Stream, mask: Tensor<'_>, block: usize) -> Result<Self> {
        let (shape, starts, columns) = read_mask(&mask.0, block)?;
        Self::from_bsr(stream, (&starts).into(), (&columns).into(), shape, block)
    }

    /// From indices as [`update`](Self::update) takes them, which may also be on the host. It
    /// allocates the layout on the stream's device, and waits until that is ready.
    pub fn from_bsr(
        stream: &mut Stream,
        row_starts: Tensor<'_>,
        columns: Tensor<'_>,
        shape: [usize; 3],
        block: usize,
    ) -> Result<Self> {
        let blocks = columns.0.axes.first().map_or(0, |axis| axis.len);
        let grid = checked_grid(shape, block, blocks)?;
        if columns.device().is_cpu() && !stream.device().is_cpu() {
            take_bsr(&mut Validator::default(), grid, [&row_starts.0, &columns.0])?;
            let upload = |view| {
                let values = host_values::<i64>(view).map(|value| value as i32);
                stream.upload(&host::collect::<_, Vec<_>>(values)?)
            };
            let (starts, columns) = (upload(&row_starts.0)?, upload(&columns.0)?);
            return Self::from_bsr(stream, (&starts).into(), (&columns).into(), shape, block);
        }
        let memory = stream.zeros(grid.table_len())?;
        let unowned = Self::at(grid, stream.device(), memory.address());
        let mut layout = Self { _memory: Some(memory), ..unowned };
        layout.update(row_starts, columns)?.run(stream)?;
        stream.synchronize()?;
        Ok(layout)
    }

    pub(crate) fn at(grid: Grid, device: Device, address: usize) -> Self {
        let axes = [Axis { len: grid.table_len(), stride: 1 }].into_iter().collect();
        Self { grid, table: View { device, address, dtype: DType::I32, axes }, _memory: None }
    }

    /// Plans a change to as many other blocks. It neither allocates nor waits, so a graph can
    /// capture it.
    ///
    /// Block row `r` of head `h` has the blocks from `row_starts[h * rows + r]` to the next start,
    /// and `columns` has each one's block column. Both are i32 or i64, on the layout's device. A
    /// row's columns may come in any order, and a repeated one counts twice.
    ///
    /// Bad values on the host are errors. On a GPU they are clamped, and set the flag that
    /// [`Device::check`] reads.
    pub fn update<'a>(
        &'a mut self,
        row_starts: Tensor<'a>,
        columns: Tensor<'a>,
    ) -> Result<Plan<'a>> {
        let (mut validator, grid) = (Validator::default(), self.grid);
        let indices = take_bsr(&mut validator, grid, [&row_starts.0, &columns.0])?;
        let inputs = validator.regions.len();
        validator.take_among("layout".into(), &self.table, &[DType::I32])?;
        validator.check_overlap(inputs)?;

        let table = Matrix::at(self.table.address, [1, 0]);
        let kind = AuxKind::Index(Indexing::new(&mut validator.scratch, grid, table, indices));
        validator
            .plan([Work::Aux(Aux { dtype: DType::F32, kind, max_sms: None })], &Options::default())
    }

    /// `[heads, rows, cols]`, in blocks.
    pub fn shape(&self) -> [usize; 3] {
        [self.grid.heads, self.grid.rows, self.grid.cols]
    }

    /// The side of a block.
    pub fn block(&self) -> usize {
        self.grid.block
    }

    /// How many blocks all heads store together.
    pub fn blocks(&self) -> usize {
        self.grid.blocks
    }

    /// Where its tables are.
    pub fn device(&self) -> Device {
        self.table.device
    }
}
