//! Branches, barriers and changes of EXEC.

use super::operand::Source;
use super::{Table, on_memory, on_registers};
use crate::machine::{EXEC, Fault, Flow, VCC, Wave};

/// Every instruction completes at once and there are no caches, which leaves these nothing to do.
const WITHOUT_EFFECT: [&str; 14] = [
    "s_nop",
    "v_nop",
    "s_waitcnt",
    "s_setprio",
    "s_sleep",
    "s_icache_inv",
    "s_dcache_inv",
    "s_dcache_inv_vol",
    "s_dcache_wb",
    "buffer_inv",
    "buffer_invl2",
    "buffer_wbl2",
    "buffer_wbinvl1",
    "buffer_wbinvl1_vol",
];

pub fn define(t: &mut Table) {
    for name in WITHOUT_EFFECT {
        t.add(name, |syntax| {
            syntax.ignore_rest();
            on_registers(|_| {})
        });
    }
    t.add("s_barrier", |_| Ok(Box::new(|_, _| Ok(Flow::Barrier))));
    t.add("s_endpgm", |_| Ok(Box::new(|_, _| Ok(Flow::End))));
    t.add("s_trap", |syntax| {
        syntax.ignore_rest();
        on_memory(|_, _| Err(Fault::Other("the kernel trapped")))
    });

    branch(t, "s_branch", |_| true);
    branch(t, "s_cbranch_scc0", |wave| !wave.scc);
    branch(t, "s_cbranch_scc1", |wave| wave.scc);
    branch(t, "s_cbranch_vccz", |wave| wave.sgpr_pair(VCC) == 0);
    branch(t, "s_cbranch_vccnz", |wave| wave.sgpr_pair(VCC) != 0);
    branch(t, "s_cbranch_execz", |wave| wave.exec() == 0);
    branch(t, "s_cbranch_execnz", |wave| wave.exec() != 0);

    t.add("s_getpc_b64", |syntax| {
        let (destination, next) = (syntax.sgprs(2)?, syntax.address + 4);
        on_memory(move |wave, context| {
            wave.set_sgpr_pair(destination, context.image_base + next);
            Ok(())
        })
    });
    t.add("s_setpc_b64", |syntax| {
        let target = syntax.sgprs(2)?;
        Ok(Box::new(move |wave, _| Ok(Flow::Jump(wave.sgpr_pair(target)))))
    });

    save_exec(t, "s_and_saveexec_b64", |a, exec| a & exec);
    save_exec(t, "s_or_saveexec_b64", |a, exec| a | exec);
    save_exec(t, "s_xor_saveexec_b64", |a, exec| a ^ exec);
    save_exec(t, "s_andn1_saveexec_b64", |a, exec| !a & exec);
    save_exec(t, "s_andn2_saveexec_b64", |a, exec| a & !exec);
    save_exec(t, "s_orn2_saveexec_b64", |a, exec| a | !exec);
}

fn branch(t: &mut Table, name: &str, is_taken: fn(&Wave) -> bool) {
    t.add(name, move |syntax| {
        let words = syntax.constant().ok_or("a target other than an offset")?;
        let address = (syntax.address + 4).wrapping_add_signed(4 * i64::from(words as i16));
        let target = syntax.addresses.binary_search(&address);
        let target = target.map_err(|_| "a target outside the kernel")?;
        Ok(Box::new(move |wave, _| {
            Ok(if is_taken(wave) { Flow::Branch(target) } else { Flow::Next })
        }))
    });
}

fn save_exec(t: &mut Table, name: &str, combine: fn(u64, u64) -> u64) {
    t.add(name, move |syntax| {
        let (saved, source) = (syntax.sgprs(2)?, Source::<u64>::decode_uniform(syntax)?);
        on_registers(move |wave| {
            let exec = combine(source.uniform(wave), wave.exec());
            wave.set_sgpr_pair(saved, wave.exec());
            wave.set_sgpr_pair(EXEC, exec);
            wave.scc = exec != 0;
        })
    });
}
