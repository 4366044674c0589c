//! MFMA's register layouts against AMD's account of them.
//!
//! The source is section 7.1.4, "General input and output layout", of the "AMD Instinct MI300
//! Instruction Set Architecture". The formulas here keep its names, for one block (B = 1).

use half::{bf16, f16};

use crate::support::*;

/// The registers of each of A, B and C, which the test kernel loads and stores as they are.
const REGISTERS: usize = 16;

/// A position in consecutive registers.
#[derive(Debug, PartialEq)]
struct Position {
    item: usize,
    lane: usize,
}

/// 7.1.4.1: `A[i,k]` is in item `k % K_L` of lane `i + M * (k / K_L)`, and so is `B[k,i]`.
fn input_position(m: usize, mma_k: usize, i: usize, k: usize) -> Position {
    let k_l = mma_k / (64 / m);
    Position { item: k % k_l, lane: i + m * (k / k_l) }
}

/// 7.1.4.2: `D[i,j]` is in item `i % H + H * (i / (H * M_I))` of lane `j + N * ((i / H) % M_I)`.
fn output_position(n: usize, i: usize, j: usize) -> Position {
    let (h, m_i) = (4, 64 / n);
    Position { item: i % h + h * (i / (h * m_i)), lane: j + n * (i / h % m_i) }
}

/// The E4M3 code of a whole number of at most 16.
fn e4m3(value: f32, bias: u32) -> u32 {
    let bits = value.to_bits();
    if value == 0.0 { 0 } else { bits >> 31 << 7 | ((bits >> 20 & 0x7ff) - ((127 - bias) << 3)) }
}

fn item_bits(format: &str) -> usize {
    match format {
        "f32" => 32,
        "f16" | "bf16" => 16,
        _ => 8,
    }
}

/// Items are packed little-endian.
fn put(registers: &mut [u32], position: Position, format: &str, value: f32) {
    let bits = match format {
        "f32" => value.to_bits(),
        "f16" => f16::from_f32(value).to_bits().into(),
        "bf16" => bf16::from_f32(value).to_bits().into(),
        "fnuz" => e4m3(value, 8),
        _ => e4m3(value, 7),
    };
    let first_bit = position.item * item_bits(format);
    registers[first_bit / 32 * 64 + position.lane] |= bits << (first_bit % 32);
}

/// Runs an instruction that reads A from v4, B from v20 and C from a0 on, and writes D from a16 on.
fn run(architecture: &str, instruction: &str, registers: &[u32]) -> Vec<u32> {
    let mut body = String::from("v_mov_b32 v2, v1;");
    for (file, first) in [("v", 4), ("v", 20), ("a", 0)] {
        for index in first..first + REGISTERS {
            body += &format!("global_load_dword {file}{index}, v2, s[4:5]; v_add_u32 v2, 256, v2;");
        }
    }
    body += instruction;
    for index in 0..REGISTERS {
        body += &format!("; global_store_dword v1, a{}, s[4:5] offset:{}", 16 + index, 256 * index);
    }
    let kernel = Kernel::assemble(architecture, &body);
    let _device = use_device(architecture);
    kernel.run([1, 64], registers).unwrap()
}

/// The table of the 32 x 32 output in 7.1.3.2.
#[test]
fn the_output_formula_gives_the_worked_example() {
    let corners = [(0, 0, 0, 0), (0, 31, 0, 31), (0, 32, 4, 0), (3, 63, 7, 31), (4, 0, 8, 0)];
    for (item, lane, i, j) in corners.into_iter().chain([(15, 0, 27, 0), (15, 63, 31, 31)]) {
        assert_eq!(output_position(32, i, j), Position { item, lane });
    }
}

#[test]
fn every_shape_follows_the_formulas() {
    let shapes = [
        ("gfx90a", "f32", "f32", [(32, 2), (16, 4)]),
        ("gfx90a", "f16", "f16", [(32, 8), (16, 16)]),
        ("gfx90a", "bf16", "bf16_1k", [(32, 8), (16, 16)]),
        ("gfx942", "f32", "_f32", [(32, 2), (16, 4)]),
        ("gfx942", "f16", "_f16", [(32, 8), (16, 16)]),
        ("gfx942", "bf16", "_bf16", [(32, 8), (16, 16)]),
        ("gfx942", "fnuz", "_fp8_fp8", [(32, 16), (16, 32)]),
        ("gfx950", "ocp", "_fp8_fp8", [(32, 16), (16, 32)]),
        ("gfx950", "ocp", "_f8f6f4", [(32, 64), (16, 128)]),
        ("gfx950", "f16", "_f16", [(32, 16), (16, 32)]),
        ("gfx950", "bf16", "_bf16", [(32, 16), (16, 32)]),
    ];
    for (architecture, format, suffix, sizes) in shapes {
        for (m, mma_k) in sizes {
            check_shape(
                architecture,
                &format!("v_mfma_f32_{m}x{m}x{mma_k}{suffix}"),
                format,
                m,
                mma_k,
            );
        }
    }
}

fn check_shape(architecture: &str, opcode: &str, format: &str, m: usize, mma_k: usize) {
    let mut random = fastrand::Rng::with_seed(1);
    let values = if item_bits(format) == 8 { -16..=16 } else { i8::MIN..=i8::MAX };
    let mut matrix = |columns| -> Vec<Vec<f32>> {
        (0..m)
            .map(|_| (0..columns).map(|_| f32::from(random.i8(values.clone()))).collect())
            .collect()
    };
    let (a, b_transposed, c) = (matrix(mma_k), matrix(mma_k), matrix(m));
    let mut registers = [[0; REGISTERS * 64]; 3];
    for i in 0..m {
        for k in 0..mma_k {
            put(&mut registers[0], input_position(m, mma_k, i, k), format, a[i][k]);
            put(&mut registers[1], input_position(m, mma_k, i, k), format, b_transposed[i][k]);
        }
        (0..m).for_each(|j| put(&mut registers[2], output_position(m, i, j), "f32", c[i][j]));
    }

    let (inputs, outputs) = (m * mma_k * item_bits(format) / (32 * 64), m * m / 64);
    let operands = [("a", 16, outputs), ("v", 4, inputs), ("v", 20, inputs), ("a", 0, outputs)];
    let operands =
        operands.map(|(file, first, count)| format!("{file}[{first}:{}]", first + count - 1));
    let d =
        run(architecture, &format!("{opcode} {}", operands.join(", ")), registers.as_flattened());
    for (i, j) in (0..m * m).map(|index| (index / m, index % m)) {
        let product: f32 = a[i].iter().zip(&b_transposed[j]).map(|(a, b)| a * b).sum();
        let Position { item, lane } = output_position(m, i, j);
        assert_eq!(f32::from_bits(d[item * 64 + lane]), product + c[i][j], "{opcode}: D[{i},{j}]");
    }
}

/// The limits are those of the table in ck_tile's `float8.hpp`.
#[test]
fn the_architecture_decides_what_an_fp8_code_means() {
    let power = |exponent| 2_f32.powi(exponent);
    // Each code, with its value on gfx942 and on gfx950.
    let codes = [
        (0x01, [power(-10), power(-9)]),
        (0x87, [-7.0 * power(-10), -7.0 * power(-9)]),
        (0x08, [power(-7), power(-6)]),
        (0x7e, [224.0, 448.0]),
        (0x7f, [240.0, f32::NAN]),
        (0xff, [-240.0, f32::NAN]),
        (0x80, [f32::NAN, 0.0]),
    ];
    for (index, (architecture, format)) in
        [("gfx942", "fnuz"), ("gfx950", "ocp")].iter().enumerate()
    {
        let mut registers = [[0; REGISTERS * 64]; 3];
        put(&mut registers[0], input_position(32, 16, 0, 0), format, 1.0);
        // B[0,j] is the first item of lane j, and so is D[0,j].
        registers[1].iter_mut().zip(codes).for_each(|(lane, (code, _))| *lane = code);
        let instruction = "v_mfma_f32_32x32x16_fp8_fp8 a[16:31], v[4:5], v[20:21], 0";
        let d = run(architecture, instruction, registers.as_flattened());
        for ((code, values), bits) in codes.into_iter().zip(d) {
            let (found, expected) = (f32::from_bits(bits), values[index]);
            let agrees = found == expected || found.is_nan() && expected.is_nan();
            assert!(agrees, "{architecture} reads {code:#x} as {found}");
        }
    }
}

/// The CDNA4 ISA, 11.4: two `ds_read_b64_tr_b16` load a column-major A. The first loads k = 0..3
/// and 8..11, the second 4..7 and 12..15, and each lane reads four consecutive values of M.
///
/// That fixes what each lane must receive. Which lane reads which address is not stated there, and
/// is assumed: consecutive lanes read consecutive runs of M.
#[test]
fn two_transposing_reads_load_a_column_major_operand() {
    let body = "v_lshlrev_b32 v3, 4, v0
                global_load_dwordx4 v[4:7], v3, s[4:5]; ds_write_b128 v3, v[4:7]
                global_load_dword v2, v1, s[4:5] offset:1024
                ds_read_b64_tr_b16 v[4:5], v2; ds_read_b64_tr_b16 v[6:7], v2 offset:256
                global_store_dwordx4 v3, v[4:7], s[4:5]";
    // A[i,k] is 32 k + i, which is also its place in LDS.
    let a = (0..256).map(|word| (2 * word) | (2 * word + 1) << 16);
    let addresses = (0..64).map(|lane| {
        let (i, k) = (lane / 16 % 2 * 16 + lane % 4 * 4, lane / 32 * 8 + lane / 4 % 4);
        2 * (32 * k + i)
    });
    let kernel = Kernel::assemble("gfx950", body);
    let _device = use_device("gfx950");
    let loaded = kernel.run([1, 64], &a.chain(addresses).collect::<Vec<_>>()).unwrap();
    for element in 0..32 * 16 {
        let Position { item, lane } = input_position(32, 16, element % 32, element / 32);
        assert_eq!(loaded[4 * lane + item / 2] >> (item % 2 * 16) & 0xffff, element as u32);
    }
}
