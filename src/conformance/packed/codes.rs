//! Cases that give every code every kind of scale, the extreme ones too.

use std::sync::atomic::Ordering;

use fastrand::Rng;

use super::weights::{Packed, Packing, Parts};
use super::{formats, gemm};
use crate::conformance::array::Array;
use crate::conformance::spec::{Arrangement, BY_COLUMNS, BY_ROWS, Order, Padding};
use crate::conformance::subject::Subject;
use crate::conformance::workspace::Workspace;
use crate::conformance::{Context, Shortfall, Spec, Verdict, each_accepted, ensure};
use crate::ir::Operation;
use crate::{DType, Options, Stream, TensorMut};

/// All of an 8-bit type, or else its ends and those of f16, and some between.
fn scales(context: &Context, dtype: DType) -> Vec<f32> {
    let codes = match dtype {
        DType::E8m0 | DType::E4m3 if context.is_full || context.device.is_cpu() => {
            Vec::from_iter(0..=255)
        }
        DType::E8m0 => vec![0, 1, 103, 127, 141, 253, 254, 255],
        DType::E4m3 => vec![0, 1, 0x3b, 0x7e, 0x7f, 0xbd],
        _ => return vec![0.0, 6e-8, 0.012_345_678, -1.337, 9000.0, 3e38, f32::INFINITY, f32::NAN],
    };
    codes.into_iter().map(|code| dtype.decode(&[code])).collect()
}

fn code_count(packing: Packing) -> usize {
    1 << packing.element.bits()
}

/// The widening kernel gives the very bits of the definition, in any layout.
pub fn packed_dequantize(context: &Context) -> Verdict {
    if context.kernel.is_some_and(|kernel| kernel.operation != Operation::Aux) {
        return Err(Shortfall::Unsupported);
    }
    let dtype = context.input();
    let (stream, rng) = (Stream::new(context.device)?, &mut Rng::with_seed(0));
    let odd = Arrangement(Order::RowMajor, Padding::Odd);
    for (index, packing) in Packing::ALL.into_iter().enumerate() {
        let turned = Packing { is_transposed: true, ..packing };
        let layouts = [
            (packing, BY_COLUMNS),
            (turned, BY_ROWS),
            (Packing { codes: odd, tables: BY_COLUMNS, ..packing }, odd),
        ];
        let count = if context.is_full || context.device.is_cpu() || index < 4 { 3 } else { 1 };
        for (packing, layout) in layouts.into_iter().take(count) {
            let scales = scales(context, packing.blocks.dtype);
            // A scale for each column shows them all in one matrix, and others need a matrix each.
            let (groups, cols) =
                if packing.blocks.width == 1 { (2, scales.len() + 3) } else { (scales.len(), 2) };
            let stored = [code_count(packing).max(64), cols];
            let [k, n] =
                packing.fit(if packing.is_transposed { [stored[1], stored[0]] } else { stored });
            let mut packed = Packed::new(&stream, packing, [groups, k, n])?;
            packed.upload(&stream, |[group, col, i]| Parts {
                code: ((i + col) % code_count(packing)) as u8,
                zero_point: rng.u8(..16),
                scale: scales
                    [(group + col * usize::from(packing.blocks.width == 1)) % scales.len()],
                global_scale: rng.f32() * 100.0,
            })?;
            let mut out = Array::new(&stream, dtype, &[groups, k, n], layout)?;
            out.upload(&stream)?;
            let to = TensorMut::from_view(out.view());
            let mut plan = packed.weights()?.dequantize(to, &Options::default())?;
            let workspace = Workspace::new(&stream, plan.workspace_bytes())?;
            // SAFETY: the stream is live, and the download waits for it.
            unsafe { workspace.run(&mut plan, stream.queue().stream) }?;
            let found = out.download(&stream)?;
            (0..groups).for_each(|group| {
                out.fill(Some(group), |i, j| dtype.round(packed.value(group, i, j)))
            });
            if let Some(at) = out.first_change(&found) {
                let (found, expected) = (found[at], out.values[at]);
                return Err(Shortfall::Failed(format!(
                    "element {at} is {found:e}, not {expected:e}, in {packing:?}"
                )));
            }
            context.checked.fetch_add(1, Ordering::Relaxed);
        }
    }
    Ok(())
}

/// Each column of a GEMM has one weight that is not zero, and its one row is all ones.
pub fn packed_every_code(context: &Context) -> Verdict {
    let stream = Stream::new(context.device)?;
    let inputs = [DType::Bf16, DType::F16].into_iter().cycle();
    each_accepted(formats(context).into_iter().zip(inputs), |(packing, input)| {
        // A kernel may apply those of FP8 to its accumulators, which have another range.
        let scales = if packing.element.is_packed() {
            scales(context, packing.blocks.dtype)
        } else {
            vec![0.5]
        };
        let codes = code_count(packing);
        let spec =
            Spec { input, f32_output: true, ..gemm(packing, &[1], codes * scales.len(), 64) };
        let mut fixture = context.fixture(&stream, spec)?;
        let Spec { n, k, input, .. } = fixture.spec;
        let (zero_point, packed) = (8, fixture.packed.as_mut().expect("it has been given them"));
        let zero = if packing.element == DType::U4 { zero_point } else { 0 };
        packed.upload(&stream, |[_, col, i]| Parts {
            code: if i == col % k { (col % codes) as u8 } else { zero },
            zero_point,
            scale: scales[col / codes % scales.len()],
            global_scale: 1.0,
        })?;
        let sums = Vec::from_iter(
            (0..n).map(|col| (0..k).map(|i| input.round(packed.value(0, i, col))).sum::<f32>()),
        );
        let ones = &mut fixture.a.as_mut_slice()[0];
        ones.fill(None, |_, _| 1.0);
        ones.upload(&stream)?;
        fixture.launch(&stream)?;

        // Hardware may flush a subnormal weight, or the subnormal scale 2^-127.
        let least = if input == DType::F16 {
            half::f16::MIN_POSITIVE.to_f32()
        } else {
            4.0 * f32::MIN_POSITIVE
        };
        let (out, all) = (&fixture.d.as_slice()[0], fixture.outputs(&stream)?);
        sums.into_iter().enumerate().try_for_each(|(col, expected)| {
            let (found, expected) = (all[0][out.place(&[0, col])], out.dtype.round(expected));
            ensure!(
                found == expected || (found.is_nan() && expected.is_nan()) || (found == 0.0 && expected.abs() < least),
                "code {} with the scale {:e} gave {found:e}, not {expected:e}, for {input} and {packing:?}",
                col % codes,
                scales[col / codes % scales.len()]
            );
            Ok(())
        })
    })
}
