//! The trials themselves. `backend::loader`'s tests put a second implementation through them.

use rstest::rstest;

use super::gemm::{GROUPS, LONGEST_K, k_for};
use super::trial::{Output, values};
use super::*;
use crate::ir::{DType, Epilogue, Features, Form, Format, Gemm, Geometry, Hints, Layout, Offsets};
use crate::ir::{Operand, Placement, ScaleFormat, Shape, Stack, Support, Work};
use crate::select;

fn gemms(kernel: &Kernel) -> impl Iterator<Item = Gemm> {
    let steps = trials(kernel).flat_map(|trial| {
        let trial = trial.unwrap();
        assert!(trial.memory.len() <= MEMORY_BYTES / 2, "{} has no room to work", kernel.name);
        trial.steps
    });
    steps.filter_map(|work| work.as_gemm().cloned())
}

#[test]
fn every_kernel_of_the_build_gets_several_k_blocks() {
    for kernel in crate::kernels().into_iter().filter(|it| it.operation == Operation::Gemm) {
        // Only one that does not rely on this test may have k-blocks that a trial cannot hold.
        let is_excused = 2 * kernel.tile.k >= LONGEST_K && kernel.support == Support::RunOnHardware;
        let k = k_for(kernel);
        assert!(k <= LONGEST_K && (k > 2 * kernel.tile.k || is_excused), "{}: {k}", kernel.name);
    }
}

#[test]
fn every_kernel_of_the_build_is_tried_with_what_it_declares_and_nothing_else() {
    let mut kernels = crate::kernels();
    kernels.retain(|kernel| kernel.operation != Operation::Aux);
    // Architectures repeat them.
    kernels.sort_by_key(|kernel| &kernel.name);
    kernels.dedup_by_key(|kernel| &kernel.name);
    let mut faults = Vec::new();
    for kernel in kernels {
        let (architecture_id, shared_bytes) = (*kernel.architecture_ids.start(), usize::MAX);
        let device = DeviceInfo { architecture_id, shared_bytes, sms: 64, ..<_>::default() };
        let (mut features, mut formats) = (kernel.features, kernel.formats.clone());
        for gemm in gemms(kernel) {
            assert_eq!(
                select::estimate(kernel, &gemm, &device).err(),
                None,
                "{}: {gemm}",
                kernel.name
            );
            features -= gemm.features();
            formats.retain(|pair| *pair != [gemm.a.format, gemm.b.format]);
        }
        // Its layouts may rule out some forms.
        let untried = features - Features::FORMS - Features::SPLIT_K;
        if !untried.is_empty() || !formats.is_empty() {
            faults.push(format!("{}: {untried:?}, {formats:?}", kernel.name));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn an_output_that_is_not_written_or_has_one_wrong_element_fails() {
    for kernel in crate::Device::cpu().kernels() {
        for trial in trials(kernel).map(Result::unwrap) {
            let expected = trial.expected().unwrap();
            assert!(!trial.outputs.is_empty() && trial.agrees(&expected, &expected));
            for Output { bytes, dtype, .. } in &trial.outputs {
                let mut found = expected.clone();
                found[bytes.clone()].copy_from_slice(&trial.memory[bytes.clone()]);
                assert!(
                    !trial.agrees(&found, &expected),
                    "{}: {bytes:?} are not written",
                    kernel.name
                );

                let mut found = expected.clone();
                let first = &mut found[bytes.start..][..dtype.bytes()];
                let wrong = if dtype.decode(first) == 0.0 { 1.0 } else { 0.0 };
                first.copy_from_slice(&dtype.encode(&[wrong]));
                assert!(
                    !trial.agrees(&found, &expected),
                    "{}: {bytes:?} are not compared",
                    kernel.name
                );
            }
        }
    }
}

/// No public call makes such work yet, so this holds the CPU, which is every trial's reference, to a
/// plain loop.
#[rstest]
fn the_cpu_takes_a_format_and_a_row_index_for_each_operand(
    #[values(false, true)] transposes_weights: bool,
    #[values(false, true)] batch_invariant: bool,
) {
    let (mut trial, [m, n, k]) = (Trial::default(), [6, 5, 300]);
    let scales = |block, dtype| Some(ScaleFormat { dtype, ..ScaleFormat::new(block) });
    let of_a = Format { element: DType::Bf16, scales: scales([1, 32], DType::F32) };
    let block = if transposes_weights { [2, 64] } else { [64, 2] };
    let of_b = Format { element: DType::U8, scales: scales(block, DType::F16) };
    let mut a = trial.operand(of_a, ([1, m, k], Layout::RowMajor), values(1));
    let stored = if transposes_weights { [GROUPS, n, k] } else { [GROUPS, k, n] };
    let b = trial.operand(of_b, (stored, Layout::RowMajor), values(3).map(|value| value + 2.0));
    let d = trial.blank([m, n], DType::F32);
    let (sources, targets, owners) = ([5, 0, 0, 2, 4, 1], [2, 5, 0, 1, 4, 3], [0, 0, 2, 2, 2, 2]);
    a.row_index = Some(trial.table(sources).matrix.address);
    let scattered = Operand { row_index: Some(trial.table(targets).matrix.address), ..d.into() };

    let read = |memory: &[u8], stack: Stack, dtype: DType, [group, i, j]: [usize; 3]| {
        let matrix = stack.get(group, dtype);
        let index = i * matrix.row_stride + j * matrix.col_stride;
        dtype.decode(&memory[matrix.address + dtype.bytes_of(index)..])
    };
    let value = |operand: &Operand, [group, i, j]: [usize; 3]| {
        let (Placement::Stack(data), Some(format)) = (&operand.placement, operand.format.scales)
        else {
            unreachable!()
        };
        let block = [group, i / format.block[0], j / format.block[1]];
        read(&trial.memory, *data, operand.dtype(), [group, i, j])
            * read(&trial.memory, operand.scales, format.dtype, block)
    };
    let mut expected = vec![0.0; m * n];
    for (row, col) in (0..m).flat_map(|row| (0..n).map(move |col| (row, col))) {
        let at = |i| if transposes_weights { [owners[row], col, i] } else { [owners[row], i, col] };
        expected[targets[row] * n + col] =
            (0..k).map(|i| value(&a, [0, sources[row], i]) * value(&b, at(i))).sum();
    }

    let ends = Offsets::Host(vec![2, 2, 6].into());
    let geometry = Geometry::new(Form::RaggedRows, (GROUPS, ends), Shape { m, n, k });
    let (b, hints) = (
        if transposes_weights { b.transposed() } else { b },
        Hints { batch_invariant, ..<_>::default() },
    );
    let gemm = Gemm::new(geometry, [a, b, scattered], Epilogue::default(), hints);
    let found = trial.on_the_cpu(&[Work::Gemm(gemm)]).unwrap();
    let found = found[d.matrix.address..].chunks(size_of::<f32>()).map(|it| DType::F32.decode(it));
    assert_eq!(Vec::from_iter(found.take(m * n)), expected);
}
