//! The instruction sets of x86-64.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::isa::{COLS, Isa};
use super::{Multiply, Tile, loops};
use crate::ir::DType;

/// Those that this CPU has for the type, with the fastest first.
pub(super) fn available(dtype: DType) -> Vec<Multiply> {
    let has_avx2 = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c");
    let has_avx512 = has_avx2
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl");
    let has_pairs = has_avx512 && is_x86_feature_detected!("avx512bf16");
    // VDPBF16PS has twice the rate of FMA on AMD's cores, and at best the same on Intel's, which never
    // have SSE4a.
    let is_amd = is_x86_feature_detected!("sse4a");
    let all: [(_, _, Multiply); 6] = [
        (DType::Bf16, has_pairs && is_amd, with_avx512_bf16),
        (DType::Bf16, has_avx512, with_avx512::<false>),
        (DType::Bf16, has_pairs && !is_amd, with_avx512_bf16),
        (DType::Bf16, has_avx2, with_avx2::<false>),
        (DType::F16, has_avx512, with_avx512::<true>),
        (DType::F16, has_avx2, with_avx2::<true>),
    ];
    all.into_iter().filter(|it| it.0 == dtype && it.1).map(|it| it.2).collect()
}

// Each value of an instruction set is made here, where the CPU is known to have it. That is what makes
// the intrinsics below sound.

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
fn with_avx512_bf16(tile: Tile) -> usize {
    loops::multiply(Avx512Bf16(Avx512), tile)
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
fn with_avx512<const IS_F16: bool>(tile: Tile) -> usize {
    loops::multiply(Avx512::<IS_F16>, tile)
}

#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<const IS_F16: bool>(tile: Tile) -> usize {
    loops::multiply(Avx2::<IS_F16>, tile)
}

#[derive(Clone, Copy)]
struct Avx2<const IS_F16: bool>;

impl<const IS_F16: bool> Isa for Avx2<IS_F16> {
    type Vector = __m256;
    const DEPTH: usize = 1;
    const ROWS: usize = 3;

    #[inline(always)]
    unsafe fn load_along_k(self, from: *const u16) -> __m256 {
        // SAFETY: the caller's promise, and the CPU has these.
        unsafe {
            let bits = _mm_loadu_si128(from.cast());
            match IS_F16 {
                true => _mm256_cvtph_ps(bits),
                false => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(bits))),
            }
        }
    }

    #[inline(always)]
    fn splat(self, word: u32) -> __m256 {
        // SAFETY: the CPU has it.
        unsafe { _mm256_set1_ps(f32::from_bits(word)) }
    }

    #[inline(always)]
    fn multiply_add(self, a: __m256, b: __m256, sums: __m256) -> __m256 {
        // SAFETY: the CPU has it.
        unsafe { _mm256_fmadd_ps(a, b, sums) }
    }

    #[inline(always)]
    fn reduce(self, [a, b, c, d]: [__m256; COLS]) -> [f32; COLS] {
        // SAFETY: the CPU has these.
        unsafe { add_halves(_mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d))) }
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        // SAFETY: it reads nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
    }
}

#[inline]
#[target_feature(enable = "avx")]
fn add_halves(sums: __m256) -> [f32; COLS] {
    cast(_mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps::<1>(sums)))
}

#[derive(Clone, Copy)]
struct Avx512<const IS_F16: bool>;

impl<const IS_F16: bool> Isa for Avx512<IS_F16> {
    type Vector = __m512;
    const DEPTH: usize = 1;
    const ROWS: usize = 6;

    #[inline(always)]
    unsafe fn load_along_k(self, from: *const u16) -> __m512 {
        // SAFETY: the caller's promise, and the CPU has these.
        unsafe {
            let bits = _mm256_loadu_si256(from.cast());
            match IS_F16 {
                true => _mm512_cvtph_ps(bits),
                false => _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bits))),
            }
        }
    }

    #[inline(always)]
    fn splat(self, word: u32) -> __m512 {
        // SAFETY: the CPU has it.
        unsafe { _mm512_set1_ps(f32::from_bits(word)) }
    }

    #[inline(always)]
    fn multiply_add(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        // SAFETY: the CPU has it.
        unsafe { _mm512_fmadd_ps(a, b, sums) }
    }

    /// It transposes as it adds, so that each 128 bits come to hold a part of all four sums.
    #[inline(always)]
    fn reduce(self, [a, b, c, d]: [__m512; COLS]) -> [f32; COLS] {
        // SAFETY: the CPU has these.
        unsafe {
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let all =
                _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let [low, high]: [__m256; 2] = cast(all);
            add_halves(_mm256_add_ps(low, high))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        Avx2::<IS_F16>.prefetch(address);
    }
}

/// VDPBF16PS, which takes subnormal operands as zeros and flushes subnormal sums.
#[derive(Clone, Copy)]
struct Avx512Bf16(Avx512<false>);

impl Isa for Avx512Bf16 {
    type Vector = __m512;
    const DEPTH: usize = 2;
    const ROWS: usize = 6;

    #[inline(always)]
    unsafe fn load_along_k(self, from: *const u16) -> __m512 {
        // SAFETY: the caller's promise, and the CPU has it.
        unsafe { _mm512_loadu_ps(from.cast()) }
    }

    #[inline(always)]
    unsafe fn load_across_k(self, [even, odd]: [*const u16; 2]) -> __m512 {
        #[rustfmt::skip]
        const INTERLEAVED: [u16; 32] = [
            0, 32, 1, 33, 2, 34, 3, 35, 4, 36, 5, 37, 6, 38, 7, 39,
            8, 40, 9, 41, 10, 42, 11, 43, 12, 44, 13, 45, 14, 46, 15, 47,
        ];
        // SAFETY: the caller's promise, and the CPU has these.
        unsafe {
            let even = _mm512_castsi256_si512(_mm256_loadu_si256(even.cast()));
            let odd = _mm512_castsi256_si512(_mm256_loadu_si256(odd.cast()));
            _mm512_castsi512_ps(_mm512_permutex2var_epi16(even, cast(INTERLEAVED), odd))
        }
    }

    #[inline(always)]
    fn splat(self, word: u32) -> __m512 {
        self.0.splat(word)
    }

    #[inline(always)]
    fn multiply_add(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        // SAFETY: the CPU has it, and both types are any 512 bits.
        unsafe {
            let [a, b] = std::mem::transmute::<[__m512; 2], [__m512bh; 2]>([a, b]);
            _mm512_dpbf16_ps(sums, a, b)
        }
    }

    #[inline(always)]
    fn reduce(self, sums: [__m512; COLS]) -> [f32; COLS] {
        self.0.reduce(sums)
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        self.0.prefetch(address);
    }
}
