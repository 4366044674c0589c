//! Quantised weights for the suite: their tensors on a device, and the values that they stand for.

use fastrand::Rng;

use crate::conformance::array::Array;
use crate::conformance::moe::Blocks;
use crate::conformance::spec::{Arrangement, Order, Padding};
use crate::ir::WHOLE;
use crate::{DType, Kernel, QuantizedWeights, Result, Stream, Tensor};

const DENSE: Arrangement = Arrangement(Order::RowMajor, Padding::None);

/// The third tensor of a format.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Extra {
    None,
    ZeroPoints,
    ExpertScales,
    ColumnScales,
}

/// A format of weights, and how its tensors lie.
#[derive(Debug, Clone, Copy)]
pub struct Packing {
    pub element: DType,
    pub blocks: Blocks,
    pub extra: Extra,
    pub codes: Arrangement,
    /// Of the other tensors.
    pub tables: Arrangement,
    /// Whether a product takes their transpose, so that the codes follow each other along its N.
    pub is_transposed: bool,
}

impl Packing {
    pub const MXFP4: Self = Self::of(DType::E2m1, [32, 1], DType::E8m0, Extra::None);
    pub const NVFP4: Self = Self::of(DType::E2m1, [16, 1], DType::E4m3, Extra::ColumnScales);

    /// The first four have one of each kind.
    pub const ALL: [Self; 14] = [
        Self::MXFP4,
        Self::NVFP4,
        Self::of(DType::U4, [32, 1], DType::F16, Extra::ZeroPoints),
        Self::of(DType::E4m3, [128, 128], DType::F32, Extra::None),
        Self::of(DType::U4, [128, 1], DType::Bf16, Extra::None),
        Self { extra: Extra::ExpertScales, ..Self::NVFP4 },
        Self::of(DType::E4m3, [WHOLE, 1], DType::Bf16, Extra::None),
        Self::of(DType::U4, [96, 1], DType::Bf16, Extra::ZeroPoints),
        Self::of(DType::U4, [WHOLE, 1], DType::F32, Extra::ZeroPoints),
        Self::of(DType::E4m3, [32, 1], DType::E8m0, Extra::None),
        Self::of(DType::U4, [64, 1], DType::F16, Extra::None),
        Self::of(DType::E4m3Fnuz, [WHOLE, WHOLE], DType::F16, Extra::None),
        Self::of(DType::U4, [32, 1], DType::F32, Extra::None),
        Self {
            blocks: Blocks::USUAL.apart(),
            ..Self::of(DType::E4m3, [0, 0], DType::F32, Extra::None)
        },
    ];

    /// As a checkpoint stores it.
    const fn of(element: DType, [depth, width]: [usize; 2], scale: DType, extra: Extra) -> Self {
        let blocks = Blocks::of(depth, width).in_type(scale);
        Self { element, blocks, extra, codes: DENSE, tables: DENSE, is_transposed: false }
    }

    /// The formats whose elements the kernel takes, in turn.
    pub fn for_kernel(kernel: &Kernel, turn: usize) -> Self {
        let is_listed = |it: &Self| {
            let scale = Some(it.blocks.dtype);
            kernel
                .formats
                .iter()
                .any(|[_, b]| b.element == it.element && b.scales.map(|it| it.dtype) == scale)
        };
        Self::ALL
            .into_iter()
            .filter(is_listed)
            .cycle()
            .nth(turn % Self::ALL.len())
            .unwrap_or(Self::MXFP4)
    }

    /// The least K and N of a product, from these up, that the format allows.
    pub fn fit(self, [k, n]: [usize; 2]) -> [usize; 2] {
        let along_codes = match self.blocks.depth {
            _ if !self.element.is_packed() => 1,
            WHOLE => 8,
            depth => depth,
        };
        let [of_k, of_n] = if self.is_transposed {
            [self.blocks.parts, along_codes]
        } else {
            [along_codes, self.blocks.parts]
        };
        [k.next_multiple_of(of_k), n.next_multiple_of(of_n)]
    }

    /// What a code stands for, by the formats' definitions.
    fn decode(self, code: u8) -> f32 {
        let (exponent, mantissa) = (i32::from(code >> 1 & 3), f32::from(code & 1));
        let sign = if code & 8 == 0 { 1.0 } else { -1.0 };
        match self.element {
            DType::E2m1 if exponent == 0 => sign * mantissa / 2.0,
            DType::E2m1 => sign * (1.0 + mantissa / 2.0) * 2f32.powi(exponent - 1),
            DType::U4 => code.into(),
            fp8 => fp8.decode(&[code]),
        }
    }
}

/// One weight's parts.
#[derive(Clone, Copy)]
pub struct Parts {
    pub code: u8,
    pub zero_point: u8,
    pub scale: f32,
    pub global_scale: f32,
}

pub struct Packed {
    pub packing: Packing,
    /// E, N and K, as they are stored.
    shape: [usize; 3],
    /// One for each weight, and for each scale. They lie in the order of those dimensions.
    codes: Vec<u8>,
    zero_points: Vec<u8>,
    bytes: Array,
    scales: Array,
    extra: Option<Array>,
}

impl Packed {
    /// For a product with so many matrices of `[k, n]`, which the format fits.
    pub fn new(stream: &Stream, packing: Packing, [groups, k, n]: [usize; 3]) -> Result<Self> {
        let [k, n] = if packing.is_transposed { [n, k] } else { [k, n] };
        let Packing { element, blocks, .. } = packing;
        let [down, across] = blocks.shape([k, n]);
        let table = |dtype, shape: &[usize]| Array::new(stream, dtype, shape, packing.tables);
        let stored = if element.is_packed() { DType::U8 } else { element };
        let extra = match packing.extra {
            Extra::None => None,
            Extra::ZeroPoints => Some(table(DType::I32, &[groups, n.div_ceil(8), down])?),
            Extra::ExpertScales => Some(table(DType::F32, &[groups])?),
            Extra::ColumnScales => Some(table(DType::F32, &[groups, n])?),
        };
        Ok(Self {
            packing,
            shape: [groups, n, k],
            codes: vec![0; groups * n * k],
            zero_points: vec![if element == DType::U4 { 8 } else { 0 }; groups * across * down],
            bytes: Array::new(stream, stored, &[groups, n, element.bytes_of(k)], packing.codes)?,
            scales: table(blocks.dtype, &[groups, across, down])?,
            extra,
        })
    }

    /// Where a stored weight's scale is in its array, and its zero point among ours.
    fn places(&self, [group, col, k]: [usize; 3]) -> [usize; 2] {
        let ([_, n, depth], blocks) = (self.shape, self.packing.blocks);
        let ([down, across], [downs, acrosses]) =
            (blocks.place([k, col], n), blocks.shape([depth, n]));
        [self.scales.place(&[group, across, down]), (group * acrosses + across) * downs + down]
    }

    fn global_place(&self, [group, col, _]: [usize; 3]) -> Option<usize> {
        let has_global = matches!(self.packing.extra, Extra::ExpertScales | Extra::ColumnScales);
        self.extra.as_ref().filter(|_| has_global).map(|array| array.place(&[group, col]))
    }

    /// Uploads what `parts` gives each stored weight, by its group, its column and its K. Of the weights
    /// that share a part, the last decides it.
    pub fn upload(
        &mut self,
        stream: &Stream,
        mut parts: impl FnMut([usize; 3]) -> Parts,
    ) -> Result<()> {
        let ([groups, n, k], element) = (self.shape, self.packing.element);
        let mut bytes = vec![u8::MAX; self.bytes.values.len()];
        for index in 0..self.codes.len() {
            let at @ [group, col, i] = [index / k / n, index / k % n, index % k];
            let (Parts { code, zero_point, scale, global_scale }, places) =
                (parts(at), self.places(at));
            (self.codes[index], self.scales.values[places[0]]) = (code, scale);
            if self.packing.extra == Extra::ZeroPoints {
                self.zero_points[places[1]] = zero_point;
            }
            if let Some((place, array)) = self.global_place(at).zip(self.extra.as_mut()) {
                array.values[place] = global_scale;
            }
            let byte = &mut bytes[self.bytes.place(&[group, col, i * element.bits() / 8])];
            *byte = if element.is_packed() && i % 2 == 1 { *byte | code << 4 } else { code };
        }
        self.bytes.upload_bytes(stream, &bytes)?;
        self.scales.upload(stream)?;
        let Some(extra) = &mut self.extra else { return Ok(()) };
        if self.packing.extra != Extra::ZeroPoints {
            return extra.upload(stream);
        }
        let (down, rows) = (self.packing.blocks.shape([k, n])[0], n.div_ceil(8));
        let mut words = vec![0; groups * rows * down];
        for (index, &zero_point) in self.zero_points.iter().enumerate() {
            let [group, col, block] = [index / down / n, index / down % n, index % down];
            words[(group * rows + col / 8) * down + block] |=
                i64::from(zero_point) << (col % 8 * 4);
        }
        extra.upload_integers(stream, &words)
    }

    /// Uploads weights of up to about `size`, a power of two, with NaN for the scales of unused groups.
    /// Unless `is_real` they have few bits. Scales that a kernel may apply to its accumulators never give
    /// a weight more bits than bf16 has.
    pub fn refill(
        &mut self,
        stream: &Stream,
        (rng, is_real, size): (&mut Rng, bool, f32),
        is_used: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let element = self.packing.element;
        let small = Vec::from_iter((-7..=7).map(|value| element.encode(&[value as f32])[0]));
        self.upload(stream, |[group, ..]| {
            let (code, fraction) = match element {
                DType::U4 => (rng.u8(..16), rng.f32()),
                DType::E2m1 => (rng.u8(..16), f32::from(rng.u8(..8)) / 8.0),
                _ => (small[rng.usize(..small.len())], f32::from(rng.u8(..8)) / 8.0),
            };
            let power = size * [1.0 / 16.0, 1.0 / 8.0][rng.usize(..2)];
            let scale = if is_real { power * (1.0 + fraction) } else { power };
            let global_scale = [0.5, 1.0, 0.75][rng.usize(..if is_real { 3 } else { 2 })];
            let scale = if is_used(group) { scale } else { f32::NAN };
            Parts { code, zero_point: rng.u8(..16), scale, global_scale }
        })
    }

    /// The weight of a group's row and column in the product, before it is rounded to the rows' type.
    pub fn value(&self, group: usize, row: usize, col: usize) -> f32 {
        let at @ [_, col, i] =
            if self.packing.is_transposed { [group, row, col] } else { [group, col, row] };
        let ([_, n, k], [scale, zero_point]) = (self.shape, self.places(at));
        let global = self
            .global_place(at)
            .zip(self.extra.as_ref())
            .map(|(place, array)| array.values[place]);
        let code = self.packing.decode(self.codes[(group * n + col) * k + i]);
        (code - f32::from(self.zero_points[zero_point]))
            * (self.scales.values[scale] * global.unwrap_or(1.0))
    }

    pub fn weights(&self) -> Result<QuantizedWeights<'_>> {
        let (codes, mut scales) = (Tensor::from_view(self.bytes.view()), self.scales.view());
        if self.packing.blocks.parts == 2 {
            let mut half = scales.axes[1];
            half.len /= 2;
            (scales.axes[1].len, scales.axes[1].stride) = (2, half.len * half.stride);
            scales.axes.insert(2, half);
        }
        let scales = Tensor::from_view(scales);
        let weights = match (
            self.packing.element,
            self.extra.as_ref().map(|it| Tensor::from_view(it.view())),
        ) {
            (DType::E2m1, None) => QuantizedWeights::mxfp4(codes, scales),
            (DType::E2m1, Some(global)) => QuantizedWeights::nvfp4(codes, scales, global),
            (DType::U4, zero_points) => QuantizedWeights::int4(codes, scales, zero_points),
            _ => QuantizedWeights::fp8(codes, scales),
        }?;
        Ok(if self.packing.is_transposed { weights.transposed() } else { weights })
    }
}
