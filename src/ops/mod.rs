//! The public operations. Each validates its operands, and lowers the call to the work of `ir`. No
//! layer below refuses an operand.

mod activation;
mod groups;
mod lora;
mod moe;
mod output;
mod overlap;
mod product;
mod quantize;
mod quantized;
mod routing;
mod scales;
mod segments;
mod sparse;
mod table;
mod validator;

pub use activation::{Activation, NamedActivation};
pub use groups::Groups;
pub use lora::lora;
pub use moe::{Experts, Lora, Moe, MoeGradients};
pub use product::Product;
pub use quantize::quantize_fp8;
pub use quantized::{GroupWeights, Int4Layout, QuantizedWeights, WeightFormat, fp8_to_fnuz};
pub use routing::Routing;
pub use segments::{Segments, Weights};
#[cfg(feature = "cli")]
pub(crate) use sparse::Mode;
pub(crate) use sparse::checked_grid;
pub use sparse::{BlockLayout, Sparse, dds, dsd, sdd};
