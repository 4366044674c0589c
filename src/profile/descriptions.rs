//! How stored data refers to a kernel. Names change between releases, so it describes what the kernel
//! does instead. These words are part of the file formats: a kernel whose description changes is
//! another kernel to every stored profile.

use crate::ir::{DType, Kernel, Layout, Operation, Schedule, Shape};

/// Unless it is never ranked against another by its times.
fn describe(kernel: &Kernel) -> Option<String> {
    let operation = match kernel.operation {
        Operation::Gemm => "gemm",
        Operation::ActivatedGemm => "activated",
        Operation::SlotGemm => "slots",
        Operation::BiasGradient | Operation::SparseGemm | Operation::Aux => return None,
    };
    let schedule = match kernel.schedule {
        Schedule::Persistent { .. } => "persistent",
        Schedule::Decode { has_n_loop: false, .. } => "cta-per-tile",
        Schedule::Decode { has_n_loop: true, .. } => "n-loop",
        Schedule::StreamK => "stream-k",
        Schedule::RoundRobin => "round-robin",
        Schedule::AStationary => "a-stationary",
    };
    // The instances for bf16 and f16 differ in one instruction, so they share their parameters.
    let input = match kernel.input {
        DType::Bf16 | DType::F16 => "16-bit".to_owned(),
        other => other.to_string(),
    };
    let [a, b, _] = kernel.rules.map(|rule| match rule.layout {
        Some(Layout::RowMajor) => "row",
        Some(Layout::ColumnMajor) => "column",
        Some(Layout::Strided) | None => "any",
    });
    let (Shape { m, n, k }, sms) = (kernel.tile, kernel.sms_per_tile);
    let traits = [
        (kernel.uses_tf32, " tf32"),
        (kernel.has_quantized_weights(), " quantized"),
        (kernel.always_gathers(), " gather"),
        (kernel.rules[0].contiguous_multiple >= Some(k), " whole-k-blocks"),
        (!kernel.is_tuned, " fallback"),
    ];
    let traits = String::from_iter(traits.iter().filter(|it| it.0).map(|it| it.1));
    Some(format!("{operation} {schedule} {input} {m}x{n}x{k} sms={sms} a={a} b={b}{traits}"))
}

/// For each of a backend's kernels, its description, if it is `wanted` and has one. Kernels that are
/// alike in all of that are told apart by their order, and only while their number stays the same.
pub(crate) fn descriptions(
    kernels: &[Kernel],
    wanted: impl Fn(&Kernel) -> bool,
) -> Vec<Option<String>> {
    let all = Vec::from_iter(kernels.iter().map(|it| wanted(it).then(|| describe(it))?));
    let numbered = |index: usize| {
        let own = all[index].as_ref()?;
        let is_alike = |&other: &usize| {
            kernels[other].input == kernels[index].input && all[other].as_ref() == Some(own)
        };
        Some(match [index, all.len()].map(|end| (0..end).filter(is_alike).count()) {
            [_, 1] => own.clone(),
            [earlier, count] => format!("{own} ({} of {count})", earlier + 1),
        })
    };
    (0..all.len()).map(numbered).collect()
}
