//! Reads the header's structs for block-sparse GEMMs and their layouts.

use groupmm::{BlockLayout, Device, Plan, Result, Sparse, dds, dsd, raw, sdd};

use crate::arguments::{count, device_from, invalid, null, options, tensor};
use crate::sizes::sized;
use crate::types::*;

impl groupmm_layout {
    /// The shape, the block's side and the number of blocks.
    fn sizes(&self) -> Result<([usize; 3], usize, usize)> {
        let shape = [
            count("layout.heads", self.heads)?,
            count("layout.rows", self.rows)?,
            count("layout.cols", self.cols)?,
        ];
        Ok((shape, count("layout.block", self.block)?, count("layout.blocks", self.blocks)?))
    }

    /// # Safety
    /// As for [`raw::block_layout`].
    unsafe fn on(&self, device: Device) -> Result<BlockLayout> {
        let (shape, block, blocks) = self.sizes()?;
        // SAFETY: the caller's promise.
        unsafe { raw::block_layout(device, self.tables.expose_provenance(), shape, block, blocks) }
    }
}

/// # Safety
/// `layout` is null or readable.
pub unsafe fn layout_bytes(layout: *const groupmm_layout) -> Result<usize> {
    if layout.is_null() {
        return Err(null("layout"));
    }
    // SAFETY: the caller's promise.
    let (shape, block, blocks) = unsafe { layout.read_unaligned() }.sizes()?;
    Ok(raw::block_layout_len(shape, block, blocks)? * size_of::<i32>())
}

/// The plan borrows its layout from `place`.
///
/// # Safety
/// Each pointer is null or as the header describes it, and so is the memory that they describe.
pub unsafe fn plan_indexing(
    given: *const groupmm_indexing,
    settings: *const groupmm_options,
    place: &mut Option<BlockLayout>,
) -> Result<Plan<'_>> {
    // SAFETY: the caller's promise covers each call, and no null pointer is read.
    unsafe {
        let (given, _) = (sized("indexing", given)?, options(settings)?);
        let device = device_from(given.device)?;
        let input = |name, given| tensor(name, given, device, raw::tensor);
        let (starts, columns) =
            (input("row_starts", &given.row_starts)?, input("columns", &given.columns)?);
        place.insert(given.layout.on(device)?).update(starts, columns)
    }
}

/// # Safety
/// As for [`plan_indexing`].
pub unsafe fn plan(
    given: *const groupmm_sparse,
    settings: *const groupmm_options,
    place: &mut Option<BlockLayout>,
) -> Result<Plan<'_>> {
    fn sparse<T>(blocks: T, layout: &BlockLayout, is_transposed: i32) -> Sparse<'_, T> {
        let sparse = Sparse::new(blocks, layout);
        if is_transposed != 0 { sparse.transposed() } else { sparse }
    }
    // SAFETY: the caller's promise covers each call, and no null pointer is read.
    unsafe {
        let (given, options) = (sized("sparse", given)?, options(settings)?);
        let device = device_from(given.device)?;
        let (layout, turned) = (place.insert(given.layout.on(device)?), given.is_transposed);
        let input = |name, given| tensor(name, given, device, raw::tensor);
        let (a, b) = (input("a", &given.a)?, input("b", &given.b)?);
        let out = tensor("out", &given.out, device, raw::tensor_mut)?;
        match given.mode {
            GROUPMM_SDD => sdd(a, b, sparse(out, layout, turned), &options),
            GROUPMM_DSD => dsd(sparse(a, layout, turned), b, out, &options),
            GROUPMM_DDS => dds(a, sparse(b, layout, turned), out, &options),
            other => invalid(format!("`mode` is {other}, which is no groupmm_sparse_mode")),
        }
    }
}
