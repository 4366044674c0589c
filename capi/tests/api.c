/* Each form on the CPU, and each way to get an argument wrong. It is C, as the header must be. */
#include "expect.h"

/* Three tokens of width 2, of which expert 0 has one, expert 1 none and expert 2 two. */
static float x[] = {1, 2, 3, 4, 5, 6}, w[] = {1, 1, 9, 9, 10, 0}, out[12];
static int32_t sizes[] = {1, 0, 2};
static int64_t ends[] = {1, 1, 2};
static char workspace[4096];

static groupmm_problem rows(void) {
  groupmm_problem problem = GROUPMM_PROBLEM_INIT;
  problem.form = GROUPMM_RAGGED_ROWS;
  problem.device.runtime = GROUPMM_CPU;
  problem.a.tensor = dense(x, 2, 3, 2, 1);
  problem.b.tensor = dense(w, 3, 3, 2, 1);
  problem.out.tensor = dense(out, 2, 3, 1, 1);
  problem.sizes = dense(sizes, 1, 3, 1, 1);
  problem.sizes.dtype = GROUPMM_I32;
  for (int i = 0; i < 12; ++i) out[i] = 7;
  return problem;
}

static groupmm_status run(const groupmm_problem* problem, const groupmm_options* options) {
  size_t bytes = 0;
  groupmm_workspace_bytes(problem, options, &bytes);
  EXPECT(bytes <= sizeof workspace);
  return groupmm_run(problem, options, bytes ? workspace : NULL, bytes, NULL);
}

#define GIVES(options, ...)                                                            \
  do {                                                                                 \
    const float expected[] = {__VA_ARGS__};                                            \
    EXPECT(run(&p, options) == GROUPMM_OK && !memcmp(out, expected, sizeof expected)); \
  } while (0)

static void test_forms(void) {
  const groupmm_tensor none = {0};
  const groupmm_tensor weights[] = {dense(w, 2, 2, 1, 1), dense(w + 2, 2, 2, 1, 1),
                                    dense(w + 4, 2, 2, 1, 1)};
  groupmm_options options = GROUPMM_OPTIONS_INIT;
  groupmm_problem p = rows();
  GIVES(NULL, 3, 30, 50, 7);
  GIVES(&options, 3, 30, 50, 7);

  p = rows();
  p.b = (groupmm_operand){.list = weights, .list_length = 3};
  p.bias.tensor = dense(x, 2, 3, 1, 1);
  options.alpha = 2, options.accumulate = 1;
  GIVES(&options, 14, 70, 110);

  p = rows();
  p.sizes = none, p.offs = (groupmm_tensor){ends, GROUPMM_I64, 1, {3}, {1}};
  options.accumulate = 0, options.keep_tail = 1;
  GIVES(&options, 6, 60, 7);
  GIVES(NULL, 3, 30, 0);

  p = rows();
  p.form = GROUPMM_RAGGED_DEPTH;
  p.a.tensor = (groupmm_tensor){x, GROUPMM_F32, 2, {2, 3}, {1, 2}};
  p.b.tensor = dense(w, 2, 3, 1, 1), p.out.tensor = dense(out, 3, 3, 2, 1);
  GIVES(NULL, 1, 2, 0, 0, 48, 58);

  p.form = GROUPMM_RAGGED_COLUMNS;
  p.b = p.a, p.a.tensor = dense(w, 3, 3, 1, 2), p.out.tensor = dense(out, 2, 1, 3, 1);
  GIVES(NULL, 3, 30, 50);

  p = rows();
  p.form = GROUPMM_BATCHED, p.sizes = none;
  p.a.tensor = dense(x, 3, 3, 1, 2), p.out.tensor = dense(out, 3, 3, 1, 1);
  GIVES(NULL, 3, 63, 50);

  p = rows();
  p.form = GROUPMM_COLUMN_SUMS, p.b.tensor = none, p.out.tensor = dense(out, 2, 3, 2, 1);
  GIVES(NULL, 1, 2, 0, 0, 8, 10);

  p = (groupmm_problem)GROUPMM_PROBLEM_INIT;
  p.form = GROUPMM_LIST, p.device.runtime = GROUPMM_CPU;
  EXPECT(run(&p, NULL) == GROUPMM_OK);
}

/* Applies `change` to a good problem `p` and its options `o`. */
#define REFUSED(change, status, words)                             \
  do {                                                             \
    groupmm_problem p = rows();                                    \
    groupmm_options o = GROUPMM_OPTIONS_INIT;                      \
    size_t bytes;                                                  \
    change;                                                        \
    FAILS(groupmm_workspace_bytes(&p, &o, &bytes), status, words); \
    FAILS(run(&p, &o), status, words);                             \
    EXPECT(out[0] == 7);                                           \
  } while (0)

static void test_refusals(void) {
  int32_t too_many[] = {1, 0, 3}, negative[] = {1, -1, 2};
  REFUSED(p.struct_size = 0, INVALID_ARGUMENT, "GROUPMM_PROBLEM_INIT");
  REFUSED(o.struct_size = (size_t)-1, INVALID_ARGUMENT, "GROUPMM_OPTIONS_INIT");
  REFUSED(p.form = (groupmm_form)99, INVALID_ARGUMENT, "`form` is 99");
  REFUSED(p.form = GROUPMM_BATCHED, INVALID_ARGUMENT, "only the ragged forms");
  REFUSED(p.form = GROUPMM_COLUMN_SUMS, INVALID_ARGUMENT, "takes no `b`");
  REFUSED((p.form = GROUPMM_LIST, p.sizes = p.offs), INVALID_ARGUMENT, "needs lists");
  REFUSED(p.device.runtime = (groupmm_runtime)0, INVALID_ARGUMENT, "`device.runtime` is 0");
  REFUSED(p.device.index = -1, INVALID_ARGUMENT, "`device.index` is -1");
  REFUSED(p.device.index = 5, INVALID_ARGUMENT, "device 5");
  REFUSED(p.a.tensor.data = NULL, INVALID_ARGUMENT, "`a` has shape [3, 2], but a null address");
  REFUSED(p.out.tensor.data = NULL, INVALID_ARGUMENT, "`out` has shape [3, 1], but a null");
  REFUSED(p.sizes.data = NULL, INVALID_ARGUMENT, "`sizes` has shape [3], but a null");
  REFUSED(p.a.tensor.data = (char*)x + 1, INVALID_ARGUMENT, "not a multiple");
  REFUSED(p.out.tensor.data = x, INVALID_ARGUMENT, "overlaps `a`");
  REFUSED(p.a.tensor.rank = 5, INVALID_ARGUMENT, "`a.rank` is 5");
  REFUSED(p.bias.tensor.data = x, INVALID_ARGUMENT, "`bias.rank` is 0");
  REFUSED(p.a = p.bias, INVALID_ARGUMENT, "needs a tensor in `a.tensor`");
  REFUSED(p.a.tensor.dtype = (groupmm_dtype)0, INVALID_TYPE, "`a.dtype` is 0");
  REFUSED(p.b.tensor.dtype = GROUPMM_F16, INVALID_TYPE, "`b` is f16");
  REFUSED(p.a.tensor.shape[0] = -3, INVALID_ARGUMENT, "`a.shape[0]` is -3");
  REFUSED(p.a.tensor.shape[0] = INT64_MAX, INVALID_ARGUMENT, "`a`: shape");
  REFUSED(p.a.tensor.shape[1] = 1, INVALID_ARGUMENT, "`a` has 1 columns");
  REFUSED(p.b.tensor.strides[1] = -1, INVALID_ARGUMENT, "`b.strides[1]` is -1");
  REFUSED(p.b.list_length = 3, INVALID_ARGUMENT, "both a tensor and a list");
  REFUSED(p.bias.list_length = 3, INVALID_ARGUMENT, "`bias.list` is NULL");
  REFUSED(p.bias.list_length = -1, INVALID_ARGUMENT, "`bias.list_length` is -1");
  REFUSED((p.bias.list = &p.sizes, p.bias.list_length = INT64_MAX), INVALID_ARGUMENT, "2^20");
  REFUSED(p.sizes = p.offs, INVALID_ARGUMENT, "needs `offs` or `sizes`");
  REFUSED(p.sizes.rank = 0, INVALID_ARGUMENT, "`sizes.rank` is 0");
  REFUSED(p.offs = p.sizes, INVALID_ARGUMENT, "not both");
  REFUSED(p.sizes.data = too_many, INVALID_ARGUMENT, "past the 3");
  REFUSED(p.sizes.data = negative, INVALID_ARGUMENT, "`sizes[1]` is -1");
  REFUSED(o.max_sms = -1, INVALID_ARGUMENT, "`max_sms` is -1");
}

static void test_earlier_sizes(void) {
  groupmm_options options = GROUPMM_OPTIONS_INIT;
  groupmm_problem p = rows();
  p.reserved = -1; /* it was padding */
  GIVES(NULL, 3, 30, 50);

  p = rows();
  options.alpha = 2, options.accumulate = 1;
  END_BEFORE(p, scale_a);
  END_BEFORE(options, rows_hint);
  GIVES(&options, 13, 67, 107);
  END_BEFORE(p, offs);
  END_BEFORE(options, keep_tail);
  GIVES(&options, 19, 127, 207);

  REFUSED(p.struct_size += 8, INVALID_ARGUMENT, "at least as new as the header");
  REFUSED(p.struct_size -= 4, INVALID_ARGUMENT, "no earlier header");
  REFUSED(END_BEFORE(p, scale_b.shape), INVALID_ARGUMENT, "no earlier header");
  REFUSED(END_BEFORE(p, out), INVALID_ARGUMENT, "no earlier header");
  REFUSED(END_BEFORE(o, alpha), INVALID_ARGUMENT, "no earlier header");
  REFUSED(END_BEFORE(o, max_sms), INVALID_ARGUMENT, "no earlier header");
}

static void test_null_pointers(void) {
  groupmm_problem p = rows();
  size_t bytes = 0;
  FAILS(groupmm_run(NULL, NULL, NULL, 0, NULL), INVALID_ARGUMENT, "`problem` is NULL");
  FAILS(groupmm_workspace_bytes(NULL, NULL, &bytes), INVALID_ARGUMENT, "`problem` is NULL");
  FAILS(groupmm_workspace_bytes(&p, NULL, NULL), INVALID_ARGUMENT, "`bytes` is NULL");
  FAILS(groupmm_preferred_device(NULL), INVALID_ARGUMENT, "`device` is NULL");

  /* Outer dimensions that have no single stride go through the workspace. */
  p.a.tensor = (groupmm_tensor){x, GROUPMM_F32, 3, {2, 2, 2}, {1, 2, 1}};
  p.out.tensor = dense(out, 3, 2, 2, 1);
  EXPECT(groupmm_workspace_bytes(&p, NULL, &bytes) == GROUPMM_OK && bytes > 0);
  FAILS(groupmm_run(&p, NULL, NULL, bytes, NULL), INVALID_ARGUMENT, "workspace");
  FAILS(groupmm_run(&p, NULL, workspace, bytes - 1, NULL), INVALID_ARGUMENT, "workspace");
  GIVES(NULL, 3, 30, 20, 0);
}

#define SEGMENTS_GIVE(...)                                                        \
  do {                                                                            \
    const float expected[] = {__VA_ARGS__};                                       \
    EXPECT(groupmm_segments_workspace_bytes(&s, NULL, &bytes) == GROUPMM_OK);     \
    EXPECT(groupmm_segments_run(&s, NULL, workspace, bytes, NULL) == GROUPMM_OK); \
    EXPECT(bytes <= sizeof workspace && !memcmp(out, expected, sizeof expected)); \
  } while (0)

static void test_segments(void) {
  int32_t ids[] = {2, -1, 0};
  float scales[] = {2, 1, 1}, expands[] = {1, 2, 3};
  int64_t addresses[] = {(intptr_t)w, 0, (intptr_t)(w + 4)};
  size_t bytes = 0;
  groupmm_slice slice = {.out = dense(out, 2, 3, 1, 1), .a.matrices.tensor = dense(w, 3, 3, 2, 1)};
  groupmm_segments s = GROUPMM_SEGMENTS_INIT;
  s.form = GROUPMM_SHRINK;
  s.device.runtime = GROUPMM_CPU;
  s.x = dense(x, 2, 3, 2, 1);
  s.slices = &slice;
  s.slice_count = 1;
  FAILS(groupmm_segments_run(&s, NULL, NULL, 0, NULL), INVALID_ARGUMENT, "`offs`, `ids` or both");
  s.ids = (groupmm_tensor){ids, GROUPMM_I32, 1, {3}, {1}};
  s.scales = dense(scales, 1, 3, 1, 1);
  s.struct_size = offsetof(groupmm_segments, scales);
  SEGMENTS_GIVE(10, 0, 11);
  s.struct_size = sizeof s, s.reserved = -1;
  SEGMENTS_GIVE(10, 0, 22);

  slice.a.offset = 2;
  FAILS(groupmm_segments_run(&s, NULL, NULL, 0, NULL), INVALID_ARGUMENT, "but no `addresses`");
  slice.a.offset = 0;

  slice.b.matrices.tensor = dense(expands, 3, 3, 1, 1);
  FAILS(groupmm_segments_run(&s, NULL, NULL, 0, NULL), INVALID_ARGUMENT, "only GROUPMM_LORA");
  s.form = GROUPMM_LORA;
  slice.a = (groupmm_weights){
      .addresses = {addresses, GROUPMM_I64, 1, {3}, {1}}, .shape = {2, 1}, .strides = {1, 1}};
  SEGMENTS_GIVE(40, 0, 44);

  ids[1] = 1;
  FAILS(groupmm_segments_workspace_bytes(&s, NULL, &bytes), INVALID_ARGUMENT, "address is 0x0");
  s.slice_count = -1;
  FAILS(groupmm_segments_workspace_bytes(&s, NULL, &bytes), INVALID_ARGUMENT,
        "`slice_count` is -1");
  s.slice_count = 1;
  s.slices = NULL;
  FAILS(groupmm_segments_workspace_bytes(&s, NULL, &bytes), INVALID_ARGUMENT, "`slices` is NULL");
  FAILS(groupmm_segments_run(NULL, NULL, NULL, 0, NULL), INVALID_ARGUMENT, "`segments` is NULL");
}

int main(void) {
  groupmm_device device;
  EXPECT(!strcmp(groupmm_last_error(), ""));
  EXPECT(groupmm_preferred_device(&device) == GROUPMM_OK);
  EXPECT(groupmm_init(device) == GROUPMM_OK && groupmm_check_device(device) == GROUPMM_OK);
  test_forms();
  test_refusals();
  test_earlier_sizes();
  test_null_pointers();
  test_segments();
  return report();
}
