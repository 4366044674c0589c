// From BSR indices to a layout's tables. Bad ones are mended here, so no product can be led outside
// a tensor. The block columns are the blocks in a stable sort by column, which routing does.
#include "index.cuh"

#include "flags.cuh"
#include "groupmm_shim_sparse.h"
#include "groups.cuh"
#include "setup.cuh"

namespace groupmm::sparse {
namespace {

constexpr int kThreads = 512;

struct Params {
  gmm_indexing given;
  int32_t* keys;              // each block's column, among those of all heads
  const int32_t* col_starts;  // the sort's results
  const int32_t* sorted_blocks;
  unsigned* saw_bad_indices;
};

// Thread i gets the combination of `carry` and of threads 0 to i, and `carry` becomes the last
// thread's. Zero must be neutral.
template <class Combine>
__device__ int scan_block(int value, int& carry, Combine combine) {
  __shared__ int of_warps[kThreads / kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  value = scan_warp(value, combine);
  if (lane() == kWarpSize - 1) of_warps[warp] = value;
  __syncthreads();
  value = combine(carry, value);
#pragma unroll
  for (int i = 0; i < kThreads / kWarpSize; ++i) {
    if (i < warp) value = combine(value, of_warps[i]);
    carry = combine(carry, of_warps[i]);
  }
  __syncthreads();
  return value;
}

__device__ inline int add(int a, int b) { return a + b; }

__device__ inline int clamp(int64_t value, int most) {
  return value < 0 ? 0 : value > most ? most : value;
}

// Starts become a running maximum from 0 to the number of blocks, so each block has one row.
__global__ void __launch_bounds__(kThreads) mend_starts_kernel(GROUPMM_IN_PLACE Params params) {
  const gmm_indexing& given = params.given;
  const int lines = given.grid.heads * given.rows.per_head, blocks = given.grid.ctas;
  experts::pdl_sync();
  for (int first = 0, reached = 0; first <= lines; first += kThreads) {
    const int line = first + threadIdx.x;
    const int64_t claimed = line <= lines ? integer_at(given.row_starts, line) : 0;
    const int own = line >= lines ? blocks : line == 0 ? 0 : clamp(claimed, blocks);
    const int start = scan_block(own, reached, [](int a, int b) { return max(a, b); });
    if (line > lines) continue;
    given.mended_starts[line] = start;
    if (start != claimed) *params.saw_bad_indices = 1;
  }
}

__global__ void __launch_bounds__(kThreads) list_rows_kernel(GROUPMM_IN_PLACE Params params) {
  const gmm_indexing& given = params.given;
  const int rows = given.rows.per_head, cols = given.cols.per_head;
  experts::pdl_sync();
  for (int block = blockIdx.x * kThreads + threadIdx.x; block < given.grid.ctas;
       block += gridDim.x * kThreads) {
    int line = 0;
    for (int last = given.grid.heads * rows - 1; line < last;) {
      const int middle = (line + last + 1) / 2;
      if (given.mended_starts[middle] <= block) {
        line = middle;
      } else {
        last = middle - 1;
      }
    }
    const int64_t claimed = integer_at(given.columns, block);
    const int col = clamp(claimed, cols - 1);
    if (col != claimed) *params.saw_bad_indices = 1;
    given.rows.entries[block] = {col, block};
    given.row_of_block[block] = line % rows;
    params.keys[block] = line / rows * cols + col;
  }
}

constexpr int kClasses = 128;

// Longest first, with four classes for each doubling, as in src/backend/cpu/indexing.rs.
__device__ inline int length_class(int length) {
  const int halvings = max(29 - __clz(length), 0);
  return kClasses - 1 - (4 * halvings + (length >> halvings));
}

// The order within a class decides only when a line is multiplied, so it may be left to chance.
__device__ void schedule(const gmm_grid& grid, const gmm_lines& set, const int32_t* starts) {
  __shared__ int next[kClasses];
  const int lines = grid.heads * set.per_head, per_run = GMM_RUN_COLS / grid.block;
  const bool has_class = threadIdx.x < kClasses;
  if (has_class) next[threadIdx.x] = 0;
  __syncthreads();
  for (int line = threadIdx.x; line < lines; line += kThreads) {
    atomicAdd(&next[length_class(starts[line + 1] - starts[line])], 1);
  }
  __syncthreads();
  int counted = 0, runs = 0;
  const int count = has_class ? next[threadIdx.x] : 0, end = scan_block(count, counted, add);
  if (has_class) next[threadIdx.x] = end - count;

  for (int top = 0; top < lines; top += kThreads) {
    const int line = top + threadIdx.x;
    const gmm_run whole{line, starts[min(line, lines)], starts[min(line + 1, lines)]};
    const int length = whole.end - whole.first, pieces = ceil_div(length, per_run);
    gmm_run* run = set.runs + scan_block(pieces, runs, add) - pieces;
    if (line < lines) set.by_length[atomicAdd(&next[length_class(length)], 1)] = whole;
    for (int first = whole.first; first < whole.end; first += per_run) {
      *run++ = {line, first, min(first + per_run, whole.end)};
    }
  }
  if (threadIdx.x == 0) *set.run_count = runs;
}

// The first two blocks schedule a set of lines each, and the others list the block columns.
__global__ void __launch_bounds__(kThreads) finish_kernel(GROUPMM_IN_PLACE Params params) {
  const gmm_indexing& given = params.given;
  experts::pdl_sync();
  if (blockIdx.x < 2) {
    const bool is_rows = blockIdx.x == 0;
    return schedule(given.grid, is_rows ? given.rows : given.cols,
                    is_rows ? given.mended_starts : params.col_starts);
  }
  for (int i = (blockIdx.x - 2) * kThreads + threadIdx.x; i < given.grid.ctas;
       i += (gridDim.x - 2) * kThreads) {
    const int block = params.sorted_blocks[i];
    given.cols.entries[i] = {given.row_of_block[block], block};
  }
}

}  // namespace

void index_blocks(const Job& job, const experts::Aux& sort) {
  const Params params{*sort.pass.indexing, static_cast<int32_t*>(sort.pass.ids.matrix.data),
                      sort.routing.bounds, sort.routing.token_of_row,
                      bad_offsets_flag(job.queue.device)};
  const unsigned blocks =
      std::clamp<unsigned>(ceil_div(params.given.grid.ctas, kThreads), 1, job.resident_ctas(4));
  enqueue(job, mend_starts_kernel, {1, kThreads}, params);
  enqueue(job, list_rows_kernel, {blocks, kThreads}, params);
  experts::route(job, sort);
  enqueue(job, finish_kernel, {2 + blocks, kThreads}, params);
}

void preload_indexing() {
  for (const auto kernel : {mend_starts_kernel, list_rows_kernel, finish_kernel}) preload(kernel);
}

}  // namespace groupmm::sparse
