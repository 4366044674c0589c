//! What each instruction of CDNA 2, 3 and 4 does.
//!
//! LLVM's disassembly is the input. Each opcode has a decoder, which takes the operands and
//! modifiers that it understands and binds them into an [`Instruction`]. Anything left over is an
//! error, so nothing is ever silently ignored.
//!
//! Most opcodes are one line in `scalar`, `integer`, `float` or `compare`: a name, and a function
//! whose argument and result types say what the operands are.

mod compare;
mod control;
mod cross_lane;
mod float;
mod global;
mod integer;
mod lanewise;
mod local;
mod matrix;
mod narrow;
mod operand;
mod packed;
mod scalar;
mod syntax;
mod transfer;
mod uniform;
mod value;

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use crate::machine::{Context, Fault, Flow, Instruction, Program, Wave};
use syntax::Syntax;

/// A decoder's result. The error says what is not understood.
type Decoded<T = Instruction> = Result<T, String>;
type Decoder = Box<dyn Fn(&mut Syntax) -> Decoded + Send + Sync>;

static OPCODES: LazyLock<Table> = LazyLock::new(|| {
    let mut table = Table::default();
    compare::define(&mut table);
    control::define(&mut table);
    cross_lane::define(&mut table);
    float::define(&mut table);
    global::define(&mut table);
    integer::define(&mut table);
    local::define(&mut table);
    matrix::define(&mut table);
    narrow::define(&mut table);
    packed::define(&mut table);
    scalar::define(&mut table);
    table
});

/// What an architecture's instructions mean by `fp8`.
#[derive(Clone, Copy)]
pub enum Fp8 {
    /// E4M3 with a bias of 8, and NaN in place of -0.
    Fnuz,
    /// OCP's E4M3, with a bias of 7, and NaN in place of the largest magnitude.
    Ocp,
}

/// Decoders by opcode, less its encoding suffix. A saturating form is named `<opcode> clamp`.
#[derive(Default)]
struct Table(HashMap<String, Decoder>);

impl Table {
    fn add(
        &mut self,
        name: &str,
        decoder: impl Fn(&mut Syntax) -> Decoded + Send + Sync + 'static,
    ) {
        let previous = self.0.insert(name.to_owned(), Box::new(decoder));
        assert!(previous.is_none(), "{name} is defined twice");
    }

    fn decode(&self, mut syntax: Syntax) -> Decoded {
        let clamp = if syntax.flag("clamp") { " clamp" } else { "" };
        let name = format!("{}{clamp}", syntax.opcode);
        let decoder = self.0.get(&name).ok_or_else(|| format!("unknown opcode {name}"))?;
        let decoded = if syntax.is_dpp {
            cross_lane::decode_dpp(&mut syntax, decoder)
        } else {
            decoder(&mut syntax)
        };
        let finished = decoded.and_then(|instruction| syntax.finish().map(|()| instruction));
        finished.map_err(|problem| format!("{problem} of {name}"))
    }
}

/// Decodes a kernel from the address and text of each instruction.
///
/// The error names every distinct problem, each with one instruction that has it.
pub fn decode(addresses: Vec<u64>, listing: Vec<String>, fp8: Fp8) -> Result<Program, String> {
    let mut instructions = Vec::with_capacity(listing.len());
    let mut problems = BTreeMap::new();
    for (text, &address) in listing.iter().zip(&addresses) {
        match OPCODES.decode(Syntax::new(text, address, &addresses, fp8)) {
            Ok(instruction) => instructions.push(instruction),
            Err(problem) => _ = problems.entry(problem).or_insert(text),
        }
    }
    if !problems.is_empty() {
        let problems = problems.iter().map(|(problem, text)| format!("{problem} (`{text}`)"));
        return Err(problems.collect::<Vec<_>>().join("; "));
    }
    Ok(Program { instructions, addresses, listing, ..Program::default() })
}

/// An instruction that only changes registers.
fn on_registers(action: impl Fn(&mut Wave) + Send + Sync + 'static) -> Decoded {
    Ok(Box::new(move |wave, _| {
        action(wave);
        Ok(Flow::Next)
    }))
}

/// An instruction that accesses memory, and so may fault.
fn on_memory(
    action: impl Fn(&mut Wave, &mut Context) -> Result<(), Fault> + Send + Sync + 'static,
) -> Decoded {
    Ok(Box::new(move |wave, context| action(wave, context).map(|()| Flow::Next)))
}
