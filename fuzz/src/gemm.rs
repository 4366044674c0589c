//! The operands of a GEMM of any form, for the Rust and the C API alike.

use groupmm::{DType, Operand};

use crate::{Arena, Described};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Rows,
    Columns,
    RaggedK,
    /// Ragged K, with `a` transposed.
    Wgrad,
    BiasGradient,
    Batched,
    List,
}

pub struct Operands {
    pub a: Operand<Described>,
    pub b: Operand<Described>,
    pub bias: Option<Operand<Described>>,
    pub out: Operand<Described>,
    pub offsets: Option<Described>,
    pub are_sizes: bool,
}

impl Arena<'_> {
    /// A stack, or a list.
    fn per_group(
        &mut self,
        is_list: bool,
        shape: &[usize],
        mut make: impl FnMut(&mut Self, &[usize]) -> Described,
    ) -> Operand<Described> {
        match is_list || self.choices.flag() {
            true => Operand::List((0..shape[0]).map(|_| make(self, &shape[1..])).collect()),
            false => Operand::One(make(self, shape)),
        }
    }

    /// `t` is the ragged length, and `g` the number of groups.
    pub fn gemm(
        &mut self,
        form: Form,
        [input, output]: [DType; 2],
        [g, t, m, n, k]: [usize; 5],
    ) -> Operands {
        let (are_sizes, has_bias) = (self.choices.flag(), self.choices.flag());
        let mut offsets = self.choices.ends(g, t);
        if are_sizes {
            (1..g).rev().for_each(|i| offsets[i] -= offsets[i - 1]);
        }
        // Those of `a`, `b` and the output. A shape of three lengths has a matrix for each group.
        let shapes: [&[usize]; 3] = match form {
            Form::Rows => [&[t, k], &[g, k, n], &[t, n]],
            Form::Columns => [&[g, n, k], &[k, t], &[n, t]],
            Form::RaggedK => [&[m, t], &[t, n], &[g, m, n]],
            Form::Wgrad => [&[t, m], &[t, n], &[g, m, n]],
            Form::BiasGradient => [&[t, n], &[], &[g, n]],
            Form::Batched | Form::List => [&[g, m, k], &[g, k, n], &[g, m, n]],
        };
        let is_list = form == Form::List;
        let offsets = (form != Form::Batched && !is_list).then(|| self.table(&[g], &offsets));
        let read = |dtype| move |arena: &mut Self, shape: &[usize]| arena.input(dtype, shape);
        let write = |arena: &mut Self, shape: &[usize]| arena.output(output, shape);
        let [a, b] = [0, 1].map(|side| match shapes[side] {
            [] => Operand::List(Vec::new()),
            shape @ [_, _, _] => self.per_group(is_list, shape, read(input)),
            shape => self.input(input, shape).into(),
        });
        let of_bias = self.choices.one_of(&[input, output]);
        let bias = has_bias.then(|| self.per_group(is_list, &[g, n], read(of_bias)));
        let out = match form {
            Form::Rows | Form::Columns => write(self, shapes[2]).into(),
            _ => self.per_group(is_list, shapes[2], write),
        };
        Operands { a, b, bias, out, offsets, are_sizes }
    }
}
