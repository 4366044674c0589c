//! Reads the header's struct for the steps of a routing.

use groupmm::{Plan, Result, Routing, raw};

use crate::arguments::{device_from, invalid, optional, options, tensor};
use crate::sizes::sized;
use crate::types::*;

/// # Safety
/// Each pointer is null or as the header describes it, and so is the memory that they describe.
pub unsafe fn plan<'a>(
    given: *const groupmm_routing,
    settings: *const groupmm_options,
) -> Result<Plan<'a>> {
    // SAFETY: the caller's promise covers each call, and no null pointer is read.
    unsafe {
        let (given, options) = (sized("routing", given)?, &options(settings)?);
        let device = device_from(given.device)?;
        let input = |name, given| tensor(name, given, device, raw::tensor);
        let output = |name, given| tensor(name, given, device, raw::tensor_mut);
        let sorted =
            || Routing::new(input("offs", &given.offs)?, input("row_of_slot", &given.row_of_slot)?);
        let weighted =
            || match optional("expert_weights", &given.expert_weights, device, raw::tensor)? {
                Some(weights) => sorted()?.with_expert_weights(weights),
                None => sorted(),
            };
        let (tokens, rows) = (&given.tokens, &given.rows);
        match given.step {
            GROUPMM_SORT => Routing::sort(
                input("expert_ids", &given.expert_ids)?,
                optional("expert_map", &given.expert_map, device, raw::tensor)?,
                (output("offs", &given.offs)?, output("row_of_slot", &given.row_of_slot)?),
                optional("row_experts", &given.row_experts, device, raw::tensor_mut)?,
                options,
            ),
            GROUPMM_GATHER => {
                weighted()?.gather(input("tokens", tokens)?, output("rows", rows)?, options)
            }
            GROUPMM_COMBINE => {
                weighted()?.combine(input("rows", rows)?, output("tokens", tokens)?, options)
            }
            GROUPMM_WEIGHTS_GRADIENT => sorted()?.weights_gradient(
                input("tokens", tokens)?,
                input("rows", rows)?,
                output("d_expert_weights", &given.d_expert_weights)?,
                options,
            ),
            other => invalid(format!("`step` is {other}, which is no groupmm_routing_step")),
        }
    }
}
