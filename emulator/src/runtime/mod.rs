//! The host side of HIP: devices, streams, graph capture, memory and launches.
//!
//! It is as strict as HIP's contract allows, so that a missing wait or a call in the wrong state
//! shows in tests.

pub mod capture;
pub mod device;
mod error;
pub mod event;
mod handles;
pub mod memory;
pub mod module;
pub mod stream;
pub mod work;

pub use error::{Error, Result};
pub use handles::Handles;
