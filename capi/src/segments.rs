//! Reads the header's structs for segments.

use groupmm::{Device, MAX_GROUPS, Plan, Product, RankDim, Result, Segments, Weights, raw};

use crate::arguments::{count, device_from, invalid, is_absent, is_set, null, operand, options};
use crate::arguments::{list, optional, tensor};
use crate::sizes::sized;
use crate::types::*;

/// Where a call's matrices are, and its tables.
#[derive(Clone, Copy)]
struct Places {
    matrices: Device,
    tables: Device,
}

/// # Safety
/// As for [`raw::tensor`] and [`raw::weight_pointers`], of the memory that `given` describes.
unsafe fn weights<'a>(name: &str, given: &groupmm_weights, places: Places) -> Result<Weights<'a>> {
    // SAFETY: the caller's promise.
    let matrices = unsafe { operand(name, &given.matrices, places.matrices, raw::tensor) }?;
    if !is_set(&given.addresses) {
        if (given.offset, given.shape, given.strides) != Default::default() {
            return invalid(format!(
                "`{name}` has an `offset`, `shape` or `strides`, but no `addresses`"
            ));
        }
        return Ok(matrices.into());
    }
    if !is_absent(&matrices) {
        return invalid(format!("`{name}` has both matrices and addresses"));
    }
    let pair = |field, [first, second]: [i64; 2]| {
        Ok([
            count(format_args!("{name}.{field}[0]"), first)?,
            count(format_args!("{name}.{field}[1]"), second)?,
        ])
    };
    let offset = count(format_args!("{name}.offset"), given.offset)?;
    let (shape, strides) = (pair("shape", given.shape)?, pair("strides", given.strides)?);
    // SAFETY: the caller's promise.
    unsafe {
        let name = format_args!("{name}.addresses");
        let addresses = tensor(name, &given.addresses, places.tables, raw::tensor)?;
        Ok(raw::weight_pointers(addresses, offset, shape, strides))
    }
}

/// # Safety
/// As for [`raw::tensor`], of each table that is set.
unsafe fn tables<'a>(given: &groupmm_segments, device: Device) -> Result<Segments<'a>> {
    // SAFETY: the caller's promise.
    let read = |name, table| unsafe { optional(name, table, device, raw::tensor) };
    Segments::from_tables(
        read("offs", &given.offs)?,
        read("ids", &given.ids)?,
        read("ranks", &given.ranks)?,
        read("scales", &given.scales)?,
    )
}

/// # Safety
/// Each pointer is null or as the header describes it, and so is the memory that they describe.
pub unsafe fn plan<'a>(
    given: *const groupmm_segments,
    settings: *const groupmm_options,
) -> Result<Plan<'a>> {
    // SAFETY: the caller's promise covers each call, and no null pointer is read.
    unsafe {
        let (given, options) = (sized("segments", given)?, options(settings)?);
        let matrices = device_from(given.device)?;
        let places = Places {
            matrices,
            tables: if given.tables_on_host != 0 { Device::cpu() } else { matrices },
        };
        let (x, segments) =
            (tensor("x", &given.x, matrices, raw::tensor)?, tables(&given, places.tables)?);
        let rank_dim = match given.form {
            GROUPMM_SHRINK => Some(RankDim::N),
            GROUPMM_EXPAND => Some(RankDim::K),
            GROUPMM_LORA => None,
            form => return invalid(format!("`form` is {form}, which is no groupmm_segment_form")),
        };
        let (length, most) = (given.slice_count, if rank_dim.is_some() { 1 } else { MAX_GROUPS });
        if !(1..=most as i64).contains(&length) {
            return invalid(format!(
                "`slice_count` is {length}, but must be at least 1 and at most {most}"
            ));
        }
        if given.slices.is_null() {
            return Err(null("slices"));
        }
        let read = |index| {
            let (slice, name) =
                (given.slices.add(index).read_unaligned(), format!("slices[{index}]"));
            let out = tensor(format_args!("{name}.out"), &slice.out, matrices, raw::tensor_mut)?;
            if rank_dim.is_some() && slice.b.is_set() {
                return invalid("only GROUPMM_LORA takes a `b`");
            }
            Ok((
                out,
                weights(&format!("{name}.a"), &slice.a, places)?,
                weights(&format!("{name}.b"), &slice.b, places)?,
            ))
        };
        let Some(rank_dim) = rank_dim else {
            let slices = list(length as usize, read)?;
            return groupmm::lora(x, slices, &segments, &options);
        };
        let (out, a, _) = read(0)?;
        Product::segments(x, a, &segments, rank_dim)?.plan(out, &options)
    }
}

impl groupmm_weights {
    fn is_set(&self) -> bool {
        is_set(&self.matrices.tensor) || self.matrices.list_length != 0 || is_set(&self.addresses)
    }
}
