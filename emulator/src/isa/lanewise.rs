//! Turns a function of one lane's values into a vector instruction.
//!
//! The function's types describe the operands, in the order of the disassembly:
//!
//! | Type | As an argument | As the result |
//! |---|---|---|
//! | A [`Value`] | A register or constant | Vector registers |
//! | `bool` | The lane's bit of a scalar pair | The same, cleared for inactive lanes |
//! | `(T, bool)` | | A value and its carry |
//! | [`Old<T>`] | The destination's value | |
//! | [`Lane`] | The lane's index | |
//! | [`Half<T>`] | | The half of a register that `op_sel` names |

use super::operand::{Destination, Source};
use super::syntax::Syntax;
use super::value::{Old, Value};
use super::{Decoded, Table, on_registers};
use crate::machine::{Lanes, Wave};

impl Table {
    pub fn vector<Signature>(&mut self, name: &str, function: impl Lanewise<Signature>) {
        self.add(name, move |syntax| function.decode(syntax));
    }
}

#[derive(Clone, Copy)]
pub struct Lane(pub u32);

#[derive(Clone, Copy)]
pub struct Half<T>(pub T);

pub trait Input: Copy {
    type Source: Send + Sync + 'static;
    fn decode(syntax: &mut Syntax) -> Decoded<Self::Source>;
    fn read(source: &Self::Source, wave: &Wave) -> Lanes<Self>;

    /// Spares the copy that `read` makes, where it can.
    fn in_place<'a>(_: &Self::Source, _: &'a Wave) -> Option<&'a Lanes<Self>> {
        None
    }
}

impl<T: Value> Input for T {
    type Source = Source<T>;

    fn decode(syntax: &mut Syntax) -> Decoded<Source<T>> {
        Source::decode(syntax)
    }

    #[inline(always)]
    fn read(source: &Source<T>, wave: &Wave) -> Lanes<T> {
        source.read(wave)
    }

    #[inline(always)]
    fn in_place<'a>(source: &Source<T>, wave: &'a Wave) -> Option<&'a Lanes<T>> {
        source.in_place(wave)
    }
}

impl<T: Value> Input for Old<T> {
    type Source = Source<T>;

    fn decode(syntax: &mut Syntax) -> Decoded<Source<T>> {
        Source::new(syntax.destination()?, None)
    }

    #[inline(always)]
    fn read(source: &Source<T>, wave: &Wave) -> Lanes<Self> {
        source.read(wave).map(Old)
    }
}

impl Input for bool {
    type Source = Source<u64>;

    fn decode(syntax: &mut Syntax) -> Decoded<Source<u64>> {
        Source::decode_uniform(syntax)
    }

    #[inline(always)]
    fn read(source: &Source<u64>, wave: &Wave) -> Lanes<bool> {
        let mask = source.uniform(wave);
        Lanes::from_fn(|lane| mask >> lane & 1 != 0)
    }
}

impl Input for Lane {
    type Source = ();

    fn decode(_: &mut Syntax) -> Decoded<()> {
        Ok(())
    }

    #[inline(always)]
    fn read((): &(), _: &Wave) -> Lanes<Self> {
        Lanes::from_fn(|lane| Lane(lane as u32))
    }
}

pub trait Output: Copy {
    type Destination: Send + Sync + 'static;
    fn decode(syntax: &mut Syntax) -> Decoded<Self::Destination>;
    fn write(destination: &Self::Destination, wave: &mut Wave, values: &Lanes<Self>);
}

impl<T: Value> Output for T {
    type Destination = Destination<T>;

    fn decode(syntax: &mut Syntax) -> Decoded<Destination<T>> {
        Destination::decode(syntax)
    }

    #[inline(always)]
    fn write(destination: &Destination<T>, wave: &mut Wave, values: &Lanes<T>) {
        destination.write(wave, values);
    }
}

impl<T: Value> Output for Half<T> {
    type Destination = Destination<T>;

    fn decode(syntax: &mut Syntax) -> Decoded<Destination<T>> {
        // The destination's bit follows those of the sources.
        let is_high = syntax.bit("op_sel", syntax.remaining().saturating_sub(1))?;
        Destination::decode_half(syntax, is_high == Some(true))
    }

    fn write(destination: &Destination<T>, wave: &mut Wave, values: &Lanes<Self>) {
        destination.write(wave, &values.map(|Half(value)| value));
    }
}

impl Output for bool {
    type Destination = usize;

    fn decode(syntax: &mut Syntax) -> Decoded<usize> {
        syntax.sgprs(2)
    }

    #[inline(never)]
    fn write(&first: &usize, wave: &mut Wave, values: &Lanes<bool>) {
        let mask = values.iter().enumerate().map(|(lane, &bit)| u64::from(bit) << lane);
        wave.set_sgpr_pair(first, mask.fold(0, |mask, bit| mask | bit) & wave.exec());
    }
}

impl<T: Value> Output for (T, bool) {
    type Destination = (Destination<T>, usize);

    fn decode(syntax: &mut Syntax) -> Decoded<Self::Destination> {
        Ok((Destination::decode(syntax)?, syntax.sgprs(2)?))
    }

    #[inline(always)]
    fn write((value, carry): &Self::Destination, wave: &mut Wave, values: &Lanes<Self>) {
        value.write(wave, &values.map(|(value, _)| value));
        bool::write(carry, wave, &values.map(|(_, carry)| carry));
    }
}

/// A function of [`Input`]s that gives an [`Output`].
pub trait Lanewise<Signature>: Copy + Send + Sync + 'static {
    fn decode(self, syntax: &mut Syntax) -> Decoded;
}

macro_rules! lanewise {
    ($($argument:ident: $Argument:ident),*) => {
        impl<F, R: Output, $($Argument: Input),*> Lanewise<fn($($Argument),*) -> R> for F
        where
            F: Fn($($Argument),*) -> R + Copy + Send + Sync + 'static,
        {
            fn decode(self, syntax: &mut Syntax) -> Decoded {
                let destination = R::decode(syntax)?;
                $(let $argument = $Argument::decode(syntax)?;)*
                on_registers(move |wave| {
                    $(let $argument = match $Argument::in_place(&$argument, wave) {
                        Some(register) => register,
                        None => &$Argument::read(&$argument, wave),
                    };)*
                    let results = Lanes::from_fn(|lane| self($($argument[lane]),*));
                    R::write(&destination, wave, &results);
                })
            }
        }
    };
}

lanewise!(a: A);
lanewise!(a: A, b: B);
lanewise!(a: A, b: B, c: C);
