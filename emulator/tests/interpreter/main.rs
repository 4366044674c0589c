//! Tests of the interpreter through HIP's entry points. They need the HIP toolchain.

#![allow(unsafe_code)]

mod arithmetic;
mod capture;
mod checks;
mod instructions;
mod matrix;
mod script;
mod streams;
mod support;
