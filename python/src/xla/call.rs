//! What `groupmm.jax` asks of XLA's handler, and its plan.

use groupmm::{
    Activation, Error, Experts, Groups, Moe, MoeGradients, Options, Plan, Product, Result, Tensor,
    TensorMut,
};
use serde::Deserialize;

/// A custom call's one attribute, in JSON. Exported programs hold it, so a field's meaning may
/// never change, and a new field needs a default.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    operation: Operation,
    /// The names of the custom call's arguments, in order.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// Weights and their gradients are `[G, N, K]`.
    transposed: bool,
    allow_tf32: bool,
    batch_invariant: bool,
    activation: Option<NamedActivation>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Operation {
    RaggedDot,
    RaggedWgrad,
    Moe,
    MoeBackward,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NamedActivation {
    name: String,
    // Numbers as text, since JSON has no infinity.
    gate_alpha: Option<String>,
    gate_limit: Option<String>,
    gate_softcap: Option<String>,
    up_softcap: Option<String>,
}

impl NamedActivation {
    fn resolve(&self) -> Result<Activation> {
        let Some(name) = Activation::names().find(|name| *name == self.name) else {
            let (name, known) = (&self.name, Vec::from_iter(Activation::names()).join(", "));
            let rule = format!("`activation` is {name:?}, but must be one of {known}");
            return Err(Error::InvalidArgument(rule));
        };
        let number = |text: &Option<String>| {
            let unreadable = |_| Error::InvalidArgument(format!("{text:?} is no number"));
            text.as_deref().map(str::parse).transpose().map_err(unreadable)
        };
        let [alpha, limit, softcap, up_softcap] =
            [&self.gate_alpha, &self.gate_limit, &self.gate_softcap, &self.up_softcap].map(number);
        Ok(crate::experts::with_parameters(name, [alpha?, limit?, softcap?, up_softcap?]))
    }
}

/// A call's tensors, by name.
pub trait Tensors<'a> {
    fn input(&self, name: &str) -> Result<Option<Tensor<'a>>>;
    /// `shape` is what the core expects of it.
    fn output(&self, name: &str, shape: &[usize]) -> Result<Option<TensorMut<'a>>>;
    fn shape_of_input(&self, name: &str) -> &[usize];
}

fn required<T>(name: &str, found: Result<Option<T>>) -> Result<T> {
    found?.ok_or_else(|| Error::InvalidArgument(format!("the call has no `{name}`")))
}

impl Call {
    pub fn parse(text: &[u8]) -> Result<Self> {
        serde_json::from_slice(text).map_err(|cause| {
            Error::InvalidArgument(format!("this version of groupmm cannot read the call: {cause}"))
        })
    }

    pub fn plan<'a>(&self, tensors: &impl Tensors<'a>) -> Result<Plan<'a>> {
        let mut options = Options::default();
        (options.allow_tf32, options.batch_invariant) = (self.allow_tf32, self.batch_invariant);
        let input = |name| required(name, tensors.input(name));
        let sizes = || input("group_sizes").map(Groups::sizes);
        let product = match self.operation {
            Operation::RaggedDot => {
                Product::ragged_rows(input("lhs")?, self.weights(tensors, "rhs")?, sizes()?)?
            }
            Operation::RaggedWgrad => Product::wgrad(input("lhs")?, input("rhs")?, sizes()?)?,
            Operation::Moe => {
                let moe = self.layer(tensors)?;
                let y = required("y", tensors.output("y", &moe.result_shape()))?;
                let saved = tensors.output("saved", &moe.saved_shape())?;
                return moe.forward(y, saved, &options);
            }
            Operation::MoeBackward => {
                let (moe, wanted) = (self.layer(tensors)?, self.gradients(tensors)?);
                return moe.backward(input("dy")?, input("saved")?, wanted, &options);
            }
        };
        let out = required("out", tensors.output("out", &product.result_shape().as_slice()[0]))?;
        product.plan(out, &options)
    }

    fn weights<'a>(&self, tensors: &impl Tensors<'a>, name: &str) -> Result<Tensor<'a>> {
        let stored = required(name, tensors.input(name))?;
        Ok(if self.transposed { stored.transposed() } else { stored })
    }

    fn layer<'a>(&self, tensors: &impl Tensors<'a>) -> Result<Moe<'a>> {
        let activation = required("activation", Ok(self.activation.as_ref()))?.resolve()?;
        let (w_in, w_out) = (self.weights(tensors, "w_in")?, self.weights(tensors, "w_out")?);
        let mut experts = Experts::new(w_in, w_out, activation);
        if let Some(bias) = tensors.input("bias_in")? {
            experts = experts.bias_in(bias);
        }
        if let Some(bias) = tensors.input("bias_out")? {
            experts = experts.bias_out(bias);
        }
        let x = required("x", tensors.input("x"))?;
        let mut moe = match (tensors.input("expert_ids")?, tensors.input("group_sizes")?) {
            (Some(ids), None) => Moe::unweighted(x, &experts, ids)?,
            (None, Some(sizes)) => Moe::sorted(x, &experts, Groups::sizes(sizes))?,
            _ => {
                let rule = "pass exactly one of `expert_ids` and `group_sizes`";
                return Err(Error::InvalidArgument(rule.into()));
            }
        };
        if let Some(weights) = tensors.input("expert_weights")? {
            moe = moe.with_expert_weights(weights)?;
        }
        match tensors.input("expert_map")? {
            Some(map) => moe.with_expert_map(map),
            None => Ok(moe),
        }
    }

    /// Each has the name and the shape of its input.
    fn gradients<'a>(&self, tensors: &impl Tensors<'a>) -> Result<MoeGradients<'a>> {
        let of = |name| tensors.output(name, tensors.shape_of_input(name));
        let of_weights = |name| {
            let seen = |it: TensorMut<'a>| if self.transposed { it.transposed() } else { it };
            of(name).map(|place| place.map(|it| seen(it).into()))
        };
        let mut wanted = MoeGradients::default();
        (wanted.x, wanted.expert_weights) = (of("x")?, of("expert_weights")?);
        (wanted.w_in, wanted.w_out) = (of_weights("w_in")?, of_weights("w_out")?);
        (wanted.bias_in, wanted.bias_out) = (of("bias_in")?, of("bias_out")?);
        Ok(wanted)
    }
}
