//! The integers that give a [`Layer`]'s tokens their experts, in each of its forms.

use super::fixture::input;
use super::layer::{Form, Layer};
use crate::conformance::array::Array;
use crate::{Experts, Groups, Moe, Result, Stream, Tensor};

pub(super) struct Tables {
    /// Ids, offsets, sizes or counts.
    pub on_device: Array,
    on_host: Vec<i64>,
    pub expert_map: Option<Array>,
}

/// The map reverses the experts, which have the odd ids. Its other entries are out of range.
fn expert_map(experts: i64) -> Vec<i64> {
    let entry = |id: i64| match id % 2 {
        1 => experts - 1 - id / 2,
        _ => [-1, experts, i32::MIN.into()][(id / 2 % 3) as usize],
    };
    (0..2 * experts + 1).map(entry).collect()
}

fn values(layer: &Layer) -> Vec<i64> {
    let (experts, sizes) = (layer.sizes.len() as i64, layer.sizes.iter().map(|&size| size as i64));
    // The zeros around the map would make expert 0 of an id that is read outside it.
    let mapped = |(slot, expert): (i64, i64)| match slot % 3 {
        _ if (0..experts).contains(&expert) => 2 * (experts - 1 - expert) + 1,
        0 => 2 * (slot % (experts + 1)),
        _ if expert == experts => 2 * experts + 1,
        _ => expert,
    };
    let ends = sizes.clone().scan(0, |end, size| {
        *end += size;
        Some(*end)
    });
    match layer.form {
        Form::Ids => layer.slot_ids(),
        Form::Mapped => (0..).zip(layer.slot_ids()).map(mapped).collect(),
        Form::Sorted { are_sizes: false, .. } => ends.collect(),
        Form::Sorted { .. } | Form::Batched { .. } => sizes.collect(),
    }
}

impl Tables {
    pub fn new(stream: &Stream, layer: &Layer) -> Result<Self> {
        let table = |shape: &[usize]| Array::new(stream, layer.ids, shape, layer.tables);
        let experts = layer.sizes.len();
        let on_device = table(&if layer.has_ids() { layer.slot_shape() } else { vec![experts] })?;
        let expert_map = (layer.form == Form::Mapped).then(|| table(&[2 * experts + 1]));
        let mut tables =
            Self { on_device, on_host: Vec::new(), expert_map: expert_map.transpose()? };
        // The CPU reads its offsets as it plans.
        tables.refill(stream, layer)?;
        Ok(tables)
    }

    pub fn refill(&mut self, stream: &Stream, layer: &Layer) -> Result<()> {
        if let Some(map) = &mut self.expert_map {
            map.upload_integers(stream, &expert_map(layer.sizes.len() as i64))?;
        }
        self.on_host = values(layer);
        self.on_device.upload_integers(stream, &self.on_host)
    }

    /// It has no routing weights yet.
    pub fn moe<'a>(
        &'a self,
        layer: &Layer,
        x: Tensor<'a>,
        experts: &Experts<'a>,
    ) -> Result<Moe<'a>> {
        let table = |on_host| if on_host { (&self.on_host).into() } else { input(&self.on_device) };
        let mut moe = match layer.form {
            Form::Ids | Form::Mapped => Moe::unweighted(x, experts, table(false))?,
            Form::Sorted { on_host, are_sizes } => {
                let groups = if are_sizes { Groups::sizes } else { Groups::offsets };
                Moe::sorted(x, experts, groups(table(on_host)))?
            }
            Form::Batched { on_host, .. } => Moe::batched(x, experts, table(on_host))?,
        };
        if let Some(map) = &self.expert_map {
            moe = moe.with_expert_map(input(map))?;
        }
        if layer.is_unsummed { moe.unsummed() } else { Ok(moe) }
    }
}
