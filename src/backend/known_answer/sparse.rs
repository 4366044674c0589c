//! The questions for block-sparse kernels. Every answer is exact.

use super::{Bench, SMS, values, view};
use crate::problem::{Grid, Mode, Staging, sparse_problem};
use crate::{BlockLayout, DType, Device, Options, Result, Stream};

const BLOCK: usize = 32;
const ROWS: usize = 3;
const COLS: usize = 6;
/// A line of more than one tile, and an empty one.
const STARTS: [i32; ROWS + 1] = [0, 5, 5, 7];
const COLUMNS: [i32; 7] = [5, 0, 1, 3, 4, 2, 5];
/// The dimension that the layout does not give. Its last step, or tile, is partial.
const FREE: usize = 136;

fn grid() -> Result<Grid> {
    Grid::new([1, ROWS, COLS], BLOCK, COLUMNS.len())
}

/// The CPU makes them, so that no other kernel takes part in the test.
pub(super) fn tables() -> Result<Vec<i32>> {
    let mut tables = vec![0; grid()?.table_len()];
    BlockLayout::at(grid()?, Device::cpu(), tables.as_mut_ptr().expose_provenance())
        .update((&STARTS).into(), (&COLUMNS).into())?
        .run(&mut Stream::new(Device::cpu())?)?;
    Ok(tables)
}

/// The row and the column of each stored element.
fn places() -> impl Iterator<Item = (usize, usize)> {
    let rows = (0..ROWS).flat_map(|row| (STARTS[row]..STARTS[row + 1]).map(move |_| row));
    rows.zip(COLUMNS).flat_map(|(row, col)| {
        let corner = (row * BLOCK, col as usize * BLOCK);
        (0..BLOCK * BLOCK).map(move |i| (corner.0 + i / BLOCK, corner.1 + i % BLOCK))
    })
}

/// `b` has `FREE` columns; or if the result is sparse, its transpose has.
fn answer(mode: Mode, a: &[f32], b: &[f32]) -> Vec<f32> {
    let line = |row: usize| row * FREE..(row + 1) * FREE;
    if mode == Mode::Sdd {
        let dot = |(row, col)| a[line(row)].iter().zip(&b[line(col)]).map(|(x, y)| x * y).sum();
        return places().map(dot).collect();
    }
    let mut sums = vec![0.0; ROWS * BLOCK * FREE];
    for ((row, col), factor) in places().zip(a) {
        sums[line(row)].iter_mut().zip(&b[line(col)]).for_each(|(sum, y)| *sum += factor * y);
    }
    sums
}

impl Bench {
    pub(super) fn samples_and_gathers_right(&mut self, index: usize) -> Result<bool> {
        let kernel = self.kernel(index);
        let plain = Options { max_sms: Some(SMS), ..Options::default() };
        let scaled = Options { alpha: -0.5, accumulate: kernel.accumulates, ..plain.clone() };
        Ok(self.answers_sparsely(index, Mode::Sdd, DType::F32, &plain)?
            && self.answers_sparsely(index, Mode::Dsd, kernel.input, &plain)?
            && self.answers_sparsely(index, Mode::Sdd, kernel.input, &scaled)?
            && self.answers_sparsely(index, Mode::Dsd, DType::F32, &scaled)?)
    }

    fn answers_sparsely(
        &mut self,
        index: usize,
        mode: Mode,
        output: DType,
        options: &Options,
    ) -> Result<bool> {
        let (device, input) = (self.stream.device(), self.kernel(index).input);
        let (sparse, dense) = (&[COLUMNS.len(), BLOCK, BLOCK][..], &[ROWS * BLOCK, FREE][..]);
        let (a_shape, out_shape) =
            if mode == Mode::Sdd { (dense, sparse) } else { (sparse, dense) };
        let (a, b) = (values(a_shape.iter().product(), 1), values(COLS * BLOCK * FREE, 3));
        self.stream.write(&mut self.x, 0, &input.encode(&a))?;
        self.stream.write(&mut self.other, 0, &input.encode(&b))?;
        let mut expected = answer(mode, &a, &b);
        expected.iter_mut().for_each(|sum| *sum *= options.alpha);
        if options.accumulate {
            let old = values(expected.len(), 2);
            self.stream.write(&mut self.out, 0, &output.encode(&old))?;
            expected.iter_mut().zip(old).for_each(|(sum, old)| *sum += old);
        } else {
            self.stream.fill(&mut self.out, 0xff)?;
        }

        let b_view = view(&self.other, input, &[COLS * BLOCK, FREE])?;
        let b_view = if mode == Mode::Sdd { b_view.transposed() } else { b_view };
        let views =
            [&view(&self.x, input, a_shape)?, &b_view, &view(&self.out, output, out_shape)?];
        let layout = BlockLayout::at(grid()?, device, self.layout.address());
        let problem = sparse_problem(views, (mode, &layout, false), options)?;
        self.launch(index, problem, Staging::default())?;
        self.holds(0, output, &expected, 0.0)
    }
}
