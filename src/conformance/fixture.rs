//! The fixture of a [`Spec`]: its tensors on a device, its call, and its check.

use std::ops::Range;

use fastrand::Rng;

use super::array::{Array, Places, rows_of};
use super::fp8::Scales;
use super::oracle::{self, Operands, Part, Term};
use super::packed::Packed;
use super::spec::{Arrangement, Call, Padding, Spec};
use super::subject::Subject;
use super::workspace::Workspace;
use super::{Shortfall, Verdict};
use crate::GroupWeights;
use crate::ir::WORKSPACE_ALIGNMENT;
use crate::view::View;
use crate::{
    Buffer, DType, Device, Groups, Operand, Plan, Product, Result, Stream, Tensor, TensorMut,
};

pub(super) struct Fixture {
    pub spec: Spec,
    pub a: Operand<Array>,
    pub b: Operand<Array>,
    pub d: Operand<Array>,
    bias: Operand<Array>,
    scales: Option<Scales>,
    /// If set, the call takes these in place of its weights, which get the values that they stand for.
    pub packed: Option<Packed>,
    /// The offsets or sizes, on the host or the device, with a gap after each value.
    offsets: Buffer<u8>,
    workspace: Workspace,
}

/// A list's groups differ in all three dimensions.
fn list_shape(spec: &Spec, group: usize) -> [usize; 3] {
    let vary = |len: usize, by: usize| if len == 0 { 0 } else { len + by };
    // A K of whole k-blocks stays whole, for the kernels that take no K residue.
    let extra_k = if spec.k.is_multiple_of(64) { 64 } else { 24 };
    [spec.sizes[group], vary(spec.n, group % 3 * 8), vary(spec.k, group % 2 * extra_k)]
}

fn allocate(stream: &Stream, spec: &Spec) -> Result<[Operand<Array>; 4]> {
    let &Spec { m, n, k, input, .. } = spec;
    let (groups, total) = (spec.sizes.len(), spec.total());
    let folded = |rows: usize, cols| match spec.fold {
        Some(fold) if rows.is_multiple_of(fold) => vec![fold, rows / fold, cols],
        _ => vec![rows, cols],
    };
    let one = |shape: &[usize]| Operand::One(shape.to_vec());
    let each = |shape: &dyn Fn([usize; 3]) -> Vec<usize>| {
        Operand::List((0..groups).map(|group| shape(list_shape(spec, group))).collect())
    };
    let stack = |shape: &[usize]| match spec.as_lists {
        true => Operand::List(vec![shape.to_vec(); groups]),
        false => Operand::One([&[groups], shape].concat()),
    };
    let absent = || Operand::List(Vec::new());
    let [a, b, d] = match (spec.call, spec.is_bias_gradient) {
        (Call::Rows, _) => [one(&folded(total, k)), stack(&[k, n]), one(&folded(total, n))],
        (Call::Columns, _) => [stack(&[n, k]), one(&[k, total]), one(&[n, total])],
        (Call::RaggedK, _) => [one(&[k, total]), one(&[total, n]), stack(&[k, n])],
        (Call::Wgrad, false) => [one(&folded(total, k)), one(&folded(total, n)), stack(&[k, n])],
        (Call::Wgrad, true) => [absent(), one(&folded(total, n)), stack(&[n])],
        (Call::Batched, false) => [stack(&[m, k]), stack(&[k, n]), stack(&[m, n])],
        (Call::Batched, true) => [absent(), one(&[groups, k, n]), stack(&[n])],
        (Call::List, false) => [
            each(&|[m, _, k]| folded(m, k)),
            each(&|[_, n, k]| folded(k, n)),
            each(&|[m, n, _]| folded(m, n)),
        ],
        (Call::List, true) => {
            [absent(), each(&|[m, n, _]| folded(m, n)), each(&|[_, n, _]| vec![n])]
        }
    };
    let bias = match spec.bias {
        None => absent(),
        Some(_) if spec.call == Call::List => each(&|[_, n, _]| vec![n]),
        Some(_) => stack(&[n]),
    };
    let make = |shapes: Operand<Vec<usize>>, dtype, arrangement: Arrangement| {
        let (is_list, mut groups) = (matches!(shapes, Operand::List(_)), 0..);
        shapes.try_map(|shape| {
            let is_odd = is_list && groups.next() == spec.odd_group;
            let padding = if is_odd { Padding::Odd } else { arrangement.1 };
            Array::new(stream, dtype, shape, Arrangement(arrangement.0, padding))
        })
    };
    let bias_dtype = if spec.bias == Some(true) { DType::F32 } else { spec.default_output() };
    Ok([
        make(a, input, spec.a)?,
        make(b, input, spec.b)?,
        make(d, spec.output(), spec.d)?,
        make(bias, bias_dtype, spec.d)?,
    ])
}

fn of_group(operand: &Operand<Array>, group: usize) -> Part {
    match operand {
        Operand::One(stack) => (0, stack.places(Some(group))),
        Operand::List(arrays) => (group, arrays[group].places(None)),
    }
}

fn views(operand: &Operand<Array>) -> Operand<View> {
    operand.try_map(|array| Ok::<_, ()>(array.view())).expect("it cannot fail")
}

impl Fixture {
    pub fn new(stream: &Stream, mut spec: Spec) -> Verdict<Self> {
        if let Some(packing) = spec.packing {
            [spec.k, spec.n] = packing.fit([spec.k, spec.n]);
        }
        let shape = [spec.sizes.len(), spec.k, spec.n];
        let packed = spec.packing.map(|packing| Packed::new(stream, packing, shape)).transpose()?;
        let [a, b, d, bias] = allocate(stream, &spec)?;
        let home = if spec.offsets.on_device { stream.device() } else { Device::cpu() };
        let offsets = Buffer::allocate(home, spec.sizes.len() * 2 * size_of::<i64>())?;
        let scales = spec.fp8.map(|fp8| Scales::new(stream, &spec, fp8)).transpose()?;
        let workspace = Workspace::new(stream, 0)?;
        let mut fixture = Self { spec, a, b, d, bias, scales, packed, offsets, workspace };
        // Planning comes before the values, which a refused problem does not need.
        fixture.write_own_offsets(stream)?;
        fixture.workspace = Workspace::new(stream, fixture.plan()?.workspace_bytes())?;
        fixture.refill(stream)?;
        stream.synchronize()?;
        Ok(fixture)
    }

    /// Uploads the values and sizes that `spec` now gives, and resets the output. Whatever belongs
    /// to no GEMM stays NaN: the tail's inputs, and the weights of an empty group.
    pub fn refill(&mut self, stream: &Stream) -> Result<()> {
        let (spec, rng) = (self.spec.clone(), &mut Rng::with_seed(self.spec.seed));
        let terms: Vec<_> = self.terms(true).collect();
        let is_used =
            |group: usize| spec.poisoned != Some(group) && !terms[group].d.1.rows.is_empty();
        if let Some(packed) = &mut self.packed {
            packed.refill(stream, (rng, spec.is_real, 8.0), is_used)?;
        }
        let mut operands =
            [&mut self.a, &mut self.b, &mut self.d, &mut self.bias].map(Operand::as_mut_slice);
        operands
            .iter_mut()
            .flat_map(|arrays| arrays.iter_mut())
            .for_each(|array| array.values.fill(f32::NAN));
        let [left, right] = if spec.call == Call::Columns { [1, 0] } else { [0, 1] };
        for (group, Term { a, b, d, bias }) in terms.into_iter().enumerate() {
            let mut fill = |operand: usize, (array, places): &Part, most: i32, unit: f32| {
                let mut value = || match spec.is_real {
                    true => rng.f32() + rng.f32() + rng.f32() - 1.5,
                    false => rng.i32(-most..=most) as f32 * unit,
                };
                places.each().for_each(|place| operands[operand][*array].values[place] = value());
            };
            if spec.poisoned != Some(group) && !d.1.rows.is_empty() {
                a.inspect(|a| fill(left, a, 1, 1.0));
                fill(right, &b, 1, 1.0);
            }
            // Fine enough that a sum with them needs rounding.
            bias.inspect(|bias| fill(3, bias, 127, 1.0 / 64.0));
            if spec.options.accumulate || (spec.options.keep_tail && group == spec.sizes.len()) {
                fill(2, &d, 127, 1.0 / 32.0);
            }
            if let Some(packed) = &self.packed {
                for (index, place) in b.1.each().enumerate() {
                    operands[right][b.0].values[place] =
                        packed.value(group, index / spec.n, index % spec.n);
                }
            }
        }
        operands.into_iter().flatten().try_for_each(|array| array.upload(stream))?;
        if let Some(scales) = &mut self.scales {
            scales.refill(stream, &spec, rng)?;
        }
        self.write_own_offsets(stream)
    }

    fn write_own_offsets(&mut self, stream: &Stream) -> Result<()> {
        let spec = &self.spec;
        let offsets = self.spans().take(spec.sizes.len());
        let offsets: Vec<_> = offsets
            .map(|span| if spec.offsets.are_sizes { span.len() } else { span.end } as i64)
            .collect();
        self.write_offsets(stream, &offsets)
    }

    pub fn write_offsets(&mut self, stream: &Stream, offsets: &[i64]) -> Result<()> {
        let bytes: Vec<u8> = match self.spec.offsets.is_64_bit {
            true => {
                offsets.iter().flat_map(|&value| [value, -1]).flat_map(i64::to_ne_bytes).collect()
            }
            false => offsets
                .iter()
                .flat_map(|&value| [value as i32, -1])
                .flat_map(i32::to_ne_bytes)
                .collect(),
        };
        match self.offsets.device() {
            home if home == stream.device() => stream.write(&mut self.offsets, 0, &bytes),
            host => Stream::new(host)?.write(&mut self.offsets, 0, &bytes),
        }
    }

    pub fn offsets(&self) -> View {
        let dtype = if self.spec.offsets.is_64_bit { DType::I64 } else { DType::I32 };
        View::new(
            self.offsets.device(),
            self.offsets.address(),
            dtype,
            &[self.spec.sizes.len()],
            &[2],
        )
        .expect("it lies in its buffer")
    }

    /// Each group's part of the ragged dimension, and then the tail's.
    fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        let sizes = self.spec.sizes.iter().chain([&self.spec.tail]);
        sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end))
    }

    /// Each group's GEMM in the orientation of ragged rows, so `a` and `b` change places for ragged
    /// columns.
    fn terms(&self, with_tail: bool) -> impl Iterator<Item = Term> {
        let (call, groups) = (self.spec.call, self.spec.sizes.len());
        let turned = |(array, places): Part| (array, places.transposed());
        let packed = |operand: &Operand<Array>, is_turned: bool| match operand {
            Operand::One(array) if is_turned => array.places(None).transposed(),
            Operand::One(array) => array.places(None),
            Operand::List(_) => Places::default(),
        };
        // The two operands that the offsets divide into groups, with the ragged dimension as their
        // rows.
        let (first, second) = match call {
            Call::Rows => (packed(&self.a, false), packed(&self.d, false)),
            Call::Columns => (packed(&self.b, true), packed(&self.d, true)),
            Call::RaggedK | Call::Wgrad => {
                (packed(&self.a, call == Call::RaggedK), packed(&self.b, false))
            }
            Call::Batched | Call::List => Default::default(),
        };
        let has_tail = with_tail && matches!(call, Call::Rows | Call::Columns);
        self.spans().take(groups + usize::from(has_tail)).enumerate().map(move |(group, span)| {
            let in_group = |places| (0, rows_of(places, &span));
            let own = |operand| of_group(operand, group);
            let has_a = !self.spec.is_bias_gradient;
            let (a, b, d) = match call {
                _ if group == groups => (None, Part::default(), in_group(&second)),
                Call::Rows => (Some(in_group(&first)), own(&self.b), in_group(&second)),
                Call::Columns => (Some(in_group(&first)), turned(own(&self.a)), in_group(&second)),
                Call::RaggedK | Call::Wgrad => {
                    (has_a.then(|| turned(in_group(&first))), in_group(&second), own(&self.d))
                }
                Call::Batched | Call::List => {
                    (has_a.then(|| own(&self.a)), own(&self.b), own(&self.d))
                }
            };
            let bias = self.spec.bias.filter(|_| group < groups).map(|_| own(&self.bias));
            Term { a, b, d, bias }
        })
    }

    pub fn plan(&self) -> Result<Plan<'_>> {
        self.plan_on([&self.a, &self.b, &self.d].map(views))
    }

    /// The same call on other tensors of these shapes, which the caller keeps alive.
    pub fn plan_on<'s>(&'s self, [a, b, d]: [Operand<View>; 3]) -> Result<Plan<'s>> {
        let spec = &self.spec;
        let tensors = |operand: &Operand<View>| operand.clone().map(Tensor::from_view);
        let one = |operand| tensors(operand).as_slice()[0].clone();
        let list = |operand| tensors(operand).as_slice().to_vec();
        let offsets = Tensor::from_view(self.offsets());
        let groups =
            if spec.offsets.are_sizes { Groups::sizes(offsets) } else { Groups::offsets(offsets) };
        let (a, b) = (&a, &b);
        let packed = self.packed.as_ref().map(Packed::weights).transpose()?;
        let weights =
            |plain| packed.clone().map_or_else(|| tensors(plain).into(), GroupWeights::from);
        let mut product = match spec.call {
            call if spec.is_bias_gradient => {
                Product::column_sums(tensors(b), (call == Call::Wgrad).then_some(groups))
            }
            Call::Rows => match &self.scales {
                Some(scales) => {
                    let [of_a, of_b] = [&scales.a, &scales.b].map(|s| Tensor::from_view(s.view()));
                    Product::fp8((one(a), of_a), (tensors(b), of_b), groups, scales.fp8.scaling)
                }
                None => Product::ragged_rows(one(a), weights(b), groups),
            },
            Call::Columns => match packed.clone() {
                Some(packed) => Product::ragged_columns(packed.transposed(), one(b), groups),
                None => Product::ragged_columns(tensors(a), one(b), groups),
            },
            Call::RaggedK => Product::ragged_depth(one(a), one(b), groups),
            Call::Wgrad => Product::wgrad(one(a), one(b), groups),
            Call::Batched => Product::batched(tensors(a), weights(b)),
            Call::List => Product::list(list(a), list(b)),
        }?;
        if spec.bias.is_some() {
            product = product.with_bias(tensors(&views(&self.bias)))?;
        }
        let plan =
            |product: Product<'s>| product.plan(d.clone().map(TensorMut::from_view), &spec.options);
        let Some(groups) = spec.widened_groups else { return plan(product) };
        let least = plan(product.clone().with_workspace_limit(0))?;
        let limit = least.workspace_bytes()
            + (groups - 1) * spec.input.bytes_of(spec.k.max(64) * spec.n)
            + 2 * WORKSPACE_ALIGNMENT;
        plan(product.with_workspace_limit(limit))
    }

    pub fn launch_on(&self, stream: usize) -> Result<()> {
        // SAFETY: the cases pass live streams of the device, use a fixture on one at a time, and
        // keep it while a graph has it. Its buffers wait for the device when they are dropped.
        unsafe { self.workspace.run(&mut self.plan()?, stream) }
    }

    pub fn outputs(&self, stream: &Stream) -> Result<Vec<Vec<f32>>> {
        self.d.as_slice().iter().map(|array| array.download(stream)).collect()
    }
}

impl Subject for Fixture {
    fn workspaces(&mut self) -> &mut [Workspace] {
        std::slice::from_mut(&mut self.workspace)
    }

    fn launch(&self, stream: &Stream) -> Result<()> {
        self.launch_on(stream.queue().stream)
    }

    fn verify(&self, stream: &Stream) -> Verdict {
        let spec = &self.spec;
        let [a, b] =
            if spec.call == Call::Columns { [&self.b, &self.a] } else { [&self.a, &self.b] };
        let [a, b, d, bias] = [a, b, &self.d, &self.bias].map(Operand::as_slice);
        let terms = self.terms(!spec.options.keep_tail);
        let operands = Operands { a, b, d, bias };
        let compared = match &self.scales {
            Some(scales) => scales.verify(stream, spec, operands, terms),
            None => oracle::compare(spec, operands, terms, self.outputs(stream)?),
        };
        compared.map_err(|shortfall| {
            let Shortfall::Failed(what) = shortfall else { return shortfall };
            let mut spec = spec.clone();
            spec.sizes.truncate(16);
            Shortfall::Failed(format!("{what}, in {spec:?}"))
        })
    }
}
