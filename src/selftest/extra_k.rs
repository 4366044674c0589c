//! The trials of a kernel that takes extra K. Each is another trial with the end of its K moved there.

use super::trial::Trial;
use crate::ir::{ExtraK, Form, Layout, Matrix, Operand, Placement, Shape, Work};

/// It ends within an MMA, and leaves the GEMM's own K within a k-block.
const MOVED: usize = 24;

pub(super) fn trial(mut trial: Trial) -> Option<Trial> {
    let [Work::Gemm(whole)] = &trial.steps[..] else { return None };
    let (mut gemm, Shape { m, k, .. }) = (whole.clone(), whole.geometry.shape);
    let (Placement::Stack(a), Placement::Stack(mut b), Form::RaggedRows, Layout::RowMajor) =
        (gemm.a.placement.clone(), gemm.b.placement.clone(), gemm.geometry.form, gemm.a.layout)
    else {
        return None;
    };
    let (dtype, own) = (gemm.a.dtype(), k - MOVED);
    // Extra K has no row index, so its rows are gathered here.
    let (rows, bytes) = (trial.blank([m, MOVED], dtype), dtype.bytes_of(MOVED));
    for row in 0..m {
        let index =
            |table: usize| &trial.memory[table + row * size_of::<i32>()..][..size_of::<i32>()];
        let source = gemm
            .a
            .row_index
            .map_or(row, |it| bytemuck::pod_read_unaligned::<i32>(index(it)) as usize);
        let from = a.first.address + dtype.bytes_of(source * a.first.row_stride + own);
        trial.memory.copy_within(from..from + bytes, rows.matrix.address + row * bytes);
    }
    let address = b.first.address + dtype.bytes_of(own * b.first.row_stride);
    b.first = Matrix { address, ..b.first };
    let extra = ExtraK { k: MOVED, a: rows.into(), b: Operand::new(dtype, Placement::Stack(b)) };
    gemm.geometry.shape.k = own;
    let whole =
        std::mem::replace(&mut trial.steps, vec![Work::Gemm(gemm.with_extra(Some(extra.into())))]);
    if trial.reference.is_empty() {
        trial.reference = whole;
    }
    Some(trial)
}
