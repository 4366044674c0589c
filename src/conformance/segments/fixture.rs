//! The fixture of a [`Batch`]. Whatever must not be read is NaN: the rows that have no adapter, the
//! adapters that have no rows, and all that lies past a rank.

use fastrand::Rng;

use super::batch::{Batch, Call, Ids, Storage, Values};
use crate::conformance::array::{Array, Places};
use crate::conformance::spec::Arrangement;
use crate::conformance::subject::Subject;
use crate::conformance::workspace::Workspace;
use crate::conformance::{Verdict, ensure};
use crate::view::View;
use crate::{Buffer, DType, Device, Groups, Plan, Product, Result, Segments, Stream};
use crate::{Tensor, TensorMut, Weights};

/// One dimension of integers or scales, with a gap after each value.
struct Table {
    buffer: Buffer<u8>,
    dtype: DType,
}

impl Table {
    fn new(home: Device, dtype: DType, len: usize) -> Result<Self> {
        Ok(Self { buffer: Buffer::allocate(home, 2 * len * dtype.bytes())?, dtype })
    }

    fn write(&mut self, values: impl IntoIterator<Item = f64>) -> Result<()> {
        let encode = |value: f64| match self.dtype {
            DType::I64 => (value as i64).to_ne_bytes().to_vec(),
            DType::I32 => (value as i32).to_ne_bytes().to_vec(),
            DType::F32 => (value as f32).to_ne_bytes().to_vec(),
            other => unreachable!("no table is {other}"),
        };
        let bytes = Vec::from_iter(values.into_iter().flat_map(|x| [x, 1e9]).flat_map(encode));
        let stream = Stream::new(self.buffer.device())?;
        stream.write(&mut self.buffer, 0, &bytes)?;
        stream.synchronize()
    }

    fn tensor(&self) -> Result<Tensor<'_>> {
        let (buffer, dtype) = (&self.buffer, self.dtype);
        let len = buffer.len() / 2 / dtype.bytes();
        View::new(buffer.device(), buffer.address(), dtype, &[len], &[2]).map(Tensor::from_view)
    }
}

/// A matrix for each adapter.
struct AdapterWeights {
    storage: Storage,
    arrays: Vec<Array>,
    addresses: Table,
}

impl AdapterWeights {
    fn new(
        stream: &Stream,
        home: Device,
        batch: &Batch,
        [k, n]: [usize; 2],
        arrangement: Arrangement,
    ) -> Result<Self> {
        let shapes = match batch.storage {
            Storage::Stack => vec![vec![batch.adapters, k, n]],
            Storage::List => vec![vec![k, n]; batch.adapters],
            // One more tells the strides, even when there is no adapter.
            Storage::Pointers => vec![vec![2, k, n]; batch.adapters + 1],
        };
        let array = |shape: &Vec<_>| Array::new(stream, batch.input, shape, arrangement);
        let arrays = shapes.iter().map(array).collect::<Result<_>>()?;
        let addresses = Table::new(home, DType::I64, batch.adapters)?;
        Ok(Self { storage: batch.storage, arrays, addresses })
    }

    fn of(&self, adapter: usize) -> (usize, Places) {
        match self.storage {
            Storage::Stack => (0, self.arrays[0].places(Some(adapter))),
            Storage::List => (adapter, self.arrays[adapter].places(None)),
            Storage::Pointers => (adapter, self.arrays[adapter].places(Some(1))),
        }
    }

    fn weights(&self) -> Result<Weights<'_>> {
        let mut tensors = self.arrays.iter().map(|array| Tensor::from_view(array.view()));
        Ok(match self.storage {
            Storage::Stack => tensors.next().expect("there is a stack").into(),
            Storage::List => Vec::from_iter(tensors).into(),
            Storage::Pointers => {
                let [layers, rows, cols] = self.arrays[0].view().axes[..] else { unreachable!() };
                let (shape, strides) = ([rows.len, cols.len], [rows.stride, cols.stride]);
                Weights::pointers(self.addresses.tensor()?, layers.stride, shape, strides)
            }
        })
    }

    /// `row` times the part of an adapter's matrix within `[k, n]`.
    fn multiply(&self, row: &[f64], adapter: usize, [k, n]: [usize; 2]) -> Vec<f64> {
        let (array, places) = self.of(adapter);
        let weight =
            |i: usize, j: usize| self.arrays[array].values[places.rows[i] + places.cols[j]];
        (0..n).map(|j| (0..k).map(|i| row[i] * f64::from(weight(i, j))).sum()).collect()
    }
}

pub(super) struct Fixture {
    pub batch: Batch,
    x: Array,
    /// Each output, and the weights that produce it.
    outputs: Vec<(Array, Vec<AdapterWeights>)>,
    /// The ends, ids, ranks and scales.
    tables: [Table; 4],
    workspace: Workspace,
}

impl Fixture {
    pub fn new(stream: &Stream, batch: Batch) -> Result<Self> {
        let home = if batch.tables_on_device { stream.device() } else { Device::cpu() };
        let (rows, segments) = (batch.row_ids().len(), batch.segments.len());
        let x = Array::new(stream, batch.input, &[rows, batch.k], batch.arrangements[0])?;
        let output = |(index, &output): (usize, &[usize; 2])| {
            let y = Array::new(stream, batch.output(), &[rows, output[1]], batch.arrangements[2])?;
            let own = batch.first_weights.filter(|_| index == 0).unwrap_or(batch.arrangements[1]);
            let operand = |shape| AdapterWeights::new(stream, home, &batch, shape, own);
            Ok((y, batch.weight_shapes(output).into_iter().map(operand).collect::<Result<_>>()?))
        };
        let outputs = batch.outputs.iter().enumerate().map(output).collect::<Result<_>>()?;
        let integer = if batch.is_64_bit { DType::I64 } else { DType::I32 };
        let tables = [
            Table::new(home, integer, segments)?,
            Table::new(home, integer, if batch.ids == Ids::PerRow { rows } else { segments })?,
            Table::new(home, integer, batch.adapters)?,
            Table::new(home, DType::F32, batch.adapters)?,
        ];
        let mut fixture = Self { batch, x, outputs, tables, workspace: Workspace::new(stream, 0)? };
        fixture.refill(stream)?;
        fixture.workspace = Workspace::new(stream, fixture.plan()?.workspace_bytes())?;
        Ok(fixture)
    }

    /// Uploads the values and tables that `batch` now gives, and resets the outputs.
    pub fn refill(&mut self, stream: &Stream) -> Result<()> {
        let batch = &self.batch;
        let fill = |array: &mut Array, rows: &[usize], cols: &[usize]| {
            // Values follow from where they lie, and not from what was filled before.
            let rng = &mut Rng::with_seed(
                batch.seed + (rows.iter().take(1).sum::<usize>() * cols.len()) as u64,
            );
            let places = Places { rows: rows.into(), cols: cols.into() };
            places.each().for_each(|place| {
                array.values[place] = match batch.values {
                    Values::Integers => rng.i32(-1..=1) as f32,
                    Values::Ones => 1.0,
                    Values::Real => rng.f32() - 0.5,
                }
            });
        };
        let (adapters, x) = (batch.row_adapters(), self.x.places(None));
        self.x.values.fill(f32::NAN);
        for (row, adapter) in adapters.iter().enumerate() {
            let k = adapter.map_or(0, |at| batch.used_shapes(batch.outputs[0], at)[0][0]);
            fill(&mut self.x, &x.rows[row..=row], &x.cols[..k]);
        }
        self.x.upload(stream)?;

        let is_used = |adapter: &usize| adapters.contains(&Some(*adapter));
        for ((y, operands), &output) in self.outputs.iter_mut().zip(&batch.outputs) {
            if batch.accumulates() || batch.options.keep_tail {
                let Places { rows, cols } = y.places(None);
                fill(y, &rows, &cols);
            }
            y.upload(stream)?;
            for (turn, operand) in operands.iter_mut().enumerate() {
                operand.arrays.iter_mut().for_each(|array| array.values.fill(f32::NAN));
                let mut addresses = vec![0.0; batch.adapters];
                for adapter in (0..batch.adapters).filter(is_used) {
                    let ([k, n], (array, places)) =
                        (batch.used_shapes(output, adapter)[turn], operand.of(adapter));
                    fill(&mut operand.arrays[array], &places.rows[..k], &places.cols[..n]);
                    addresses[adapter] = operand.arrays[array].view().address as f64;
                }
                operand.arrays.iter_mut().try_for_each(|array| array.upload(stream))?;
                operand.addresses.write(addresses)?;
            }
        }

        let [ends, ids, ranks, scales] = &mut self.tables;
        let ended =
            |end: &mut usize, &(rows, _): &_| Some(std::mem::replace(end, *end + rows) + rows);
        ends.write(batch.segments.iter().scan(0, ended).map(|end| end as f64))?;
        let given = match batch.ids {
            Ids::PerRow => batch.row_ids(),
            _ => batch.segments.iter().map(|&(_, id)| id).collect(),
        };
        ids.write(given.into_iter().map(|id| id as f64))?;
        ranks.write(batch.ranks.iter().flatten().map(|&rank| rank as f64))?;
        scales.write(batch.scales.iter().flatten().map(|&scale| scale.into()))
    }

    /// Makes every address null, although rows use some.
    pub fn lose_addresses(&mut self) -> Result<()> {
        let mut operands = self.outputs.iter_mut().flat_map(|(_, operands)| operands);
        operands.try_for_each(|operand| operand.addresses.write(vec![0.0; self.batch.adapters]))
    }

    fn plan(&self) -> Result<Plan<'_>> {
        let (batch, [ends, ids, ranks, scales]) = (&self.batch, &self.tables);
        let mut segments = match batch.ids {
            Ids::Absent => Segments::new(Groups::offsets(ends.tensor()?)),
            Ids::PerSegment => Segments::with_ids(Groups::offsets(ends.tensor()?), ids.tensor()?),
            Ids::PerRow => Segments::per_row(ids.tensor()?),
        };
        if batch.ranks.is_some() {
            segments = segments.ranks(ranks.tensor()?);
        }
        if batch.scales.is_some() {
            segments = segments.scales(scales.tensor()?);
        }
        let (x, out) =
            (Tensor::from_view(self.x.view()), |y: &Array| TensorMut::from_view(y.view()));
        if let (Call::Gemm(rank_dim), (y, operands)) = (batch.call, &self.outputs[0]) {
            let product = Product::segments(x, operands[0].weights()?, &segments, rank_dim)?;
            return product.plan(out(y), &batch.options);
        }
        let outputs = self.outputs.iter();
        let outputs = outputs.map(|(y, pair)| Ok((out(y), pair[0].weights()?, pair[1].weights()?)));
        crate::lora(x, outputs.collect::<Result<Vec<_>>>()?, &segments, &batch.options)
    }

    pub fn download_outputs(&self, stream: &Stream) -> Result<Vec<Vec<f32>>> {
        self.outputs.iter().map(|(y, _)| y.download(stream)).collect()
    }

    pub fn first_row(&self, stream: &Stream) -> Result<Vec<f32>> {
        let (places, values) =
            (self.outputs[0].0.places(None), self.outputs[0].0.download(stream)?);
        Ok(places.cols.iter().map(|col| values[places.rows[0] + col]).collect())
    }

    /// What one launch makes of an output's allocation, by a naive loop in f64.
    fn expected(&self, output: usize) -> Vec<f32> {
        let (batch, (y, operands)) = (&self.batch, &self.outputs[output]);
        let round = |dtype: DType, value: f64| dtype.decode(&dtype.encode(&[value as f32]));
        let (x, places, mut expected) = (self.x.places(None), y.places(None), y.values.clone());
        for (row, adapter) in batch.row_adapters().into_iter().enumerate() {
            let mut sums = Vec::new();
            if let Some(adapter) = adapter {
                sums.extend(x.cols.iter().map(|col| f64::from(self.x.values[x.rows[row] + col])));
                for (operand, shape) in
                    operands.iter().zip(batch.used_shapes(batch.outputs[output], adapter))
                {
                    let rounded =
                        Vec::from_iter(sums.iter().map(|&sum| round(batch.input, sum).into()));
                    sums = operand.multiply(&rounded, adapter, shape);
                }
                let scale = batch.options.alpha * batch.scales.as_ref().map_or(1.0, |s| s[adapter]);
                sums.iter_mut().for_each(|sum| *sum *= f64::from(scale));
            }
            if !batch.accumulates() && !batch.options.keep_tail {
                sums.resize(places.cols.len(), 0.0);
            }
            for (sum, col) in sums.into_iter().zip(&places.cols) {
                let element = &mut expected[places.rows[row] + col];
                let old = if batch.accumulates() { f64::from(*element) } else { 0.0 };
                *element = round(y.dtype, sum + old);
            }
        }
        expected
    }
}

impl Subject for Fixture {
    fn workspaces(&mut self) -> &mut [Workspace] {
        std::slice::from_mut(&mut self.workspace)
    }

    fn corrupt(&mut self, stream: &Stream, rng: &mut Rng) -> Result<bool> {
        if !self.batch.corrupt(rng) {
            return Ok(false);
        }
        self.refill(stream).map(|()| true)
    }

    fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live, and the fixture's buffers wait for the device when dropped.
        unsafe { self.workspace.run(&mut self.plan()?, stream.queue().stream) }
    }

    fn verify(&self, stream: &Stream) -> Verdict {
        for (output, found) in self.download_outputs(stream)?.into_iter().enumerate() {
            for (place, (found, wanted)) in found.into_iter().zip(self.expected(output)).enumerate()
            {
                ensure!(
                    found == wanted || (found.is_nan() && wanted.is_nan()),
                    "element {place} of output {output} is {found}, not {wanted}, in {:?}",
                    self.batch
                );
            }
        }
        Ok(())
    }
}
