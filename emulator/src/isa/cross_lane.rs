//! Instructions that move values between lanes.

use super::operand::Source;
use super::syntax::Syntax;
use super::{Decoded, Decoder, Table, on_registers};
use crate::machine::{EXEC, LANES, Lanes, SPARE_VGPR, active_lanes};

/// The lanes of a DPP row.
const ROW: usize = 16;

pub fn define(t: &mut Table) {
    t.add("v_readfirstlane_b32", |syntax| {
        let (destination, source) = (syntax.sgprs(1)?, syntax.vgprs(1)?);
        on_registers(move |wave| {
            let lane = active_lanes(wave.exec()).next().unwrap_or(0);
            wave.sgprs[destination] = wave.vgprs[source][lane];
        })
    });
    t.add("v_readlane_b32", |syntax| {
        let (destination, source) = (syntax.sgprs(1)?, syntax.vgprs(1)?);
        let lane = Source::<u32>::decode_uniform(syntax)?;
        on_registers(move |wave| {
            wave.sgprs[destination] = wave.vgprs[source][lane.uniform(wave) as usize % LANES];
        })
    });
    t.add("v_writelane_b32", |syntax| {
        let (destination, value) = (syntax.vgprs(1)?, Source::<u32>::decode_uniform(syntax)?);
        let lane = Source::<u32>::decode_uniform(syntax)?;
        on_registers(move |wave| {
            let (lane, value) = (lane.uniform(wave) as usize % LANES, value.uniform(wave));
            wave.vgprs[destination][lane] = value;
        })
    });
    t.add("v_swap_b32", |syntax| {
        let (first, second) = (syntax.vgprs(1)?, syntax.vgprs(1)?);
        on_registers(move |wave| {
            let (a, b) = (wave.vgprs[first], wave.vgprs[second]);
            wave.set_vgpr(first, &b);
            wave.set_vgpr(second, &a);
        })
    });
    permute(t, "ds_bpermute_b32", |lane, addressed| (lane, addressed));
    permute(t, "ds_permute_b32", |lane, addressed| (addressed, lane));
}

/// `route` gives the lane that receives and the lane that sends. Lanes that get nothing from an
/// active lane get zero.
fn permute(t: &mut Table, name: &str, route: fn(usize, usize) -> (usize, usize)) {
    t.add(name, move |syntax| {
        let (destination, address, data) = (syntax.vgprs(1)?, syntax.vgprs(1)?, syntax.vgprs(1)?);
        let offset = syntax.number("offset")? as usize;
        on_registers(move |wave| {
            let (exec, mut received) = (wave.exec(), Lanes::splat(0));
            for lane in active_lanes(exec) {
                let addressed = (wave.vgprs[address][lane] as usize + offset) / 4 % LANES;
                let (receiver, sender) = route(lane, addressed);
                if exec >> sender & 1 != 0 {
                    received[receiver] = wave.vgprs[data][sender];
                }
            }
            wave.set_vgpr(destination, &received);
        })
    });
}

/// Decodes the DPP form of any opcode: the plain form, with its first source read from other lanes
/// and with fewer lanes active.
pub fn decode_dpp(syntax: &mut Syntax, decoder: &Decoder) -> Decoded {
    let senders = dpp_senders(syntax)?;
    let (rows, banks) = (syntax.number("row_mask")?, syntax.number("bank_mask")?);
    let is_enabled = |&lane: &usize| rows >> (lane / ROW) & banks >> (lane % ROW / 4) & 1 != 0;
    let enabled: u64 = (0..LANES).filter(is_enabled).map(|lane| 1 << lane).sum();
    let missing_is_zero = syntax.flag("bound_ctrl");
    let source = syntax.redirect_first_source(SPARE_VGPR)?;
    let plain = decoder(syntax)?;
    Ok(Box::new(move |wave, context| {
        let exec = wave.exec();
        let mut written = exec & enabled;
        for (lane, sender) in senders.iter().enumerate() {
            let sender = sender.filter(|sender| exec >> sender & 1 != 0);
            wave.vgprs[SPARE_VGPR][lane] = sender.map_or(0, |sender| wave.vgprs[source][sender]);
            written &= !(u64::from(sender.is_none() && !missing_is_zero) << lane);
        }
        wave.set_sgpr_pair(EXEC, written);
        let flow = plain(wave, context);
        wave.set_sgpr_pair(EXEC, exec);
        flow
    }))
}

/// The lane that each lane reads, if there is one.
fn dpp_senders(syntax: &mut Syntax) -> Decoded<Vec<Option<usize>>> {
    type Pattern = fn(usize, usize) -> Option<usize>;
    let patterns: [(&str, Pattern); 11] = [
        ("row_shl", |lane, by| (lane % ROW + by < ROW).then_some(lane + by)),
        ("row_shr", |lane, by| (lane % ROW >= by).then(|| lane - by)),
        ("row_ror", |lane, by| Some(lane / ROW * ROW + (lane + ROW - by) % ROW)),
        ("wave_shl", |lane, by| (lane + by < LANES).then_some(lane + by)),
        ("wave_shr", |lane, by| lane.checked_sub(by)),
        ("wave_rol", |lane, by| Some((lane + by) % LANES)),
        ("wave_ror", |lane, by| Some((lane + LANES - by) % LANES)),
        ("row_mirror", |lane, _| Some(lane ^ (ROW - 1))),
        ("row_half_mirror", |lane, _| Some(lane ^ (ROW / 2 - 1))),
        ("row_bcast", |lane, last| (lane & !last).checked_sub(1)),
        ("row_newbcast", |lane, chosen| Some(lane / ROW * ROW + chosen)),
    ];
    if let Some(quad) = syntax.list("quad_perm")? {
        return Ok((0..LANES)
            .map(|lane| Some(lane & !3 | *quad.get(lane % 4)? as usize))
            .collect());
    }
    for (name, pattern) in patterns {
        if let Some(amount) = syntax.modifier(name) {
            let amount = amount.parse().unwrap_or(0);
            return Ok((0..LANES).map(|lane| pattern(lane, amount)).collect());
        }
    }
    Err("unknown DPP pattern".into())
}
