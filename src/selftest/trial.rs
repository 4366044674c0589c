//! Work whose operands all lie in one buffer, so that any backend can run it.

use std::ops::Range;
use std::{panic, thread};

use crate::backend::cpu::CPU;
use crate::backend::{Launch, Queue};
use crate::error::{Error, Result};
use crate::host::TryGrow;
use crate::ir::{DType, DeviceInfo, Format, Hints, Kernel, Layout, Matrix, Operand, Placement};
use crate::ir::{ScaleFormat, Scratch, Stack, Typed, U4, WHOLE, Work};

/// So few that each takes several tiles.
pub(super) const SMS: usize = 2;

/// Elements that the work writes.
pub(crate) struct Output {
    pub bytes: Range<usize>,
    pub dtype: DType,
    /// Relative. Only `exp` and `erf` may differ between devices, and then one rounding may go the
    /// other way.
    pub slack: f32,
}

#[derive(Default)]
pub(crate) struct Trial {
    pub scratch: Scratch,
    /// As it starts. What is not an input has every bit set.
    pub memory: Vec<u8>,
    /// If set, the trial is too large for the host and has no `memory`. Each input then repeats a
    /// pattern of so many elements, and `patterns` says which bytes each fills.
    period: Option<usize>,
    pub patterns: Vec<(Range<usize>, Vec<u8>)>,
    pub steps: Vec<Work>,
    /// What the CPU runs instead, if anything.
    pub reference: Vec<Work>,
    pub outputs: Vec<Output>,
}

/// Integers from -2 to 2, so that every type holds them and every sum is exact.
pub(super) fn values(seed: usize) -> impl Iterator<Item = f32> {
    (0..).map(move |i: usize| ((i * i / 7 + i * seed) % 5) as f32 - 2.0)
}

pub(super) fn few_sms(kernel: &Kernel) -> Hints {
    Hints { allow_tf32: true, max_sms: kernel.fit_sms(Some(SMS)), ..Hints::default() }
}

impl Trial {
    /// One that is only timed. `period` is even.
    #[cfg(feature = "cli")]
    pub fn repeating(period: usize) -> Self {
        Self { period: Some(period), ..Self::default() }
    }

    /// From -2 to 2. Those of a timed trial are no integers, since the bits affect a GPU's power and so
    /// its clock.
    pub fn elements(&self, seed: usize) -> impl Iterator<Item = f32> + use<> {
        let is_timed = self.period.is_some();
        let real = move |i: usize| 2.0 * (((i * i + seed) % 65521) as f32).sin();
        values(seed).enumerate().map(move |(i, exact)| if is_timed { real(i) } else { exact })
    }

    pub fn reserve<T>(&mut self, take: impl FnOnce(&mut Scratch) -> T) -> T {
        let taken = take(&mut self.scratch);
        if self.period.is_none() {
            self.memory.resize(self.scratch.bytes, 0xff);
        }
        taken
    }

    /// A dense matrix that nothing has written.
    pub fn blank(&mut self, [rows, cols]: [usize; 2], dtype: DType) -> Typed {
        self.reserve(|scratch| scratch.matrix(rows, cols, dtype))
    }

    pub fn input(
        &mut self,
        shape: [usize; 2],
        dtype: DType,
        values: impl Iterator<Item = f32>,
    ) -> Typed {
        self.filled(shape, dtype, values.take(self.period.unwrap_or(usize::MAX)))
    }

    fn filled(
        &mut self,
        shape: [usize; 2],
        dtype: DType,
        values: impl Iterator<Item = f32>,
    ) -> Typed {
        let (input, len) = (self.blank(shape, dtype), shape[0] * shape[1]);
        let (start, bytes) =
            (input.matrix.address, dtype.encode(&Vec::from_iter(values.take(len))));
        match self.period {
            Some(_) => self.patterns.push((start..start + dtype.bytes_of(len), bytes)),
            None => self.memory[start..][..bytes.len()].copy_from_slice(&bytes),
        }
        input
    }

    /// So many matrices of `[rows, cols]` in that layout, with any scales that the format has. Those
    /// are powers of two, so that every sum stays exact.
    pub fn operand(
        &mut self,
        format: Format,
        ([count, rows, cols], layout): ([usize; 3], Layout),
        elements: impl Iterator<Item = f32>,
    ) -> Operand {
        let stack = |first, area| Stack { first, group_stride: if count > 1 { area } else { 0 } };
        let first = match layout {
            Layout::ColumnMajor => {
                self.input([count * cols, rows], format.element, elements).matrix.transposed()
            }
            Layout::RowMajor | Layout::Strided => {
                self.input([count * rows, cols], format.element, elements).matrix
            }
        };
        let operand = Operand::new(format.element, Placement::Stack(stack(first, rows * cols)));
        let Some(of_scales) = format.scales else { return operand };
        let [down, across] = of_scales.blocks((rows, cols));
        let [row_stride, col_stride] = [(0, across), (1, 1)]
            .map(|(side, stride)| if of_scales.block[side] == WHOLE { 0 } else { stride });
        let powers = values(count + 1).map(f32::exp2);
        let dense = self.input([count * down, across], of_scales.dtype, powers).matrix;
        let scales = stack(Matrix { row_stride, col_stride, ..dense }, down * across);
        operand.with_scales(of_scales, scales)
    }

    /// So many matrices of `[k, n]`, beside rows that have no scales. They lie as in a checkpoint.
    fn quantized_weights(
        &mut self,
        (element, format): (DType, ScaleFormat),
        [count, k, n]: [usize; 3],
        unit: f32,
    ) -> Operand {
        let by_columns = |Typed { matrix, .. }, cols: usize| Stack {
            first: matrix.transposed(),
            group_stride: cols * matrix.row_stride,
        };
        let zero = if element == DType::U4 { U4::USUAL_ZERO } else { 0.0 };
        let codes = self.input([count * n, k], element, self.elements(3).map(|value| value + zero));
        let mut weights = Operand::new(element, Placement::Stack(by_columns(codes, n)));
        let [down, across] = format.blocks((k, n));
        if format.has_zero_points {
            // Every nibble is 7, 8 or 9.
            let words = across.div_ceil(U4::PER_WORD);
            let nibbles = values(4).map(|value| zero + value % 2.0);
            let first = self.input([count * words, down * U4::PER_WORD], element, nibbles).matrix;
            weights.zero_points =
                by_columns(Matrix { row_stride: down, ..first }.typed(DType::I32), words);
        }
        if format.has_global_scales {
            let powers = values(2).map(|value| (value % 2.0).exp2());
            let first =
                Matrix { row_stride: 0, ..self.input([count, n], DType::F32, powers).matrix };
            weights.global_scales = Stack { first, group_stride: n };
        }
        let powers = values(count + 1).map(|value| unit * value.exp2());
        let mut scales =
            by_columns(self.input([count * across, down], format.dtype, powers), across);
        scales.first.row_stride *= usize::from(format.block[0] != WHOLE);
        weights.with_scales(format, scales)
    }

    /// The `b` of a pair of formats: small integers times `unit` and any scales.
    pub fn weights(
        &mut self,
        [a, b]: [Format; 2],
        (shape, layout): ([usize; 3], Layout),
        unit: f32,
    ) -> Operand {
        match b.scales.filter(|_| a.scales.is_none()) {
            Some(scales) => self.quantized_weights((b.element, scales), shape, unit),
            None => self.operand(b, (shape, layout), self.elements(3).map(|value| value * unit)),
        }
    }

    /// A column of i32.
    pub fn table(&mut self, values: impl IntoIterator<Item = usize>) -> Typed {
        let values = Vec::from_iter(values.into_iter().map(|value| value as f32));
        self.filled([values.len(), 1], DType::I32, values.into_iter())
    }

    /// Has so many of a matrix's rows compared, with their padding.
    pub fn compare(
        &mut self,
        output @ Typed { matrix, dtype }: Typed,
        rows: usize,
        slack: f32,
    ) -> Typed {
        let bytes = matrix.address..matrix.address + dtype.bytes_of(rows * matrix.row_stride);
        self.outputs.push(Output { bytes, dtype, slack });
        output
    }

    /// The same, exactly, for a dense operand.
    pub fn compare_stack(&mut self, output: &Operand, rows: usize) {
        let Placement::Stack(stack) = output.placement else { unreachable!("it is no list yet") };
        self.compare(stack.first.typed(output.dtype()), rows, 0.0);
    }

    /// Returns the memory as these steps leave it on the CPU.
    pub fn on_the_cpu(&self, steps: &[Work]) -> Result<Vec<u8>> {
        let (mut scratch, mut plain) = (self.scratch.clone(), Vec::new());
        for work in steps {
            match work.as_gemm().filter(|gemm| gemm.has_quantized_weights()) {
                Some(gemm) => gemm.with_widening(&mut scratch, 1, |work| plain.try_push(work))?,
                None => plain.push(work.clone()),
            }
        }
        let run = || {
            let (mut words, len) =
                (vec![0u64; scratch.bytes / size_of::<u64>()], self.memory.len());
            bytemuck::cast_slice_mut(&mut words)[..len].copy_from_slice(&self.memory);
            let (scratch, device) = (words.as_mut_ptr().expose_provenance(), DeviceInfo::default());
            for work in &plain {
                let launch = Launch { scratch, ..Launch::new(work, 0, &device) };
                // SAFETY: it touches only the trial's memory, and is done when it returns.
                unsafe { CPU.launch(Queue::default(), launch) }?;
            }
            Ok(bytemuck::cast_slice(&words)[..len].to_vec())
        };
        // A caller that is one of rayon's threads would take other work while it waited, and that
        // may need the lock which it holds on the self-test. So it waits for a thread instead.
        // Like a lack of memory, a lack of threads is no verdict on the kernel.
        let no_thread = |cause: String| Error::OutOfMemory(format!("starting a thread: {cause}"));
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build();
        let pool = pool.map_err(|error| no_thread(error.to_string()))?;
        thread::scope(|scope| {
            let waiter = thread::Builder::new().spawn_scoped(scope, || pool.install(run));
            let outcome = waiter.map_err(|error| no_thread(error.to_string()))?.join();
            outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }

    pub fn expected(&self) -> Result<Vec<u8>> {
        self.on_the_cpu(if self.reference.is_empty() { &self.steps } else { &self.reference })
    }

    pub fn agrees(&self, found: &[u8], expected: &[u8]) -> bool {
        self.outputs.iter().all(|&Output { ref bytes, dtype, slack }| {
            let is_close = |found: f32, expected: f32| {
                (found - expected).abs() <= slack * expected.abs().max(1.0)
            };
            let [found, expected] =
                [found, expected].map(|all| all[bytes.clone()].chunks(dtype.bytes()));
            found.zip(expected).all(|(x, y)| x == y || is_close(dtype.decode(x), dtype.decode(y)))
        })
    }
}
