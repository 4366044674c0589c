//! The questions for kernels that activate their product, or that apply the activation's derivative.

use super::products::{GROUPS, ROWS, SHORTEST_K as K, SIZES, by_columns, owners, unstack};
use super::{Bench, SMS, values, view};
use crate::backend::WORKSPACE_ALIGNMENT;
use crate::backend::cpu::activation::{Activated, activate};
use crate::problem::{Activating, BLOCK, Curve, Derivative, Formula, Layout, Matrices, Matrix};
use crate::problem::{Offsets, Operation, Placement, Problem, Staging, Work};
use crate::view::View;
use crate::{Activation, DType, Groups, Operand, Options, Plan, Product, Result, Tensor};

/// Of the activations. Their second block is partial.
const WIDTH: usize = BLOCK + 8;
const DOTS: usize = WIDTH.div_ceil(BLOCK);

/// As in a layer, the tables are in the workspace. Each of these has a region of that to itself.
const REGION_BYTES: usize = ROWS * 2 * WIDTH * size_of::<f32>();
const ACTIVATIONS: usize = 0;
const HIDDEN: usize = REGION_BYTES;
const HIDDEN_GRADIENT: usize = 2 * REGION_BYTES;
const ROW_DOTS: usize = 3 * REGION_BYTES;
const ROW_WEIGHTS: usize = ROW_DOTS + ROWS * DOTS * size_of::<f32>();
const ENDS: usize = ROW_WEIGHTS + ROWS * size_of::<f32>();
const STAGED_BYTES: usize = 4 * REGION_BYTES;

#[derive(Clone, Copy)]
struct Question {
    formula: Formula,
    /// Of the weights.
    layout: Layout,
    has_bias: bool,
    has_list: bool,
    keeps_hidden: bool,
    is_backward: bool,
}

/// Each way to place gates. A kernel has code of its own for the first two activations.
fn questions(input: DType, adds_bias: bool) -> Result<Vec<Question>> {
    let (gpt_oss, mut all) = (Activation::GptOss { alpha: 1.702, limit: 1.5 }, Vec::new());
    for (activation, layout, has_options) in [
        (Activation::SwiGlu, Layout::ColumnMajor, false),
        (gpt_oss, Layout::RowMajor, true),
        (Activation::Relu2, Layout::ColumnMajor, true),
    ] {
        let forward = Question {
            formula: activation.formula()?,
            layout,
            has_bias: has_options && adds_bias,
            has_list: has_options,
            keeps_hidden: activation != Activation::Relu2,
            is_backward: false,
        };
        let backward =
            Question { has_bias: false, keeps_hidden: true, is_backward: true, ..forward };
        // In f16 the activations' gradient stays in f32, so a layer has a pass for it.
        all.extend([forward].into_iter().chain((input != DType::F16).then_some(backward)));
    }
    Ok(all)
}

impl Question {
    fn hidden_cols(&self) -> usize {
        WIDTH * self.formula.gating.parts()
    }

    /// Of the product.
    fn cols(&self) -> usize {
        if self.is_backward { WIDTH } else { self.hidden_cols() }
    }

    /// Its matrices are in the workspace.
    fn activating(&self) -> Activating {
        let backward = self.is_backward.then_some(Derivative {
            weight_of_row: ROW_WEIGHTS,
            hidden_gradient: staged(HIDDEN_GRADIENT, self.hidden_cols()),
            dots: staged(ROW_DOTS, DOTS),
        });
        let hidden = self.keeps_hidden.then_some(staged(HIDDEN, self.hidden_cols()));
        Activating { formula: self.formula, width: WIDTH, hidden, backward }
    }

    /// The product, rounded. It has no rows for the tail.
    fn product(&self, input: DType, [x, weights, bias]: [&[f32]; 3]) -> Vec<f32> {
        let cols = self.cols();
        let line = |(row, group): (usize, usize)| {
            let mut sums = bias[group * cols..][..cols].to_vec();
            for (factor, line) in
                x[row * K..][..K].iter().zip(weights[group * K * cols..].chunks(cols))
            {
                sums.iter_mut().zip(line).for_each(|(sum, weight)| *sum += factor * weight);
            }
            sums
        };
        owners().enumerate().flat_map(line).map(|sum| input.round(sum)).collect()
    }

    /// The activations, the gradient of `hidden` and the dots. `backward` has the activations'
    /// gradient and the rows' weights.
    fn answer(&self, hidden: &[f32], backward: Option<[&[f32]; 2]>) -> [Vec<f32>; 3] {
        let (rows, cols, activating) = (owners().count(), self.hidden_cols(), self.activating());
        let [mut activations, mut gradients, mut dots] =
            [WIDTH, cols, DOTS].map(|cols| vec![0.0; rows * cols]);
        for (at, activation) in activations.iter_mut().enumerate() {
            let (row, (gate, up)) = (at / WIDTH, activating.places(at % WIDTH));
            let (gate, up) = (row * cols + gate, up.map(|up| row * cols + up));
            let Activated { value, by_gate, by_up } =
                activate(&self.formula, hidden[gate], up.map_or(0.0, |up| hidden[up]));
            let [gradient, weight] = backward.map_or([0.0, 1.0], |[g, w]| [g[at], w[row]]);
            *activation = weight * value;
            gradients[gate] = weight * gradient * by_gate;
            up.inspect(|&up| gradients[up] = weight * gradient * by_up);
            dots[row * DOTS + at % WIDTH / BLOCK] += gradient * value;
        }
        [activations, gradients, dots]
    }
}

fn staged(address: usize, cols: usize) -> Matrix {
    Matrix { address, is_staged: true, row_stride: cols, col_stride: 1 }
}

impl Bench {
    pub(super) fn activates_right(&mut self, index: usize) -> Result<bool> {
        let kernel = self.kernel(index);
        for question in questions(kernel.input, kernel.adds_bias)? {
            if !self.answers_activated(index, &question)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// As a layer would plan it.
    fn activated_problem(&self, index: usize, question: &Question) -> Result<Problem> {
        let (kernel, cols) = (self.kernel(index), question.cols());
        let input = kernel.input;
        let weights = match question.layout {
            Layout::RowMajor => view(&self.other, input, &[GROUPS, K, cols])?,
            _ => view(&self.other, input, &[GROUPS, cols, K])?.transposed(),
        };
        let weights: Operand<View> =
            if question.has_list { unstack(weights).into() } else { weights.into() };
        let x = Tensor::from_view(view(&self.x, input, &[ROWS, K])?);
        let mut product =
            Product::ragged_rows(x, weights.map(Tensor::from_view), Groups::sizes(&SIZES))?;
        if question.has_bias {
            let bias = view(&self.bias, input, &[GROUPS, cols])?;
            product = product.with_bias(Tensor::from_view(bias))?;
        }
        let max_sms = kernel.fit_sms(Some(SMS));
        let options = Options { keep_tail: true, max_sms, ..Options::default() };
        let out = view(&self.out, input, &[ROWS, cols])?;
        let (mut problem, _) = product.into_problem(out.into(), &options)?;
        let activations = Placement::single(staged(ACTIVATIONS, WIDTH));
        problem.d = Matrices::classify(activations, input, |_| (ROWS, WIDTH));
        problem.geometry.operation = Operation::ActivatedProduct;
        problem.geometry.offsets = Offsets::Staged(ENDS);
        Ok(Problem { activating: Some(question.activating()), ..problem })
    }

    fn answers_activated(&mut self, index: usize, question: &Question) -> Result<bool> {
        let (input, cols) = (self.kernel(index).input, question.cols());
        // Sums of about 1 are where activations bend.
        let weights = Vec::from_iter(values(GROUPS * K * cols, 3).into_iter().map(|w| w / 16.0));
        let stored = match question.layout {
            Layout::RowMajor => &weights,
            _ => &by_columns(&weights, K, cols),
        };
        let (x, row_weights) = (values(ROWS * K, 1), values(ROWS, 4));
        let bias =
            if question.has_bias { values(GROUPS * cols, 4) } else { vec![0.0; GROUPS * cols] };
        let saved = values(ROWS * question.hidden_cols(), 2);
        let ends = [1, 2, GROUPS].map(|groups| SIZES[..groups].iter().sum::<i32>());

        let (stream, address) = (&self.stream, self.out.address());
        let start = address.next_multiple_of(WORKSPACE_ALIGNMENT) - address;
        stream.write(&mut self.x, 0, &input.encode(&x))?;
        stream.write(&mut self.other, 0, &input.encode(stored))?;
        stream.write(&mut self.bias, 0, &input.encode(&bias))?;
        stream.fill(&mut self.out, 0xff)?;
        stream.write(&mut self.out, start + ENDS, bytemuck::cast_slice(&ends))?;
        if question.is_backward {
            stream.write(&mut self.out, start + HIDDEN, &input.encode(&saved))?;
            stream.write(&mut self.out, start + ROW_WEIGHTS, &DType::F32.encode(&row_weights))?;
        }
        let work = Work::Product(self.activated_problem(index, question)?);
        let staging = Staging { bytes: STAGED_BYTES, ..Staging::default() };
        let mut plan = Plan::with_kernel([work], staging, index)?;
        assert!(plan.workspace_bytes() <= self.out.len(), "the bench has room for any tables");
        // SAFETY: the workspace and the factors are buffers of those sizes, which wait for the work
        // when dropped.
        unsafe { plan.launch(self.stream.queue(), address) }?;

        let product = question.product(input, [&x, &weights, &bias]);
        let [activations, gradients, dots] = match question.is_backward {
            true => question.answer(&saved, Some([&product, &row_weights])),
            false => question.answer(&product, None),
        };
        // Only `exp` may differ between devices, and then one rounding may go the other way.
        let slack = if question.formula.curve == Curve::SquaredRelu { 0.0 } else { 1.0 / 128.0 };
        let holds = |place, dtype, expected: &[f32], slack| {
            self.holds(start + place, dtype, expected, slack)
        };
        Ok(holds(ACTIVATIONS, input, &activations, slack)?
            && match question.is_backward {
                true => {
                    holds(HIDDEN_GRADIENT, input, &gradients, slack)?
                        && holds(ROW_DOTS, DType::F32, &dots, slack)?
                }
                false => !question.keeps_hidden || holds(HIDDEN, input, &product, 0.0)?,
            })
    }
}
