/* Block-sparse GEMMs on the CPU: that each field reaches the library as what it is named. */
#include "expect.h"

enum { SIDE = 16, AREA = SIDE * SIDE };

static char workspace[1 << 14];
static int32_t tables[64];

/* Two block rows by three block columns, with blocks at (1, 0) and (1, 2). */
static int32_t row_starts[] = {0, 0, 2}, columns[] = {0, 2};
static float blocks[2 * AREA], vector[3 * SIDE], out[2 * AREA];

static groupmm_indexing indexing(void) {
  groupmm_indexing given = GROUPMM_INDEXING_INIT;
  const groupmm_layout layout = {1, 2, 3, SIDE, 2, tables};
  given.device.runtime = GROUPMM_CPU;
  given.layout = layout;
  given.row_starts = dense(row_starts, 1, 3, 1, 1);
  given.columns = dense(columns, 1, 2, 1, 1);
  given.row_starts.dtype = given.columns.dtype = GROUPMM_I32;
  return given;
}

static groupmm_status fill(const groupmm_indexing* given) {
  size_t bytes = 0;
  groupmm_indexing_workspace_bytes(given, NULL, &bytes);
  EXPECT(bytes <= sizeof workspace);
  return groupmm_indexing_run(given, NULL, workspace, bytes, NULL);
}

static groupmm_status multiply(const groupmm_sparse* given) {
  size_t bytes = 0;
  groupmm_sparse_workspace_bytes(given, NULL, &bytes);
  return groupmm_sparse_run(given, NULL, workspace, bytes, NULL);
}

static void test_layouts(void) {
  groupmm_indexing given = indexing();
  size_t bytes = 0;
  EXPECT(groupmm_layout_bytes(&given.layout, &bytes) == GROUPMM_OK);
  EXPECT(bytes > 0 && bytes <= sizeof tables);
  FAILS(groupmm_layout_bytes(NULL, &bytes), INVALID_ARGUMENT, "`layout` is NULL");

  given.layout.cols = 2;
  FAILS(fill(&given), INVALID_ARGUMENT, "`columns[1]` is 2, but the layout has 2 block columns");
  given = indexing(), given.layout.block = 24;
  FAILS(fill(&given), INVALID_ARGUMENT, "`block` is 24");
  given = indexing(), given.layout.heads = -1;
  FAILS(fill(&given), INVALID_ARGUMENT, "`layout.heads` is -1");
  given = indexing(), given.layout.tables = NULL;
  FAILS(fill(&given), INVALID_ARGUMENT, "null address");
}

static void test_gemms(void) {
  const groupmm_indexing given = indexing();
  groupmm_sparse p = GROUPMM_SPARSE_INIT;
  const groupmm_tensor batched = {blocks, GROUPMM_F32, 4, {1, 2, SIDE, SIDE}, {0, AREA, SIDE, 1}};
  for (int i = 0; i < 2 * AREA; ++i) blocks[i] = i < AREA ? 1 : 10;
  for (int i = 0; i < 3 * SIDE; ++i) vector[i] = 1 + i / SIDE;
  EXPECT(fill(&given) == GROUPMM_OK);
  p.device = given.device, p.layout = given.layout;

  p.mode = GROUPMM_DSD, p.a = batched, p.b = dense(vector, 2, 3 * SIDE, 1, 1);
  p.out = dense(out, 2, 2 * SIDE, 1, 1);
  EXPECT(multiply(&p) == GROUPMM_OK && out[0] == 0 && out[SIDE] == SIDE * (1 + 10 * 3));

  p.mode = GROUPMM_DDS, p.a = dense(vector, 2, 1, 3 * SIDE, 1), p.b = batched;
  p.out = dense(out, 2, 1, 2 * SIDE, 1), out[SIDE] = 0;
  FAILS(multiply(&p), INVALID_ARGUMENT, "`b` is 32 x 48 by the layout");
  p.is_transposed = 1;
  EXPECT(multiply(&p) == GROUPMM_OK && out[0] == 0 && out[SIDE] == SIDE * (1 + 10 * 3));

  p.mode = GROUPMM_SDD, p.is_transposed = 0;
  p.a = dense(vector, 2, 2 * SIDE, 1, 1), p.b = dense(vector, 2, 1, 3 * SIDE, 1);
  p.out = dense(out, 3, 2, SIDE, SIDE);
  EXPECT(multiply(&p) == GROUPMM_OK && out[0] == 2 * 1 && out[2 * AREA - 1] == 2 * 3);

  p.out.shape[0] = 1;
  FAILS(multiply(&p), INVALID_ARGUMENT, "the layout has 2 blocks of 16");
  p.mode = (groupmm_sparse_mode)0;
  FAILS(multiply(&p), INVALID_ARGUMENT, "`mode` is 0");
}

int main(void) {
  test_layouts();
  test_gemms();
  return report();
}
