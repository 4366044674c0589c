//! The forward pass: sort, project, activate, project and combine.

use super::planner::Planner;
use super::{Moe, Projection, take_typed};
use crate::error::require;
use crate::problem::{
    Activating, Problem, Scales, Source, Sweep, Typed, scales::BLOCK, unweighted,
};
use crate::{DType, Options, Plan, Result, Scaling, TensorMut};

impl<'a> Moe<'a> {
    /// Writes the layer's result to `y` of `[T, H]`, which has the type of `x` or is f32.
    ///
    /// To train, pass `saved`, of [`Moe::saved_shape`]. It receives the first product, in an order
    /// of its own and with no row for a slot whose expert is elsewhere.
    pub fn forward(
        mut self,
        y: TensorMut<'a>,
        saved: Option<TensorMut<'a>>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        require!(!options.accumulate, "`accumulate` is set, but only a layer's gradients take it");
        let (inputs, dtypes) = (self.intake.regions.len(), self.dtype().outputs());
        let (first, second, x) = (self.first.clone(), self.second.clone(), self.x);
        let to = take_typed(&mut self.intake, ("y", &y.0), dtypes, [self.tokens, first.k])?;
        let hidden = saved.map(|saved| self.take_saved(&saved.0)).transpose()?;
        let activating =
            Activating { formula: self.formula, width: second.k, hidden, backward: None };

        let dtype = self.dtype();
        let mut planner = Planner::new(self, inputs, unweighted(dtype), options)?;
        let (routing, rows) = (planner.routing, planner.rows(unweighted(dtype)));
        if first.scales.is_some() {
            let hidden = planner.scratch(first.n, dtype);
            planner.project_in_fp8(Source::Tokens(routing, x), &first, planner.plain(hidden));
            let activating = Activating { hidden: Some(hidden), ..activating };
            planner.project_in_fp8(Source::Activations(routing, activating), &second, rows);
        } else {
            let activations = planner.scratch(second.k, dtype);
            let gathered = planner.gather(x).matrix;
            planner.project_and_activate(gathered, &first, activating, activations)?;
            planner.multiply(planner.projected(activations, &second, rows));
        }
        planner.sweep(second.n, Sweep::Combine { routing, from: rows, to, is_weighted: true });
        planner.finish()
    }
}

impl Planner<'_> {
    fn project_in_fp8(&mut self, from: Source, projection: &Projection, d: Typed) {
        let (&Projection { dtype, k, .. }, scaling) = (projection, Scaling::Block);
        let to = Typed { matrix: self.scratch(k, dtype), dtype };
        let a = self.scratch(k.div_ceil(BLOCK), DType::F32);
        self.sweep(k, Sweep::Quantize { from, to, scaling, scales: a, maxima: 0 });
        let scales = projection.scales.map(|b| Scales { scaling, a, b });
        self.multiply(Problem { scales, ..self.projected(to.matrix, projection, d) });
    }
}
