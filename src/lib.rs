//! Grouped GEMM: many matrix multiplications of different sizes in one launch, on an NVIDIA or AMD GPU or
//! the CPU. For each group, `d = alpha * a * b + bias`, plus the old `d` when accumulating.
//!
//! A [`Product`] checks the inputs, [`Product::plan`] adds the output and chooses a kernel, and
//! [`Plan::run`] queues it on a [`Stream`]. Work runs where its tensors are: slices on the CPU, and
//! [`Buffer`]s on their device. Memory and streams of other libraries enter through [`raw`].
//!
//! ```
//! use groupmm::{Device, Groups, Options, Product, Stream, Tensor, TensorMut};
//!
//! let mut stream = Stream::new(Device::preferred()?)?;
//! // Three tokens of width 2. The first goes to expert 0, none to expert 1, and two to expert 2.
//! let tokens = stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! let weights = stream.upload(&[1.0f32, 1.0, 9.0, 9.0, 10.0, 0.0])?;
//! let mut out = stream.zeros::<f32>(3)?;
//!
//! let (a, b) = (Tensor::new(&tokens, &[3, 2])?, Tensor::new(&weights, &[3, 2, 1])?);
//! Product::ragged_rows(a, b, Groups::sizes(&[1, 0, 2]))?
//!     .plan(TensorMut::new(&mut out, &[3, 1])?, &Options::default())?
//!     .run(&mut stream)?;
//! assert_eq!(stream.download(&out)?, [3.0, 30.0, 50.0]);
//! # Ok::<(), groupmm::Error>(())
//! ```
//!
//! `docs/contract.md` in the repository says what every backend guarantees.

mod backend;
// Public only so that the binary, the wheel and the tests can reach them.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod conformance;
mod device;
mod error;
mod host;
mod ir;
mod ops;
mod options;
mod plan;
mod profile;
pub mod raw;
mod select;
mod selftest;
mod settings;
mod stream;
mod tensor;
#[cfg(test)]
mod testing;
mod view;

pub use device::{BackendStatus, Device, devices, kernels};
pub use error::{Error, Result};
pub use half::{bf16, f16};
// Public only for the C and Python bindings.
#[doc(hidden)]
pub use host::try_collect_with;
pub use ir::{BackendKind, DType, E4m3, E4m3Fnuz, E8m0, Element, Kernel, RankDim, Support};
pub use ir::{MAX_DIMENSION, MAX_GROUPS, Scaling};
pub use ops::{Activation, Experts, Moe, MoeGradients, NamedActivation, Routing, quantize_fp8};
pub use ops::{BlockLayout, Groups, Lora, Product, Segments, Sparse, Weights, dds, dsd, lora, sdd};
pub use ops::{GroupWeights, Int4Layout, QuantizedWeights, WeightFormat, fp8_to_fnuz};
pub use options::Options;
pub use plan::{Explanation, Plan};
pub use stream::{Buffer, Stream};
pub use tensor::{Operand, Storage, Tensor, TensorMut};
