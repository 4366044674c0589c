//! Each allocation whose size follows the input fails in turn. The call must then say so and leave
//! its output alone. One that cannot fail aborts this test.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use groupmm::{Activation, BlockLayout, Device, E4m3, Error, Experts, Groups, Moe, MoeGradients};
use groupmm::{Options, Product, RankDim, Result, Scaling, Segments, Sparse, Stream, Tensor};
use groupmm::{TensorMut, Weights};

/// So many groups, rows or columns make each such allocation at least as many bytes.
const MANY: usize = 1 << 14;

thread_local! {
    /// How many large allocations succeed before one fails.
    static GRANTS: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Stingy;

// SAFETY: it passes everything on to the system's allocator, or fails.
unsafe impl GlobalAlloc for Stingy {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let left = GRANTS.get().filter(|_| layout.size() >= MANY);
        if left.inspect(|left| GRANTS.set(left.checked_sub(1))) == Some(0) {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Stingy = Stingy;

/// Makes one of the test's own lists, which does not fail.
fn list<T>(items: impl Iterator<Item = Result<T>>) -> Vec<T> {
    let grants = GRANTS.take();
    let items = items.map(Result::unwrap).collect();
    GRANTS.set(grants);
    items
}

/// `call` turns `MANY` sevens into `expected`. Returns how many allocations it needs.
fn survives(expected: f32, call: impl Fn(&mut [f32], &mut Stream) -> Result<()> + Sync) -> usize {
    let attempt = |grants| {
        let (mut out, mut stream) = (vec![7.0; MANY], Stream::new(Device::cpu()).unwrap());
        GRANTS.set(grants);
        let outcome = call(&mut out, &mut stream);
        GRANTS.set(None);
        assert!(matches!(outcome, Ok(()) | Err(Error::OutOfMemory(_))), "{outcome:?}");
        let wanted = if outcome.is_ok() { expected } else { 7.0 };
        assert_eq!(out.iter().find(|&&value| value != wanted), None, "{outcome:?}");
        outcome.is_ok()
    };
    // One thread does all the work, and its first call makes its buffers, which are of fixed size.
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(|| {
        assert!(attempt(None));
        (0..).position(|grants| attempt(Some(grants))).unwrap()
    })
}

/// One value, repeated.
fn all<'a, T: groupmm::Element>(value: &'a [T; 1], shape: &[usize]) -> Result<Tensor<'a>> {
    Tensor::strided(value, 0, shape, &[0; 3][..shape.len()])
}

fn many<'a>(value: &'a [f32; 1], shape: &[usize]) -> Vec<Tensor<'a>> {
    list((0..MANY).map(|_| all(value, shape)))
}

fn each_of<'a>(out: &'a mut [f32], shape: &[usize]) -> Vec<TensorMut<'a>> {
    list(out.chunks_mut(1).map(|one| TensorMut::new(one, shape)))
}

#[test]
fn many_groups_with_a_bias() {
    survives(7.5, |out, stream| {
        let groups = Groups::sizes(all(&[1], &[MANY])?);
        Product::ragged_rows(all(&[2f32], &[MANY, 1])?, many(&[3.0], &[1, 1]), groups)?
            .with_bias(all(&[1.5f32], &[MANY, 1])?)?
            .plan(TensorMut::new(out, &[MANY, 1])?, &Options::default())?
            .run(stream)
    });
}

#[test]
fn long_lists() {
    survives(6.0, |out, stream| {
        Product::list(many(&[2.0], &[1, 1]), many(&[3.0], &[1, 1]))?
            .plan(each_of(out, &[1, 1]), &Options::default())?
            .run(stream)
    });
    // Outer dimensions with no single stride are copied through the workspace.
    survives(8.0, |out, stream| {
        let strided = (0..MANY).map(|_| Tensor::strided(&[2f32; 2], 0, &[2, 2, 1], &[0, 1, 1]));
        Product::column_sums(list(strided), None)?
            .plan(each_of(out, &[1]), &Options::default())?
            .run(stream)
    });
}

#[test]
fn an_id_for_each_row_is_copied_once() {
    let ids = Vec::from_iter((0..MANY as i32).map(|row| row % 2));
    let allocations = survives(6.0, |out, stream| {
        let (x, weights) = (all(&[2f32], &[MANY, 1])?, all(&[3f32], &[2, 1, 1])?);
        Product::segments(x, weights, &Segments::per_row(&ids), RankDim::N)?
            .plan(TensorMut::new(out, &[MANY, 1])?, &Options::default())?
            .run(stream)
    });
    assert_eq!(allocations, 1);
}

#[test]
fn many_adapters_and_many_outputs() {
    let one = |adapters| all(&[2f32], &[adapters, 1, 1]).map(Weights::from);
    survives(11.0, |out, stream| {
        let segments = Segments::new(Groups::sizes(all(&[1], &[MANY])?))
            .ranks(all(&[1], &[MANY])?)
            .scales(all(&[0.5f32], &[MANY])?);
        let output = (TensorMut::new(out, &[MANY, 1])?, many(&[2.0], &[1, 1]).into(), one(MANY)?);
        groupmm::lora(all(&[2f32], &[MANY, 1])?, [output], &segments, &Options::default())?
            .run(stream)
    });
    survives(15.0, |out, stream| {
        let outputs = each_of(out, &[1, 1]).into_iter();
        let outputs = outputs.map(|y| (y, one(1).unwrap(), one(1).unwrap()));
        let segments = Segments::per_row(&[0]);
        groupmm::lora(all(&[2f32], &[1, 1])?, outputs, &segments, &Options::default())?.run(stream)
    });
}

#[test]
fn quantising_needs_no_memory() {
    let shapes = [[1, MANY], [MANY, 1]];
    for (scaling, [rows, cols]) in [Scaling::Tensor, Scaling::Row, Scaling::Block]
        .into_iter()
        .flat_map(|scaling| shapes.map(|shape| (scaling, shape)))
    {
        let allocations = survives(448.0, |out, stream| {
            let (mut codes, mut scales) = ([E4m3::from_f32(0.0); MANY], [0f32; MANY]);
            let shape = scaling.shape_for(rows, cols);
            let scales = TensorMut::new(&mut scales[..shape.iter().product()], &shape)?;
            let outputs = (TensorMut::new(&mut codes, &[rows, cols])?, scales);
            let x = all(&[896f32], &[rows, cols])?;
            groupmm::quantize_fp8(x, outputs, scaling, &Options::default())?.run(stream)?;
            out.iter_mut().zip(codes).for_each(|(out, code)| *out = code.to_f32());
            Ok(())
        });
        assert_eq!(allocations, 0);
    }
}

#[test]
fn a_layer_of_many_experts() {
    let layer = || {
        let experts = Experts::new(many(&[2.0], &[1, 1]), many(&[3.0], &[1, 1]), Activation::Relu);
        let (ids, weights) = (all(&[5], &[1, 1])?, all(&[1f32], &[1, 1])?);
        Moe::new(all(&[1f32], &[1, 1])?, &experts, ids, weights)
    };
    survives(6.0, |out, stream| {
        let mut y = [0f32];
        layer()?
            .forward(TensorMut::new(&mut y, &[1, 1])?, None, &Options::default())?
            .run(stream)?;
        out.fill(y[0]);
        Ok(())
    });
    survives(0.0, |out, stream| {
        let (mut dx, mut gradients) = ([0f32], MoeGradients::default());
        gradients.x = Some(TensorMut::new(&mut dx, &[1, 1])?);
        gradients.w_in = Some(each_of(out, &[1, 1]).into());
        let (dy, saved) = (all(&[0f32], &[1, 1])?, all(&[2f32], &[1, 1])?);
        layer()?.backward(dy, saved, gradients, &Options::default())?.run(stream)
    });
}

#[test]
fn a_layout_of_many_block_rows_and_blocks() {
    survives(32.0, |out, stream| {
        let layout = BlockLayout::from_mask(stream, all(&[1u8], &[MANY, 1])?, 16)?;
        let blocks = Sparse::new(all(&[2f32], &[MANY, 16, 16])?, &layout);
        let mut sums = stream.zeros::<f32>(16 * MANY)?;
        let column = TensorMut::new(&mut sums, &[16 * MANY, 1])?;
        groupmm::dsd(blocks, all(&[1f32], &[16, 1])?, column, &Options::default())?.run(stream)?;
        out.copy_from_slice(&stream.download(&sums)?[..MANY]);
        Ok(())
    });
}
