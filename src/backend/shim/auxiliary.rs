//! An auxiliary kernel's work in the shim ABI's terms.

use super::abi::{self, gmm_work};
use super::gemm::{Base, grid, table};
use super::types::{dtype, format};
use crate::ir::{AuxKind, DType, Indexing, Route, Routing, Source, Table, Typed};

impl Base {
    fn typed(self, given: Typed) -> abi::gmm_typed {
        abi::gmm_typed { matrix: self.matrix(given.matrix), dtype: dtype(given.dtype) }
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
        abi::gmm_route {
            routing: self.routing(route.routing),
            ids: self.typed(route.ids),
            weights: route.weights.map(|weights| self.typed(weights)).unwrap_or_default(),
            parts: route.parts as i32,
            counts: self.at(route.counts),
        }
    }

    /// The fields that say what is quantised.
    fn source(self, source: Source) -> abi::gmm_quantize {
        let routed = |routing: Routing| abi::gmm_quantize {
            rows: routing.slots() as i32,
            live_rows: self.at(routing.bounds + routing.experts * size_of::<i32>()),
            ..Default::default()
        };
        match source {
            Source::Rows(from, rows) => abi::gmm_quantize {
                rows: rows as i32,
                from: self.matrix(from),
                ..Default::default()
            },
            Source::Tokens(routing, from) => {
                let (from, row_index) = (self.matrix(from), self.at(routing.token_of_row));
                abi::gmm_quantize { from, row_index, ..routed(routing) }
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
            table::<i64>(&Table::Device { address, stride, is_64_bit: dtype == DType::I64 })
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

    pub fn aux(self, kind: AuxKind) -> (abi::gmm_launch_kind, gmm_work) {
        match kind {
            AuxKind::Route(route) => (abi::GMM_LAUNCH_ROUTE, gmm_work { route: self.route(route) }),
            AuxKind::Index(index) => (abi::GMM_LAUNCH_INDEX, gmm_work { index: self.index(index) }),
            AuxKind::Gather { routing, cols, tokens, rows, is_weighted } => {
                let gather = abi::gmm_gather {
                    routing: self.routing(routing),
                    cols: cols as i32,
                    tokens: self.matrix(tokens),
                    rows: self.typed(rows),
                    is_weighted: is_weighted.into(),
                };
                (abi::GMM_LAUNCH_GATHER, gmm_work { gather })
            }
            AuxKind::Activate { routing, activation, gradient, activations } => {
                let activate = abi::gmm_activate {
                    routing: self.routing(routing),
                    activation: self.activation(activation),
                    gradient: self.matrix(gradient.map(|it| it.matrix).unwrap_or_default()),
                    activations: self.matrix(activations),
                };
                (abi::GMM_LAUNCH_ACTIVATE, gmm_work { activate })
            }
            AuxKind::Combine { routing, cols, rows, tokens, is_weighted } => {
                let combine = abi::gmm_combine {
                    routing: self.routing(routing),
                    cols: cols as i32,
                    rows: self.typed(rows),
                    tokens: self.typed(tokens),
                    is_weighted: is_weighted.into(),
                };
                (abi::GMM_LAUNCH_COMBINE, gmm_work { combine })
            }
            AuxKind::RoutingGradient(given) => {
                let routing_gradient = abi::gmm_routing_gradient {
                    routing: self.routing(given.routing),
                    partials: self.matrix(given.partials),
                    partials_per_row: given.partials_per_row as i32,
                    ids: self.typed(given.ids),
                    cols: given.cols as i32,
                    dy: self.matrix(given.dy),
                    bias: given.bias.map(|bias| self.typed(bias)).unwrap_or_default(),
                    gradient: self.typed(given.gradient),
                };
                (abi::GMM_LAUNCH_ROUTING_GRADIENT, gmm_work { routing_gradient })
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
