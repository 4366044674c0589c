//! Vector integer arithmetic.

use super::Table;
use super::lanewise::{Half, Lane, Lanewise};

pub fn define(t: &mut Table) {
    bitwise(t);
    shifts_and_fields(t);
    sums(t);
    products(t);
    extremes(t);
    sixteen_bit(t);
}

fn bitwise(t: &mut Table) {
    for name in ["v_mov_b32", "v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32"] {
        t.vector(name, |a: u32| a);
    }
    t.vector("v_mov_b64", |a: u64| a);
    t.vector("v_cndmask_b32", |a: u32, b: u32, is_set: bool| if is_set { b } else { a });
    t.vector("v_not_b32", |a: u32| !a);
    t.vector("v_and_b32", |a: u32, b: u32| a & b);
    t.vector("v_or_b32", |a: u32, b: u32| a | b);
    t.vector("v_xor_b32", |a: u32, b: u32| a ^ b);
    t.vector("v_xnor_b32", |a: u32, b: u32| !(a ^ b));
    t.vector("v_or3_b32", |a: u32, b: u32, c: u32| a | b | c);
    t.vector("v_and_or_b32", |a: u32, b: u32, c: u32| a & b | c);
    t.vector("v_bfi_b32", choose);
    t.vector("v_bfrev_b32", u32::reverse_bits);
    t.vector("v_ffbh_u32", |a: u32| position(a.leading_zeros(), 32));
    t.vector("v_ffbl_b32", |a: u32| position(a.trailing_zeros(), 32));
    t.vector("v_ffbh_i32", sign_run);
    t.vector("v_bcnt_u32_b32", |a: u32, b: u32| a.count_ones().wrapping_add(b));
    for (name, half) in [("v_mbcnt_lo_u32_b32", 0), ("v_mbcnt_hi_u32_b32", 32)] {
        t.vector(name, move |mask: u32, base: u32, Lane(lane): Lane| {
            let lower_lanes = (((1_u64 << lane) - 1) >> half) as u32;
            (mask & lower_lanes).count_ones().wrapping_add(base)
        });
    }
    t.add("v_bitop3_b32", |syntax| truth_table(syntax.number("bitop3")?).decode(syntax));
    t.add("v_bitop3_b16", |syntax| {
        let table = truth_table(syntax.number("bitop3")?);
        let narrow = move |a: u16, b: u16, c: u16| Half(table(a.into(), b.into(), c.into()) as u16);
        narrow.decode(syntax)
    });
}

fn shifts_and_fields(t: &mut Table) {
    t.vector("v_lshlrev_b32", |by: u32, a: u32| a.wrapping_shl(by));
    t.vector("v_lshrrev_b32", |by: u32, a: u32| a.wrapping_shr(by));
    t.vector("v_ashrrev_i32", |by: u32, a: i32| a.wrapping_shr(by));
    t.vector("v_lshlrev_b64", |by: u32, a: u64| a.wrapping_shl(by));
    t.vector("v_lshrrev_b64", |by: u32, a: u64| a.wrapping_shr(by));
    t.vector("v_ashrrev_i64", |by: u32, a: i64| a.wrapping_shr(by));
    t.vector("v_lshl_or_b32", |a: u32, by: u32, c: u32| a.wrapping_shl(by) | c);
    t.vector("v_alignbit_b32", |a: u32, b: u32, by: u32| (join(a, b) >> (by & 31)) as u32);
    t.vector("v_alignbyte_b32", |a: u32, b: u32, by: u32| (join(a, b) >> (8 * (by & 3))) as u32);
    t.vector("v_bfm_b32", |width: u32, offset: u32| low_bits(width).wrapping_shl(offset));
    t.vector("v_bfe_u32", |a: u32, offset: u32, width: u32| {
        a.wrapping_shr(offset) & low_bits(width)
    });
    t.vector("v_bfe_i32", |a: i32, offset: u32, width: u32| {
        let unused = 32 - (width & 31);
        a.wrapping_shr(offset).checked_shl(unused).map_or(0, |top| top >> unused)
    });
    t.vector("v_perm_b32", |a: u32, b: u32, selectors: u32| {
        let byte = |index: u32| select_byte(a, b, selectors >> (8 * index) & 0xff) << (8 * index);
        byte(0) | byte(1) | byte(2) | byte(3)
    });
}

fn sums(t: &mut Table) {
    t.vector("v_add_u32", u32::wrapping_add);
    t.vector("v_sub_u32", u32::wrapping_sub);
    t.vector("v_subrev_u32", |a: u32, b: u32| b.wrapping_sub(a));
    t.vector("v_add_i32", i32::wrapping_add);
    t.vector("v_sub_i32", i32::wrapping_sub);
    t.vector("v_add_u32 clamp", u32::saturating_add);
    t.vector("v_sub_u32 clamp", u32::saturating_sub);
    t.vector("v_add_i32 clamp", i32::saturating_add);
    t.vector("v_sub_i32 clamp", i32::saturating_sub);
    t.vector("v_add_co_u32", u32::overflowing_add);
    t.vector("v_sub_co_u32", u32::overflowing_sub);
    t.vector("v_subrev_co_u32", |a: u32, b: u32| b.overflowing_sub(a));
    t.vector("v_addc_co_u32", add_with_carry);
    t.vector("v_subb_co_u32", subtract_with_borrow);
    t.vector("v_subbrev_co_u32", |a: u32, b: u32, borrow: bool| subtract_with_borrow(b, a, borrow));
    t.vector("v_add3_u32", |a: u32, b: u32, c: u32| a.wrapping_add(b).wrapping_add(c));
    t.vector("v_xad_u32", |a: u32, b: u32, c: u32| (a ^ b).wrapping_add(c));
    t.vector("v_sad_u32", |a: u32, b: u32, c: u32| a.abs_diff(b).wrapping_add(c));
    t.vector("v_add_lshl_u32", |a: u32, b: u32, by: u32| a.wrapping_add(b).wrapping_shl(by));
    t.vector("v_lshl_add_u32", |a: u32, by: u32, c: u32| a.wrapping_shl(by).wrapping_add(c));
    t.vector("v_lshl_add_u64", |a: u64, by: u32, c: u64| (a << (by & 7)).wrapping_add(c));
}

fn products(t: &mut Table) {
    let u24 = |a: u32, b: u32| u64::from(a & 0xff_ffff) * u64::from(b & 0xff_ffff);
    let i24 = |a: i32, b: i32| i64::from(a << 8 >> 8) * i64::from(b << 8 >> 8);
    t.vector("v_mul_lo_u32", u32::wrapping_mul);
    t.vector("v_mul_hi_u32", |a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32);
    t.vector("v_mul_hi_i32", |a: i32, b: i32| ((i64::from(a) * i64::from(b)) >> 32) as i32);
    t.vector("v_mul_u32_u24", move |a: u32, b: u32| u24(a, b) as u32);
    t.vector("v_mul_i32_i24", move |a: i32, b: i32| i24(a, b) as i32);
    t.vector("v_mul_hi_u32_u24", move |a: u32, b: u32| (u24(a, b) >> 32) as u32);
    t.vector("v_mul_hi_i32_i24", move |a: i32, b: i32| (i24(a, b) >> 32) as i32);
    t.vector("v_mad_u32_u24", move |a: u32, b: u32, c: u32| (u24(a, b) as u32).wrapping_add(c));
    t.vector("v_mad_i32_i24", move |a: i32, b: i32, c: i32| (i24(a, b) as i32).wrapping_add(c));
    t.vector("v_mad_u64_u32", |a: u32, b: u32, c: u64| {
        (u64::from(a) * u64::from(b)).overflowing_add(c)
    });
    t.vector("v_mad_i64_i32", |a: i32, b: i32, c: i64| {
        // The carry is bit 64 of the signed 65-bit sum.
        let (sum, overflowed) = (i64::from(a) * i64::from(b)).overflowing_add(c);
        (sum, (sum < 0) != overflowed)
    });
}

fn extremes(t: &mut Table) {
    t.vector("v_min_u32", u32::min);
    t.vector("v_max_u32", u32::max);
    t.vector("v_min_i32", i32::min);
    t.vector("v_max_i32", i32::max);
    t.vector("v_min3_u32", |a: u32, b: u32, c: u32| a.min(b).min(c));
    t.vector("v_max3_u32", |a: u32, b: u32, c: u32| a.max(b).max(c));
    t.vector("v_min3_i32", |a: i32, b: i32, c: i32| a.min(b).min(c));
    t.vector("v_max3_i32", |a: i32, b: i32, c: i32| a.max(b).max(c));
    t.vector("v_med3_u32", |a: u32, b: u32, c: u32| a.min(b).max(a.max(b).min(c)));
    t.vector("v_med3_i32", |a: i32, b: i32, c: i32| a.min(b).max(a.max(b).min(c)));
}

fn sixteen_bit(t: &mut Table) {
    let mad = |a: u16, b: u16, c: u16| a.wrapping_mul(b).wrapping_add(c);
    t.vector("v_add_u16", u16::wrapping_add);
    t.vector("v_sub_u16", u16::wrapping_sub);
    t.vector("v_subrev_u16", |a: u16, b: u16| b.wrapping_sub(a));
    t.vector("v_add_u16 clamp", u16::saturating_add);
    t.vector("v_sub_u16 clamp", u16::saturating_sub);
    t.vector("v_mul_lo_u16", u16::wrapping_mul);
    t.vector("v_mad_legacy_u16", mad);
    t.vector("v_mad_u16", move |a: u16, b: u16, c: u16| Half(mad(a, b, c)));
    t.vector("v_lshlrev_b16", |by: u16, a: u16| a.wrapping_shl(by.into()));
    t.vector("v_lshrrev_b16", |by: u16, a: u16| a.wrapping_shr(by.into()));
    t.vector("v_ashrrev_i16", |by: u16, a: i16| a.wrapping_shr(by.into()));
    t.vector("v_min_u16", u16::min);
    t.vector("v_max_u16", u16::max);
    t.vector("v_min_i16", i16::min);
    t.vector("v_max_i16", i16::max);
    t.vector("v_cvt_pk_u16_u32", |a: u32, b: u32| a.min(0xffff) | b.min(0xffff) << 16);
    t.vector("v_mad_u32_u16", |a: u16, b: u16, c: u32| {
        (u32::from(a) * u32::from(b)).wrapping_add(c)
    });
}

pub fn add_with_carry(a: u32, b: u32, carry: bool) -> (u32, bool) {
    let sum = u64::from(a) + u64::from(b) + u64::from(carry);
    (sum as u32, sum >> 32 != 0)
}

pub fn subtract_with_borrow(a: u32, b: u32, borrow: bool) -> (u32, bool) {
    let difference = i64::from(a) - i64::from(b) - i64::from(borrow);
    (difference as u32, difference < 0)
}

/// The result of a search for a bit, which is -1 if it passed over all `bits`.
pub fn position(skipped: u32, bits: u32) -> u32 {
    if skipped == bits { u32::MAX } else { skipped }
}

/// The position from the top of the first bit that differs from the sign.
pub fn sign_run(a: i32) -> u32 {
    position((a ^ a >> 31).leading_zeros(), 32)
}

fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn low_bits(width: u32) -> u32 {
    (1 << (width & 31)) - 1
}

fn choose(mask: u32, where_set: u32, where_clear: u32) -> u32 {
    mask & where_set | !mask & where_clear
}

/// The bitwise function whose value for bits `a`, `b` and `c` is bit `4a + 2b + c` of `table`.
fn truth_table(table: i64) -> impl Fn(u32, u32, u32) -> u32 + Copy {
    let rows: [u32; 8] = std::array::from_fn(|row| (table as u32 >> row & 1).wrapping_neg());
    move |a, b, c| {
        let by_c = |row: usize| choose(c, rows[row + 1], rows[row]);
        choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)))
    }
}

/// One byte of `v_perm_b32`: a byte of the pair, the sign of one of its halves, or a constant.
#[inline(always)]
fn select_byte(high: u32, low: u32, selector: u32) -> u32 {
    let byte = if selector & 4 == 0 { low } else { high } >> (8 * (selector & 3));
    let sign = if selector & 2 == 0 { low } else { high } >> (15 + 16 * (selector & 1));
    let constant = if selector == 12 { 0 } else { 0xff };
    let other = if selector < 12 { (sign & 1).wrapping_neg() } else { constant };
    (if selector < 8 { byte } else { other }) & 0xff
}
