//! Instructions and modifiers that a C++ expression cannot be relied on to produce.

use crate::support::*;

/// Instructions, and the value that they leave in v2 for each lane.
type Case = (&'static str, fn(u32) -> u32);

/// Before each case, v0 is the lane, v2 is this, and so is each word of memory.
const OLD: u32 = 0x8182_8384;

/// One kernel runs all the cases, and stores each result in a row of its own.
fn check_cases(cases: &[Case]) {
    let mut body = String::from("v_mov_b32 v10, v1;");
    for (code, _) in cases {
        body += &format!(
            "v_mov_b32 v2, {OLD}; {code}; s_mov_b64 exec, -1
             v_add_u32 v10, 256, v10; global_store_dword v10, v2, s[4:5];"
        );
    }
    let kernel = Kernel::assemble("gfx950", &body);
    let _device = use_device("gfx950");
    let rows = kernel.run([1, 64], &vec![OLD; 64 * (1 + cases.len())]).unwrap();
    for ((code, expected), row) in cases.iter().zip(rows.chunks(64).skip(1)) {
        assert_eq!(row, (0..64).map(expected).collect::<Vec<_>>(), "{code}");
    }
}

#[test]
fn values_cross_lanes() {
    check_cases(&[
        ("ds_bpermute_b32 v2, v1, v0 offset:8", |lane| (lane + 2) % 64),
        ("ds_permute_b32 v2, v1, v0 offset:8", |lane| (lane + 62) % 64),
        ("s_mov_b64 exec, 6; ds_bpermute_b32 v2, v1, v0 offset:4", |lane| match lane {
            1 => 2,
            2 => 0,
            _ => OLD,
        }),
        ("v_mov_b32 v2, v0 quad_perm:[3,2,0,0]", |lane| {
            lane & !3 | [3, 2, 0, 0][lane as usize % 4]
        }),
        ("v_mov_b32 v2, v0 row_shr:2", |lane| if lane % 16 < 2 { OLD } else { lane - 2 }),
        ("v_add_u32 v2, v0, v0 wave_shl:1 bound_ctrl:1", |lane| lane + (lane + 1) % 64),
        ("v_mov_b32 v2, v0 row_bcast:15 row_mask:0xa", |lane| {
            [OLD, 15, OLD, 47][lane as usize / 16]
        }),
        (
            "v_mov_b32 v2, v0 row_mirror bank_mask:1",
            |lane| if lane % 16 < 4 { lane ^ 15 } else { OLD },
        ),
        (
            "v_readlane_b32 s8, v1, 9; v_writelane_b32 v2, s8, 40",
            |lane| if lane == 40 { 36 } else { OLD },
        ),
        (
            "s_mov_b64 exec, 48; v_readfirstlane_b32 s8, v0; s_mov_b64 exec, -1; v_mov_b32 v2, s8",
            |_| 4,
        ),
        ("v_mbcnt_lo_u32_b32 v2, -1, 0; v_mbcnt_hi_u32_b32 v2, -1, v2", |lane| lane),
        ("v_cmpx_lt_u32 vcc, 37, v0; v_mov_b32 v2, 0", |lane| if lane > 37 { 0 } else { OLD }),
        (
            "s_mov_b64 exec, 5; v_cmp_eq_u32 vcc, v0, v0; s_mov_b64 exec, -1; v_mov_b32 v2, vcc_lo",
            |_| 5,
        ),
    ]);
}

#[test]
fn parts_of_registers_are_selected() {
    check_cases(&[
        ("v_mov_b32 v2, sext(v2) src0_sel:BYTE_1", |_| 0xffff_ff83),
        ("v_mov_b32 v2, v0 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE", |lane| {
            0x8100_8384 | lane << 16
        }),
        ("v_mov_b32 v2, v0 dst_sel:WORD_1 dst_unused:UNUSED_PAD", |lane| lane << 16),
        ("v_mul_f32 v2, 2.0, 4.0 clamp", |_| 1_f32.to_bits()),
        ("v_add_u16 v2, -1, v2", |_| 0x8383),
        ("v_mad_u16 v2, v2, 1, v0 op_sel:[1,0,0,1]", |lane| (0x8182 + lane) << 16 | 0x8384),
        ("v_fma_mixhi_f16 v2, 1.0, 2.0, 0", |_| 0x4000_8384),
        ("v_pack_b32_f16 v2, 1.0, -v2 op_sel:[0,1,0]", |_| 0x0182_3c00),
        ("v_pk_mov_b32 v[2:3], v[0:1], v[0:1] op_sel:[1,0]", |lane| 4 * lane),
        ("v_pk_mov_b32 v[4:5], v[0:1], v[0:1] op_sel:[1,0]; v_mov_b32 v2, v5", |lane| lane),
        ("v_mov_b32 v3, 0x0d0c0804; v_perm_b32 v2, v0, v2, v3", |lane| 0xff00_ff00 | lane),
        ("v_mov_b64 v[4:5], 1.0; v_mov_b32 v2, v5", |_| 0x3ff0_0000),
    ]);
}

/// From its lowest byte up, `OLD` is the OCP codes of -4, -3, -2 and -1 times 2^-9. As E2M1, its
/// nibbles are 2, -0, 1.5, -0, 1, -0, 0.5 and -0.
#[test]
fn narrow_formats_are_converted() {
    check_cases(&[
        ("v_cvt_pk_f32_fp8 v[2:3], v2", |_| (-4.0 / 512_f32).to_bits()),
        ("v_cvt_pk_f32_fp8_sdwa v[4:5], v2 src0_sel:WORD_1; v_mov_b32 v2, v5", |_| {
            (-1.0 / 512_f32).to_bits()
        }),
        ("v_mov_b32 v2, 0x7e; v_cvt_pk_f32_fp8 v[2:3], v2", |_| 448_f32.to_bits()),
        ("v_cvt_scalef32_pk_bf16_fp4 v2, v2, 1.0", |_| 0x8000_4000),
        ("v_cvt_scalef32_pk_bf16_fp4 v2, v2, 4.0 op_sel:[1,0,0]", |_| 0x8000_40c0),
        ("v_cvt_scalef32_pk_f16_fp4 v2, v2, 0.5 op_sel:[0,1,0]", |_| 0x8000_3800),
        ("v_mov_b32 v3, -3.0; v_cvt_scalef32_pk_f32_fp4 v[2:3], v2, v3 op_sel:[1,1,0]", |_| {
            1_f32.to_bits()
        }),
        ("v_cvt_scalef32_pk_f32_fp4 v[4:5], v0, 2.0; v_mov_b32 v2, v5", |lane| {
            (lane as f32 / 16.0).floor().to_bits()
        }),
    ]);
}

#[test]
fn memory_instructions_place_their_bytes() {
    check_cases(&[
        ("global_load_sbyte v2, v1, s[4:5] offset:1", |_| 0xffff_ff83),
        ("global_load_ushort v2, v1, s[4:5] offset:2", |_| 0x8182),
        ("global_load_sbyte_d16_hi v2, v1, s[4:5]", |_| 0xff84_0000),
        ("v_mov_b64 v[4:5], s[4:5]; flat_load_ubyte v2, v[4:5] offset:3", |_| 0x81),
        ("s_mov_b32 s8, 12; s_load_dword s9, s[4:5], s8 offset:-12; v_mov_b32 v2, s9", |_| OLD),
        ("ds_write_b32 v1, v0; ds_write_b16_d16_hi v1, v2 offset:2; ds_read_b32 v2, v1", |lane| {
            0x8182_0000 | lane
        }),
        (
            "ds_write2st64_b32 v1, v0, v1 offset0:1 offset1:2; ds_read2_b32 v[2:3], v1 offset0:128",
            |lane| 4 * lane,
        ),
        ("ds_write_b32 v1, v0; ds_add_u32 v1, v1; ds_add_rtn_u32 v2, v1, v0", |lane| 5 * lane),
        ("global_atomic_xor v2, v1, v0, s[4:5] sc0", |_| OLD),
        ("global_load_dword v2, v1, s[4:5]", |lane| OLD ^ lane),
    ]);
}

#[test]
fn a_long_branch_goes_through_the_program_counter() {
    check_cases(&[(
        "s_getpc_b64 s[8:9]; s_add_u32 s8, s8, 16; s_addc_u32 s9, s9, 0; s_setpc_b64 s[8:9]
         v_mov_b32 v2, 0; v_not_b32 v2, v2",
        |_| !OLD,
    )]);
}
