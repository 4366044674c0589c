//! A tensor on a device, surrounded and padded by NaN, with a copy on the host for the oracle.

use std::ops::Range;

use super::bounds::Bounds;
use super::spec::{Arrangement, Order, Padding};
use super::{Verdict, ensure};
use crate::view::View;
use crate::{Buffer, DType, Result, Stream};

/// Elements before and after every tensor.
const GUARD: usize = 128;

/// A matrix in an array. Element (i, j) is at index `rows[i] + cols[j]` of the allocation.
#[derive(Clone, Default)]
pub(super) struct Places {
    pub rows: Vec<usize>,
    pub cols: Vec<usize>,
}

impl Places {
    pub fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows }
    }

    pub fn each(&self) -> impl Iterator<Item = usize> {
        self.rows.iter().flat_map(|row| self.cols.iter().map(move |col| row + col))
    }
}

pub(super) struct Array {
    pub dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
    /// The whole allocation, as it was last uploaded.
    pub values: Vec<f32>,
    buffer: Buffer<u8>,
}

/// The strides of an arrangement, and how many elements they span, padding included.
fn strides(
    dtype: DType,
    shape: &[usize],
    Arrangement(order, padding): Arrangement,
) -> (Vec<usize>, usize) {
    let mut inner_first: Vec<_> = (0..shape.len()).rev().collect();
    match (order, shape.len()) {
        (Order::ColumnMajor, 2..) => inner_first.swap(0, 1),
        (Order::Interleaved, 3) => inner_first.swap(1, 2),
        _ => {}
    }
    let (mut strides, mut span) =
        (vec![0; shape.len()], if order == Order::Scattered { 3 } else { 1 });
    for (level, axis) in inner_first.into_iter().enumerate() {
        strides[axis] = span;
        span *= shape[axis].max(1);
        match padding {
            Padding::Aligned | Padding::Shifted if level == 0 => {
                let unit = 16 / dtype.bytes().min(2);
                span = span.next_multiple_of(unit) + unit;
            }
            Padding::Odd if level == 0 => span = (span + 1) | 1,
            _ => {}
        }
    }
    (strides, span)
}

impl Array {
    /// All NaN, and not yet uploaded.
    pub fn new(
        stream: &Stream,
        dtype: DType,
        shape: &[usize],
        arrangement: Arrangement,
    ) -> Result<Self> {
        let (strides, span) = strides(dtype, shape, arrangement);
        let offset = GUARD + usize::from(matches!(arrangement.1, Padding::Odd | Padding::Shifted));
        let values = vec![f32::NAN; offset + span + GUARD];
        let buffer = Buffer::allocate(stream.device(), values.len() * dtype.bytes())?;
        Ok(Self { dtype, shape: shape.into(), strides, offset, values, buffer })
    }

    /// Rounds the values to the type, on the host too.
    pub fn upload(&mut self, stream: &Stream) -> Result<()> {
        self.upload_bytes(stream, &self.dtype.encode(&self.values))
    }

    /// Replaces the whole allocation.
    pub fn upload_bytes(&mut self, stream: &Stream, bytes: &[u8]) -> Result<()> {
        self.values = self.decode(bytes);
        stream.write(&mut self.buffer, 0, bytes)
    }

    /// For an array of integers. Zeros surround them, since no integer is NaN.
    pub fn upload_integers(&mut self, stream: &Stream, integers: &[i64]) -> Result<()> {
        let mut all = vec![0; self.values.len()];
        self.places(None).each().zip(integers).for_each(|(place, &value)| all[place] = value);
        let bytes: Vec<u8> = match self.dtype {
            DType::I64 => all.into_iter().flat_map(i64::to_ne_bytes).collect(),
            DType::I32 => all.into_iter().flat_map(|value| (value as i32).to_ne_bytes()).collect(),
            other => unreachable!("no index is {other}"),
        };
        stream.write(&mut self.buffer, 0, &bytes)
    }

    /// Sets each element of [`Array::places`] from its row and its column, row after row.
    pub fn fill(&mut self, slice: Option<usize>, mut value: impl FnMut(usize, usize) -> f32) {
        let Places { rows, cols } = self.places(slice);
        for (i, row) in rows.iter().enumerate() {
            cols.iter().enumerate().for_each(|(j, col)| self.values[row + col] = value(i, j));
        }
    }

    /// A matrix's values, row after row.
    pub fn gather(&self, places: &Places) -> Vec<f64> {
        places.each().map(|place| self.values[place].into()).collect()
    }

    pub fn exact_value(&self, place: usize) -> Bounds {
        Bounds::exactly(self.values[place].into())
    }

    pub fn exact_values(&self, places: &Places) -> Vec<Bounds> {
        places.each().map(|place| self.exact_value(place)).collect()
    }

    /// Checks that the first of its elements are now `expected`, and that the rest of the
    /// allocation is as it was uploaded.
    pub fn verify(&self, stream: &Stream, name: &str, expected: &[Bounds]) -> Verdict {
        let (mut found, places) = (self.download(stream)?, self.places(None));
        for (index, (place, bounds)) in places.each().zip(expected).enumerate() {
            // With its old value back, the element passes the check of all others below.
            let element = std::mem::replace(&mut found[place], self.values[place]);
            ensure!(
                bounds.accepts(element, self.dtype),
                "row {}, column {} of {name} is {element}, not within {:?}",
                index / places.cols.len(),
                index % places.cols.len(),
                bounds.ends()
            );
        }
        let changed = self.first_change(&found);
        ensure!(changed.is_none(), "element {changed:?} around {name} must not be written");
        Ok(())
    }

    /// Where `found` first differs from the allocation as it was uploaded.
    pub fn first_change(&self, found: &[f32]) -> Option<usize> {
        let same = |(found, old): (&f32, &f32)| found == old || (found.is_nan() && old.is_nan());
        found.iter().zip(&self.values).position(|pair| !same(pair))
    }

    pub fn download(&self, stream: &Stream) -> Result<Vec<f32>> {
        Ok(self.decode(&stream.download(&self.buffer)?))
    }

    fn decode(&self, bytes: &[u8]) -> Vec<f32> {
        bytes.chunks_exact(self.dtype.bytes()).map(|element| self.dtype.decode(element)).collect()
    }

    /// An empty array gets a null address, since it must never be read.
    pub fn view(&self) -> View {
        let start = self.buffer.address() + self.offset * self.dtype.bytes();
        let address = if self.shape.contains(&0) { 0 } else { start };
        View::new(self.buffer.device(), address, self.dtype, &self.shape, &self.strides)
            .expect("it lies in its buffer")
    }

    /// The whole allocation, as one dimension.
    pub fn allocation(&self) -> View {
        let buffer = &self.buffer;
        View::new(buffer.device(), buffer.address(), self.dtype, &[self.values.len()], &[1])
            .expect("it is its buffer")
    }

    /// Where an element lies in the allocation.
    pub fn place(&self, index: &[usize]) -> usize {
        self.offset + index.iter().zip(&self.strides).map(|(i, stride)| i * stride).sum::<usize>()
    }

    /// Rows x last dimension: of all of it, or of one slice along its first dimension.
    pub fn places(&self, slice: Option<usize>) -> Places {
        let (first, last) = (usize::from(slice.is_some()), self.shape.len() - 1);
        let steps = |axis: usize| (0..self.shape[axis]).map(move |i| i * self.strides[axis]);
        let corner = vec![self.offset + slice.map_or(0, |slice| slice * self.strides[0])];
        let rows = (first..last).fold(corner, |rows, axis| {
            rows.into_iter().flat_map(|row| steps(axis).map(move |step| row + step)).collect()
        });
        Places { rows, cols: steps(last).collect() }
    }
}

/// Some of a matrix's rows.
pub(super) fn rows_of(places: &Places, rows: &Range<usize>) -> Places {
    Places { rows: places.rows[rows.clone()].into(), cols: places.cols.clone() }
}
