//! Cases about quantising, whose every bit is defined.

use std::sync::atomic::Ordering;

use fastrand::Rng;

use super::array::Array;
use super::fp8::SCALINGS;
use super::spec::{Arrangement, BY_COLUMNS, BY_ROWS, Order, Padding};
use super::workspace::Workspace;
use super::{Context, Shortfall, Verdict, ensure};
use crate::ir::{BLOCK, Operation};
use crate::{DType, Options, Scaling, Stream, Tensor, TensorMut, quantize_fp8};

/// The element at a row and a column, for that format.
type Value = fn(&mut Rng, [usize; 2], DType) -> f32;

#[derive(Debug, Clone, Copy)]
struct Sheet {
    rows: usize,
    cols: usize,
    /// Of the input, the output and the scales.
    arrangements: [Arrangement; 3],
    max_sms: Option<usize>,
    value: Value,
}

impl Sheet {
    /// Each row and each block has a magnitude of its own.
    fn new(rows: usize, cols: usize) -> Self {
        let value = |rng: &mut Rng, [row, col]: [usize; 2], _| {
            (rng.f32() - 0.5) * (1 + row % 7 + col / BLOCK % 5) as f32
        };
        Self { rows, cols, arrangements: [BY_ROWS; 3], max_sms: None, value }
    }
}

/// The whole allocations of the output and of its scales, as they must become.
fn reference(x: &Array, out: &Array, scales: &Array, scaling: Scaling) -> [Vec<f32>; 2] {
    let (mut codes, mut maxima) = (out.values.clone(), scales.values.clone());
    scales.places(None).each().for_each(|place| maxima[place] = 0.0);
    let (from, to) = (x.places(None), out.places(None));
    let elements = || (0..from.rows.len()).flat_map(|i| (0..from.cols.len()).map(move |j| (i, j)));
    let value = |i: usize, j: usize| x.values[from.rows[i] + from.cols[j]];
    let owner = |i: usize, j: usize| match scaling {
        Scaling::Tensor => scales.place(&[0]),
        Scaling::Row => scales.place(&[i]),
        Scaling::Block => scales.place(&[i, j / BLOCK]),
    };
    for (i, j) in elements() {
        let (most, size) = (&mut maxima[owner(i, j)], value(i, j).abs());
        if size.is_nan() || size > *most {
            *most = size;
        }
    }
    let largest = out.dtype.largest();
    let scale = |most: f32| (most / largest).clamp(f32::MIN_POSITIVE, f32::INFINITY);
    let scales = Vec::from_iter(maxima.into_iter().map(scale));
    for (i, j) in elements() {
        codes[to.rows[i] + to.cols[j]] = out.dtype.round(value(i, j) / scales[owner(i, j)]);
    }
    [codes, scales]
}

fn check_one(
    stream: &Stream,
    sheet: Sheet,
    [input, format]: [DType; 2],
    scaling: Scaling,
) -> Verdict {
    let Sheet { rows, cols, arrangements, max_sms, value } = sheet;
    let mut x = Array::new(stream, input, &[rows, cols], arrangements[0])?;
    let mut out = Array::new(stream, format, &[rows, cols], arrangements[1])?;
    let shape = if scaling == Scaling::Tensor { vec![1] } else { scaling.shape_for(rows, cols) };
    let mut scales = Array::new(stream, DType::F32, &shape, arrangements[2])?;
    let rng = &mut Rng::with_seed(cols as u64);
    x.fill(None, |row, col| value(rng, [row, col], format));
    [&mut x, &mut out, &mut scales].into_iter().try_for_each(|array| array.upload(stream))?;

    let outputs = (TensorMut::from_view(out.view()), TensorMut::from_view(scales.view()));
    let options = Options { max_sms, ..Options::default() };
    let mut plan = quantize_fp8(Tensor::from_view(x.view()), outputs, scaling, &options)?;
    let workspace = Workspace::new(stream, plan.workspace_bytes())?;
    // SAFETY: the stream is live, and the arrays and the workspace outlive the downloads.
    unsafe { workspace.run(&mut plan, stream.queue().stream) }?;

    let [codes, expected_scales] = reference(&x, &out, &scales, scaling);
    for (name, array, expected) in [("scales", &scales, expected_scales), ("out", &out, codes)] {
        for (at, (found, wanted)) in array.download(stream)?.into_iter().zip(expected).enumerate() {
            ensure!(
                found.to_bits() == wanted.to_bits() || (found.is_nan() && wanted.is_nan()),
                "element {at} of the allocation of `{name}` is {found:e}, not {wanted:e}, from \
                 {input} to {format} with {scaling} scaling, in {sheet:?}"
            );
        }
    }
    Ok(())
}

/// Each sheet with each scaling and to each format. Scaled down, the formats take turns.
fn check(context: &Context, sheets: impl IntoIterator<Item = Sheet>) -> Verdict {
    if context.kernel.is_some_and(|kernel| kernel.operation != Operation::Aux) {
        return Err(Shortfall::Unsupported);
    }
    let stream = Stream::new(context.device)?;
    let mut formats = DType::FP8.into_iter().cycle();
    for sheet in sheets {
        for scaling in SCALINGS {
            for format in formats.by_ref().take(context.scaled(2, 1)) {
                check_one(&stream, sheet, [context.input(), format], scaling)?;
                context.checked.fetch_add(1, Ordering::Relaxed);
            }
        }
    }
    Ok(())
}

pub fn quantize_shapes(context: &Context) -> Verdict {
    let small = [(0, 128), (3, 0), (0, 0), (1, 1), (5, 127), (3, 128), (9, 129), (2, 2312)];
    let large = context.scaled(&[(3000, 392), (70_000, 8), (3, 70_001)][..], &[]);
    check(context, small.iter().chain(large).map(|&(rows, cols)| Sheet::new(rows, cols)))
}

pub fn quantize_layouts(context: &Context) -> Verdict {
    let odd = Arrangement(Order::RowMajor, Padding::Odd);
    let scattered = Arrangement(Order::Scattered, Padding::None);
    let layouts = [[odd, BY_ROWS, BY_COLUMNS], [BY_ROWS, odd, scattered], [BY_COLUMNS; 3]];
    let sheet = Sheet::new(context.scaled(300, 11), 264);
    let sheets = layouts.into_iter().zip(1..);
    check(
        context,
        sheets.map(|(arrangements, n)| Sheet { arrangements, max_sms: Some(n), ..sheet }),
    )
}

/// The scale is 1 or 7, and the elements over it lie halfway between each two codes.
pub fn quantize_ties(context: &Context) -> Verdict {
    fn tie(col: usize, format: DType) -> f32 {
        let code = (col % BLOCK) as u8;
        let middle = (format.decode(&[code]) + format.decode(&[code.saturating_sub(1)])) / 2.0;
        let size = if middle < format.largest() && code > 0 { middle } else { format.largest() };
        if col < BLOCK { size } else { -size }
    }
    let sheet = Sheet::new(2, 2 * BLOCK);
    check(
        context,
        [
            Sheet { value: |_, [_, col], format| tie(col, format), ..sheet },
            // A product with the scale's reciprocal would miss these.
            Sheet { value: |_, [_, col], format| 7.0 * tie(col, format), ..sheet },
        ],
    )
}

pub fn quantize_extremes(context: &Context) -> Verdict {
    fn or_drawn(rng: &mut Rng, special: Option<f32>) -> f32 {
        special.unwrap_or_else(|| rng.f32() - 0.5)
    }
    let values: [Value; 6] = [
        |_, [_, col], _| if col % 3 == 0 { -0.0 } else { 0.0 },
        |rng, [row, col], _| or_drawn(rng, (row == 1 || col / BLOCK == 1).then_some(0.0)),
        // Around the least scale, and among the subnormals of each type.
        |rng, [row, _], _| (rng.f32() - 0.5) * [1e-35, 3e-37, 1e-38][row],
        |rng, [row, _], _| (rng.f32() - 0.5) * [1e-6, 1e-23, 1e5][row],
        |rng, at, _| or_drawn(rng, (at == [1, 130]).then_some(f32::NAN)),
        |rng, at, _| or_drawn(rng, (at == [2, 263]).then_some(f32::NEG_INFINITY)),
    ];
    check(context, values.map(|value| Sheet { value, ..Sheet::new(3, 264) }))
}
