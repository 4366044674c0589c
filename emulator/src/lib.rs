//! A stand-in for libamdhip64 that interprets CDNA machine code. It serves tests only.
//!
//! Each layer uses only those below it:
//!
//! - [`api`]: HIP's C entry points.
//! - `runtime`: devices, streams, graph capture and launches.
//! - [`code`]: offload bundles and code objects, disassembled by [`llvm`].
//! - `isa`: what each instruction does.
//! - `machine`: waves, LDS and global memory, with their checks.

pub mod api;
pub mod code;
mod isa;
pub mod llvm;
mod machine;
mod runtime;
