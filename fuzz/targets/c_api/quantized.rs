//! Quantised weights, their GEMMs and their conversions.

use std::ptr;

use groupmm::{DType, WeightFormat};
use groupmm_capi::types::*;
use groupmm_capi::*;
use groupmm_fuzz::Quantized;

use super::{CPU, Maker, in_c, one};

impl Maker<'_> {
    /// They stand for `[E, K, N]`, which may be the transpose of what their tensors hold.
    pub fn quantized(&mut self, [e, k, n]: [usize; 3], is_output: bool) -> groupmm_quantized {
        let is_transposed = self.0.choices.below(4) == 3;
        let shape = if is_transposed { [e, n, k] } else { [e, k, n] };
        let Quantized { format, packed, scales, global_scales, zero_points } =
            self.0.quantized(shape, is_output);
        let format = match format {
            _ if self.0.choices.is_flawed() => self.variant(4),
            WeightFormat::Mxfp4 => GROUPMM_MXFP4,
            WeightFormat::Nvfp4 => GROUPMM_NVFP4,
            WeightFormat::Int4 => GROUPMM_INT4,
            _ => GROUPMM_FP8,
        };
        groupmm_quantized {
            struct_size: size_of::<groupmm_quantized>(),
            format,
            is_transposed: is_transposed.into(),
            packed: in_c(packed),
            scales: in_c(scales),
            global_scales: global_scales.map(in_c).unwrap_or_default(),
            zero_points: zero_points.map(in_c).unwrap_or_default(),
        }
    }

    pub fn quantized_gemm(&mut self, dtype: DType) {
        let ([t], [k, n], g) = (self.lengths(), self.blocks(), self.0.choices.below(4));
        let form = [GROUPMM_RAGGED_ROWS, GROUPMM_RAGGED_COLUMNS, GROUPMM_BATCHED];
        let (struct_size, form) = (size_of::<groupmm_problem>(), self.0.choices.one_of(&form));
        let mut call = groupmm_problem { struct_size, form, device: CPU, ..Default::default() };
        let (weights, rows, out): (_, &[usize], &[usize]) = match form {
            GROUPMM_RAGGED_ROWS => ([g, k, n], &[t, k], &[t, n]),
            GROUPMM_RAGGED_COLUMNS => ([g, n, k], &[k, t], &[n, t]),
            _ => ([g, k, n], &[g, t, k], &[g, t, n]),
        };
        let weights = self.quantized(weights, false);
        *if form == GROUPMM_RAGGED_COLUMNS { &mut call.b } else { &mut call.a } =
            one(self.input(dtype, rows));
        (call.out, call.quantized) = (one(self.output(dtype, out)), &weights);
        if form != GROUPMM_BATCHED {
            call.offs = self.ends(g, t);
        }
        self.call(&call, groupmm_workspace_bytes, groupmm_run);
    }

    /// These calls have no plan, so each runs only if all of its tensors lie in the arena.
    pub fn conversion(&mut self, dtype: DType) {
        let ([k, n], e) = (self.blocks(), self.0.choices.below(3));
        let convert: Box<dyn Fn() -> groupmm_status> = match self.0.choices.below(4) {
            0 => {
                let (from, to) = (self.quantized([e, k, n], false), self.output(dtype, &[e, k, n]));
                // SAFETY: `attempt` calls it only if the arena holds every tensor.
                Box::new(move || unsafe { groupmm_dequantize(&from, &to, CPU, ptr::null_mut()) })
            }
            1 => {
                let (from, to) = (self.input(dtype, &[e, k, n]), self.quantized([e, k, n], true));
                // SAFETY: likewise.
                Box::new(move || unsafe { groupmm_quantize_weights(&from, &to) })
            }
            2 => {
                let (layout, blocks, words) = (self.variant(3), k / 32, n.div_ceil(8));
                let codes = if layout == GROUPMM_AWQ { [e, k, words] } else { [e, k / 8, n] };
                let [qweight, qzeros] =
                    [codes, [e, blocks, words]].map(|it| self.input(DType::I32, &it));
                let scales = self.input(dtype, &[e, blocks, n]);
                let in_order = Vec::from_iter((0..e * k).map(|at| (at % k / 32) as i64));
                let g_idx = self.0.choices.flag().then(|| in_c(self.0.table(&[e, k], &in_order)));
                let to = groupmm_quantized {
                    struct_size: size_of::<groupmm_quantized>(),
                    format: GROUPMM_INT4,
                    packed: in_c(self.0.codes(DType::I32, [e, n, k / 8], true)),
                    scales: self.output(dtype, &[e, n, blocks]),
                    zero_points: self.output(DType::I32, &[e, words, blocks]),
                    ..Default::default()
                };
                Box::new(move || {
                    let g_idx = g_idx.as_ref().map_or(ptr::null(), ptr::from_ref);
                    // SAFETY: likewise.
                    unsafe { groupmm_repack_int4(layout, &qweight, &scales, &qzeros, g_idx, &to) }
                })
            }
            _ => {
                let (dtype, rank) =
                    (self.0.choices.one_of(&[dtype, DType::E8m0]), self.0.choices.below(4));
                let (codes, scales) = ([e, n, k], &[e, 2, 3][..rank]);
                let from = [self.input(DType::E4m3, &codes), self.input(dtype, scales)];
                let to = [self.output(DType::E4m3Fnuz, &codes), self.output(dtype, scales)];
                // SAFETY: likewise.
                Box::new(move || unsafe { groupmm_fp8_to_fnuz(&from[0], &from[1], &to[0], &to[1]) })
            }
        };
        self.0.attempt(0, |_| {
            let status = convert();
            assert_ne!(status, GROUPMM_INTERNAL_ERROR);
            status == GROUPMM_OK
        });
    }

    /// Lengths that are mostly whole blocks of quantised weights.
    pub fn blocks<const N: usize>(&mut self) -> [usize; N] {
        [(); N].map(|()| self.0.choices.one_of(&[32, 64, 0, 16, 96, 8, 5]))
    }
}
