//! A problem in the shim ABI's terms. Validation keeps every number within its C type.

use std::ptr;

use smallvec::SmallVec;

use super::{abi, experts, pointer, sparse};
use crate::backend::{DeviceInfo, Workspace};
use crate::host::TryGrow;
use crate::problem::{Adapters, RankDim, Table};
use crate::problem::{Form, Layout, Matrices, Matrix, Offsets, Placement, Problem, Shape};
use crate::view::View;
use crate::{DType, Result, host};

pub(super) fn dtype(dtype: DType) -> abi::gmm_dtype {
    match dtype {
        DType::Bf16 => abi::GMM_BF16,
        DType::F16 => abi::GMM_F16,
        DType::E4m3 => abi::GMM_E4M3,
        DType::E4m3Fnuz => abi::GMM_E4M3_FNUZ,
        DType::I32 => abi::GMM_I32,
        DType::I64 => abi::GMM_I64,
        _ => abi::GMM_F32,
    }
}

pub(super) fn matrix(matrix: &Matrix, workspace: usize) -> abi::gmm_matrix {
    abi::gmm_matrix {
        data: pointer(matrix.locate(workspace)),
        row_stride: matrix.row_stride as i64,
        col_stride: matrix.col_stride as i64,
    }
}

fn shape(shape: &Shape) -> abi::gmm_shape {
    abi::gmm_shape { m: shape.m as i32, n: shape.n as i32, k: shape.k as i32 }
}

fn offsets(offsets: &Offsets, workspace: usize) -> abi::gmm_offsets {
    match *offsets {
        Offsets::None => abi::gmm_offsets::default(),
        Offsets::Host(ref ends) => {
            abi::gmm_offsets { data: ends.as_ptr().cast(), stride: 1, ..Default::default() }
        }
        Offsets::Staged(offset) => {
            let data = pointer(workspace + offset);
            abi::gmm_offsets { data, stride: 1, on_device: 1, ..Default::default() }
        }
        Offsets::Device { address, stride, is_64_bit, are_sizes } => abi::gmm_offsets {
            data: pointer(address),
            stride: stride as i64,
            on_device: 1,
            is_64_bit: is_64_bit.into(),
            are_sizes: are_sizes.into(),
        },
    }
}

/// Null if it is empty, which is how the shim knows.
fn table<T>(rows: &[T]) -> *const T {
    if rows.is_empty() { ptr::null() } else { rows.as_ptr() }
}

fn either_side<T>(values: &Table<T>) -> abi::gmm_table {
    match *values {
        Table::Absent => abi::gmm_table::default(),
        Table::Host(ref values) => {
            let is_64_bit = (size_of::<T>() == 8).into();
            abi::gmm_table { data: table(values).cast(), stride: 1, on_device: 0, is_64_bit }
        }
        Table::Device { address, stride, is_64_bit } => abi::gmm_table {
            data: pointer(address),
            stride: stride as i64,
            on_device: 1,
            is_64_bit: is_64_bit.into(),
        },
    }
}

fn segments(adapters: &Adapters, workspace: usize) -> abi::gmm_segments {
    abi::gmm_segments {
        adapters: adapters.count as u32,
        ids: either_side(&adapters.ids),
        ranks: either_side(&adapters.ranks),
        scales: either_side(&adapters.scales),
        rank_limits_depth: (adapters.rank_dim == RankDim::K).into(),
        has_ids_per_row: adapters.has_ids_per_row.into(),
        grouping: pointer(adapters.grouping.map_or(0, |offset| workspace + offset)).cast(),
        is_grouped: adapters.is_grouped.into(),
    }
}

/// Owns the host tables that a launch points at.
struct Tables {
    workspace: usize,
    lists: Vec<Vec<abi::gmm_matrix>>,
}

impl Tables {
    fn place(&mut self, placement: &Placement) -> Result<abi::gmm_operand> {
        let matrix = |given: &Matrix| matrix(given, self.workspace);
        let mut operand = abi::gmm_operand::default();
        match placement {
            Placement::Strided { first, group_stride } => {
                (operand.first, operand.group_stride) = (matrix(first), *group_stride as i64);
            }
            Placement::Pointers { first, .. } => operand.first = matrix(first),
            Placement::List(matrices) => {
                let list: Vec<_> = host::collect(matrices.iter().map(|it| matrix(&it)))?;
                operand.list = table(&list);
                self.lists.try_push(list)?;
            }
        }
        Ok(operand)
    }

    fn operand(&mut self, matrices: &Matrices) -> Result<abi::gmm_operand> {
        let layout = match matrices.layout {
            Layout::RowMajor => abi::GMM_ROW_MAJOR,
            Layout::ColumnMajor => abi::GMM_COLUMN_MAJOR,
            Layout::Strided => abi::GMM_STRIDED,
        };
        let alignment_bytes = matrices.alignment_bytes as u32;
        Ok(abi::gmm_operand { layout, alignment_bytes, ..self.place(&matrices.placement)? })
    }
}

/// What every launch has.
pub(super) fn blank(
    kernel: usize,
    input: DType,
    max_sms: Option<usize>,
    device: &DeviceInfo,
) -> abi::gmm_launch {
    let sms = device.sms_within(max_sms);
    abi::gmm_launch {
        struct_size: size_of::<abi::gmm_launch>() as u32,
        kernel: kernel as u32,
        input: dtype(input),
        sms: sms as u32,
        shares_sms: (sms < device.sms).into(),
        ..Default::default()
    }
}

/// Lends the launch to `call`, since it points at tables that live only that long.
pub(super) fn describe<R>(
    problem: &Problem,
    kernel: usize,
    Workspace { staged: workspace, own }: Workspace,
    call: impl FnOnce(&abi::gmm_launch) -> R,
) -> Result<R> {
    let (geometry, options, device) = (&problem.geometry, &problem.options, problem.device.info());
    let mut tables = Tables { workspace, lists: Vec::new() };
    let shapes: Vec<_> = host::collect(geometry.shapes.iter().map(shape))?;
    let (bias, bias_dtype) = match &problem.bias {
        Some((placement, bias_dtype)) => (tables.place(placement)?, *bias_dtype),
        None => (abi::gmm_operand::default(), problem.output),
    };
    let scales = problem.scales.map(|scales| experts::scales(&scales, workspace));
    let activating = problem.activating.map(|given| experts::activating(&given, workspace));
    let sparsity = problem.sparsity.map(|given| sparse::sparsity(&given));
    let segments = problem.adapters.as_ref().map(|adapters| segments(adapters, workspace));
    let common = abi::gmm_launch {
        form: match geometry.form {
            Form::RaggedRows => abi::GMM_RAGGED_ROWS,
            Form::RaggedDepth => abi::GMM_RAGGED_DEPTH,
            Form::Batched => abi::GMM_BATCHED,
            Form::List => abi::GMM_LIST,
        },
        output: dtype(problem.output),
        bias_dtype: dtype(bias_dtype),
        groups: geometry.groups as u32,
        shapes: table(&shapes),
        bias,
        offsets: offsets(&geometry.offsets, workspace),
        alpha: options.alpha,
        has_bias: problem.bias.is_some().into(),
        accumulate: options.accumulate.into(),
        keep_tail: options.keep_tail.into(),
        workspace: pointer(own),
        segments: table(segments.as_slice()),
        scales: table(scales.as_slice()),
        activating: table(activating.as_slice()),
        sparsity: table(sparsity.as_slice()),
        piece_depth: problem.piece_depth.unwrap_or(0) as u32,
        ..blank(kernel, problem.input, options.max_sms, device)
    };
    let of_slice = |slice: &Problem| {
        Ok(abi::gmm_launch {
            shape: shape(&slice.geometry.shape),
            a: tables.operand(&slice.a)?,
            b: tables.operand(&slice.b)?,
            d: tables.operand(&slice.d)?,
            addresses: match &slice.b.placement {
                Placement::Pointers { addresses, .. } => either_side(addresses),
                _ => abi::gmm_table::default(),
            },
            ..common
        })
    };
    let mut slices: SmallVec<[_; 1]> = host::try_collect(problem.slices().map(of_slice))?;
    let link = |next, slice: &mut abi::gmm_launch| {
        slice.next_slice = next;
        ptr::from_ref(slice)
    };
    let (first, later) = slices.split_first_mut().expect("a problem is its own first slice");
    first.next_slice = later.iter_mut().rfold(ptr::null(), link);
    Ok(call(first))
}

pub(super) fn describe_copy(to: &View, from: &View) -> abi::gmm_strided_copy {
    let mut copy = abi::gmm_strided_copy {
        to: pointer(to.address),
        from: pointer(from.address),
        element_bytes: to.dtype.bytes() as u32,
        rank: to.axes.len() as u32,
        ..Default::default()
    };
    for (axis, (to, from)) in to.axes.iter().zip(&from.axes).enumerate() {
        copy.shape[axis] = to.len as i64;
        copy.to_strides[axis] = to.stride as i64;
        copy.from_strides[axis] = from.stride as i64;
    }
    copy
}
