//! Reads the structs that begin with their size, as this header or an earlier one has them.

use std::mem::offset_of;

use groupmm::Result;

use crate::arguments::{invalid, null};
use crate::types::*;

/// A struct that may grow at the end. Its fields take any bits, and those that it gains default to 0.
pub trait Growing: Default {
    /// The offsets of the fields that it may end before.
    const VALID_ENDS: &[usize];
}

const fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// Lists the fields that a caller's struct may lack, and then its very last field.
macro_rules! growing {
    ($($struct:ident { $($field:ident),* ; $last:ident })+) => {$(
        impl Growing for $struct {
            const VALID_ENDS: &[usize] = &[$(offset_of!($struct, $field)),*];
        }
        // A field in what was padding would leave the size as it was, and be read from garbage.
        const _: () = assert!(
            offset_of!($struct, $last) + size_of_field(|it: &$struct| &it.$last)
                == size_of::<$struct>(),
            concat!(
                stringify!($struct), " must end in `", stringify!($last), "`: list its new fields ",
                "here, and fill any padding at its end with a reserved one"
            )
        );
    )+};
}

growing! {
    groupmm_options { accumulate, keep_tail, batch_invariant, allow_tf32, max_sms, rows_hint; rows_hint }
    groupmm_problem { bias, sizes, offs, groups_on_host, scale_a, scale_b, scaling, quantized; quantized }
    groupmm_quantized { ; zero_points }
    groupmm_segments { ids, ranks, scales, tables_on_host; reserved }
    groupmm_quantization { ; scales }
    groupmm_moe {
        dy, dx, d_expert_weights, dw_in, dw_out, d_bias_in, d_bias_out, expert_map, quantized_in;
        quantized_out
    }
    groupmm_routing { ; d_expert_weights }
    groupmm_indexing { ; columns }
    groupmm_sparse { is_transposed; reserved }
}

/// # Safety
/// `pointer` is null, or readable for a `usize`, and for as many bytes as that holds.
pub unsafe fn sized<T: Growing>(name: &str, pointer: *const T) -> Result<T> {
    if pointer.is_null() {
        return Err(null(name));
    }
    // SAFETY: the caller's promise.
    let (given, known) = (unsafe { pointer.cast::<usize>().read_unaligned() }, size_of::<T>());
    if given != known && !(T::VALID_ENDS.contains(&given) && given.is_multiple_of(align_of::<T>()))
    {
        let rule = match given > known {
            true => ", and use a library at least as new as the header",
            false => ", since no earlier header has that size",
        };
        return invalid(format!(
            "`{name}->struct_size` is {given}, but this library's is {known}; start from \
             GROUPMM_{}_INIT{rule}",
            name.to_uppercase()
        ));
    }
    let mut whole = T::default();
    // SAFETY: both have that many bytes, which end between two fields, and fields take any bits.
    unsafe { pointer.cast::<u8>().copy_to_nonoverlapping((&raw mut whole).cast(), given) };
    Ok(whole)
}
