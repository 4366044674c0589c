// Turns BSR indices into a layout's tables. Bad indices are clamped here, so no GEMM can be led
// outside a tensor. The transposed table comes from a stable sort of the blocks by column, which
// the routing kernel does.
#include "index.cuh"

#include "groups.cuh"

namespace groupmm::sparse {
namespace {

constexpr int kThreads = 512;

struct Params {
  gmm_index given;
  unsigned* saw_bad_indices;
};

// Thread i gets the combination of `carry` and of threads 0 to i, and `carry` becomes the last
// thread's. Zero must be neutral.
template <class Combine>
__device__ int scan_cta(int value, int& carry, Combine combine) {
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
__global__ void __launch_bounds__(kThreads)
    clamp_starts_kernel(GROUPMM_GRID_CONSTANT Params params) {
  const gmm_index& given = params.given;
  const int block_rows = given.grid.heads * given.rows.per_head, blocks = given.grid.blocks;
  experts::pdl_sync();
  for (int first = 0, reached = 0; first <= block_rows; first += kThreads) {
    const int row = first + threadIdx.x;
    const int64_t unclamped = row <= block_rows ? integer_at(given.row_starts, row) : 0;
    const int own = row >= block_rows ? blocks : row == 0 ? 0 : clamp(unclamped, blocks);
    const int start = scan_cta(own, reached, [](int a, int b) { return max(a, b); });
    if (row > block_rows) continue;
    given.clamped_starts[row] = start;
    if (start != unclamped) *params.saw_bad_indices = 1;
  }
}

__global__ void __launch_bounds__(kThreads) list_rows_kernel(GROUPMM_GRID_CONSTANT Params params) {
  const gmm_index& given = params.given;
  const int rows = given.rows.per_head, cols = given.cols.per_head;
  experts::pdl_sync();
  for (int block = blockIdx.x * kThreads + threadIdx.x; block < given.grid.blocks;
       block += gridDim.x * kThreads) {
    int row = 0;
    for (int last = given.grid.heads * rows - 1; row < last;) {
      const int middle = (row + last + 1) / 2;
      if (given.clamped_starts[middle] <= block) {
        row = middle;
      } else {
        last = middle - 1;
      }
    }
    const int64_t unclamped = integer_at(given.columns, block);
    const int col = clamp(unclamped, cols - 1);
    if (col != unclamped) *params.saw_bad_indices = 1;
    given.rows.entries[block] = {col, block};
    given.row_of_block[block] = row % rows;
    // The key to sort by is the block's column among those of all heads.
    static_cast<int32_t*>(given.sort.slots.ids.matrix.data)[block] = row / rows * cols + col;
  }
}

constexpr int kClasses = 128;

// Longest first, with four classes for each doubling, as the CPU backend has.
__device__ inline int length_class(int length) {
  const int halvings = max(29 - __clz(length), 0);
  return kClasses - 1 - (4 * halvings + (length >> halvings));
}

// The order within a class decides only when a block row is multiplied, so it may be left to
// chance.
__device__ void schedule(const gmm_grid& grid, const gmm_block_rows& set, const int32_t* starts) {
  __shared__ int next[kClasses];
  const int block_rows = grid.heads * set.per_head, per_span = GMM_SPAN_COLS / grid.block;
  const bool has_class = threadIdx.x < kClasses;
  if (has_class) next[threadIdx.x] = 0;
  __syncthreads();
  for (int row = threadIdx.x; row < block_rows; row += kThreads) {
    atomicAdd(&next[length_class(starts[row + 1] - starts[row])], 1);
  }
  __syncthreads();
  int counted = 0, spans = 0;
  const int count = has_class ? next[threadIdx.x] : 0, end = scan_cta(count, counted, add);
  if (has_class) next[threadIdx.x] = end - count;

  for (int top = 0; top < block_rows; top += kThreads) {
    const int row = top + threadIdx.x;
    const gmm_span whole{row, starts[min(row, block_rows)], starts[min(row + 1, block_rows)]};
    const int length = whole.end - whole.first, own_spans = ceil_div(length, per_span);
    gmm_span* span = set.spans + scan_cta(own_spans, spans, add) - own_spans;
    if (row < block_rows) set.by_length[atomicAdd(&next[length_class(length)], 1)] = whole;
    for (int first = whole.first; first < whole.end; first += per_span) {
      *span++ = {row, first, min(first + per_span, whole.end)};
    }
  }
  if (threadIdx.x == 0) *set.span_count = spans;
}

// The first two CTAs order the block rows of the layout and of its transpose. The others list the
// entries of the transpose.
__global__ void __launch_bounds__(kThreads) finish_kernel(GROUPMM_GRID_CONSTANT Params params) {
  const gmm_index& given = params.given;
  experts::pdl_sync();
  if (blockIdx.x < 2) {
    const bool is_rows = blockIdx.x == 0;
    return schedule(given.grid, is_rows ? given.rows : given.cols,
                    is_rows ? given.clamped_starts : given.sort.routing.bounds);
  }
  for (int i = (blockIdx.x - 2) * kThreads + threadIdx.x; i < given.grid.blocks;
       i += (gridDim.x - 2) * kThreads) {
    const int block = given.sort.routing.token_of_row[i];
    given.cols.entries[i] = {given.row_of_block[block], block};
  }
}

}  // namespace

void index_blocks(const Job& job, const gmm_index& index) {
  const Params params{index, job.bad_offsets_flag()};
  const unsigned ctas =
      std::clamp<unsigned>(ceil_div(index.grid.blocks, kThreads), 1, job.resident_ctas(4));
  enqueue(job, clamp_starts_kernel, {1, kThreads}, params);
  enqueue(job, list_rows_kernel, {ctas, kThreads}, params);
  experts::route(job, index.sort);
  enqueue(job, finish_kernel, {2 + ctas, kThreads}, params);
}

void preload_indexing() {
  for (const auto kernel : {clamp_starts_kernel, list_rows_kernel, finish_kernel}) preload(kernel);
}

}  // namespace groupmm::sparse
