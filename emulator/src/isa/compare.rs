//! Scalar and vector comparisons.

use std::cmp::Ordering;

use half::f16;

use super::Table;
use super::lanewise::Lanewise;
use super::syntax::Place;
use super::value::Value;
use crate::machine::EXEC;

// A condition is the set of outcomes that satisfy it.
const LESS: u8 = 1;
const EQUAL: u8 = 2;
const GREATER: u8 = 4;
const UNORDERED: u8 = 8;

/// Each condition is at the index that is its set of outcomes.
const CONDITIONS: [&str; 16] = [
    "f", "lt", "eq", "le", "gt", "lg", "ge", "o", "u", "nge", "nlg", "ngt", "nle", "neq", "nlt",
    "tru",
];

pub fn define(t: &mut Table) {
    for (outcomes, condition) in (0..).zip(CONDITIONS) {
        vector(t, &format!("{condition}_f16"), test::<f16>(outcomes));
        vector(t, &format!("{condition}_f32"), test::<f32>(outcomes));
        vector(t, &format!("{condition}_f64"), test::<f64>(outcomes));
        if (LESS..=GREATER | EQUAL).contains(&outcomes) {
            integers(t, condition, outcomes);
        }
    }
    vector(t, "class_f32", |a: f32, classes: u32| classes >> class(a) & 1 != 0);
}

fn integers(t: &mut Table, condition: &str, outcomes: u8) {
    t.scalar(&format!("s_cmp_{condition}_i32"), test::<i32>(outcomes));
    t.scalar(&format!("s_cmp_{condition}_u32"), test::<u32>(outcomes));
    t.scalar(&format!("s_cmp_{condition}_u64"), test::<u64>(outcomes));
    t.scalar(&format!("s_cmpk_{condition}_i32"), move |a: i32, b: i16| test(outcomes)(a, b.into()));
    t.scalar(&format!("s_cmpk_{condition}_u32"), move |a: u32, b: u16| test(outcomes)(a, b.into()));

    let condition = if condition == "lg" { "ne" } else { condition };
    vector(t, &format!("{condition}_i16"), test::<i16>(outcomes));
    vector(t, &format!("{condition}_u16"), test::<u16>(outcomes));
    vector(t, &format!("{condition}_i32"), test::<i32>(outcomes));
    vector(t, &format!("{condition}_u32"), test::<u32>(outcomes));
    vector(t, &format!("{condition}_i64"), test::<i64>(outcomes));
    vector(t, &format!("{condition}_u64"), test::<u64>(outcomes));
}

fn test<T: Value + PartialOrd>(outcomes: u8) -> impl Fn(T, T) -> bool + Copy {
    move |a, b| {
        let outcome = match a.partial_cmp(&b) {
            Some(Ordering::Less) => LESS,
            Some(Ordering::Equal) => EQUAL,
            Some(Ordering::Greater) => GREATER,
            None => UNORDERED,
        };
        outcomes & outcome != 0
    }
}

/// Defines `v_cmp_<suffix>`, and `v_cmpx_<suffix>`, which also copies its result to EXEC.
fn vector<Signature>(t: &mut Table, suffix: &str, test: impl Lanewise<Signature>) {
    t.vector(&format!("v_cmp_{suffix}"), test);
    t.add(&format!("v_cmpx_{suffix}"), move |syntax| {
        let Place::Scalar { first, .. } = syntax.destination()?.place else {
            return Err("a destination other than scalar registers".into());
        };
        let compare = test.decode(syntax)?;
        Ok(Box::new(move |wave, context| {
            let flow = compare(wave, context);
            wave.set_sgpr_pair(EXEC, wave.sgpr_pair(first));
            flow
        }))
    });
}

/// The ISA's numbering: signalling and quiet NaN, then from negative to positive infinity.
fn class(a: f32) -> u32 {
    use std::num::FpCategory::{Infinite, Nan, Normal, Subnormal, Zero};
    let magnitude = match a.classify() {
        Nan => return a.to_bits() >> 22 & 1,
        Zero => 0,
        Subnormal => 1,
        Normal => 2,
        Infinite => 3,
    };
    if a.is_sign_negative() { 5 - magnitude } else { 6 + magnitude }
}
