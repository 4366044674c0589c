//! An interpreter of CDNA machine code. It serves tests only, either as a stand-in for libamdhip64
//! or as the GPU behind AMD's own.
//!
//! Each layer uses only those below it:
//!
//! - [`api`]: HIP's C entry points.
//! - `runtime`: devices, streams, graph capture and launches.
//! - `model`: the entry point for AMD's own runtime, which takes the place of the two above.
//! - [`code`]: offload bundles and code objects, disassembled by [`llvm`].
//! - `isa`: what each instruction does.
//! - `machine`: waves, LDS and global memory, with their checks.

pub mod api;
pub mod code;
mod isa;
pub mod llvm;
mod machine;
mod model;
mod runtime;
