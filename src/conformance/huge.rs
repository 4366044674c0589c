//! Cases whose sizes overflow 32-bit arithmetic.

use std::sync::atomic::Ordering;

use super::periodic::{Layer, Pass};
use super::spec::Call;
use super::{Context, Shortfall, Spec, Verdict};
use crate::{Error, Stream};

fn check_layer(context: &Context, sizes: &[usize], k: usize, n: usize) -> Verdict {
    let mut stream = Stream::new(context.device)?;
    let options = context.adapt(Spec::new(Call::Rows, &[]))?.options;
    for pass in [Pass::Forward, Pass::InputGradient, Pass::WeightGradient] {
        let layer = Layer { sizes, k, n, dtype: context.input(), is_real: false };
        let mut problem = layer.prepare(&stream, pass).map_err(|error| match error {
            Error::OutOfMemory(cause) => Shortfall::Skipped(cause),
            error => error.into(),
        })?;
        problem.plan(&options)?.run(&mut stream)?;
        problem.verify(&stream)?;
        context.checked.fetch_add(1, Ordering::Relaxed);
    }
    Ok(())
}

/// First the weights, then the rows.
pub fn over_4_gib(context: &Context) -> Verdict {
    if !context.is_full {
        return Err(Shortfall::Skipped("it needs a GPU and a full run".into()));
    }
    check_layer(context, &[1; 64], 4096, 14336)?;
    check_layer(context, &[524_288, 1024], 4096, 64)
}

pub fn extreme_aspect(context: &Context) -> Verdict {
    check_layer(context, &[context.scaled(3_000_000, 30_000)], 8, 8)?;
    check_layer(context, &[16], 8, context.scaled(8_388_616, 32_776))
}
