//! Remembers how kernels rank for a layer's GEMMs. A layer weighs tens of those in each pass, and a
//! model repeats them in each of its layers.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::device::Device;
use crate::ir::{DType, Features, Form, Format, Function, Gating, Gemm, Hints, Layout, Offsets};
use crate::ir::{Operand, Operation, Shape};
use crate::select::{self, Ranking};

/// A thread forgets all shapes once it has seen so many, as it soon does if the tokens vary.
const MOST_SHAPES: usize = 128;
/// Hints and strides may vary without end too, so it keeps only the latest of each shape.
const MOST_OF_ONE_SHAPE: usize = 16;

/// All that selection reads of an operand.
#[derive(PartialEq)]
struct Side {
    format: Format,
    layout: Layout,
    alignment_bytes: usize,
    contiguous_multiple: Option<usize>,
    leading_dimension_bytes: usize,
    is_indexed: bool,
    /// Of its scales and its zero points.
    table_strides: [[usize; 3]; 2],
}

/// All that selection reads of a layer's GEMM, but for its shape. It has no address.
#[derive(PartialEq)]
struct Signature {
    device: Device,
    kind: (Operation, Form, Features),
    groups: usize,
    sides: [Side; 3],
    extra: Option<(usize, [Side; 2])>,
    /// With its width, and whether it is the backward pass.
    activation: Option<(Function, Gating, usize, bool)>,
    /// Whether it keeps the tail, and the types of the bias and of the tokens.
    epilogue: (bool, Option<DType>, Option<DType>),
    hints: Hints,
}

impl Side {
    fn of(operand: &Operand) -> Self {
        let tables = [operand.scales, operand.zero_points];
        Self {
            format: operand.format,
            layout: operand.layout,
            alignment_bytes: operand.alignment_bytes,
            contiguous_multiple: operand.contiguous_multiple,
            leading_dimension_bytes: operand.leading_dimension_bytes,
            is_indexed: operand.row_index.is_some(),
            table_strides: tables
                .map(|it| [it.group_stride, it.first.row_stride, it.first.col_stride]),
        }
    }
}

impl Signature {
    fn of(device: Device, gemm: &Gemm) -> Option<Self> {
        let Gemm { geometry, a, b, d, epilogue, hints, extra, .. } = gemm;
        // Only a layer's own sort leaves offsets in scratch.
        let is_of_layer = matches!(geometry.offsets, Offsets::Scratch(_));
        (is_of_layer && gemm.adapters.is_none() && gemm.slots.is_none()).then(|| Self {
            device,
            kind: (gemm.operation(), geometry.form, gemm.features()),
            groups: geometry.groups,
            sides: [a, b, d].map(Side::of),
            extra: extra.as_ref().map(|it| (it.k, [&it.a, &it.b].map(Side::of))),
            activation: (epilogue.activation).map(|it| {
                (it.formula.function, it.formula.gating, it.width, it.backward.is_some())
            }),
            epilogue: (
                epilogue.keep_tail,
                epilogue.bias.as_ref().map(Operand::dtype),
                epilogue.token_dtype,
            ),
            hints: *hints,
        })
    }
}

type Known = HashMap<Shape, Vec<(Signature, Ranking)>>;

/// [`select::rank`] of the device's kernels.
pub(super) fn ranking(device: Device, gemm: &Gemm) -> Ranking {
    thread_local! {
        static KNOWN: RefCell<Known> = RefCell::default();
    }
    let rank = || select::rank(device.backend().kernels(), gemm, device.info());
    let Some(signature) = Signature::of(device, gemm) else { return rank() };
    let look_up = |known: &RefCell<Known>| {
        let known = &mut *known.borrow_mut();
        if known.len() >= MOST_SHAPES {
            known.clear();
        }
        let of_shape = known.entry(gemm.geometry.shape).or_default();
        if let Some((_, found)) = of_shape.iter().find(|(other, _)| *other == signature) {
            debug_assert_eq!(*found, rank(), "a signature lacks what selection reads of {gemm}");
            return found.clone();
        }
        of_shape.truncate(MOST_OF_ONE_SHAPE - 1);
        of_shape.insert(0, (signature, rank()));
        of_shape[0].1.clone()
    };
    // A call may come from the destructor of another thread-local value.
    KNOWN.try_with(look_up).unwrap_or_else(|_| rank())
}
