//! Turns a function into a scalar instruction.
//!
//! The function's types describe the operands, in the order of the disassembly:
//!
//! | Type | As an argument | As the result |
//! |---|---|---|
//! | A [`Value`] | A register or constant | Scalar registers |
//! | `bool` | SCC | SCC |
//! | `(T, bool)` | | A value and SCC |
//! | [`Old<T>`] | The destination's value | |

use super::operand::Source;
use super::syntax::Syntax;
use super::value::{Old, Value};
use super::{Decoded, Table, on_registers};
use crate::machine::Wave;

impl Table {
    pub fn scalar<Signature>(&mut self, name: &str, function: impl Uniform<Signature>) {
        self.add(name, move |syntax| function.decode(syntax));
    }
}

pub trait Input {
    type Source: Send + Sync + 'static;
    fn decode(syntax: &mut Syntax) -> Decoded<Self::Source>;
    fn read(source: &Self::Source, wave: &Wave) -> Self;
}

impl<T: Value> Input for T {
    type Source = Source<T>;

    fn decode(syntax: &mut Syntax) -> Decoded<Source<T>> {
        Source::decode_uniform(syntax)
    }

    fn read(source: &Source<T>, wave: &Wave) -> T {
        source.uniform(wave)
    }
}

impl<T: Value> Input for Old<T> {
    type Source = Source<T>;

    fn decode(syntax: &mut Syntax) -> Decoded<Source<T>> {
        Source::new(syntax.destination()?, None)
    }

    fn read(source: &Source<T>, wave: &Wave) -> Self {
        Old(source.uniform(wave))
    }
}

impl Input for bool {
    type Source = ();

    fn decode(_: &mut Syntax) -> Decoded<()> {
        Ok(())
    }

    fn read((): &(), wave: &Wave) -> bool {
        wave.scc
    }
}

pub trait Output {
    type Destination: Copy + Send + Sync + 'static;
    fn decode(syntax: &mut Syntax) -> Decoded<Self::Destination>;
    fn write(self, destination: Self::Destination, wave: &mut Wave);
}

impl<T: Value> Output for T {
    type Destination = usize;

    fn decode(syntax: &mut Syntax) -> Decoded<usize> {
        syntax.sgprs(T::REGISTERS)
    }

    fn write(self, first: usize, wave: &mut Wave) {
        match T::REGISTERS {
            1 => wave.sgprs[first] = self.to_raw() as u32,
            _ => wave.set_sgpr_pair(first, self.to_raw()),
        }
    }
}

impl Output for bool {
    type Destination = ();

    fn decode(_: &mut Syntax) -> Decoded<()> {
        Ok(())
    }

    fn write(self, (): (), wave: &mut Wave) {
        wave.scc = self;
    }
}

impl<T: Value> Output for (T, bool) {
    type Destination = usize;

    fn decode(syntax: &mut Syntax) -> Decoded<usize> {
        syntax.sgprs(T::REGISTERS)
    }

    fn write(self, first: usize, wave: &mut Wave) {
        self.0.write(first, wave);
        wave.scc = self.1;
    }
}

/// A function of [`Input`]s that gives an [`Output`].
pub trait Uniform<Signature>: Copy + Send + Sync + 'static {
    fn decode(self, syntax: &mut Syntax) -> Decoded;
}

macro_rules! uniform {
    ($($argument:ident: $Argument:ident),*) => {
        impl<F, R: Output, $($Argument: Input),*> Uniform<fn($($Argument),*) -> R> for F
        where
            F: Fn($($Argument),*) -> R + Copy + Send + Sync + 'static,
        {
            fn decode(self, syntax: &mut Syntax) -> Decoded {
                let destination = R::decode(syntax)?;
                $(let $argument = $Argument::decode(syntax)?;)*
                on_registers(move |wave| {
                    self($($Argument::read(&$argument, wave)),*).write(destination, wave);
                })
            }
        }
    };
}

uniform!(a: A);
uniform!(a: A, b: B);
uniform!(a: A, b: B, c: C);
