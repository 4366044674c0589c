//! The question for a kernel of passes: some of every kind, which the CPU runs too.

use std::ops::Range;
use std::{panic, thread};

use super::{Bench, SMS, values};
use crate::backend::{MOST_MAXIMA, WORKSPACE_ALIGNMENT};
use crate::problem::unweighted;
use crate::problem::{Activating, BLOCK, Curve, Derivative, Formula, Gating, Matrix, Operation};
use crate::problem::{Counts, Grid, Indexing, Pass, Routing, Source, Staging, Sweep, Typed, Work};
use crate::{Activation, Buffer, DType, Device, Error, Plan, Result, Scaling, Stream};

/// Each of the sort's parts has more slots than a warp of 32 lanes.
const TOKENS: usize = 19;
const TOP_K: usize = 5;
const SLOTS: usize = TOKENS * TOP_K;
const PARTS: usize = 2;
const EXPERTS: usize = 4;
/// A second block, which ends within a lane's run.
const COLS: usize = BLOCK + 11;

/// On small integers it is exact, and some of them pass its limit.
const CLAMPED_RELU: Formula =
    Formula { curve: Curve::Relu, gating: Gating::Interleaved, limit: 1.5, up_offset: 1.0 };

/// Elements that a pass writes.
struct Output {
    bytes: Range<usize>,
    dtype: DType,
    /// Only `exp` and `erf` may differ between devices.
    is_exact: bool,
}

impl Output {
    fn agrees(&self, found: &[u8], expected: &[u8]) -> bool {
        // One rounding to 16 bits may go the other way.
        let slack = match self.dtype {
            _ if self.is_exact => 0.0,
            DType::Bf16 => 1.0 / 128.0,
            DType::F16 => 1.0 / 1024.0,
            _ => 1e-5,
        };
        let is_close = |found: &[u8], expected: &[u8]| {
            let (found, expected) = (self.dtype.decode(found), self.dtype.decode(expected));
            (found - expected).abs() <= slack * expected.abs().max(1.0)
        };
        let [found, expected] =
            [found, expected].map(|all| all[self.bytes.clone()].chunks(self.dtype.bytes()));
        found.zip(expected).all(|(x, y)| x == y || self.dtype != DType::I32 && is_close(x, y))
    }
}

/// Passes over one workspace, which holds their inputs too.
struct Script {
    dtype: DType,
    /// As it starts. What is not an input has every bit set.
    workspace: Vec<u8>,
    sweeps: Vec<(usize, Sweep)>,
    outputs: Vec<Output>,
}

impl Script {
    fn new(dtype: DType) -> Result<Self> {
        let mut script = Self { dtype, workspace: vec![], sweeps: vec![], outputs: vec![] };
        let (routing, ids) = script.route();
        let tokens = script.input([TOKENS, COLS], dtype, 1).matrix;
        script.gather_and_combine(routing, tokens);

        let hidden = Some(script.input([SLOTS, 2 * COLS], dtype, 3).matrix);
        let with = |formula| Activating { formula, width: COLS, hidden, backward: None };
        for smooth in [Activation::SwiGlu, Activation::Gelu] {
            script.activate(routing, with(smooth.formula()?));
        }
        let activating = script.activate(routing, with(CLAMPED_RELU));
        let bias = Some(script.input([EXPERTS, COLS], dtype, 4));
        let to = script.output([TOKENS, TOP_K], DType::F32, true);
        script.sweeps.push((COLS, Sweep::Score { routing, activating, ids, dy: tokens, bias, to }));

        let [ocp, fnuz] = DType::FP8;
        script.quantize(Source::Rows(tokens, TOKENS), Scaling::Tensor, ocp);
        script.quantize(Source::Rows(tokens, TOKENS), Scaling::Row, fnuz);
        script.quantize(Source::Tokens(routing, tokens), Scaling::Block, ocp);
        script.quantize(Source::Activations(routing, with(CLAMPED_RELU)), Scaling::Block, fnuz);
        script.index()?;
        Ok(script)
    }

    /// Rows are aligned and padded, as a layer's scratch rows are.
    fn reserve(&mut self, [rows, cols]: [usize; 2], dtype: DType) -> Typed {
        let (address, row_stride) = (self.workspace.len(), cols.next_multiple_of(16));
        self.workspace.resize(address + rows * row_stride * dtype.bytes(), 0xff);
        Typed { matrix: Matrix { address, is_staged: true, row_stride, col_stride: 1 }, dtype }
    }

    fn input(&mut self, shape: [usize; 2], dtype: DType, seed: usize) -> Typed {
        let typed = self.reserve(shape, dtype);
        let values = values(shape[0] * typed.matrix.row_stride, seed);
        self.workspace[typed.matrix.address..].copy_from_slice(&dtype.encode(&values));
        typed
    }

    /// Its padding is compared too, and so are rows that no pass should touch.
    fn output(&mut self, shape: [usize; 2], dtype: DType, is_exact: bool) -> Typed {
        let typed = self.reserve(shape, dtype);
        let bytes = typed.matrix.address..self.workspace.len();
        self.outputs.push(Output { bytes, dtype, is_exact });
        typed
    }

    fn words(&mut self, len: usize) -> usize {
        self.reserve([1, len], DType::I32).matrix.address
    }

    fn counts(&mut self, experts: usize, slots: usize) -> Counts {
        Counts { offset: self.words(experts * PARTS + slots), parts: PARTS }
    }

    fn column(&mut self, values: impl Iterator<Item = usize>) -> Typed {
        let values = Vec::from_iter(values.map(|value| value as i32));
        let (address, bytes) = (self.words(values.len()), bytemuck::cast_slice(&values));
        self.workspace[address..][..bytes.len()].copy_from_slice(bytes);
        Typed { matrix: Matrix::staged_column(address), dtype: DType::I32 }
    }

    /// A triangle, whose lines all differ in length, so that only one order of them is right.
    fn index(&mut self) -> Result<()> {
        const SIDE: usize = 8;
        let start = |row: usize| row * row.saturating_sub(1) / 2;
        let (grid, blocks) = (Grid::new([1, SIDE, SIDE], 64, start(SIDE))?, start(SIDE));
        let routing = Routing {
            tokens: blocks,
            top_k: 1,
            experts: SIDE,
            bounds: self.words(SIDE + 1),
            row_of_slot: self.words(blocks),
            token_of_row: self.words(blocks),
            weight_of_row: self.words(blocks),
        };
        let indexing = Indexing {
            grid,
            table: self.output([1, grid.table_len()], DType::I32, true).matrix,
            row_starts: self.column((0..=SIDE).map(start)),
            columns: self.column((0..SIDE).flat_map(|row| (0..row).rev())),
            sort: (routing, self.counts(SIDE, blocks)),
            keys: self.words(blocks),
            mended_starts: self.words(SIDE + 1),
            row_of_block: self.words(blocks),
        };
        self.sweeps.push((1, Sweep::Index(indexing)));
        Ok(())
    }

    /// Some ids lie on either side of the local ones, and expert 1 has no rows.
    fn route(&mut self) -> (Routing, Typed) {
        let ids = self.reserve([TOKENS, TOP_K], DType::I32);
        let picks = values(TOKENS * ids.matrix.row_stride, 2).into_iter();
        let picks = Vec::from_iter(picks.map(|pick| [0, 3, -1, 2, 4][(pick + 2.0) as usize]));
        self.workspace[ids.matrix.address..]
            .copy_from_slice(bytemuck::cast_slice::<i32, _>(&picks));
        let weights = self.input([TOKENS, TOP_K], DType::F32, 4);
        let counts = self.counts(EXPERTS, SLOTS);
        let mut table = |len, dtype| self.output([1, len], dtype, true).matrix.address;
        let routing = Routing {
            tokens: TOKENS,
            top_k: TOP_K,
            experts: EXPERTS,
            bounds: table(EXPERTS + 1, DType::I32),
            row_of_slot: table(SLOTS, DType::I32),
            token_of_row: table(SLOTS, DType::I32),
            weight_of_row: table(SLOTS, DType::F32),
        };
        self.sweeps.push((TOP_K, Sweep::Route { routing, ids, weights, counts }));
        (routing, ids)
    }

    fn gather_and_combine(&mut self, routing: Routing, tokens: Matrix) {
        // A gather may write its rows' padding, so only whole runs are compared as they lie.
        let (to, whole) = (self.output([SLOTS, COLS], self.dtype, true), COLS / 8 * 8);
        self.sweeps.push((whole, Sweep::Gather { routing, from: tokens, to, is_weighted: false }));

        let mut dtypes = vec![self.dtype, unweighted(self.dtype)];
        dtypes.dedup();
        for dtype in dtypes {
            let rows = self.reserve([SLOTS, COLS], dtype);
            let (to, is_weighted) = (self.output([TOKENS, COLS], self.dtype, true), true);
            self.sweeps
                .push((COLS, Sweep::Gather { routing, from: tokens, to: rows, is_weighted }));
            self.sweeps.push((COLS, Sweep::Combine { routing, from: rows, to, is_weighted }));
        }
    }

    /// Forward and backward. Returns the latter's description.
    fn activate(&mut self, routing: Routing, forward: Activating) -> Activating {
        let (dtype, is_exact) = (self.dtype, forward.formula.curve == Curve::Relu);
        let activations = self.output([SLOTS, COLS], dtype, is_exact).matrix;
        let sweep = Sweep::Activate { routing, activating: forward, gradient: None, activations };
        self.sweeps.push((COLS, sweep));

        let gradient = Some(self.input([SLOTS, COLS], unweighted(dtype), 2));
        let activations = self.output([SLOTS, COLS], dtype, is_exact).matrix;
        let hidden_cols = COLS * forward.formula.gating.parts();
        let hidden_gradient = self.output([SLOTS, hidden_cols], dtype, is_exact).matrix;
        // Only exact dots are compared, through the scores: others depend on their sum's order.
        let dots = self.reserve([SLOTS, COLS.div_ceil(BLOCK)], DType::F32).matrix;
        let derivative = Derivative { weight_of_row: routing.weight_of_row, hidden_gradient, dots };
        let activating = Activating { backward: Some(derivative), ..forward };
        self.sweeps.push((COLS, Sweep::Activate { routing, activating, gradient, activations }));
        activating
    }

    fn quantize(&mut self, from: Source, scaling: Scaling, format: DType) {
        let to = self.output([SLOTS, COLS], format, true);
        let dense = self.output([SLOTS, COLS.div_ceil(BLOCK)], DType::F32, true).matrix;
        let row_stride = if scaling == Scaling::Tensor { 0 } else { dense.row_stride };
        let scales = Matrix { row_stride, col_stride: (scaling == Scaling::Block).into(), ..dense };
        let maxima = self.reserve([1, MOST_MAXIMA], DType::F32).matrix.address;
        self.sweeps.push((COLS, Sweep::Quantize { from, to, scaling, scales, maxima }));
    }

    /// Returns the workspace as the kernel leaves it.
    fn run(&self, kernel: usize, stream: &Stream, memory: &mut Buffer<u8>) -> Result<Vec<u8>> {
        let (device, dtype, max_sms) = (stream.device(), self.dtype, Some(SMS));
        let pass = |&(cols, sweep)| Work::Pass(Pass { device, dtype, cols, sweep, max_sms });
        let staging = Staging { bytes: self.workspace.len(), ..Staging::default() };
        let mut plan = Plan::with_kernel(self.sweeps.iter().map(pass), staging, kernel)?;
        let start = memory.address().next_multiple_of(WORKSPACE_ALIGNMENT) - memory.address();
        stream.write(memory, start, &self.workspace)?;
        // SAFETY: the passes touch only the workspace, which `write` found to lie in `memory`. That
        // is a buffer, which waits for the work when dropped.
        unsafe { plan.launch(stream.queue(), memory.address() + start) }?;
        stream.read(memory, start, self.workspace.len())
    }

    /// On threads of its own. A caller that is one of rayon's would take other work while it waited,
    /// and that may need the lock which it holds on the bench.
    fn run_on_the_cpu(&self) -> Result<Vec<u8>> {
        let (cpu, wanted) = (Device::cpu(), (Operation::Pass, self.dtype));
        let mut kernels = cpu.indexed_kernels();
        let (kernel, _) = kernels.find(|(_, k)| (k.operation, k.input) == wanted).expect("listed");
        let work = || {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build();
            let pool = pool.map_err(|error| Error::Runtime(error.to_string()))?;
            let mut memory = Buffer::allocate(cpu, self.workspace.len() + WORKSPACE_ALIGNMENT)?;
            pool.install(|| self.run(kernel, &Stream::new(cpu)?, &mut memory))
        };
        thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|e| panic::resume_unwind(e))
    }

    fn agrees(&self, found: &[u8], expected: &[u8]) -> bool {
        self.outputs.iter().all(|output| output.agrees(found, expected))
    }
}

impl Bench {
    pub(super) fn sweeps_right(&mut self, index: usize) -> Result<bool> {
        let script = Script::new(self.stream.device().backend().kernels()[index].input)?;
        let found = script.run(index, &self.stream, &mut self.out)?;
        Ok(script.agrees(&found, &script.run_on_the_cpu()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_output_that_is_not_written_or_has_one_wrong_element_fails() {
        for dtype in DType::FLOATS {
            let script = Script::new(dtype).unwrap();
            let expected = script.run_on_the_cpu().unwrap();
            for Output { bytes, dtype, .. } in &script.outputs {
                let mut found = expected.clone();
                found[bytes.clone()].copy_from_slice(&script.workspace[bytes.clone()]);
                assert!(!script.agrees(&found, &expected), "{bytes:?} are never written");

                let mut found = expected.clone();
                let first = &mut found[bytes.start..][..dtype.bytes()];
                first.copy_from_slice(&dtype.encode(&[dtype.decode(first) * 0.75 + 0.1]));
                assert!(!script.agrees(&found, &expected), "{bytes:?} are not compared");
            }
        }
    }
}
