//! The safe Rust API, on host slices. Results are the conformance suite's business.

use groupmm::{
    DType, Device, Error, Groups, Operand, Options, Product, RankDim, Result, Segments, Stream,
    Tensor, TensorMut, bf16, lora, raw,
};
use rstest::rstest;

fn message<T>(result: Result<T>) -> String {
    result.err().expect("it is refused").to_string()
}

#[test]
fn a_plan_runs_on_slices_again_and_again() -> Result<()> {
    let (x, w0, w1, mut y) = ([1.0f32, 2.0, 3.0], [10.0f32], [100.0f32], [0.5f32; 3]);
    let weights = vec![Tensor::new(&w0, &[1, 1])?, Tensor::new(&w1, &[1, 1])?];
    let product =
        Product::ragged_rows(Tensor::new(&x, &[3, 1])?, weights, Groups::offsets(&[1i64, 2]))?;
    assert_eq!(product.result_shape(), &Operand::One(vec![3, 1]));
    let mut options = Options::default();
    options.accumulate = true;
    let mut plan = product.plan(TensorMut::new(&mut y, &[3, 1])?, &options)?;
    let mut stream = Stream::new(Device::cpu())?;
    plan.run(&mut stream)?;
    plan.run(&mut stream)?;
    assert_eq!(plan.kernel().name, "cpu_f32");
    assert_eq!(y, [20.5, 400.5, 0.5]);
    Ok(())
}

#[rstest]
fn the_stride_of_a_dimension_of_one_may_be_anything(
    #[values(1 << 32, 1 << 63, usize::MAX)] wild: usize,
) -> Result<()> {
    let (x, w, mut y) = ([2.0f32, 3.0, 4.0], [10.0f32], [f32::NAN; 3]);
    let a = Tensor::strided(&x, 0, &[3, 1], &[1, wild])?;
    let b = Tensor::strided(&w, 0, &[1, 1, 1], &[wild; 3])?;
    Product::ragged_rows(a, b, Groups::sizes(&[2]))?
        .plan(TensorMut::strided(&mut y, 0, &[3, 1], &[1, wild])?, &Options::default())?
        .run(&mut Stream::new(Device::cpu())?)?;
    assert_eq!(y, [20.0, 30.0, 0.0]);
    Ok(())
}

#[rstest]
#[case::past_the_end(0, &[2, 3], &[4, 1], "reaches past the storage's 6 elements")]
#[case::offset(1, &[2, 3], &[3, 1], "offset 1")]
#[case::huge_offset(usize::MAX, &[1], &[1], "address space")]
#[case::overflow(0, &[3, 3], &[usize::MAX / 2 + 1, 1], "address space")]
#[case::ranks(0, &[2, 3], &[1], "same length")]
fn a_view_stays_inside_its_storage(
    #[case] offset: usize,
    #[case] shape: &[usize],
    #[case] strides: &[usize],
    #[case] cause: &str,
) {
    let message = message(Tensor::strided(&[0.0f32; 6], offset, shape, strides));
    assert!(message.contains(cause), "{message}");
}

#[test]
fn a_dense_view_covers_all_of_its_storage() {
    assert!(
        message(Tensor::new(&[0.0f32; 6], &[2, 2])).contains("4 elements, but the storage has 6")
    );
    assert!(Tensor::new(&[0.0f32; 0], &[usize::MAX, 0, usize::MAX]).is_ok());
}

#[test]
fn strides_of_unit_and_empty_dimensions_may_be_anything() -> Result<()> {
    let (x, mut y, wild) = ([2.0f32, 3.0], [0.0f32], usize::MAX);
    let a = Tensor::strided(&x, 0, &[1, 1, 2], &[wild, wild, 1])?;
    let b = Tensor::strided(&x, 0, &[1, 2, 1], &[wild, 1, wild])?;
    let out = TensorMut::strided(&mut y, 0, &[1, 1, 1], &[wild; 3])?;
    let sizes = Groups::sizes(Tensor::strided(&[1], 0, &[1], &[wild])?);
    Product::ragged_rows(a, b, sizes)?
        .plan(out, &Options::default())?
        .run(&mut Stream::new(Device::cpu())?)?;
    assert_eq!(y, [13.0]);
    Ok(())
}

#[test]
fn limits_are_reached_and_then_refused() -> Result<()> {
    let one = [bf16::ONE];
    let batch = |shape: [usize; 3]| {
        let a = Tensor::strided(&one, 0, &shape, &[0; 3])?;
        Product::batched(a.clone(), a.transposed())
    };
    batch([1 << 20, 1 << 30, 1 << 30])?;
    assert!(message(batch([(1 << 20) + 1, 1, 1])).contains("1048577 groups"));
    assert!(message(batch([1, (1 << 30) + 1, 1])).contains("dimension of 1073741825"));
    let tall = Tensor::strided(&one, 0, &[1 << 30, 1 << 30, 1 << 30, 1], &[0; 4])?;
    assert!(message(Product::column_sums(tall, Some(Groups::sizes(&[1])))).contains("flattens to"));
    Ok(())
}

#[test]
fn a_failed_allocation_is_an_error() -> Result<()> {
    let stream = Stream::new(Device::preferred()?)?;
    for len in [1 << 58, usize::MAX] {
        assert!(matches!(stream.zeros::<f32>(len), Err(Error::OutOfMemory(_))));
    }
    assert_eq!(stream.download(&stream.zeros::<f32>(2)?)?, [0.0; 2]);
    Ok(())
}

#[test]
#[allow(unsafe_code)]
fn the_raw_door_refuses_what_it_can_see() -> Result<()> {
    let (x, mut y) = ([1.0f32; 8], [0.0f32; 2]);
    let sum = |address| {
        // SAFETY: the first address is right, and the others are refused before they are read.
        let rows =
            unsafe { raw::tensor(Device::cpu(), address, DType::F32, &[2, 2, 2], &[2, 4, 1]) }?;
        Product::column_sums(rows, Some(Groups::sizes(&[4])))
    };
    let address = x.as_ptr().expose_provenance();
    let mut plan = sum(address)?.plan(TensorMut::new(&mut y, &[1, 2])?, &Options::default())?;
    // SAFETY: it is refused before the workspace is used.
    let starved = unsafe { raw::run(&mut plan, std::ptr::null_mut(), 0, 0) };
    assert!(message(starved).contains("the workspace has 0 bytes"));
    assert!(message(sum(0)).contains("null address"));
    assert!(message(sum(address + 1)).contains("not a multiple"));
    Ok(())
}

#[rstest]
#[case::f32(f32::from)]
#[case::bf16(bf16::from_f32)]
fn cpu_results_do_not_depend_on_the_number_of_threads<T: groupmm::Element>(
    #[case] convert: fn(f32) -> T,
    #[values(false, true)] is_transposed: bool,
) {
    let values = Vec::from_iter((0..700 * 700).map(|i| convert((i as f32).sin())));
    let product = |threads| {
        let (mut out, pool) =
            (vec![0.0f32; values.len()], rayon::ThreadPoolBuilder::new().num_threads(threads));
        let run = || {
            let (a, d) =
                (Tensor::new(&values, &[1, 700, 700])?, TensorMut::new(&mut out, &[1, 700, 700])?);
            let b = Tensor::new(&values, &[1, 700, 700])?;
            Product::batched(a, if is_transposed { b.transposed() } else { b })?
                .plan(d, &Options::default())?
                .run(&mut Stream::new(Device::cpu())?)
        };
        pool.build().unwrap().install(run).unwrap();
        out
    };
    assert!(product(1) == product(5));
}

#[test]
fn lora_adds_each_row_s_own_adapter() -> Result<()> {
    let mut stream = Stream::new(Device::cpu())?;
    let (x, mut y) = (stream.upload(&[1.0f32, 2.0, 3.0])?, stream.upload(&[0.5f32; 3])?);
    let (a, b) =
        (stream.upload(&[1.0f32, 9.0, 2.0, 3.0])?, stream.upload(&[5.0f32, 9.0, 1.0, 1.0])?);
    let segments = Segments::per_row(&[1, -1, 0]).ranks(&[1, 2]).scales(&[2.0f32, 1.0]);
    let (x, a, b) =
        (Tensor::new(&x, &[3, 1])?, Tensor::new(&a, &[2, 1, 2])?, Tensor::new(&b, &[2, 2, 1])?);
    let output = (TensorMut::new(&mut y, &[3, 1])?, a.clone().into(), b.into());
    lora(x.clone(), [output], &segments, &Options::default())?.run(&mut stream)?;
    assert_eq!(stream.download(&y)?, [5.5, 0.5, 30.5]);

    let refusal = Product::segments(x, a, &segments, RankDim::K).unwrap_err().to_string();
    assert_eq!(refusal, "`ranks[1]` is 2, but must be 0 to the 1 rows of `weights`");
    Ok(())
}

#[test]
fn empty_lists_take_the_type_of_their_bias() {
    let bias = Tensor::new(&[groupmm::bf16::ZERO; 0], &[0, 4]).unwrap();
    let product = Product::list(vec![], vec![]).unwrap().with_bias(bias).unwrap();
    let plan = product.plan(Vec::<TensorMut>::new(), &Options::default()).unwrap();
    assert_eq!(plan.kernel().input, groupmm::DType::Bf16);
}
