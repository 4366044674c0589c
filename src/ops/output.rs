//! Joins a product with its output and options, which makes it a GEMM.

use super::Product;
use super::validator::{Name, Role, Validator};
use crate::error::{refuse, require};
use crate::ir::{self, Epilogue, Form, Gemm, Offsets, Work};
use crate::plan::Chooser;
use crate::view::View;
use crate::{Operand, Options, Plan, Result, TensorMut};

pub(super) fn check_options(options: &Options) -> Result<()> {
    require!(options.max_sms != Some(0), "`max_sms` is 0, but must be at least 1");
    Ok(())
}

pub(super) fn check_shape(name: Name, view: &View, shape: &[usize]) -> Result<()> {
    require!(
        view.has_shape(shape),
        "{name} has shape {:?}, but the result is {shape:?}",
        view.shape()
    );
    Ok(())
}

impl<'a> Product<'a> {
    /// Checks `out`, which is in the inputs' type or f32, and chooses a kernel.
    pub fn plan(
        self,
        out: impl Into<Operand<TensorMut<'a>>>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        let (gemm, validator) = self.lower(out.into().map(|tensor| tensor.0), options)?;
        validator.plan([Work::Gemm(gemm)], options)
    }

    /// Lets `out` supply the dimensions that an empty list of weights leaves unknown.
    fn adopt_output_shape(&mut self, out: &Operand<View>) {
        let (Operand::One(out), Operand::One(result)) = (out, &mut self.result) else { return };
        if out.axes.len() != result.len() {
            return;
        }
        if self.geometry.form == Form::RaggedRows {
            let unknown = if self.is_transposed { 0 } else { result.len() - 1 };
            result[unknown] = out.axes[unknown].len;
            self.geometry.shape.n = result[unknown];
        } else {
            result[1..].copy_from_slice(&out.shape()[1..]);
        }
    }

    fn check_output_shape(&self, out: &Operand<View>) -> Result<()> {
        let (form, groups) = (self.geometry.form, self.geometry.groups);
        match (out, &self.result) {
            (Operand::One(view), Operand::One(shape)) => check_shape("out".into(), view, shape),
            (Operand::One(_), Operand::List(_)) => {
                refuse!("`out` is one tensor, but the result is a list of {groups}")
            }
            (Operand::List(views), result) => {
                require!(form != Form::RaggedRows, "`out` is a list, but the result is one matrix");
                require!(
                    views.len() == groups,
                    "`out` has {} groups, but the call has {groups}",
                    views.len()
                );
                views.iter().enumerate().try_for_each(|(group, view)| {
                    let shape = match result {
                        Operand::One(stack) => &stack[1..],
                        Operand::List(shapes) => &shapes[group],
                    };
                    check_shape(Name("out", Some(group)), view, shape)
                })
            }
        }
    }

    fn take_output(&mut self, out: &Operand<View>) -> Result<ir::Operand> {
        self.validator.role = Role::Output;
        match out {
            Operand::List(views) => Ok(self.validator.list("out", views)?.0),
            Operand::One(view) if self.geometry.form == Form::RaggedRows => {
                let d = ir::Operand::from(self.validator.matrix("out", view)?.0);
                Ok(if self.is_transposed { d.transposed() } else { d })
            }
            Operand::One(view) => {
                Ok(self.validator.per_group("out", out, view.axes.len())?.operand)
            }
        }
    }

    pub(super) fn lower(
        mut self,
        out: Operand<View>,
        options: &Options,
    ) -> Result<(Gemm, Validator)> {
        check_options(options)?;
        if self.has_unknown_shape {
            self.adopt_output_shape(&out);
        }
        self.check_output_shape(&out)?;
        let inputs = self.validator.regions.len();
        let d = self.take_output(&out)?;
        let Self { geometry, mut a, mut b, bias, adapters, validator, .. } = self;
        validator.check_overlap(inputs)?;
        // An empty list that was taken first has no type of its own.
        if self.has_unknown_shape || (geometry.form == Form::List && geometry.groups == 0) {
            (a.format.element, b.format.element) = (validator.dtype(), validator.dtype());
        }

        let epilogue = Epilogue { bias, ..options.epilogue() };
        let mut gemm = Gemm::new(geometry, [a, b, d], epilogue, options.hints());
        (gemm.is_noop, gemm.adapters) = (validator.is_noop(inputs, &gemm), adapters);
        Ok((gemm.with_row_major_output(), validator))
    }

    /// Leaves room to widen only so many bytes of weights at a time, so that small problems have ranges.
    #[cfg(feature = "cli")]
    pub(crate) fn with_workspace_limit(mut self, bytes: usize) -> Self {
        self.validator.scratch.limit = Some(bytes);
        self
    }

    #[cfg(test)]
    pub(crate) fn into_gemm(self, out: Operand<View>, options: &Options) -> Gemm {
        self.lower(out, options).unwrap().0
    }
}

impl Validator {
    /// Whether the GEMM has nothing to do. The outputs came after so many `inputs`.
    pub fn is_noop(&self, inputs: usize, Gemm { geometry, .. }: &Gemm) -> bool {
        let checks_offsets =
            matches!(geometry.offsets, Offsets::Device { .. }) && geometry.groups > 0;
        self.regions.len() == inputs && !checks_offsets
    }

    pub fn plan<'a>(
        self,
        works: impl IntoIterator<Item = Work>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        Plan::new(&Chooser::new(self.device(), options)?, works, self.scratch)
    }
}
