/* Quantised weights on the CPU: that each field reaches the library as what it is named. */
#include "expect.h"

static char workspace[1 << 16];
static const groupmm_device cpu = {GROUPMM_CPU, 0};

/* One expert with K = 32 and N = 2. Its columns are all 1 and all -6, times 2 and 1/2. */
static uint8_t codes[2][16], scales[] = {128, 126};
static float ones[32], y[32];
static int32_t one_row[] = {1};

static groupmm_quantized mxfp4(void) {
  groupmm_quantized weights = GROUPMM_QUANTIZED_INIT;
  memset(codes[0], 0x22, 16), memset(codes[1], 0xff, 16);
  weights.format = GROUPMM_MXFP4;
  weights.packed = typed(GROUPMM_U8, dense(codes, 3, 1, 2, 16));
  weights.scales = typed(GROUPMM_U8, dense(scales, 3, 1, 2, 1));
  return weights;
}

static groupmm_problem rows_of(const groupmm_quantized* weights, int64_t k, int64_t n) {
  groupmm_problem problem = GROUPMM_PROBLEM_INIT;
  problem.form = GROUPMM_RAGGED_ROWS, problem.device = cpu, problem.quantized = weights;
  problem.a.tensor = dense(ones, 2, 1, k, 1), problem.out.tensor = dense(y, 2, 1, n, 1);
  problem.sizes = typed(GROUPMM_I32, dense(one_row, 1, 1, 1, 1));
  return problem;
}

static groupmm_status multiply(groupmm_problem problem) {
  return groupmm_run(&problem, NULL, workspace, sizeof workspace, NULL);
}

static void test_each_format(void) {
  uint8_t fp8_scales[] = {0x38, 0x40, 0x38, 0x38}; /* 1, 2, 1 and 1 */
  float factors[] = {3, 0.5};
  int32_t zero_points[] = {0xe1};
  groupmm_quantized weights = mxfp4();
  EXPECT(multiply(rows_of(&weights, 32, 2)) == GROUPMM_OK);
  HOLDS(y, 64, -96);
  weights.is_transposed = 1;
  EXPECT(multiply(rows_of(&weights, 2, 32)) == GROUPMM_OK && y[0] == -1 && y[31] == -1);

  weights = mxfp4(), weights.format = GROUPMM_NVFP4;
  weights.scales = typed(GROUPMM_E4M3, dense(fp8_scales, 3, 1, 2, 2));
  FAILS(multiply(rows_of(&weights, 32, 2)), INVALID_ARGUMENT, "needs `global_scales`");
  weights.global_scales = dense(factors, 2, 1, 2, 1);
  EXPECT(multiply(rows_of(&weights, 32, 2)) == GROUPMM_OK);
  HOLDS(y, 144, -96);

  weights = mxfp4(), weights.format = GROUPMM_INT4, weights.scales = dense(factors, 3, 1, 2, 1);
  EXPECT(multiply(rows_of(&weights, 32, 2)) == GROUPMM_OK);
  HOLDS(y, -576, 112);
  weights.zero_points = typed(GROUPMM_I32, dense(zero_points, 3, 1, 1, 1));
  EXPECT(multiply(rows_of(&weights, 32, 2)) == GROUPMM_OK);
  HOLDS(y, 96, 16);

  weights.format = GROUPMM_FP8, weights.packed = typed(GROUPMM_E4M3, dense(fp8_scales, 3, 1, 2, 2));
  FAILS(multiply(rows_of(&weights, 2, 2)), INVALID_ARGUMENT, "only int4");
  memset(&weights.zero_points, 0, sizeof weights.zero_points);
  EXPECT(multiply(rows_of(&weights, 2, 2)) == GROUPMM_OK);
  HOLDS(y, 9, 1);
}

static void test_the_other_forms(void) {
  groupmm_quantized weights = mxfp4();
  groupmm_problem p = rows_of(&weights, 32, 2);
  p.b = p.a;
  FAILS(multiply(p), INVALID_ARGUMENT, "`b` is set");
  p.form = GROUPMM_RAGGED_DEPTH;
  FAILS(multiply(p), INVALID_ARGUMENT, "`quantized` needs ragged rows");

  p.form = GROUPMM_RAGGED_COLUMNS, weights.is_transposed = 1;
  memset(&p.a, 0, sizeof p.a);
  p.b.tensor = dense(ones, 2, 32, 1, 1), p.out.tensor = dense(y, 2, 2, 1, 1);
  EXPECT(multiply(p) == GROUPMM_OK);
  HOLDS(y, 64, -96);

  weights = mxfp4(), p = rows_of(&weights, 32, 2), p.form = GROUPMM_BATCHED;
  memset(&p.sizes, 0, sizeof p.sizes), memset(y, 0, sizeof y);
  p.a.tensor = dense(ones, 3, 1, 1, 32), p.out.tensor = dense(y, 3, 1, 1, 2);
  EXPECT(multiply(p) == GROUPMM_OK);
  HOLDS(y, 64, -96);
  weights.scales.shape[2] = 2;
  FAILS(multiply(p), INVALID_ARGUMENT, "must be [1, 2, 1]");
  weights.format = (groupmm_weight_format)0;
  FAILS(multiply(p), INVALID_ARGUMENT, "`format` is 0");

  /* An earlier header has no such field. */
  p = rows_of(NULL, 32, 1), p.b.tensor = dense(ones, 3, 1, 32, 1);
  END_BEFORE(p, quantized);
  EXPECT(multiply(p) == GROUPMM_OK && y[0] == 32);
}

static void test_a_frozen_layer(void) {
  float saved[2], dx[32], dw[64];
  groupmm_quantized w_in = mxfp4(), w_out = mxfp4();
  groupmm_moe moe = GROUPMM_MOE_INIT;
  w_out.is_transposed = 1;
  moe.pass = GROUPMM_FORWARD, moe.device = cpu, moe.activation = GROUPMM_RELU;
  moe.quantized_in = &w_in, moe.quantized_out = &w_out;
  moe.x = moe.dy = dense(ones, 2, 1, 32, 1), moe.y = dense(y, 2, 1, 32, 1);
  moe.sizes = typed(GROUPMM_I32, dense(one_row, 1, 1, 1, 1));
  moe.saved = dense(saved, 2, 1, 2, 1), moe.dx = dense(dx, 2, 1, 32, 1);
  EXPECT(groupmm_moe_run(&moe, NULL, workspace, sizeof workspace, NULL) == GROUPMM_OK);
  HOLDS(y, 128, 128);
  moe.pass = GROUPMM_BACKWARD;
  EXPECT(groupmm_moe_run(&moe, NULL, workspace, sizeof workspace, NULL) == GROUPMM_OK);
  HOLDS(dx, 128, 128);
  moe.dw_in.tensor = dense(dw, 3, 1, 32, 2);
  FAILS(groupmm_moe_run(&moe, NULL, workspace, sizeof workspace, NULL), INVALID_ARGUMENT,
        "`w_in` is quantised");
}

static void test_conversions(void) {
  float values[64], factors[] = {3, 0.5}, copied[2];
  const groupmm_tensor plain = dense(values, 3, 1, 32, 2);
  groupmm_quantized weights = mxfp4();
  EXPECT(groupmm_dequantize(&weights, &plain, cpu, NULL) == GROUPMM_OK);
  HOLDS(values, 2, -3, 2, -3);
  values[0] = 11.9f, values[2] = 2.4f;
  EXPECT(groupmm_quantize_weights(&plain, &weights) == GROUPMM_OK);
  EXPECT(groupmm_dequantize(&weights, &plain, cpu, NULL) == GROUPMM_OK);
  HOLDS(values, 12, -3, 2, -3);
  FAILS(groupmm_dequantize(&weights, NULL, cpu, NULL), INVALID_ARGUMENT, "`out` is NULL");

  int32_t words[8] = {0x21, 0x43}, zeros[] = {0x10}, order[32] = {0}, zero_points[1];
  const groupmm_tensor qweight = typed(GROUPMM_I32, dense(words, 3, 1, 4, 2));
  const groupmm_tensor qzeros = typed(GROUPMM_I32, dense(zeros, 3, 1, 1, 1));
  const groupmm_tensor g_idx = typed(GROUPMM_I32, dense(order, 2, 1, 32, 1));
  const groupmm_tensor given = dense(factors, 3, 1, 1, 2);
  FAILS(groupmm_repack_int4(GROUPMM_GPTQ, &qweight, &given, &qzeros, NULL, &weights),
        INVALID_ARGUMENT, "must be GROUPMM_INT4");
  weights.format = GROUPMM_INT4, weights.scales = dense(copied, 3, 1, 2, 1);
  weights.zero_points = typed(GROUPMM_I32, dense(zero_points, 3, 1, 1, 1));
  EXPECT(groupmm_repack_int4(GROUPMM_GPTQ, &qweight, &given, &qzeros, &g_idx, &weights) ==
         GROUPMM_OK);
  EXPECT(groupmm_dequantize(&weights, &plain, cpu, NULL) == GROUPMM_OK);
  HOLDS(values, 0, 0.5, 3, 1, -3, -1);
  order[5] = 1;
  FAILS(groupmm_repack_int4(GROUPMM_GPTQ, &qweight, &given, &qzeros, &g_idx, &weights),
        INVALID_ARGUMENT, "act-order");
}

static void test_fnuz(void) {
  uint8_t ocp[] = {0x7e, 0x80, 0xff, 0x81}, fnuz[4];
  float scale = 0.5, doubled;
  const groupmm_tensor from = typed(GROUPMM_E4M3, dense(ocp, 3, 1, 1, 4));
  const groupmm_tensor to = typed(GROUPMM_E4M3_FNUZ, dense(fnuz, 3, 1, 1, 4));
  const groupmm_tensor given = dense(&scale, 1, 1, 1, 1), found = dense(&doubled, 1, 1, 1, 1);
  EXPECT(groupmm_fp8_to_fnuz(&from, &given, &to, &found) == GROUPMM_OK);
  EXPECT(fnuz[0] == 0x7e && fnuz[1] == 0 && fnuz[2] == 0x80 && fnuz[3] == 0x81 && doubled == 1);
  scale = 3e38f;
  FAILS(groupmm_fp8_to_fnuz(&from, &given, &to, &found), INVALID_ARGUMENT, "too large");
}

int main(void) {
  for (int i = 0; i < 32; ++i) ones[i] = 1;
  test_each_format();
  test_the_other_forms();
  test_a_frozen_layer();
  test_conversions();
  test_fnuz();
  return report();
}
