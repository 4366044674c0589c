//! An auxiliary kernel's work in the shim ABI's terms.

use super::abi::{self, gmm_work};
use super::gemm::{Base, grid};
use super::types::{dtype, format};
use crate::ir::{AuxKind, DType, Indexing, Permutation, Permute, Route, Routing, Slots, Source};
use crate::ir::{Bank, Convert, Offsets, RowRange, Table, Typed};
use crate::ir::{Format, Quantized};

impl Base {
    fn typed(self, given: Typed) -> abi::gmm_typed {
        abi::gmm_typed { matrix: self.matrix(given.matrix), dtype: dtype(given.dtype) }
    }

    /// Its `data` is null if there is none.
    fn optional(self, given: Option<Typed>) -> abi::gmm_typed {
        given.map(|given| self.typed(given)).unwrap_or_default()
    }

    pub fn slots(self, slots: Slots) -> abi::gmm_slots {
        abi::gmm_slots {
            tokens: slots.tokens as i32,
            top_k: slots.top_k as i32,
            experts: slots.experts as i32,
            id_count: slots.id_count() as i32,
            ids: self.typed(slots.ids),
            expert_map: self.optional(slots.expert_map.map(|(map, _)| map)),
            weights: self.optional(slots.weights),
        }
    }

    fn routing(self, routing: Routing) -> abi::gmm_routing {
        abi::gmm_routing {
            tokens: routing.tokens as i32,
            top_k: routing.top_k as i32,
            experts: routing.experts as i32,
            bounds: self.at(routing.bounds),
            row_of_slot: self.at(routing.row_of_slot),
            token_of_row: self.at(routing.token_of_row),
            weight_of_row: self.at(routing.weight_of_row),
        }
    }

    fn route(self, route: Route) -> abi::gmm_route {
        let tables = route.tables.unwrap_or_default();
        abi::gmm_route {
            routing: self.routing(route.routing),
            slots: self.slots(route.slots),
            parts: route.parts as i32,
            counts: self.at(route.counts),
            ends: self.matrix(tables.ends),
            row_of_slot: self.matrix(tables.row_of_slot),
            expert_of_row: self.matrix(tables.expert_of_row.unwrap_or_default()),
        }
    }

    fn permutation(self, given: Permutation) -> abi::gmm_permutation {
        abi::gmm_permutation {
            tokens: given.tokens as i32,
            top_k: given.top_k as i32,
            experts: given.experts as i32,
            row_of_slot: self.matrix(given.row_of_slot),
            ends: self.typed(given.ends),
            weights: self.optional(given.weights),
            has_tail: given.has_tail.into(),
            is_per_slot: given.is_per_slot.into(),
            token_of_row: given.token_of_row.map_or(std::ptr::null(), |offset| self.at(offset)),
        }
    }

    fn permute(self, given: Permute) -> gmm_work {
        let permute = abi::gmm_permute {
            permutation: self.permutation(given.permutation),
            cols: given.cols as i32,
            tokens: self.typed(given.tokens),
            rows: self.typed(given.rows),
        };
        gmm_work { permute }
    }

    /// The fields that say what is quantised.
    fn source(self, source: Source) -> abi::gmm_quantize {
        let routed = |routing: Routing| abi::gmm_quantize {
            rows: routing.slots() as i32,
            live_rows: self.at(routing.last_end()),
            ..Default::default()
        };
        match source {
            Source::Rows(from, rows) => abi::gmm_quantize {
                rows: rows as i32,
                from: self.matrix(from),
                ..Default::default()
            },
            Source::Tokens(routing, from) => abi::gmm_quantize {
                row_of_slot: self.at(routing.row_of_slot),
                top_k: routing.top_k as i32,
                ..self.source(Source::Rows(from, routing.tokens))
            },
            Source::QuantizedTokens(routing, Quantized { elements, format: of_scales, scales }) => {
                abi::gmm_quantize {
                    from_format: format(Format {
                        element: elements.dtype,
                        scales: Some(of_scales),
                    }),
                    from_scales: self.matrix(scales),
                    ..self.source(Source::Tokens(routing, elements.matrix))
                }
            }
            Source::Activations(routing, activation) => {
                let activation = self.activation(activation);
                abi::gmm_quantize { has_activation: 1, activation, ..routed(routing) }
            }
        }
    }

    fn index(self, given: Indexing) -> abi::gmm_index {
        let column = |Typed { matrix, dtype }| {
            let (address, stride) = (matrix.locate(self.0), matrix.row_stride);
            self.table::<i64>(&Table::Device { address, stride, is_64_bit: dtype == DType::I64 })
        };
        let [rows, cols] = given.grid.block_rows().map(|rows| self.block_rows(rows, given.table));
        abi::gmm_index {
            grid: grid(given.grid),
            row_starts: column(given.row_starts),
            columns: column(given.columns),
            rows,
            cols,
            clamped_starts: self.at(given.clamped_starts),
            row_of_block: self.at(given.row_of_block),
            sort: self.route(given.sort),
        }
    }

    fn convert(self, Convert { shape, from, to }: Convert) -> abi::gmm_convert {
        let strides = |Bank { first, outer_strides: [adapter, expert], .. }| {
            [adapter, expert, first.row_stride, first.col_stride].map(|stride| stride as i64)
        };
        abi::gmm_convert {
            shape: shape.map(|len| len as i32),
            from_dtype: dtype(from.dtype),
            to_dtype: dtype(to.dtype),
            from: self.matrix(from.first).data,
            to: self.matrix(to.first).data,
            from_strides: strides(from),
            to_strides: strides(to),
        }
    }

    /// The result may point at offsets that `kind` holds.
    pub fn aux(self, kind: &AuxKind) -> (abi::gmm_launch_kind, gmm_work) {
        match *kind {
            AuxKind::Route(route) => (abi::GMM_LAUNCH_ROUTE, gmm_work { route: self.route(route) }),
            AuxKind::Index(index) => (abi::GMM_LAUNCH_INDEX, gmm_work { index: self.index(index) }),
            AuxKind::RouteSorted(ref given) => {
                let route_sorted = abi::gmm_route_sorted {
                    routing: self.routing(given.routing),
                    offsets: self.offsets(&given.offsets),
                    capacity: given.capacity as i32,
                    weights: self.optional(given.weights),
                };
                (abi::GMM_LAUNCH_ROUTE_SORTED, gmm_work { route_sorted })
            }
            AuxKind::RowRange(RowRange { groups, ref rows, from, to }) => {
                let routing = Routing {
                    tokens: rows.len(),
                    experts: groups,
                    bounds: to,
                    ..Routing::default()
                };
                let route_sorted = abi::gmm_route_sorted {
                    routing: self.routing(routing),
                    offsets: self.offsets(&Offsets::Range(from + size_of::<i32>())),
                    capacity: rows.start as i32,
                    weights: self.optional(None),
                };
                (abi::GMM_LAUNCH_ROUTE_SORTED, gmm_work { route_sorted })
            }
            AuxKind::Convert(given) => {
                (abi::GMM_LAUNCH_CONVERT, gmm_work { convert: self.convert(given) })
            }
            AuxKind::AdapterIds(given) => {
                let adapter_ids = abi::gmm_adapter_ids {
                    routing: self.routing(given.routing),
                    ids: self.typed(given.ids),
                    adapters: given.adapters as i32,
                    adapter_of_row: self.at(given.adapter_of_row),
                    matrix_of_row: self.at(given.matrix_of_row),
                };
                (abi::GMM_LAUNCH_ADAPTER_IDS, gmm_work { adapter_ids })
            }
            AuxKind::Gather(given) => (abi::GMM_LAUNCH_GATHER, self.permute(given)),
            AuxKind::Combine(given) => (abi::GMM_LAUNCH_COMBINE, self.permute(given)),
            AuxKind::Activate { routing, activation, gradient, activations } => {
                let activate = abi::gmm_activate {
                    routing: self.routing(routing),
                    activation: self.activation(activation),
                    gradient: self.matrix(gradient.map(|it| it.matrix).unwrap_or_default()),
                    activations: self.matrix(activations),
                };
                (abi::GMM_LAUNCH_ACTIVATE, gmm_work { activate })
            }
            AuxKind::RoutingGradient(given) => {
                let routing_gradient = abi::gmm_routing_gradient {
                    permutation: self.permutation(given.permutation),
                    partials: self.matrix(given.partials),
                    partials_per_row: given.partials_per_row as i32,
                    cols: given.cols as i32,
                    dy: self.matrix(given.dy),
                    factors: self.optional(given.factors),
                    are_bias: given.are_bias.into(),
                    gradient: self.typed(given.gradient),
                };
                (abi::GMM_LAUNCH_ROUTING_GRADIENT, gmm_work { routing_gradient })
            }
            AuxKind::Widen(ref given) => {
                let widen = abi::gmm_widen {
                    groups: given.groups as i32,
                    rows: given.extent.0 as i32,
                    cols: given.extent.1 as i32,
                    from: self.operand(&given.from, &mut Vec::new()).expect("a stack has no table"),
                    to: self.stack(given.to),
                    bounds: given.bounds.map_or(std::ptr::null(), |offset| self.at(offset)),
                };
                (abi::GMM_LAUNCH_WIDEN, gmm_work { widen })
            }
            AuxKind::Quantize(given) => {
                let quantize = abi::gmm_quantize {
                    cols: given.cols as i32,
                    format: format(given.format),
                    to: self.matrix(given.to),
                    scales: self.matrix(given.scales),
                    maxima: self.at(given.maxima),
                    ..self.source(given.from)
                };
                (abi::GMM_LAUNCH_QUANTIZE, gmm_work { quantize })
            }
        }
    }
}
