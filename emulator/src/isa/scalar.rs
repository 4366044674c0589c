//! Scalar arithmetic.

use std::ops::{BitAnd, BitOr, BitXor, Not};

use super::Table;
use super::integer::{add_with_carry, position, sign_run, subtract_with_borrow};
use super::value::{Old, Value};

pub fn define(t: &mut Table) {
    bitwise::<u32>(t);
    bitwise::<u64>(t);
    arithmetic(t);
    shifts_and_fields(t);
}

/// A result that sets SCC unless it is zero.
fn tested<T: Value>(value: T) -> (T, bool) {
    (value, value.to_raw() != 0)
}

fn bitwise<T>(t: &mut Table)
where
    T: Value + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T> + Not<Output = T>,
{
    let name = |stem| format!("s_{stem}_b{}", T::BITS);
    let bit = |index: u32| T::from_raw(1 << (index % T::BITS));
    t.scalar(&name("mov"), |a: T| a);
    t.scalar(&name("cmov"), |a: T, Old(old): Old<T>, scc: bool| if scc { a } else { old });
    t.scalar(&name("cselect"), |a: T, b: T, scc: bool| if scc { a } else { b });
    t.scalar(&name("not"), |a: T| tested(!a));
    t.scalar(&name("and"), |a: T, b: T| tested(a & b));
    t.scalar(&name("or"), |a: T, b: T| tested(a | b));
    t.scalar(&name("xor"), |a: T, b: T| tested(a ^ b));
    t.scalar(&name("andn2"), |a: T, b: T| tested(a & !b));
    t.scalar(&name("orn2"), |a: T, b: T| tested(a | !b));
    t.scalar(&name("nand"), |a: T, b: T| tested(!(a & b)));
    t.scalar(&name("nor"), |a: T, b: T| tested(!(a | b)));
    t.scalar(&name("xnor"), |a: T, b: T| tested(!(a ^ b)));
    t.scalar(&name("bitset0"), move |index: u32, Old(old): Old<T>| old & !bit(index));
    t.scalar(&name("bitset1"), move |index: u32, Old(old): Old<T>| old | bit(index));
    t.scalar(&name("bitcmp0"), move |a: T, index: u32| (a & bit(index)).to_raw() == 0);
    t.scalar(&name("bitcmp1"), move |a: T, index: u32| (a & bit(index)).to_raw() != 0);
    t.scalar(&name("bcnt0_i32"), |a: T| tested((!a).to_raw().count_ones()));
    t.scalar(&name("bcnt1_i32"), |a: T| tested(a.to_raw().count_ones()));
    t.scalar(&name("ff0_i32"), |a: T| position((!a).to_raw().trailing_zeros(), 64));
    t.scalar(&name("ff1_i32"), |a: T| position(a.to_raw().trailing_zeros(), 64));
    t.scalar(&name("brev"), |a: T| T::from_raw(a.to_raw().reverse_bits() >> (64 - T::BITS)));
    t.scalar(&name("bfm"), |width: u32, offset: u32| {
        T::from_raw(((1 << (width % T::BITS)) - 1) << (offset % T::BITS))
    });
}

fn arithmetic(t: &mut Table) {
    t.scalar("s_movk_i32", |a: i16| i32::from(a));
    t.scalar("s_addk_i32", |a: i16, Old(old): Old<i32>| old.overflowing_add(a.into()));
    t.scalar("s_mulk_i32", |a: i16, Old(old): Old<i32>| old.wrapping_mul(a.into()));
    t.scalar("s_add_u32", u32::overflowing_add);
    t.scalar("s_add_i32", i32::overflowing_add);
    t.scalar("s_sub_u32", u32::overflowing_sub);
    t.scalar("s_sub_i32", i32::overflowing_sub);
    t.scalar("s_addc_u32", add_with_carry);
    t.scalar("s_subb_u32", subtract_with_borrow);
    t.scalar("s_mul_i32", i32::wrapping_mul);
    t.scalar("s_mul_hi_u32", |a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32);
    t.scalar("s_mul_hi_i32", |a: i32, b: i32| ((i64::from(a) * i64::from(b)) >> 32) as i32);
    t.scalar("s_min_i32", |a: i32, b: i32| (a.min(b), a < b));
    t.scalar("s_min_u32", |a: u32, b: u32| (a.min(b), a < b));
    t.scalar("s_max_i32", |a: i32, b: i32| (a.max(b), a > b));
    t.scalar("s_max_u32", |a: u32, b: u32| (a.max(b), a > b));
    t.scalar("s_abs_i32", |a: i32| tested(a.wrapping_abs()));
    t.scalar("s_absdiff_i32", |a: i32, b: i32| tested(a.wrapping_sub(b).wrapping_abs()));
    for shift in 1..=4 {
        t.scalar(&format!("s_lshl{shift}_add_u32"), move |a: u32, b: u32| {
            let sum = (u64::from(a) << shift) + u64::from(b);
            (sum as u32, sum >> 32 != 0)
        });
    }
}

fn shifts_and_fields(t: &mut Table) {
    t.scalar("s_lshl_b32", |a: u32, by: u32| tested(a.wrapping_shl(by)));
    t.scalar("s_lshl_b64", |a: u64, by: u32| tested(a.wrapping_shl(by)));
    t.scalar("s_lshr_b32", |a: u32, by: u32| tested(a.wrapping_shr(by)));
    t.scalar("s_lshr_b64", |a: u64, by: u32| tested(a.wrapping_shr(by)));
    t.scalar("s_ashr_i32", |a: i32, by: u32| tested(a.wrapping_shr(by)));
    t.scalar("s_ashr_i64", |a: i64, by: u32| tested(a.wrapping_shr(by)));
    t.scalar("s_bfe_u32", |a: u32, field: u32| tested(extract(a, field, false)));
    t.scalar("s_bfe_i32", |a: i32, field: u32| tested(extract(a, field, true)));
    t.scalar("s_bfe_u64", |a: u64, field: u32| tested(extract(a, field, false)));
    t.scalar("s_bfe_i64", |a: i64, field: u32| tested(extract(a, field, true)));
    t.scalar("s_sext_i32_i8", |a: u32| i32::from(a as i8));
    t.scalar("s_sext_i32_i16", |a: u32| i32::from(a as i16));
    t.scalar("s_flbit_i32_b32", |a: u32| position(a.leading_zeros(), 32));
    t.scalar("s_flbit_i32_b64", |a: u64| position(a.leading_zeros(), 64));
    t.scalar("s_flbit_i32", sign_run);
    t.scalar("s_pack_ll_b32_b16", |a: u32, b: u32| a & 0xffff | b << 16);
    t.scalar("s_pack_lh_b32_b16", |a: u32, b: u32| a & 0xffff | b & 0xffff_0000);
    t.scalar("s_pack_hh_b32_b16", |a: u32, b: u32| a >> 16 | b & 0xffff_0000);
}

/// `field` has the offset in its low bits and the width in bits 16 to 22.
fn extract<T: Value + Into<i128>>(value: T, field: u32, is_signed: bool) -> T {
    let (offset, width) = (field % T::BITS, field >> 16 & 0x7f);
    let Some(top) = (value.into() >> offset).checked_shl(128 - width) else {
        return T::from_raw(0);
    };
    let down = 128 - width;
    T::from_raw(if is_signed { (top >> down) as u64 } else { (top as u128 >> down) as u64 })
}
