//! Cases about the sort, the gather and the combine as calls of their own.

use std::sync::atomic::Ordering;

use fastrand::Rng;

use super::fixture::{input, output};
use super::layer::{Form, Layer};
use super::tables::Tables;
use crate::conformance::array::Array;
use crate::conformance::bounds::{Bounds, Sum};
use crate::conformance::spec::{Arrangement, BY_COLUMNS, Order, Padding};
use crate::conformance::workspace::Workspace;
use crate::conformance::{Context, Shortfall, Verdict};
use crate::ir::Operation;
use crate::{DType, Plan, Result, Routing, Stream};

fn run(stream: &Stream, mut plan: Plan) -> Result<()> {
    let workspace = Workspace::new(stream, plan.workspace_bytes())?;
    // SAFETY: the stream is the device's, and this waits for the work.
    unsafe { workspace.run(&mut plan, stream.queue().stream) }?;
    stream.synchronize()
}

/// Small integers in the rows that are used, and NaN in the others.
fn filled(
    stream: &Stream,
    mut array: Array,
    is_used: impl Fn(usize, usize) -> bool,
) -> Result<Array> {
    let mut rng = Rng::with_seed(array.values.len() as u64);
    array.fill(None, |row, col| if is_used(row, col) { rng.i32(-3..=3) as f32 } else { f32::NAN });
    array.upload(stream).map(|()| array)
}

/// Checks the sort, and returns `offs`, `row_of_slot` and each row's slot.
fn sort(stream: &Stream, layer: &Layer) -> Verdict<([Array; 2], Vec<usize>)> {
    let (given, experts) = (Tables::new(stream, layer)?, layer.sizes.len());
    let buckets = layer.slot_ids().into_iter().map(|id| match usize::try_from(id) {
        Ok(expert) => expert.min(experts),
        Err(_) => experts,
    });
    let buckets = Vec::from_iter(buckets);
    let mut slots = Vec::from_iter(0..buckets.len());
    slots.sort_by_key(|&slot| buckets[slot]);
    let mut rows = vec![0; slots.len()];
    slots.iter().enumerate().for_each(|(row, &slot)| rows[slot] = row);
    let row_experts = Vec::from_iter(slots.iter().map(|&slot| buckets[slot]));
    let ends = Vec::from_iter((0..experts).map(|e| row_experts.partition_point(|&it| it <= e)));

    let table = |shape: &[usize]| {
        let mut array = Array::new(stream, DType::I32, shape, layer.tables)?;
        array.values.fill(-7.0);
        array.upload(stream).map(|()| array)
    };
    let found = [table(&[experts])?, table(&layer.slot_shape())?, table(&[slots.len()])?];
    let ([offs, row_of_slot, of_rows], map) = (found.each_ref().map(output), &given.expert_map);
    let (ids, map) = (input(&given.on_device), map.as_ref().map(input));
    run(stream, Routing::sort(ids, map, (offs, row_of_slot), Some(of_rows), &layer.options)?)?;
    let expected = [("offs", ends), ("row_of_slot", rows), ("row_experts", row_experts)];
    for (array, (name, values)) in found.iter().zip(expected) {
        let exact = Vec::from_iter(values.into_iter().map(|value| Bounds::exactly(value as f64)));
        array.verify(stream, name, &exact)?;
    }
    let [offs, row_of_slot, _] = found;
    Ok(([offs, row_of_slot], slots))
}

/// With `corrupts`, the rows of the slots whose experts are elsewhere lie outside the tensor.
fn check(stream: &Stream, layer: &Layer, corrupts: bool) -> Verdict {
    let ([offs, mut row_of_slot], slot_of_row) = sort(stream, layer)?;
    let (tokens, top_k, cols, slots) = (layer.tokens, layer.top_k, layer.hidden, slot_of_row.len());
    let live = &slot_of_row[..layer.slots_by_expert().concat().len()];
    let mut rows_of = vec![None; slots];
    live.iter().enumerate().for_each(|(row, &slot)| rows_of[slot] = Some(row));
    if corrupts {
        let wild = [-1, slots as i64, i32::MIN.into(), i32::MAX.into()].into_iter().cycle();
        let table = rows_of.iter().zip(wild).map(|(row, wild)| row.map_or(wild, |row| row as i64));
        row_of_slot.upload_integers(stream, &Vec::from_iter(table))?;
    }

    let wide = |dtype, rows| Array::new(stream, dtype, &[rows, cols], layer.rows);
    let per_slot = || Array::new(stream, layer.expert_weights, &[tokens, top_k], layer.tables);
    let is_local = |token: usize, place: usize| rows_of[token * top_k + place].is_some();
    let x = filled(stream, wide(layer.input, tokens)?, |t, _| (0..top_k).any(|k| is_local(t, k)))?;
    let rows = filled(stream, wide(layer.input, slots)?, |row, _| row < live.len())?;
    let weights = filled(stream, per_slot()?, is_local)?;
    let [gathered, y, gradient] =
        [wide(layer.output(), slots), wide(layer.output(), tokens), per_slot()]
            .map(|array| filled(stream, array?, |_, _| false));
    let (gathered, y, gradient, options) = (gathered?, y?, gradient?, &layer.options);

    let mut routing = Routing::new(input(&offs), input(&row_of_slot))?;
    if layer.is_weighted {
        routing = routing.with_expert_weights(input(&weights))?;
    }
    run(stream, routing.clone().gather(input(&x), output(&gathered), options)?)?;
    run(stream, routing.clone().combine(input(&rows), output(&y), options)?)?;
    run(stream, routing.weights_gradient(input(&x), input(&rows), output(&gradient), options)?)?;

    let [x, rows, weights] = [x, rows, weights].map(|it| it.exact_values(&it.places(None)));
    let tail = Bounds::exactly(if corrupts { f64::NAN } else { 0.0 });
    let (mut of_rows, mut sums) = (vec![tail; slots * cols], vec![Sum::EMPTY; tokens * cols]);
    let mut dots = vec![Sum::EMPTY; slots];
    for (row, &slot) in live.iter().enumerate() {
        let weight = if layer.is_weighted { weights[slot] } else { Bounds::exactly(1.0) };
        for (at, token) in (row * cols..).zip(slot / top_k * cols..).take(cols) {
            of_rows[at] = x[token].times(weight);
            sums[token] = sums[token].plus(rows[at].times(weight));
            dots[slot] = dots[slot].plus(x[token].times(rows[at]));
        }
    }
    let [sums, dots] = [sums, dots].map(|all| Vec::from_iter(all.into_iter().map(Sum::bounds)));
    gathered.verify(stream, "the gathered rows", &of_rows)?;
    y.verify(stream, "the combined tokens", &sums)?;
    gradient.verify(stream, "the routing weights' gradient", &dots)
}

pub fn moe_routing_steps(context: &Context) -> Verdict {
    if context.kernel.is_some_and(|kernel| kernel.operation != Operation::Aux) {
        return Err(Shortfall::Unsupported);
    }
    let (stream, size) = (Stream::new(context.device)?, context.scaled(2000, 20));
    let layer = Layer { input: context.input(), ..Layer::new(&[size, 0, 7], 5, [136, 0]) };
    let odd = Arrangement(Order::RowMajor, Padding::Odd);
    let layers = [
        layer.clone().unweighted(),
        Layer { form: Form::Mapped, ids: DType::I32, f32_outputs: true, ..layer.clone() },
        Layer { rows: odd, tables: BY_COLUMNS, expert_weights: DType::Bf16, ..layer.clone() },
        Layer { rows: BY_COLUMNS, tables: odd, hidden: 11, ..layer.clone().unweighted() },
        Layer { sizes: vec![], ..layer.clone() },
        Layer { sizes: vec![0], top_k: 0, ..layer.clone() },
        Layer { sizes: vec![0], tokens: 0, ..layer.clone() },
        Layer { hidden: 0, ..layer },
    ];
    layers.iter().enumerate().try_for_each(|(index, layer)| {
        context.checked.fetch_add(1, Ordering::Relaxed);
        [false, true].into_iter().take(if index < 2 { 2 } else { 1 }).try_for_each(|corrupts| {
            check(&stream, layer, corrupts).map_err(|shortfall| match shortfall {
                Shortfall::Failed(what) => Shortfall::Failed(format!("{what}, in {layer:?}")),
                other => other,
            })
        })
    })
}
