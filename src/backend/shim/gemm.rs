//! A GEMM in the shim ABI's terms. Validation keeps every number within its C type.

use std::ptr;

use super::types::{dtype, format, layout};
use super::{abi, pointer};
use crate::error::Result;
use crate::host::{self, TryGrow};
use crate::ir::{ActivationArgs, Adapters, BlockRows, Form, Function, Gating, Gemm, Grid, Matrix};
use crate::ir::{Offsets, Operand, Placement, RankDim, Shape, Sparsity, SplitK, Stack, Table};

/// Where scratch is, once there is a workspace.
#[derive(Clone, Copy)]
pub(super) struct Base(pub usize);

/// Null if it is empty, which is how the shim knows.
fn array<T>(rows: &[T]) -> *const T {
    if rows.is_empty() { ptr::null() } else { rows.as_ptr() }
}

fn shape(shape: &Shape) -> abi::gmm_shape {
    abi::gmm_shape { m: shape.m as i32, n: shape.n as i32, k: shape.k as i32 }
}

pub(super) fn grid(grid: Grid) -> abi::gmm_grid {
    abi::gmm_grid { heads: grid.heads as i32, block: grid.block as i32, blocks: grid.blocks as i32 }
}

impl Base {
    pub fn table<T>(self, values: &Table<T>) -> abi::gmm_table {
        match *values {
            Table::Scratch(at) => {
                abi::gmm_table { data: self.at(at), stride: 1, on_device: 1, is_64_bit: 0 }
            }
            Table::Absent => abi::gmm_table::default(),
            Table::Host(ref values) => {
                let is_64_bit = (size_of::<T>() == 8).into();
                abi::gmm_table { data: array(values).cast(), stride: 1, on_device: 0, is_64_bit }
            }
            Table::Device { address, stride, is_64_bit } => abi::gmm_table {
                data: pointer(address),
                stride: stride as i64,
                on_device: 1,
                is_64_bit: is_64_bit.into(),
            },
        }
    }

    pub fn at<T>(self, offset: usize) -> *mut T {
        pointer(self.0 + offset).cast()
    }

    pub fn matrix(self, matrix: Matrix) -> abi::gmm_matrix {
        abi::gmm_matrix {
            data: pointer(matrix.locate(self.0)),
            row_stride: matrix.row_stride as i64,
            col_stride: matrix.col_stride as i64,
        }
    }

    pub fn stack(self, Stack { first, group_stride }: Stack) -> abi::gmm_stack {
        abi::gmm_stack { first: self.matrix(first), group_stride: group_stride as i64 }
    }

    pub fn offsets(self, offsets: &Offsets) -> abi::gmm_offsets {
        let ends = abi::gmm_offsets { stride: 1, ..Default::default() };
        match *offsets {
            Offsets::None => abi::gmm_offsets::default(),
            Offsets::Host(ref given) => abi::gmm_offsets { data: given.as_ptr().cast(), ..ends },
            Offsets::Scratch(at) => abi::gmm_offsets { data: self.at(at), on_device: 1, ..ends },
            Offsets::Range(at) => {
                abi::gmm_offsets { has_start: 1, ..self.offsets(&Offsets::Scratch(at)) }
            }
            Offsets::Device { address, stride, is_64_bit, are_sizes } => abi::gmm_offsets {
                data: pointer(address),
                stride: stride as i64,
                on_device: 1,
                is_64_bit: is_64_bit.into(),
                are_sizes: are_sizes.into(),
                has_start: 0,
            },
        }
    }

    fn segments(self, adapters: &Adapters) -> abi::gmm_segments {
        abi::gmm_segments {
            adapters: adapters.count as u32,
            ids: self.table(&adapters.ids),
            ranks: self.table(&adapters.ranks),
            scales: self.table(&adapters.scales),
            rank_limits_k: (adapters.rank_dim == RankDim::K).into(),
            has_ids_per_row: adapters.has_ids_per_row.into(),
            grouping: adapters.grouping.map_or(ptr::null_mut(), |offset| self.at(offset)),
            is_grouped: adapters.is_grouped.into(),
        }
    }

    pub fn activation(self, given: ActivationArgs) -> abi::gmm_activation {
        let ActivationArgs { formula, width, hidden, backward } = given;
        let (function, linear, cubic) = match formula.function {
            Function::SigmoidWeighted { linear, cubic } => {
                (abi::GMM_SIGMOID_WEIGHTED, linear, cubic)
            }
            Function::SoftCappedSilu { .. } => (abi::GMM_SOFT_CAPPED_SILU, 0.0, 0.0),
            Function::Gelu => (abi::GMM_GELU, 0.0, 0.0),
            Function::Relu => (abi::GMM_RELU, 0.0, 0.0),
            Function::SquaredRelu => (abi::GMM_SQUARED_RELU, 0.0, 0.0),
        };
        let gating = match formula.gating {
            Gating::Ungated => abi::GMM_UNGATED,
            Gating::Halves => abi::GMM_HALVES,
            Gating::Interleaved => abi::GMM_INTERLEAVED,
        };
        let formula = abi::gmm_formula {
            function,
            gating,
            linear,
            cubic,
            limit: formula.limit,
            up_offset: formula.up_offset,
            clamps_after: formula.clamps_after.into(),
            gate_softcap: if let Function::SoftCappedSilu { cap } = formula.function {
                cap
            } else {
                0.0
            },
            up_softcap: formula.up_softcap.unwrap_or(0.0),
        };
        let forward = abi::gmm_activation {
            formula,
            width: width as i32,
            hidden: self.matrix(hidden.unwrap_or_default()),
            ..Default::default()
        };
        backward.map_or(forward, |backward| abi::gmm_activation {
            is_backward: 1,
            weight_of_row: self.at(backward.weight_of_row),
            hidden_gradient: self.matrix(backward.hidden_gradient),
            partials: self.matrix(backward.partials),
            ..forward
        })
    }

    pub fn block_rows(self, rows: BlockRows, table: Matrix) -> abi::gmm_block_rows {
        let at = |word: usize| pointer(table.locate(self.0) + word * size_of::<i32>());
        abi::gmm_block_rows {
            per_head: rows.per_head as i32,
            entries: at(rows.entries).cast(),
            by_length: at(rows.by_length).cast(),
            spans: at(rows.spans).cast(),
            span_count: at(rows.span_count).cast(),
        }
    }

    fn sparsity(self, given: Sparsity) -> abi::gmm_sparsity {
        let [a_batch_stride, b_batch_stride, d_batch_stride] =
            given.batch_strides.map(|stride| stride as i64);
        abi::gmm_sparsity {
            grid: grid(given.grid),
            rows: self.block_rows(given.rows, given.table),
            is_output_sparse: given.is_output_sparse.into(),
            batches: given.batches as i32,
            a_batch_stride,
            b_batch_stride,
            d_batch_stride,
        }
    }

    /// `lists` keeps any host table that the result points at.
    pub fn operand(
        self,
        given: &Operand,
        lists: &mut Vec<Vec<abi::gmm_matrix>>,
    ) -> Result<abi::gmm_operand> {
        let mut operand = abi::gmm_operand {
            format: format(given.format),
            layout: layout(given.layout),
            alignment_bytes: given.alignment_bytes as u32,
            scales: self.stack(given.scales),
            zero_points: self.stack(given.zero_points),
            global_scales: self.stack(given.global_scales),
            row_index: given.row_index.map_or(ptr::null(), |offset| self.at(offset)),
            ..Default::default()
        };
        match &given.placement {
            Placement::Stack(stack) => {
                let abi::gmm_stack { first, group_stride } = self.stack(*stack);
                (operand.first, operand.group_stride) = (first, group_stride);
            }
            Placement::Pointers { first, addresses } => {
                (operand.first, operand.addresses) = (self.matrix(*first), self.table(addresses));
            }
            Placement::List(matrices) => {
                let list: Vec<_> = host::collect(matrices.iter().map(|it| self.matrix(it)))?;
                operand.list = array(&list);
                lists.try_push(list)?;
            }
        }
        Ok(operand)
    }

    /// Lends the description to `call`, since it points at tables that live only that long.
    pub fn with_gemm<R>(self, gemm: &Gemm, call: impl FnOnce(&abi::gmm_gemm) -> R) -> Result<R> {
        let (geometry, epilogue, mut lists) = (&gemm.geometry, &gemm.epilogue, Vec::new());
        let shapes: Vec<_> = host::collect(geometry.shapes.iter().map(shape))?;
        let activation = epilogue.activation.map(|given| self.activation(given));
        let sparsity = gemm.sparsity.map(|given| self.sparsity(given));
        let slots = gemm.slots.map(|given| abi::gmm_slot_rows {
            slots: self.slots(given.slots),
            quantizes: given.quantizes.into(),
        });
        let segments = gemm.adapters.as_ref().map(|adapters| self.segments(adapters));
        let extra = match &gemm.extra {
            Some(extra) => Some(abi::gmm_extra_k {
                k: extra.k as i32,
                a: self.operand(&extra.a, &mut lists)?,
                b: self.operand(&extra.b, &mut lists)?,
            }),
            None => None,
        };
        let token_dtype = epilogue.token_dtype.unwrap_or(gemm.d.dtype());
        let epilogue = abi::gmm_epilogue {
            alpha: epilogue.alpha,
            has_bias: epilogue.bias.is_some().into(),
            bias: match &epilogue.bias {
                Some(bias) => self.operand(bias, &mut lists)?,
                None => {
                    abi::gmm_operand { format: format(token_dtype.into()), ..Default::default() }
                }
            },
            accumulate: epilogue.accumulate.into(),
            keep_tail: epilogue.keep_tail.into(),
            activation: array(activation.as_slice()),
            token_dtype: dtype(token_dtype),
        };
        let mut describe = |output: &Gemm| {
            let (split_k, hot_splits) = match gemm.split_k {
                Some(SplitK::All { k }) => (k, 0),
                Some(SplitK::Hot { count }) => (0, count),
                None => (0, 0),
            };
            Ok(abi::gmm_gemm {
                form: match geometry.form {
                    Form::RaggedRows => abi::GMM_RAGGED_ROWS,
                    Form::RaggedK => abi::GMM_RAGGED_K,
                    Form::Batched => abi::GMM_BATCHED,
                    Form::List => abi::GMM_LIST,
                },
                groups: geometry.groups as u32,
                shape: shape(&output.geometry.shape),
                shapes: array(&shapes),
                offsets: self.offsets(&geometry.offsets),
                a: self.operand(&output.a, &mut lists)?,
                b: self.operand(&output.b, &mut lists)?,
                d: self.operand(&output.d, &mut lists)?,
                epilogue,
                segments: array(segments.as_slice()),
                sparsity: array(sparsity.as_slice()),
                slots: array(slots.as_slice()),
                extra: array(extra.as_slice()),
                next_output: ptr::null(),
                split_k: split_k as u32,
                hot_splits: hot_splits as u32,
            })
        };
        let mut first = describe(gemm)?;
        let mut others: Vec<_> = host::try_collect(gemm.other_outputs.iter().map(describe))?;
        first.next_output = others.iter_mut().rfold(ptr::null(), |next, output| {
            output.next_output = next;
            ptr::from_ref(output)
        });
        Ok(call(&first))
    }
}
