//! GEMMs of every form, through the Rust API.
#![no_main]

use groupmm::{DType, Device, Groups, Operand, Options, Plan, Product, Result, Tensor, raw};
use groupmm_fuzz::{Arena, Described, FLOATS, Form, Operands};

fn tensor(it: &Described) -> Result<Tensor<'static>> {
    // SAFETY: only tables are read in planning, and `Arena` runs only what lies within it.
    unsafe { raw::tensor(Device::cpu(), it.address, it.dtype, &it.shape, &it.strides) }
}

fn plan(arena: &mut Arena) -> Option<Result<Plan<'static>>> {
    use Form::*;

    let choices = &mut arena.choices;
    let form = choices.one_of(&[Rows, Columns, RaggedK, Wgrad, BiasGradient, Batched, List]);
    let extents = choices.extents();
    let input = choices.one_of(&FLOATS);
    let output = choices.one_of(&[input, DType::F32]);
    let mut options = Options::default();
    (options.accumulate, options.keep_tail) = (choices.flag(), choices.flag());
    options.batch_invariant = choices.flag();
    options.max_sms = choices.is_flawed().then(|| choices.wild() as usize);
    options.rows_hint = choices.is_flawed().then(|| choices.wild() as usize);
    let Operands { a, b, bias, out, offsets, are_sizes } =
        arena.gemm(form, [input, output], extents);

    let planned = || {
        let (a, b) = (a.try_map(tensor)?, b.try_map(tensor)?);
        let one = |operand: &Operand<Tensor<'static>>| operand.as_slice()[0].clone();
        let to_groups =
            |offsets| if are_sizes { Groups::sizes(offsets) } else { Groups::offsets(offsets) };
        let mut product = match (form, offsets.as_ref().map(tensor).transpose()?.map(to_groups)) {
            (Rows, Some(groups)) => Product::ragged_rows(one(&a), b, groups),
            (Columns, Some(groups)) => Product::ragged_columns(a, one(&b), groups),
            (RaggedK, Some(groups)) => Product::ragged_depth(one(&a), one(&b), groups),
            (Wgrad, Some(groups)) => Product::wgrad(one(&a), one(&b), groups),
            (BiasGradient, groups) => Product::column_sums(a, groups),
            (Batched, _) => Product::batched(a, b),
            _ => Product::list(a.as_slice().to_vec(), b.as_slice().to_vec()),
        }?;
        if let Some(bias) = &bias {
            product = product.with_bias(bias.try_map(tensor)?)?;
        }
        // SAFETY: as in `tensor`.
        let out = out.try_map(|it| unsafe {
            raw::tensor_mut(Device::cpu(), it.address, it.dtype, &it.shape, &it.strides)
        });
        product.plan(out?, &options)
    };
    arena.can_plan().then(planned)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut arena = Arena::new(bytes);
    let Some(Ok(mut plan)) = plan(&mut arena) else { return };
    let bytes = plan.workspace_bytes();
    assert!(plan.explain().to_string().contains(&plan.kernel().name));
    arena.verify(bytes, |workspace| {
        // SAFETY: the arena holds every tensor, and the workspace has that size.
        let ran = unsafe { raw::run(&mut plan, std::ptr::null_mut(), workspace, bytes) };
        ran.expect("a plan can no longer be refused");
    });
});
