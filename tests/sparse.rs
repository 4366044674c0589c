//! Layouts, and what block-sparse GEMMs refuse. Results are the conformance suite's business.

use groupmm::{BlockLayout, Device, Error, Options, Result, Sparse, Stream, Tensor, TensorMut};
use groupmm::{dsd, sdd};
use rstest::rstest;

fn cpu() -> Stream {
    Stream::new(Device::cpu()).unwrap()
}

/// The sum of the numbers of each block row's blocks, counting from 1, as `dsd` finds it.
fn numbers_in_rows(layout: &BlockLayout) -> Vec<f32> {
    let ([heads, rows, cols], blocks) = (layout.shape(), layout.blocks());
    let values = Vec::from_iter((0..blocks * 256).map(|i| (1 + i / 256) as f32 / 16.0));
    let (ones, mut out) = (vec![1.0f32; heads * cols * 16], vec![0.0f32; heads * rows * 16]);
    let a = Sparse::new(Tensor::new(&values, &[blocks, 16, 16]).unwrap(), layout);
    let b = Tensor::new(&ones, &[heads, cols * 16, 1]).unwrap();
    let d = TensorMut::new(&mut out, &[heads, rows * 16, 1]).unwrap();
    dsd(a, b, d, &Options::default()).unwrap().run(&mut cpu()).unwrap();
    out.into_iter().step_by(16).collect()
}

#[test]
fn a_mask_has_any_strides_and_its_blocks_go_by_head_then_row() {
    let mask = Tensor::new(&[0i64, 1, 0, 0, 1, 0, 0, 1], &[2, 2, 2]).unwrap().transposed();
    let layout = BlockLayout::from_mask(&mut cpu(), mask, 16).unwrap();
    assert_eq!((layout.shape(), layout.block(), layout.blocks()), ([2, 2, 2], 16, 3));
    assert_eq!(numbers_in_rows(&layout), [0.0, 1.0, 2.0, 3.0]);
}

#[test]
fn a_refused_update_leaves_the_layout_as_it_was() {
    let (starts, columns) = ([0, 1, 1], [0]);
    let mut layout =
        BlockLayout::from_bsr(&mut cpu(), (&starts).into(), (&columns).into(), [1, 2, 1], 16)
            .unwrap();
    assert!(layout.update((&[0, 0, 1]).into(), (&[1]).into()).is_err());
    assert!(layout.update((&[0, 0, 2]).into(), (&[0, 0]).into()).is_err());
    assert_eq!(numbers_in_rows(&layout), [1.0, 0.0]);
    layout.update((&[0, 0, 1]).into(), (&columns).into()).unwrap().run(&mut cpu()).unwrap();
    assert_eq!(numbers_in_rows(&layout), [0.0, 1.0]);
}

#[test]
fn a_layout_of_the_most_block_rows_takes_memory_only_for_those() {
    let starts = vec![0; (1 << 20) + 1];
    let shape = [1, 1 << 20, 1 << 20];
    BlockLayout::from_bsr(&mut cpu(), (&starts).into(), (&[0; 0]).into(), shape, 128).unwrap();
    assert!(groupmm::raw::block_layout_len(shape, 128, 0).unwrap() < 8 << 20);
}

fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let (Error::InvalidArgument(message) | Error::InvalidType(message)) = outcome.unwrap_err()
    else {
        panic!("it is another kind of error");
    };
    assert!(message.contains(words), "{message}");
}

#[rstest]
#[case(&[1, 2, 2], &[0, 2, 1], 16, "`mask` has -1 at head 0, row 1, column 0")]
#[case(&[2], &[1], 16, "`mask` has shape [2]")]
#[case(&[1, 2], &[1, 1], 8, "`block` is 8")]
#[case(&[1 << 10, 1 << 11, 1 << 20], &[0, 0, 0], 16, "the limit is 1048576")]
fn bad_masks(
    #[case] shape: &[usize],
    #[case] strides: &[usize],
    #[case] block: usize,
    #[case] words: &str,
) {
    let mask = Tensor::strided(&[0, 1, -1, 0], 0, shape, strides).unwrap();
    assert_refused(BlockLayout::from_mask(&mut cpu(), mask, block), words);
}

#[rstest]
#[case([1, 1, 2], &[1, 1], &[0], "`row_starts[0]` is 1")]
#[case([1, 1, 2], &[0, 1], &[-1], "`columns[0]` is -1")]
#[case([2, 1, 2], &[0, 1], &[0], "`row_starts` has 2 elements, but needs 3")]
#[case([1, 1, 0], &[0, 1], &[0], "has no place for one")]
fn bad_indices(
    #[case] shape: [usize; 3],
    #[case] starts: &[i32],
    #[case] columns: &[i64],
    #[case] words: &str,
) {
    let layout = BlockLayout::from_bsr(&mut cpu(), starts.into(), columns.into(), shape, 16);
    assert_refused(layout, words);
}

#[test]
fn a_result_needs_memory_for_each_block() {
    let layout = BlockLayout::from_mask(&mut cpu(), Tensor::new(&[1; 2], &[1, 2]).unwrap(), 16);
    let (layout, x, mut out) = (layout.unwrap(), [0.0f32; 32], [0.0f32; 256]);
    let (a, b) = (Tensor::new(&x[..16], &[16, 1]).unwrap(), Tensor::new(&x, &[1, 32]).unwrap());
    let out = TensorMut::strided(&mut out, 0, &[2, 16, 16], &[0, 16, 1]).unwrap();
    assert_refused(sdd(a, b, Sparse::new(out, &layout), &Options::default()), "overlaps itself");
}
