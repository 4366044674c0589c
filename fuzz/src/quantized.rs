//! The tensors of quantised weights, in each format and with each shape of scales.

use groupmm::{DType, WeightFormat};

use crate::{Arena, Described, FLOATS};

pub struct Quantized {
    pub format: WeightFormat,
    pub packed: Described,
    pub scales: Described,
    pub global_scales: Option<Described>,
    pub zero_points: Option<Described>,
}

impl Arena<'_> {
    /// 4-bit codes, which must be contiguous along K.
    pub fn codes(&mut self, dtype: DType, shape: [usize; 3], is_output: bool) -> Described {
        self.describe_in((0, 1), dtype, &shape, is_output)
    }

    /// Those that stand for `[E, K, N]`.
    pub fn quantized(&mut self, [e, k, n]: [usize; 3], is_output: bool) -> Quantized {
        use WeightFormat::*;

        let choices = &mut self.choices;
        let (format, float) = (choices.one_of(&[Mxfp4, Nvfp4, Int4, Fp8]), choices.one_of(&FLOATS));
        let (side, has_extra) = (choices.one_of(&[32, 64, 128]), choices.flag());
        let (down, across, half) = (k.div_ceil(side), n.div_ceil(side), (n / 2).div_ceil(side));
        let of_fp8 = [
            &[e, across, down][..],
            &[e, 2, half, down],
            &[e, 2 * half, down],
            &[e, n, down],
            &[e, n],
            &[e, 2],
            &[e],
        ];
        let (dtype, shape): (_, &[usize]) = match format {
            Mxfp4 => (choices.one_of(&[DType::U8, DType::E8m0]), &[e, n, k / 32]),
            Nvfp4 => (choices.one_of(&[DType::U8, DType::E4m3]), &[e, n, k / 16]),
            Int4 => (float, &[e, n, down]),
            _ => (choices.one_of(&[float, DType::E8m0]), choices.one_of(&of_fp8)),
        };
        let scales = self.describe(dtype, shape, is_output);
        let packed = match format {
            Fp8 => {
                let element = self.choices.one_of(&[DType::E4m3, DType::E4m3Fnuz]);
                self.describe(element, &[e, n, k], is_output)
            }
            Int4 => self.codes(DType::I32, [e, n, k / 8], is_output),
            _ => self.codes(DType::U8, [e, n, k / 2], is_output),
        };
        let global_scales = ((format == Nvfp4) != self.choices.is_flawed())
            .then(|| self.describe(DType::F32, &[e, n][..1 + usize::from(has_extra)], is_output));
        let zero_points = ((format == Int4 && has_extra) || self.choices.is_flawed())
            .then(|| self.describe(DType::I32, &[e, n.div_ceil(8), down], is_output));
        Quantized { format, packed, scales, global_scales, zero_points }
    }
}
