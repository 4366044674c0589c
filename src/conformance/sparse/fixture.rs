//! A task's tensors on a device, and the f64 loops that its result must match.

use fastrand::Rng;

use super::task::{Bsr, Task};
use crate::conformance::Verdict;
use crate::conformance::array::{Array, Places};
use crate::conformance::bounds::{Bounds, RightOperand};
use crate::conformance::spec::{Arrangement, Order, Padding, pick};
use crate::conformance::subject::Subject;
use crate::conformance::workspace::Workspace;
use crate::ops::Mode;
use crate::view::View;
use crate::{BlockLayout, DType, Plan, Result, Sparse, Stream, Tensor, TensorMut, dds, dsd, sdd};

pub(super) struct Fixture {
    pub task: Task,
    /// `a`, `b` and `out`.
    pub arrays: [Array; 3],
    /// The row starts and the columns.
    indices: [Array; 2],
    layout: BlockLayout,
    /// One for the layout's update, and one for the GEMM.
    workspaces: Vec<Workspace>,
}

impl Fixture {
    pub fn new(stream: &mut Stream, task: Task) -> Result<Self> {
        let output = if task.writes_f32 { DType::F32 } else { task.input };
        let array = |side: usize, dtype| {
            Array::new(stream, dtype, &task.shapes()[side], task.arrangements[side])
        };
        let arrays = [array(0, task.input)?, array(1, task.input)?, array(2, output)?];
        let (starts, columns) = (&task.bsr.starts, &task.bsr.columns);
        let (dtype, order) = match task.seed % 2 {
            0 => (DType::I32, Order::RowMajor),
            _ => (DType::I64, Order::Scattered),
        };
        let index = |len| Array::new(stream, dtype, &[len], Arrangement(order, Padding::None));
        let indices = [index(starts.len())?, index(columns.len())?];
        let layout = BlockLayout::from_bsr(
            stream,
            starts.into(),
            columns.into(),
            task.bsr.shape,
            task.block,
        )?;
        let mut fixture = Self { task, arrays, indices, layout, workspaces: Vec::new() };
        fixture.refill(stream)?;
        let bytes = [fixture.plan_update()?.workspace_bytes(), fixture.plan()?.workspace_bytes()];
        for bytes in bytes {
            fixture.workspaces.push(Workspace::new(stream, bytes)?);
        }
        Ok(fixture)
    }

    /// The matrices that each GEMM of the oracle takes from `a` and `b`, and gives to `out`.
    fn gemms(&self) -> Vec<[Places; 3]> {
        let Task { mode, batch, block, is_transposed, ref bsr, .. } = self.task;
        let matrix = |side: usize, entry: usize, group: usize| {
            let (array, [.., rows, cols]) = (&self.arrays[side], self.task.shapes()[side]);
            let entry = if side < 2 && self.task.shares_operands { 0 } else { entry };
            let (corner, origin) = (array.place(&[entry, group]), array.place(&[]));
            let places = Places {
                rows: (0..rows).map(|row| array.place(&[0, 0, row]) - origin).collect(),
                cols: (0..cols).map(|col| array.place(&[0, 0, 0, col]) - origin).collect(),
            };
            let is_turned = (side == mode as usize && is_transposed) != (mode == Mode::Dds);
            let Places { rows, cols } = if is_turned { places.transposed() } else { places };
            Places { rows, cols: cols.into_iter().map(|col| corner + col).collect() }
        };
        let block_at = |places: &[usize], at: usize| places[at * block..][..block].to_vec();
        let rows_at = |of: Places, at| Places { rows: block_at(&of.rows, at), ..of };
        // `dds` is the transpose of `dsd`.
        let ([left, right], is_turned) =
            if mode == Mode::Dds { ([1, 0], !is_transposed) } else { ([0, 1], is_transposed) };
        let turn = |[head, row, col]: [usize; 3]| {
            if is_turned { [head, col, row] } else { [head, row, col] }
        };
        let (blocks, [heads, rows, _]) =
            (Vec::from_iter(bsr.blocks().into_iter().map(turn)), turn(bsr.shape));

        let mut gemms = Vec::new();
        for entry in 0..batch {
            if mode == Mode::Sdd {
                gemms.extend(blocks.iter().enumerate().map(|(index, &[head, row, col])| {
                    let b = rows_at(matrix(1, entry, head).transposed(), col).transposed();
                    [rows_at(matrix(0, entry, head), row), b, matrix(2, entry, index)]
                }));
                continue;
            }
            let first = gemms.len();
            gemms.extend((0..heads * rows).map(|block_row| {
                let b = Places { rows: Vec::new(), ..matrix(right, entry, block_row / rows) };
                let a = Places { cols: Vec::new(), ..matrix(left, entry, 0) };
                [a, b, rows_at(matrix(2, entry, block_row / rows), block_row % rows)]
            }));
            for (index, &[head, row, col]) in blocks.iter().enumerate() {
                let [a, b, _] = &mut gemms[first + head * rows + row];
                a.cols.extend(matrix(left, entry, index).cols);
                b.rows.extend(block_at(&matrix(right, entry, head).rows, col));
            }
        }
        if mode == Mode::Dds {
            let turn = |[b, a, d]: [Places; 3]| [a, b, d].map(Places::transposed);
            return gemms.into_iter().map(turn).collect();
        }
        gemms
    }

    /// Uploads the indices and new values. What no live block reads stays NaN.
    pub fn refill(&mut self, stream: &Stream) -> Result<()> {
        let (task, rng) = (&self.task, &mut Rng::with_seed(self.task.seed));
        let mut draw = || match task.is_real {
            // TF32 holds these, and none is subnormal in f16.
            true => DType::Bf16.round((rng.f32() + 0.01) * if rng.bool() { 1.0 } else { -1.0 }),
            false => rng.i32(-2..=2) as f32,
        };
        let gemms = self.gemms();
        for (side, array) in self.arrays.iter_mut().enumerate() {
            array.values.fill(f32::NAN);
            if side < 2 || task.options.accumulate {
                for places in &gemms {
                    places[side].each().for_each(|place| array.values[place] = draw());
                }
            }
            array.upload(stream)?;
        }
        let bsr = self.task.bsr.clone();
        self.write_indices(stream, [&bsr.starts, &bsr.columns])
    }

    pub fn write_indices(&mut self, stream: &Stream, values: [&[i64]; 2]) -> Result<()> {
        let mut each = self.indices.iter_mut().zip(values);
        each.try_for_each(|(array, values)| array.upload_integers(stream, values))
    }

    fn plan_update(&mut self) -> Result<Plan<'_>> {
        let [starts, columns] =
            self.indices.each_ref().map(|array| Tensor::from_view(array.view()));
        self.layout.update(starts, columns)
    }

    pub fn views(&self) -> [View; 3] {
        let mut views = self.arrays.each_ref().map(Array::view);
        if self.task.shares_operands {
            views[..2].iter_mut().for_each(|view| view.axes[0].stride = 0);
        }
        views
    }

    pub fn plan_on(&self, [a, b, out]: [View; 3]) -> Result<Plan<'_>> {
        let (a, b, out) = (Tensor::from_view(a), Tensor::from_view(b), TensorMut::from_view(out));
        match self.task.mode {
            Mode::Sdd => sdd(a, b, self.sparse(out), &self.task.options),
            Mode::Dsd => dsd(self.sparse(a), b, out, &self.task.options),
            Mode::Dds => dds(a, self.sparse(b), out, &self.task.options),
        }
    }

    fn sparse<T>(&self, blocks: T) -> Sparse<'_, T> {
        let sparse = Sparse::new(blocks, &self.layout);
        if self.task.is_transposed { sparse.transposed() } else { sparse }
    }

    pub fn plan(&self) -> Result<Plan<'_>> {
        self.plan_on(self.views())
    }
}

impl Subject for Fixture {
    fn workspaces(&mut self) -> &mut [Workspace] {
        &mut self.workspaces
    }

    /// Each bad index is clamped back to the value that it replaces.
    fn corrupt(&mut self, stream: &Stream, rng: &mut Rng) -> Result<bool> {
        let Bsr { shape: [_, _, cols], mut starts, mut columns } = self.task.bsr.clone();
        let (huge, last) = (i64::from(i32::MAX), starts.len() - 1);
        starts[pick(rng, &[0, last])] = pick(rng, &[-1, -huge, huge]);
        for column in &mut columns {
            match *column {
                _ if rng.bool() => {}
                0 => *column = pick(rng, &[-1, -huge]),
                edge if edge + 1 == cols as i64 => *column = pick(rng, &[edge + 1, huge]),
                _ => {}
            }
        }
        self.write_indices(stream, [&starts, &columns]).map(|()| true)
    }

    /// Queues the layout's update from the indices on the device.
    fn update(&mut self, stream: &Stream) -> Result<()> {
        let workspaces = std::mem::take(&mut self.workspaces);
        // SAFETY: the stream is live, and all memory is in buffers, which wait when dropped.
        let outcome = self
            .plan_update()
            .and_then(|mut plan| unsafe { workspaces[0].run(&mut plan, stream.queue().stream) });
        self.workspaces = workspaces;
        outcome
    }

    fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: as in `update`.
        unsafe { self.workspaces[1].run(&mut self.plan()?, stream.queue().stream) }
    }

    fn verify(&self, stream: &Stream) -> Verdict {
        let ([a, b, out], options) = (&self.arrays, &self.task.options);
        let mut expected = vec![Bounds::exactly(f64::NAN); out.values.len()];
        let alpha = Bounds::exactly(options.alpha.into());
        for [left, right, result] in self.gemms() {
            let operand = RightOperand::new(b.gather(&right), right.cols.len());
            for (row, to) in left.rows.iter().zip(&result.rows) {
                let terms = Vec::from_iter(left.cols.iter().map(|col| a.exact_value(row + col)));
                for (sum, col) in operand.sums(&terms, 0).into_iter().zip(&result.cols) {
                    let old = if options.accumulate { out.values[to + col].into() } else { 0.0 };
                    let ends = sum.bounds().times(alpha).ends();
                    expected[to + col] = Bounds::around(ends.map(|end| end + old));
                }
            }
        }
        let expected = Vec::from_iter(out.places(None).each().map(|place| expected[place]));
        out.verify(stream, &format!("the result of {:?}", self.task), &expected)
    }
}
