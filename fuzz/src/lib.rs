//! Operands that are nearly right, side by side in one allocation. Right ones reach deep into the
//! library, and each flaw that the fuzzer adds tries one of its rules.

mod gemm;
mod quantized;

use groupmm::DType;
use libfuzzer_sys::arbitrary::Unstructured;

pub use self::gemm::{Form, Operands};
pub use self::quantized::Quantized;

const ARENA_BYTES: usize = 1 << 17;
pub const FLOATS: [DType; 3] = [DType::F32, DType::Bf16, DType::F16];
const DTYPES: [DType; 9] = {
    use DType::*;
    [F32, Bf16, F16, I32, I64, E4m3, E4m3Fnuz, E8m0, U8]
};

/// The fuzzer's bytes. Once they run out, each choice is the first and there are no more flaws.
pub struct Choices<'a>(Unstructured<'a>);

impl<'a> Choices<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.0.choose_index(end).unwrap_or(0)
    }

    pub fn one_of<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.below(values.len())]
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn is_flawed(&mut self) -> bool {
        self.below(16) == 15
    }

    pub fn length(&mut self) -> usize {
        self.one_of(&[1, 0, 2, 3, 5, 8, 16, 33, 130])
    }

    /// The number of groups, the ragged length, and M, N and K.
    pub fn extents(&mut self) -> [usize; 5] {
        [self.below(5), self.length(), self.length(), self.length(), self.length()]
    }

    /// Around the limits, and around where integers wrap.
    pub fn wild(&mut self) -> i64 {
        let edge = self.one_of(&[1, 16, 1 << 20, 1 << 30, 1 << 31, 1 << 32, 1 << 61, i64::MIN]);
        edge.wrapping_add(self.one_of(&[0, -1, 1, -2]))
    }

    /// `value`, or with a flaw something else.
    pub fn nearly(&mut self, value: i64) -> i64 {
        if self.is_flawed() { self.wild() } else { value }
    }

    /// Ends that rise to at most `total`.
    pub fn ends(&mut self, count: usize, total: usize) -> Vec<i64> {
        let mut ends = Vec::from_iter((0..count).map(|_| (total - self.below(total + 1)) as i64));
        ends.sort();
        ends
    }
}

#[derive(Debug, Clone)]
pub struct Described {
    pub address: usize,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

pub struct Arena<'a> {
    pub choices: Choices<'a>,
    words: Vec<u64>,
    used: usize,
    /// With whether each is an output.
    operands: Vec<(Described, bool)>,
    has_stray_table: bool,
}

impl<'a> Arena<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let words = vec![0x3f80_4000_3c00_3f80; ARENA_BYTES / 8];
        let choices = Choices::new(bytes);
        Self { choices, words, used: 0, operands: Vec::new(), has_stray_table: false }
    }

    fn base(&self) -> usize {
        self.words.as_ptr().expose_provenance()
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: they are the words' own, and any bits are a word.
        unsafe { std::slice::from_raw_parts_mut(self.words.as_mut_ptr().cast(), ARENA_BYTES) }
    }

    fn describe(&mut self, dtype: DType, shape: &[usize], is_output: bool) -> Described {
        let order = (self.choices.below(shape.len()), self.choices.one_of(&[1, 1, 2]));
        self.describe_in(order, dtype, shape, is_output)
    }

    /// Its densest axis is `first` from the end, with a stride of `span`.
    fn describe_in(
        &mut self,
        (first, mut span): (usize, usize),
        dtype: DType,
        shape: &[usize],
        is_output: bool,
    ) -> Described {
        let (base, choices) = (self.base(), &mut self.choices);
        let mut strides = vec![0; shape.len()];
        for axis in (0..shape.len()).map(|i| (2 * shape.len() - 1 - i - first) % shape.len()) {
            (strides[axis], span) = (span, span * shape[axis].max(1));
        }
        let mut it = Described { address: base + self.used, dtype, shape: shape.into(), strides };
        self.used += (span * dtype.bytes()).next_multiple_of(16);
        while choices.is_flawed() && !it.shape.is_empty() {
            let axis = choices.below(it.shape.len());
            match choices.below(8) {
                0 => it.shape[axis] = choices.length(),
                1 => it.shape[axis] = choices.wild() as usize,
                2 => it.strides[axis] = choices.length(),
                3 => it.strides[axis] = choices.wild() as usize,
                4 => it.dtype = choices.one_of(&DTYPES),
                5 => it.address = base + choices.below(self.used.min(ARENA_BYTES)),
                6 => _ = (it.shape.remove(axis), it.strides.remove(axis)),
                _ => {
                    it.shape.insert(axis, choices.one_of(&[1, 2, 0, 1 << 16]));
                    it.strides.insert(axis, choices.length());
                }
            }
        }
        self.operands.push((it.clone(), is_output));
        it
    }

    pub fn input(&mut self, dtype: DType, shape: &[usize]) -> Described {
        self.describe(dtype, shape, false)
    }

    pub fn output(&mut self, dtype: DType, shape: &[usize]) -> Described {
        self.describe(dtype, shape, true)
    }

    /// Integers, some of which may be flawed.
    pub fn table(&mut self, shape: &[usize], values: &[i64]) -> Described {
        let dtype = self.choices.one_of(&[DType::I32, DType::I64]);
        let table = self.host_input(dtype, shape);
        for (place, &value) in self.places(&table).into_iter().flatten().zip(values) {
            let bytes = self.choices.nearly(value).to_le_bytes();
            let size = table.dtype.bytes();
            self.bytes()[place..][..size].copy_from_slice(&bytes[..size]);
        }
        table
    }

    /// One that planning reads.
    pub fn host_input(&mut self, dtype: DType, shape: &[usize]) -> Described {
        let table = self.input(dtype, shape);
        self.has_stray_table |= self.places(&table).is_none();
        table
    }

    /// Where each element lies in the arena, unless some do not or there are too many.
    fn places(&self, it: &Described) -> Option<Vec<usize>> {
        if it.shape.contains(&0) {
            return Some(Vec::new());
        }
        let (size, mut places) = (it.dtype.bytes(), vec![it.address - self.base()]);
        for (&len, &stride) in it.shape.iter().zip(&it.strides) {
            let reach = (len - 1).checked_mul(stride)?.checked_mul(size)?;
            (reach < ARENA_BYTES && places.len().checked_mul(len)? <= ARENA_BYTES).then_some(())?;
            let along_axis = |&place: &usize| (0..len).map(move |i| place + i * stride * size);
            places = places.iter().flat_map(along_axis).collect();
        }
        (places[places.len() - 1] + size <= ARENA_BYTES).then_some(places)
    }

    /// Whether a call may be planned, which reads its tables.
    pub fn can_plan(&self) -> bool {
        !self.has_stray_table
    }

    /// Lends `run` a workspace for a call that was accepted, if all of it lies in the arena. No
    /// output may then share a byte with another operand, and no other byte may change. The next
    /// call has operands of its own.
    pub fn verify(&mut self, workspace_bytes: usize, run: impl FnOnce(usize)) {
        self.attempt(workspace_bytes, |workspace| {
            run(workspace);
            true
        });
    }

    /// The same for a call that may yet be refused, where `run` returns whether it was accepted.
    pub fn attempt(&mut self, workspace_bytes: usize, run: impl FnOnce(usize) -> bool) {
        let operands = std::mem::take(&mut self.operands);
        let (mut readers, mut writers) = (vec![false; ARENA_BYTES], vec![false; ARENA_BYTES]);
        let (mut overlaps, mut outputs) = (false, Vec::new());
        for (it, is_output) in &operands {
            let Some(places) = self.places(it) else { return };
            for byte in places.into_iter().flat_map(|place| place..place + it.dtype.bytes()) {
                overlaps |= writers[byte] || (*is_output && readers[byte]);
                *if *is_output { &mut writers[byte] } else { &mut readers[byte] } = true;
                outputs.extend(is_output.then_some(byte));
            }
        }
        if workspace_bytes > 1 << 24 {
            return;
        }
        let (mut expected, mut workspace) = (self.bytes().to_vec(), vec![0xffu8; workspace_bytes]);
        let is_accepted = run(workspace.as_mut_ptr().expose_provenance());
        assert!(!(overlaps && is_accepted), "an output overlaps, among {operands:?}");
        let after = self.bytes();
        outputs.into_iter().for_each(|byte| expected[byte] = after[byte]);
        let stray = || (0..ARENA_BYTES).find(|&byte| expected[byte] != after[byte]);
        assert!(expected == after, "byte {:?} was written, among {operands:?}", stray());
    }
}
