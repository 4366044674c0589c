/* Expert layers and FP8 on the CPU: that each field reaches the library as what it is named. */
#include <math.h>

#include "expect.h"

static char workspace[1 << 14];

static groupmm_status run_layer(const groupmm_moe* moe, const groupmm_options* options) {
  size_t bytes = 0;
  groupmm_moe_workspace_bytes(moe, options, &bytes);
  EXPECT(bytes <= sizeof workspace);
  return groupmm_moe_run(moe, options, workspace, bytes, NULL);
}

static groupmm_status quantize(const groupmm_quantization* quantization) {
  size_t bytes = 0;
  groupmm_quantization_workspace_bytes(quantization, NULL, &bytes);
  EXPECT(bytes <= sizeof workspace);
  return groupmm_quantization_run(quantization, NULL, workspace, bytes, NULL);
}

static groupmm_status multiply(const groupmm_problem* problem) {
  return groupmm_run(problem, NULL, workspace, sizeof workspace, NULL);
}

/* Two tokens of width 1 with two slots each, and two experts. The last slot's is elsewhere. */
static float x[] = {1, 2}, w_in[] = {3, 1}, w_out[] = {10, 4}, weights[] = {0.5, 2, 1, 9}, y[2];
static int32_t ids[] = {0, 1, 0, 7};

static groupmm_moe layer(void) {
  groupmm_moe moe = GROUPMM_MOE_INIT;
  moe.pass = GROUPMM_FORWARD;
  moe.device.runtime = GROUPMM_CPU;
  moe.activation = GROUPMM_RELU;
  moe.x = dense(x, 2, 2, 1, 1);
  moe.expert_ids = typed(GROUPMM_I32, dense(ids, 2, 2, 2, 1));
  moe.expert_weights = dense(weights, 2, 2, 2, 1);
  moe.w_in.tensor = dense(w_in, 3, 2, 1, 1);
  moe.w_out.tensor = dense(w_out, 3, 2, 1, 1);
  moe.y = dense(y, 2, 2, 1, 1);
  return moe;
}

static void test_training(void) {
  float bias_in[] = {1, 2}, bias_out[] = {-20, 1}, saved[4], dy[] = {1, 3};
  float dx[2], d_weights[4], dw_in[2], dw_out[2], d_bias_in[2], d_bias_out[2];
  const groupmm_tensor dw_outs[] = {dense(dw_out, 2, 1, 1, 1), dense(dw_out + 1, 2, 1, 1, 1)};
  groupmm_options options = GROUPMM_OPTIONS_INIT;
  groupmm_moe moe = layer();
  moe.bias_in = dense(bias_in, 2, 2, 1, 1), moe.bias_out = dense(bias_out, 2, 2, 1, 1);
  moe.saved = dense(saved, 2, 4, 1, 1), moe.dy = dense(dy, 2, 2, 1, 1);
  moe.dx = dense(dx, 2, 2, 1, 1), moe.d_expert_weights = dense(d_weights, 2, 2, 2, 1);
  moe.dw_in.tensor = dense(dw_in, 3, 2, 1, 1);
  moe.dw_out = (groupmm_operand){.list = dw_outs, .list_length = 2};
  moe.d_bias_in = dense(d_bias_in, 2, 2, 1, 1), moe.d_bias_out = dense(d_bias_out, 2, 2, 1, 1);
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK);
  HOLDS(y, 36, 50);

  moe.pass = GROUPMM_BACKWARD;
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK);
  HOLDS(dx, 23, 90);
  HOLDS(d_weights, 20, 13, 150, 0);
  HOLDS(dw_in, 65, 8);
  HOLDS(dw_out, 23, 6);
  HOLDS(d_bias_in, 35, 8);
  HOLDS(d_bias_out, 3.5, 2);

  moe.dw_out.list_length = 0, options.accumulate = 1;
  EXPECT(run_layer(&moe, &options) == GROUPMM_OK);
  HOLDS(dx, 23, 90);
  HOLDS(dw_in, 130, 16);
  HOLDS(dw_out, 23, 6);
}

/* One token, whose first GEMM gives a gate of 2 and an up of 3. */
static void test_adapters(void) {
  float a_in[] = {1, 2}, b_in[] = {2, 1}, a_out[] = {1}, b_out[] = {3, 5};
  float saved[4 * 65], dy[] = {1, 3}, da_in[2], db_in[2], da_out[1], db_out[2];
  int32_t chosen[] = {-1, 0};
  groupmm_moe moe = layer();
  moe.lora_in = (groupmm_lora){dense(a_in, 3, 2, 1, 1),
                               dense(b_in, 3, 2, 1, 1),
                               dense(da_in, 3, 2, 1, 1),
                               dense(db_in, 3, 2, 1, 1),
                               0.5,
                               0};
  moe.lora_out = (groupmm_lora){dense(a_out, 3, 1, 1, 1),
                                dense(b_out, 3, 2, 1, 1),
                                dense(da_out, 3, 1, 1, 1),
                                dense(db_out, 3, 2, 1, 1),
                                2,
                                0};
  moe.saved = dense(saved, 2, 4, 65, 1), moe.dy = dense(dy, 2, 2, 1, 1);
  /* The weights now act as 4 and 2, and as 16 and 14. */
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK);
  HOLDS(y, 88, 128);
  moe.pass = GROUPMM_BACKWARD;
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK);
  HOLDS(da_in, 104, 14);
  HOLDS(db_in, 52, 28);
  HOLDS(da_out, 196);
  HOLDS(db_out, 52, 8);

  const groupmm_lora trained = moe.lora_in;
  moe = layer();
  moe.lora_in = trained, moe.lora_ids = typed(GROUPMM_I32, dense(chosen, 1, 2, 1, 1));
  FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "with `lora_ids` must be");
  const groupmm_tensor bank = {NULL, GROUPMM_F32, 4, {1, 2, 1, 1}, {2, 1, 1, 1}};
  moe.lora_in.a = moe.lora_in.b = bank;
  moe.lora_in.a.data = a_in, moe.lora_in.b.data = b_in;
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK);
  HOLDS(y, 23, 80);
  moe.lora_in.scale = 0;
  FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "`lora_in.scale`");
}

static void test_activations(void) {
  float gate_and_up[] = {2, 3}, one = 1;
  const double silu = 2 / (1 + exp(-2)), gelu = 1 + erf(sqrt(2));
  const double gelu_tanh = 1 + tanh(sqrt(2 / acos(-1)) * (2 + 0.044715 * 8));
  const double expected[] = {
      [GROUPMM_SWIGLU] = 3 * silu,
      [GROUPMM_GEGLU] = 3 * gelu,
      [GROUPMM_GEGLU_TANH] = 3 * gelu_tanh,
      [GROUPMM_GPT_OSS] = 1.5 / (1 + exp(-0.5 * 1.5)) * (1.5 + 1),
      [GROUPMM_SILU] = silu,
      [GROUPMM_GELU] = gelu,
      [GROUPMM_GELU_TANH] = gelu_tanh,
      [GROUPMM_RELU] = 2,
      [GROUPMM_RELU2] = 4,
      [GROUPMM_GPT_OSS_HALVES] = 1.5 / (1 + exp(-0.5 * 1.5)) * (1.5 + 1),
      [GROUPMM_SWIGLU_STEP] = 1.5 * 1.5,
      [GROUPMM_SWIGLU_SOFTCAP] = 4 * tanh(2.0 / 4) * silu / 2 * 5 * tanh(3.0 / 5),
      [GROUPMM_REGLU] = 6,
      [GROUPMM_REGLU2] = 12,
  };
  groupmm_moe moe = layer();
  moe.x = moe.expert_weights = dense(&one, 2, 1, 1, 1);
  moe.expert_ids = typed(GROUPMM_I32, dense(ids, 2, 1, 1, 1));
  moe.w_out.tensor = dense(&one, 3, 1, 1, 1), moe.y = dense(y, 2, 1, 1, 1);
  for (int activation = GROUPMM_SWIGLU; activation <= GROUPMM_REGLU2; ++activation) {
    const int has_gate = activation < GROUPMM_SILU || activation > GROUPMM_RELU2;
    moe.activation = (groupmm_activation)activation;
    moe.w_in.tensor = dense(gate_and_up, 3, 1, 1, 1 + has_gate);
    moe.gate_alpha = 0.5, moe.gate_limit = 1.5, moe.gate_softcap = 4, moe.up_softcap = 5;
    if (activation != GROUPMM_GPT_OSS && activation != GROUPMM_GPT_OSS_HALVES) {
      FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "`gate_alpha` is 0.5");
      moe.gate_alpha = 0;
      if (activation != GROUPMM_SWIGLU && activation != GROUPMM_SWIGLU_STEP) {
        FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "`gate_limit` is 1.5");
        moe.gate_limit = 0;
      }
    }
    if (activation != GROUPMM_SWIGLU_SOFTCAP) {
      FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "`gate_softcap` is 4");
      moe.gate_softcap = 0;
      FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "`up_softcap` is 5");
      moe.up_softcap = 0;
    }
    if (activation == GROUPMM_SWIGLU) {
      EXPECT(run_layer(&moe, NULL) == GROUPMM_OK);
      EXPECT(fabs(y[0] - 1.5 / (1 + exp(-1.5)) * 1.5) < 1e-5);
      moe.gate_limit = 0;
    }
    EXPECT(run_layer(&moe, NULL) == GROUPMM_OK && fabs(y[0] - expected[activation]) < 1e-5);
  }
}

static void test_an_earlier_size(void) {
  groupmm_moe moe = layer();
  float whole[2];
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK);
  memcpy(whole, y, sizeof whole);
  y[0] = y[1] = 0;
  END_BEFORE(moe, expert_map);
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK && !memcmp(whole, y, sizeof whole));
  y[0] = y[1] = 0;
  END_BEFORE(moe, dy);
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK && !memcmp(whole, y, sizeof whole));
}

static void test_a_map_without_weights_or_a_sum(void) {
  int64_t map[] = {1, 0};
  float rows[4];
  groupmm_moe moe = layer();
  moe.expert_map = typed(GROUPMM_I64, dense(map, 1, 2, 1, 1));
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK);
  HOLDS(y, 62, 8);
  moe.expert_weights = moe.dy, moe.is_unsummed = 1, moe.y = dense(rows, 3, 2, 2, 1);
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK);
  HOLDS(rows, 4, 30, 8, 0);
}

static void test_sorted_and_batched_rows(void) {
  int32_t ends[] = {1, 2}, counts[] = {0, 1};
  const groupmm_tensor none = {0};
  groupmm_options options = GROUPMM_OPTIONS_INIT;
  groupmm_moe moe = layer();
  moe.offs = typed(GROUPMM_I32, dense(ends, 1, 2, 1, 1));
  FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "only one of `expert_ids`");
  moe.expert_ids = none, moe.expert_weights = dense(weights, 1, 2, 1, 1), moe.groups_on_host = 1;
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK);
  HOLDS(y, 15, 16);

  moe.offs = moe.expert_weights = none, moe.sizes = typed(GROUPMM_I32, dense(counts, 1, 2, 1, 1));
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK);
  HOLDS(y, 4, 0);

  moe.counts = moe.sizes, moe.sizes = none, options.keep_tail = 1;
  moe.x = dense(x, 3, 2, 1, 1), moe.y = dense(y, 3, 2, 1, 1);
  EXPECT(run_layer(&moe, &options) == GROUPMM_OK);
  HOLDS(y, 4, 8);
  counts[0] = 2;
  FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "past the capacity of 1");
}

static void test_a_workspace_limit_and_the_report(void) {
  enum { kTokens = 500 };
  static float many[kTokens];
  static char report[1 << 14];
  size_t whole = 0, limited = 0, bytes = 0;
  groupmm_moe moe = layer();
  moe.x.shape[0] = moe.expert_ids.shape[0] = moe.expert_weights.shape[0] = kTokens;
  moe.x.strides[0] = moe.expert_ids.strides[0] = moe.expert_weights.strides[0] = 0;
  moe.y = dense(many, 2, kTokens, 1, 1);
  EXPECT(groupmm_moe_workspace_bytes(&moe, NULL, &whole) == GROUPMM_OK);
  moe.workspace_limit = sizeof workspace;
  EXPECT(groupmm_moe_workspace_bytes(&moe, NULL, &limited) == GROUPMM_OK && limited < whole);
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK && many[0] == 23 && many[kTokens - 1] == 23);
  moe.workspace_limit = 100;
  FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "limited to 100 bytes");

  moe = layer();
  EXPECT(groupmm_moe_explain(&moe, NULL, NULL, &bytes) == GROUPMM_OK && bytes <= sizeof report);
  FAILS(groupmm_moe_explain(&moe, NULL, NULL, &bytes), INVALID_ARGUMENT, "`report` is NULL");
  EXPECT(groupmm_moe_explain(&moe, NULL, report, &bytes) == GROUPMM_OK);
  EXPECT(strlen(report) + 1 == bytes && strstr(report, "combining"));
  bytes = 5;
  EXPECT(groupmm_moe_explain(&moe, NULL, report, &bytes) == GROUPMM_OK && !strcmp(report, "sort"));
}

static groupmm_status run_step(groupmm_routing* routing, groupmm_routing_step step) {
  size_t bytes = 0;
  routing->step = step;
  groupmm_routing_workspace_bytes(routing, NULL, &bytes);
  EXPECT(bytes <= sizeof workspace);
  return groupmm_routing_run(routing, NULL, workspace, bytes, NULL);
}

static void test_the_steps_of_a_routing(void) {
  int32_t map[] = {1, 0}, offs[2], row_of_slot[4], row_experts[4];
  float tokens[] = {1, 2}, rows[4], d_weights[4];
  groupmm_routing routing = GROUPMM_ROUTING_INIT;
  routing.device.runtime = GROUPMM_CPU;
  routing.expert_ids = layer().expert_ids, routing.expert_weights = layer().expert_weights;
  routing.expert_map = typed(GROUPMM_I32, dense(map, 1, 2, 1, 1));
  routing.offs = typed(GROUPMM_I32, dense(offs, 1, 2, 1, 1));
  routing.row_of_slot = typed(GROUPMM_I32, dense(row_of_slot, 2, 2, 2, 1));
  routing.row_experts = typed(GROUPMM_I32, dense(row_experts, 1, 4, 1, 1));
  routing.tokens = dense(tokens, 2, 2, 1, 1), routing.rows = dense(rows, 2, 4, 1, 1);
  routing.d_expert_weights = dense(d_weights, 2, 2, 2, 1);
  EXPECT(run_step(&routing, GROUPMM_SORT) == GROUPMM_OK);
  HOLDS(offs, 1, 3);
  HOLDS(row_of_slot, 1, 0, 2, 3);
  HOLDS(row_experts, 0, 1, 1, 2);
  EXPECT(run_step(&routing, GROUPMM_GATHER) == GROUPMM_OK);
  HOLDS(rows, 2, 0.5, 2, 0);
  EXPECT(run_step(&routing, GROUPMM_WEIGHTS_GRADIENT) == GROUPMM_OK);
  HOLDS(d_weights, 0.5, 2, 4, 0);
  EXPECT(run_step(&routing, GROUPMM_COMBINE) == GROUPMM_OK);
  HOLDS(tokens, 4.25, 2);
  FAILS(run_step(&routing, (groupmm_routing_step)0), INVALID_ARGUMENT, "`step` is 0");
}

static void test_fp8_weights(void) {
  uint8_t ones[] = {0x38, 0x38};
  groupmm_moe moe = layer();
  moe.scale_in = moe.w_in.tensor;
  FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "both `scale_in` and `scale_out`");
  moe.scale_out = moe.w_out.tensor;
  moe.w_in.tensor = moe.w_out.tensor = typed(GROUPMM_E4M3, dense(ones, 3, 2, 1, 1));
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK && fabs(y[0] - 23) < 1e-4 && fabs(y[1] - 60) < 1e-4);
  float saved[4];
  moe.saved = dense(saved, 2, 4, 1, 1);
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK && fabs(y[0] - 23) < 1e-4 && fabs(y[1] - 60) < 1e-4);
}

/* One token and all weights are FP8 ones, so the result is the product of the scales. */
static void test_fp8_scales_and_tokens(void) {
  uint8_t ones[] = {0x38, 0x38}, two_and_eight[] = {128, 130};
  uint16_t bf16_half = 0x3f00;
  float one = 1, seven = 7;
  groupmm_moe moe = layer();
  moe.activation = GROUPMM_REGLU;
  moe.x = typed(GROUPMM_E4M3, dense(ones, 2, 1, 1, 1));
  moe.expert_ids = typed(GROUPMM_I32, dense(ids, 2, 1, 1, 1));
  moe.expert_weights = dense(&one, 2, 1, 1, 1), moe.y = dense(y, 2, 1, 1, 1);
  moe.w_in.tensor = typed(GROUPMM_E4M3, dense(ones, 3, 1, 1, 2));
  moe.w_out.tensor = typed(GROUPMM_E4M3, dense(ones, 3, 1, 1, 1));
  moe.scale_in = typed(GROUPMM_E8M0, dense(two_and_eight, 2, 1, 2, 1));
  moe.scale_out = typed(GROUPMM_BF16, dense(&bf16_half, 1, 1, 1, 1));
  FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "needs `x_scale`");
  moe.x_scale = dense(&seven, 1, 1, 1, 1);
  EXPECT(run_layer(&moe, NULL) == GROUPMM_OK && y[0] == (7 * 2) * (7 * 8) * 0.5);
  moe.scale_out = dense(x, 1, 2, 1, 1);
  FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, "one for each expert [1]");
}

/* Applies `change` to a good layer `moe`. */
#define REFUSED(change, words)                             \
  do {                                                     \
    groupmm_moe moe = layer();                             \
    y[0] = 7, change;                                      \
    FAILS(run_layer(&moe, NULL), INVALID_ARGUMENT, words); \
    EXPECT(y[0] == 7);                                     \
  } while (0)

static void test_refused_layers(void) {
  REFUSED(moe.struct_size = 0, "GROUPMM_MOE_INIT");
  REFUSED(moe.pass = (groupmm_pass)0, "`pass` is 0");
  REFUSED(moe.activation = (groupmm_activation)0, "`activation` is 0");
  REFUSED(moe.activation = GROUPMM_GPT_OSS, "`limit` is 0");
  REFUSED(moe.activation = GROUPMM_SWIGLU, "a gate needs an even number");
  REFUSED(moe.y = moe.dy, "`y.rank` is 0");
  REFUSED(moe.y = moe.x, "overlaps `x`");
  REFUSED(moe.bias_in.data = x, "`bias_in.rank` is 0");
  REFUSED(moe.w_out = moe.dw_out, "`w_in` has 2 experts, but `w_out` has 0");
  REFUSED((moe.pass = GROUPMM_BACKWARD, moe.dy = moe.x), "`saved.rank` is 0");
  FAILS(run_layer(NULL, NULL), INVALID_ARGUMENT, "`moe` is NULL");
}

/* Two rows of two, in one group whose weights are two ones with a scale of 3. */
static void test_fp8_gemms(groupmm_dtype format, float largest, uint8_t one) {
  float rows[] = {2 * largest, 16, 1, -largest / 4}, scales[2], three = 3;
  uint8_t codes[4], ones[] = {one, one};
  int32_t size = 2;
  groupmm_quantization q = GROUPMM_QUANTIZATION_INIT;
  groupmm_problem p = GROUPMM_PROBLEM_INIT;
  p.form = GROUPMM_RAGGED_ROWS;
  p.device.runtime = q.device.runtime = GROUPMM_CPU;
  q.x = dense(rows, 2, 2, 2, 1);
  p.a.tensor = q.out = typed(format, dense(codes, 2, 2, 2, 1));
  p.b.tensor = typed(format, dense(ones, 3, 1, 2, 1));
  p.out.tensor = dense(y, 2, 2, 1, 1);
  p.sizes = typed(GROUPMM_I32, dense(&size, 1, 1, 1, 1));
  FAILS(multiply(&p), INVALID_TYPE, "needs its scales");

  for (int scaling = GROUPMM_TENSOR_SCALES; scaling <= GROUPMM_BLOCK_SCALES; ++scaling) {
    const int is_whole = scaling == GROUPMM_TENSOR_SCALES;
    p.scaling = q.scaling = (groupmm_scaling)scaling;
    p.scale_a = q.scales =
        dense(scales, scaling == GROUPMM_BLOCK_SCALES ? 2 : 1, 2 - is_whole, 1, 1);
    p.scale_b = dense(&three, scaling, 1, 1, 1); /* each scaling has one more dimension */
    scales[1] = 0;
    EXPECT(quantize(&q) == GROUPMM_OK && multiply(&p) == GROUPMM_OK);
    HOLDS(scales, 2, is_whole ? 0 : 0.25);
    HOLDS(y, 3 * (rows[0] + rows[1]), 3 * (rows[2] + rows[3]));
  }

  p.scaling = q.scaling = GROUPMM_ROW_SCALES;
  FAILS(multiply(&p), INVALID_ARGUMENT, "row scaling needs [2]");
  FAILS(quantize(&q), INVALID_ARGUMENT, "row scaling needs [2]");
  p.scaling = q.scaling = (groupmm_scaling)0;
  FAILS(multiply(&p), INVALID_ARGUMENT, "`scaling` is 0");
  FAILS(quantize(&q), INVALID_ARGUMENT, "`scaling` is 0");
  p.form = GROUPMM_RAGGED_DEPTH, q.struct_size = 0;
  FAILS(multiply(&p), INVALID_ARGUMENT, "scales need GROUPMM_RAGGED_ROWS");
  FAILS(quantize(&q), INVALID_ARGUMENT, "GROUPMM_QUANTIZATION_INIT");
}

int main(void) {
  test_training();
  test_adapters();
  test_activations();
  test_an_earlier_size();
  test_a_map_without_weights_or_a_sum();
  test_sorted_and_batched_rows();
  test_a_workspace_limit_and_the_report();
  test_the_steps_of_a_routing();
  test_fp8_weights();
  test_fp8_scales_and_tokens();
  test_refused_layers();
  test_fp8_gemms(GROUPMM_E4M3, 448, 0x38);
  test_fp8_gemms(GROUPMM_E4M3_FNUZ, 240, 0x40);
  return report();
}
