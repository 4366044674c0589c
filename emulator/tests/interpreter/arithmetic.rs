//! C++ expressions, compiled for each GPU and interpreted, against the same arithmetic in Rust.
//!
//! The compiler chooses the instructions, so this tests the interpreter against LLVM's idea of them.

use half::{bf16, f16};

use crate::support::*;

/// An expression of the `u64`s `a`, `b` and `c`, in C++ and in Rust.
type Case = (&'static str, fn(u64, u64, u64) -> u64);

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("a + b - c", |a, b, c| a.wrapping_add(b).wrapping_sub(c)),
    ("a * b + c", |a, b, c| a.wrapping_mul(b).wrapping_add(c)),
    ("(a << 3) + b - 100000", |a, b, _| (a << 3).wrapping_add(b).wrapping_sub(100_000)),
    ("b ? a / b : 0", |a, b, _| a.checked_div(b).unwrap_or(0)),
    ("b ? a % b : 0", |a, b, _| a.checked_rem(b).unwrap_or(0)),
    ("i64(a | 1) / i64(b | 1)", |a, b, _| ((a | 1) as i64 / (b | 1) as i64) as u64),
    ("u32(a) / u32(b | 1)", |a, b, _| (a as u32 / (b | 1) as u32).into()),
    ("i32(a | 1) % i32(b | 1)", |a, b, _| ((a | 1) as i32 % (b | 1) as i32) as u64),
    ("i16(a | 1) / i16(b | 1)", |a, b, _| ((a | 1) as i16 / (b | 1) as i16) as u64),
    ("i64(a) / 7 + i32(b) / 1000", |a, b, _| (a as i64 / 7 + i64::from(b as i32 / 1000)) as u64),
    ("i64(i32(a)) * i32(b) + c", |a, b, c| c.wrapping_add_signed(i64::from(a as i32) * i64::from(b as i32))),
    ("u32(i16(a) * i8(b)) + u32(c)", |a, b, c| (c as u32).wrapping_add_signed(i32::from(a as i16) * i32::from(b as i8)).into()),
    ("(a & 0xffffff) * (b & 0xffffff)", |a, b, _| (a & 0xff_ffff) * (b & 0xff_ffff)),
    ("a << (b & 63) ^ c >> (a & 63)", |a, b, c| a << (b & 63) ^ c >> (a & 63)),
    ("i64(a) >> (b & 63)", |a, b, _| (a as i64 >> (b & 63)) as u64),
    ("i32(a) >> (b & 31)", |a, b, _| (a as i32 >> (b & 31)) as u64),
    ("u32(a) >> 5 & 0x7ff", |a, _, _| a >> 5 & 0x7ff),
    ("i32(u32(a) << 9) >> 20", |a, _, _| ((a as i32) << 9 >> 20) as u64),
    ("i64(a << 27) >> 27", |a, _, _| ((a as i64) << 27 >> 27) as u64),
    ("(a & b | ~a & c) ^ (b | ~c)", |a, b, c| (a & b | !a & c) ^ (b | !c)),
    ("u32((a ^ b) & ~c | 0x40)", |a, b, c| (((a ^ b) & !c | 0x40) as u32).into()),
    ("a & 0xfffffff0", |a, _, _| a & 0xffff_fff0),
    ("a < b ? 0x80000000ul : -0x80000000l", |a, b, _| if a < b { 1 << 31 } else { u64::MAX << 31 }),
    ("(i64(a) < -100) + 2 * (a > 0x90000000)", |a, _, _| u64::from((a as i64) < -100) + 2 * u64::from(a > 0x9000_0000)),
    ("i32(a) > -300 ? b : c", |a, b, c| if a as i32 > -300 { b } else { c }),
    ("u32(a) < 40000 ? b : c", |a, b, c| if (a as u32) < 40_000 { b } else { c }),
    ("i16(a) <= i16(b >> 16)", |a, b, _| (a as i16 <= (b >> 16) as i16).into()),
    ("u8(a >> 8) == u8(b)", |a, b, _| ((a >> 8) as u8 == b as u8).into()),
    ("i32(a) < -5 ? -5 : i32(a) > 60 ? 60 : i32(a)", |a, _, _| (a as i32).clamp(-5, 60) as u64),
    ("u32(a) > u32(b) ? u32(a - b) : 0", |a, b, _| (a as u32).saturating_sub(b as u32).into()),
    ("__builtin_elementwise_add_sat(i32(a), i32(b))", |a, b, _| (a as i32).saturating_add(b as i32) as u64),
    ("__builtin_elementwise_abs(i32(a | 1))", |a, _, _| ((a | 1) as i32).unsigned_abs().into()),
    ("__builtin_popcountl(a)", |a, _, _| a.count_ones().into()),
    ("a ? __builtin_clzl(a) : 64", |a, _, _| a.leading_zeros().into()),
    ("a ? __builtin_ctzl(a) : 64", |a, _, _| a.trailing_zeros().into()),
    ("__builtin_bitreverse64(a)", |a, _, _| a.reverse_bits()),
    ("__builtin_bswap64(a)", |a, _, _| a.swap_bytes()),
    ("__builtin_rotateleft32(a, b)", |a, b, _| (a as u32).rotate_left(b as u32).into()),
    ("u32(a) >> 16 | u32(b) << 16", |a, b, _| (a as u32 >> 16 | (b as u32) << 16).into()),
    ("u16(u32(a) * u32(b) + u32(c))", |a, b, c| a.wrapping_mul(b).wrapping_add(c) & 0xffff),
    ("u32(i8(a >> 16) + u8(b >> 24))", |a, b, _| (i32::from((a >> 16) as i8) + i32::from((b >> 24) as u8)) as u32 as u64),
    ("raw(as<Pair<u16>>(a).yx - as<Pair<u16>>(b) + u16(3))", |a, b, _| {
        (a >> 16).wrapping_sub(b).wrapping_add(3) & 0xffff | (a.wrapping_sub(b >> 16).wrapping_add(3) & 0xffff) << 16
    }),
    ("real(-f(a) * __builtin_fabsf(f(b)) - 0.5f)", |a, b, _| real(-f(a) * f(b).abs() - 0.5)),
    ("real(__builtin_fmaf(f(a), f(b), f(c)))", |a, b, c| real(f(a).mul_add(f(b), f(c)))),
    ("real(__builtin_fmaf(f(a), 3.25f, f(c)))", |a, _, c| real(f(a).mul_add(3.25, f(c)))),
    ("real(f(a) / f(b))", |a, b, _| real(f(a) / f(b))),
    ("real(__builtin_sqrtf(f(a)))", |a, _, _| real(f(a).sqrt())),
    ("real(__builtin_rintf(f(a)) + __builtin_floorf(f(b)))", |a, b, _| real(f(a).round_ties_even() + f(b).floor())),
    ("!(f(a) >= f(b)) + 2 * (f(a) != f(c))", |a, b, c| u64::from(!f(a).ge(&f(b))) + 2 * u64::from(f(a) != f(c))),
    ("__builtin_isfpclass(f(a), 0x90)", |a, _, _| f(a).is_subnormal().into()),
    ("real(float(i64(a))) ^ real(float(u32(b)))", |a, b, _| real(a as i64 as f32) ^ real(b as u32 as f32)),
    ("__builtin_fabsf(f(a)) < 1e18f ? i64(f(a)) : 0", |a, _, _| if f(a).abs() < 1e18 { f(a) as i64 as u64 } else { 0 }),
    ("raw(double(i32(a)) * 100.0 + 0.5)", |a, _, _| (f64::from(a as i32) * 100.0 + 0.5).to_bits()),
    ("raw(double(i64(a)))", |a, _, _| (a as i64 as f64).to_bits()),
    ("real(f16(f(a)))", |a, _, _| real(f16::from_f32(f(a)).into())),
    ("real(bf16(f(a)))", |a, _, _| real(bf16::from_f32(f(a)).into())),
    ("real(h(a >> 16) * h(b) + f16(2))", |a, b, _| real((h(a >> 16) * h(b) + f16::from(2_u8)).into())),
    ("real(__builtin_fmaf(-h(a >> 16), f(b), h(c)))", |a, b, c| real((-h(a >> 16).to_f32()).mul_add(f(b), h(c).into()))),
    ("real(f16(__builtin_fmaf(h(a), f(b), f(c))))", |a, b, c| real(f16::from_f32(h(a).to_f32().mul_add(f(b), f(c))).into())),
    ("raw(Pair<f16>{f16(float(i32(a))), f16(float(i16(b)))})", |a, b, _| {
        u64::from(f16::from_f32(a as i32 as f32).to_bits()) | u64::from(f16::from_f32((b as i16).into()).to_bits()) << 16
    }),
    ("reals(as<Pair<float>>(a).yx * as<Pair<float>>(b) - 2.0f)", |a, b, _| real(f(a >> 32) * f(b) - 2.0) | real(f(a) * f(b >> 32) - 2.0) << 32),
    ("reals(__builtin_convertvector(as<Pair<f16>>(a) - as<Pair<f16>>(b).yx * f16(4), Pair<float>))", |a, b, _| {
        let half = |a, b| real((h(a) - h(b) * f16::from(4_u8)).into());
        half(a, b >> 16) | half(a >> 16, b) << 32
    }),
    ("({ u32 x = a; for (u32 i = 0; i < b % 8; ++i) x = x & 1 ? 3 * x + 1 : x / 2; x; })", |a, b, _| {
        (0..b % 8).fold(a as u32, |x, _| if x & 1 != 0 { x.wrapping_mul(3).wrapping_add(1) } else { x / 2 }).into()
    }),
];

const RECORDS: u32 = 2048;
const RECORD_LENGTH: usize = 3 + CASES.len();

fn f(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

fn h(bits: u64) -> f16 {
    f16::from_bits(bits as u16)
}

fn real(value: f32) -> u64 {
    if value.is_nan() { 1 } else { value.to_bits().into() }
}

/// Favours the values at which carries, signs and roundings change.
fn input(random: &mut fastrand::Rng) -> u64 {
    let edges =
        [0, 1, 0x7fff, 0x8000, 0x3f80_8000, 0x7f80_0000, 0x7fff_ffff, 0x8000_0000, u32::MAX];
    let mut word = || match random.u8(..4) {
        0 => edges[random.usize(..edges.len())],
        1 => (100.0 * (random.f32() - 0.5)).to_bits(),
        2 => (random.i32(..) >> random.u32(..32)) as u32,
        _ => random.u32(..),
    };
    u64::from(word()) << 32 | u64::from(word())
}

#[test]
fn compiled_expressions_agree_with_rust() {
    let cases: String =
        CASES.iter().map(|(code, _)| format!(" CASE(constraint, {code})")).collect();
    let source = format!(
        "#define RECORD_LENGTH {RECORD_LENGTH}\n#define CASES(constraint){cases}\n{}",
        include_str!("arithmetic.cuh")
    );
    let options = ["--cuda-device-only", "--gpu-bundle-output", "-ffp-contract=off"];
    let bundle = compile_hip(&source, &options).leak();

    let mut random = fastrand::Rng::with_seed(1);
    let inputs = (0..RECORDS as usize * RECORD_LENGTH).map(|_| input(&mut random));
    let words: Vec<_> = inputs.flat_map(|value| [value as u32, (value >> 32) as u32]).collect();
    for architecture in ARCHITECTURES {
        let _device = use_device(architecture);
        for (name, shape) in [("per_lane", [RECORDS / 64, 64]), ("per_wave", [RECORDS, 1])] {
            let results = Kernel::register(bundle, name).run(shape, &words).unwrap();
            let join = |&[low, high]: &[u32; 2]| u64::from(high) << 32 | u64::from(low);
            let results: Vec<_> = results.as_chunks().0.iter().map(join).collect();
            for &[a, b, c, ref found @ ..] in results.as_chunks::<RECORD_LENGTH>().0 {
                for ((code, expected), &found) in CASES.iter().zip(found) {
                    let inputs = [a, b, c];
                    assert_eq!(
                        found,
                        expected(a, b, c),
                        "{architecture} {name}: {code}, {inputs:x?}"
                    );
                }
            }
        }
    }
}
