//! What the microkernels need of an instruction set.

/// The most 16-bit elements that one vector is made from.
const MOST_ELEMENTS: usize = 32;

/// The vectors across a microkernel's accumulators.
pub(super) const COLS: usize = 4;

/// An instruction set, for one 16-bit type. A value of it proves that the CPU has those instructions.
///
/// A vector has `LANES` words of 32 bits. An accumulator's are f32. An operand's each stand for `DEPTH`
/// neighbours along K: a pair of bf16 as they are, or one element that has been upcast.
pub(super) trait Isa: Copy {
    type Vector: bytemuck::Pod;
    const LANES: usize = size_of::<Self::Vector>() / size_of::<u32>();
    const DEPTH: usize;
    /// The rows of accumulators that fit in the registers, beside the operands.
    const ROWS: usize;

    /// The words of `LANES * DEPTH` neighbours along K.
    ///
    /// # Safety
    /// So many are readable.
    unsafe fn load_along_k(self, from: *const u16) -> Self::Vector;

    /// The words of `LANES` neighbours along M or N, from each of the first `DEPTH` lines.
    ///
    /// # Safety
    /// So many are readable.
    #[inline(always)]
    unsafe fn load_across_k(self, lines: [*const u16; 2]) -> Self::Vector {
        // SAFETY: the caller's promise. With a `DEPTH` of 1, the direction makes no difference.
        unsafe { self.load_along_k(lines[0]) }
    }

    fn splat(self, word: u32) -> Self::Vector;

    fn multiply_add(self, a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector;

    /// The sum of each one's lanes. All are added in the same order.
    fn reduce(self, sums: [Self::Vector; COLS]) -> [f32; COLS];

    /// Begins to bring that cache line to L2. Any address will do.
    fn prefetch(self, address: usize);

    /// The words of a line along K, from element `first` on. Zeros stand for what is past its end.
    #[inline(always)]
    fn along_k(self, line: &[u16], first: usize) -> Self::Vector {
        // SAFETY: either has enough elements.
        unsafe {
            match line.get(first..first + Self::LANES * Self::DEPTH) {
                Some(whole) => self.load_along_k(whole.as_ptr()),
                None => self.load_along_k(padded(line, first).as_ptr()),
            }
        }
    }

    /// The same for lines along M or N.
    #[inline(always)]
    fn across_k(self, [even, odd]: [&[u16]; 2], first: usize) -> Self::Vector {
        let end = first + Self::LANES;
        // SAFETY: either pair has enough elements.
        unsafe {
            if end <= even.len() && (Self::DEPTH == 1 || end <= odd.len()) {
                self.load_across_k([even.as_ptr().add(first), odd.as_ptr().wrapping_add(first)])
            } else {
                self.load_across_k([padded(even, first).as_ptr(), padded(odd, first).as_ptr()])
            }
        }
    }
}

#[inline(always)]
fn padded(line: &[u16], first: usize) -> [u16; MOST_ELEMENTS] {
    let (mut padded, rest) = ([0; MOST_ELEMENTS], line.get(first..).unwrap_or_default());
    let len = rest.len().min(MOST_ELEMENTS);
    padded[..len].copy_from_slice(&rest[..len]);
    padded
}
