//! `groupmm run`: a safetensors file in, a safetensors file out.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use super::{Outcome, ensure_room_to_parse};
use crate::ir::dense_strides;
use crate::view::View;
use crate::{Buffer, DType, Device, Groups, Operand, Options, Product, Stream, Tensor, TensorMut};

const NAMES: [&str; 5] = ["a", "b", "offs", "sizes", "bias"];

/// Arguments of other calls. A tensor with such a name is meant to change the result.
const OPTIONS: [&str; 7] = ["alpha", "beta", "scale", "ranks", "ids", "accumulate", "keep_tail"];

const TYPES: [(Dtype, DType); 5] = [
    (Dtype::BF16, DType::Bf16),
    (Dtype::F16, DType::F16),
    (Dtype::F32, DType::F32),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
];

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Holds `a` and `b`, `offs` or `sizes` (neither for a batch), and optionally `bias`
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Receives `out`. An old file is replaced only when the new one is whole
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

/// A dense tensor whose type is known only at run time.
struct Stored {
    buffer: Buffer<u8>,
    view: View,
}

impl Stored {
    fn new(buffer: Buffer<u8>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let view =
            View::new(buffer.device(), buffer.address(), dtype, shape, &dense_strides(shape))?;
        Ok(Self { buffer, view })
    }

    fn tensor(&self) -> Tensor<'_> {
        Tensor::from_view(self.view.clone())
    }
}

fn parse(bytes: &[u8]) -> Result<SafeTensors<'_>> {
    const MALFORMED: &str = "it is cut short, or is not in safetensors format";
    let header_bytes = bytes.first_chunk().map_or(0, |&length| u64::from_le_bytes(length));
    ensure!(header_bytes <= bytes.len() as u64, MALFORMED);
    ensure_room_to_parse(header_bytes as usize)?;
    SafeTensors::deserialize(bytes).context(MALFORMED)
}

/// Whether it is an argument that is misspelt, or that `run` does not take. A file may also hold
/// tensors that are no arguments, such as the result that its author expects.
fn is_meant_as_an_argument(name: &str) -> bool {
    let name = name.trim().to_lowercase();
    NAMES.iter().chain(&OPTIONS).any(|&known| match known.len() {
        1 => name == known,
        _ => name.contains(known) || strsim::damerau_levenshtein(&name, known) == 1,
    })
}

/// Sizes and offsets stay on the host, where bad ones are refused.
fn load(path: &Path, stream: &Stream) -> Result<HashMap<String, Stored>> {
    let bytes = fs::read(path).context("it cannot be read")?;
    let file = parse(&bytes)?;
    let (host, mut tensors) = (Stream::new(Device::cpu())?, HashMap::new());
    for (name, tensor) in file.iter() {
        if !NAMES.contains(&name) {
            let spare = format!("a tensor {name:?}, but the names are {}", NAMES.join(", "));
            ensure!(!is_meant_as_an_argument(name), "it has {spare}");
            eprintln!("warning: the input has {spare}");
            continue;
        }
        let Some(&(_, dtype)) = TYPES.iter().find(|(stored, _)| *stored == tensor.dtype()) else {
            bail!(
                "`{name}` is {}, but matrices must be BF16, F16 or F32, and offsets I32 or I64",
                tensor.dtype()
            );
        };
        let home = if matches!(name, "offs" | "sizes") { &host } else { stream };
        tensors.insert(
            name.to_owned(),
            Stored::new(home.upload(tensor.data())?, dtype, tensor.shape())?,
        );
    }
    Ok(tensors)
}

/// Also returns the kernel's name.
fn multiply(
    tensors: &HashMap<String, Stored>,
    stream: &mut Stream,
) -> Result<(Stored, &'static str)> {
    let optional = |name| tensors.get(name).map(Stored::tensor);
    let required = |name| optional(name).with_context(|| format!("it has no tensor `{name}`"));
    let (a, b) = (required("a")?, required("b")?);
    let groups = match (optional("offs"), optional("sizes")) {
        (Some(_), Some(_)) => bail!("it has both `offs` and `sizes`, but may have only one"),
        (offs, sizes) => offs.map(Groups::offsets).or(sizes.map(Groups::sizes)),
    };
    let dtype = a.dtype();
    let mut product = Product::grouped_mm(a, b, groups)?;
    if let Some(bias) = optional("bias") {
        product = product.with_bias(bias)?;
    }
    let Operand::One(shape) = product.result_shape() else { unreachable!("only lists give lists") };
    let bytes = shape.iter().copied().fold(dtype.bytes(), usize::saturating_mul);
    let out = Stored::new(Buffer::allocate(stream.device(), bytes)?, dtype, shape)?;
    let mut plan = product.plan(TensorMut::from_view(out.view.clone()), &Options::default())?;
    plan.run(stream)?;
    Ok((out, &plan.kernel().name))
}

pub(super) fn run(Arguments { input, output }: &Arguments) -> Result<Outcome> {
    let is_input =
        fs::canonicalize(output).is_ok_and(|path| fs::canonicalize(input).ok() == Some(path));
    ensure!(!is_input, "{} is the input; writing to it would lose its tensors", output.display());
    let device = Device::preferred()?;
    let mut stream = Stream::new(device)?;
    let (out, kernel) = load(input, &stream)
        .and_then(|tensors| multiply(&tensors, &mut stream))
        .with_context(|| input.display().to_string())?;

    let (dtype, shape) = (out.view.dtype, out.view.shape());
    let data = stream.lend_or_download(&out.buffer)?;
    let (stored, _) =
        TYPES.into_iter().find(|(_, ours)| *ours == dtype).expect("it is the input's");
    let tensors = [("out", TensorView::new(stored, shape.clone(), &data)?)];
    super::files::replace(output, |file| Ok(safetensors::serialize_to_file(tensors, None, file)?))
        .with_context(|| format!("cannot write {}", output.display()))?;

    let text = format!(
        "wrote `out` ({dtype}, {shape:?}) to {}; kernel {kernel} on {device}",
        output.display()
    );
    let (output, device, dtype) = (output.to_string_lossy(), device.to_string(), dtype.to_string());
    let json = json!({"output": output, "shape": shape, "dtype": dtype, "kernel": kernel, "device": device});
    Ok(Outcome::success(text, json))
}
