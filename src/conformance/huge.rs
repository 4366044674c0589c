//! Cases whose sizes overflow 32-bit arithmetic.

use std::sync::atomic::Ordering;

use super::array::Array;
use super::periodic::{Layer, Pass};
use super::spec::{BY_COLUMNS, Call};
use super::streams::copy;
use super::subject::Subject;
use super::{Context, Shortfall, Spec, Verdict, each_accepted, ensure};
use crate::view::View;
use crate::{Buffer, Error, Operand, Stream};

fn skipping_if_too_large(error: Error) -> Shortfall {
    match error {
        Error::OutOfMemory(cause) => Shortfall::Skipped(cause),
        error => error.into(),
    }
}

fn check_layer(context: &Context, sizes: &[usize], k: usize, n: usize) -> Verdict {
    let mut stream = Stream::new(context.device)?;
    let options = context.adapt(Spec::new(Call::Rows, &[]))?.options;
    each_accepted([Pass::Forward, Pass::InputGradient, Pass::WeightGradient], |pass| {
        let layer = Layer { sizes, k, n, dtype: context.input(), is_real: false };
        let mut problem = layer.prepare(&stream, pass).map_err(skipping_if_too_large)?;
        problem.plan(&options)?.run(&mut stream)?;
        problem.verify(&stream)?;
        context.checked.fetch_add(1, Ordering::Relaxed);
        Ok(())
    })
}

/// Copies a tensor into a layout with a huge leading dimension, in which its groups lie side by
/// side along the contiguous dimension.
pub(super) fn spread(
    stream: &Stream,
    near: &View,
    stride_bytes: usize,
) -> Verdict<(Buffer<u8>, View)> {
    let (shape, bytes) = (near.shape(), near.dtype.bytes());
    let last = shape.len() - 1;
    let (along, across) =
        if near.axes[last].stride == 1 { (last, last - 1) } else { (last - 1, last) };
    let mut strides = vec![shape[along].next_multiple_of(8); shape.len()];
    (strides[along], strides[across]) = (1, stride_bytes / bytes);
    let buffer = Buffer::allocate(stream.device(), shape[across] * stride_bytes)
        .map_err(skipping_if_too_large)?;
    let far = View::new(stream.device(), buffer.address(), near.dtype, &shape, &strides)?;
    copy(stream, &far, near)?;
    Ok((buffer, far))
}

/// One group spans over 4 GiB in each operand in turn. Little of that is touched, so it is quick.
fn huge_leading_dimensions(context: &Context) -> Verdict {
    const MIB: usize = 1 << 20;
    let mut stream = Stream::new(context.device)?;
    let long = |call| Spec::new(call, &[1100, 30]);
    let short = Spec::new(Call::Rows, &[5, 9]);
    let problems = [
        (long(Call::Rows), 4 * MIB),
        (long(Call::Wgrad), 4 * MIB),
        (Spec { is_bias_gradient: true, ..long(Call::Wgrad) }, 4 * MIB),
        (Spec { k: 1088, ..short.clone() }, 4 * MIB),
        (Spec { n: 1088, b: BY_COLUMNS, ..short }, 4 * MIB),
        // Here one tile spans it.
        (Spec::new(Call::Rows, &[260]), 16 * MIB),
    ];
    each_accepted(problems, |(spec, stride_bytes)| {
        let fixture = context.fixture(&stream, spec)?;
        let mut buffers = Vec::new();
        let mut spread = |operand: &Operand<Array>| {
            operand.try_map(|array| {
                let (buffer, view) = spread(&stream, &array.view(), stride_bytes)?;
                buffers.push(buffer);
                Verdict::Ok(view)
            })
        };
        let [a, b, d] = [spread(&fixture.a)?, spread(&fixture.b)?, spread(&fixture.d)?];
        fixture.plan_on([a, b, d.clone()])?.run(&mut stream)?;
        copy(&stream, &fixture.d.as_slice()[0].view(), &d.as_slice()[0])?;
        fixture.verify(&stream)
    })
}

/// A full run also fills over 4 GiB: first with weights, then with rows.
pub fn over_4_gib(context: &Context) -> Verdict {
    huge_leading_dimensions(context)?;
    if context.is_full {
        check_layer(context, &[1; 64], 4096, 14336)?;
        check_layer(context, &[524_288, 1024], 4096, 64)?;
    }
    Ok(())
}

/// The runtime must not keep the error for a later call.
pub fn after_running_out_of_memory(context: &Context) -> Verdict {
    let stream = Stream::new(context.device)?;
    let fixture = context.fixture(&stream, Spec::new(Call::Rows, &[5, 9]))?;
    let refusal = stream.zeros::<u8>(1 << 60).map(drop);
    ensure!(matches!(refusal, Err(Error::OutOfMemory(_))), "an exbibyte gave {refusal:?}");
    fixture.launch(&stream)?;
    fixture.verify(&stream)
}

pub fn extreme_aspect(context: &Context) -> Verdict {
    check_layer(context, &[context.scaled(3_000_000, 30_000)], 8, 8)?;
    check_layer(context, &[16], 8, context.scaled(8_388_616, 32_776))
}
