// build: target=sm100
#include "table.cuh"

#include <utility>

namespace groupmm::sm100 {
namespace {

constexpr int kThreads = 256;

struct Params {
  GroupSource groups;
  Operand a, b, d;
  GroupTable table;
};

// The scan of the groups counts tiles, but nothing here reads that count.
__host__ __device__ constexpr Tiling whole_groups() { return {1 << 30, 1 << 30, 1}; }

template <class T>
__device__ void enter(const GroupTable::Arrays& arrays, const Operand& operand, const Tile& group) {
  const Matrix<T> matrix = operand.of<T>(group);
  arrays.data[group.group] = matrix.data;
  // The other stride is 1.
  arrays.leading_dimensions[group.group] = max(matrix.row_stride, matrix.col_stride);
}

// The whole grid calls it. Rows are whole, aligned vectors.
template <class T>
__device__ void write_zeros(Matrix<T> d, int rows, int cols) {
  constexpr int kVector = sizeof(uint4) / sizeof(T);
  const int64_t across = cols / kVector, threads = gridDim.x * kThreads;
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < rows * across; i += threads) {
    reinterpret_cast<uint4&>(d(i / across, i % across * kVector)) = {};
  }
}

// Every warp reads all of the groups, so that none waits for another.
template <class OutputBits>
__global__ void __launch_bounds__(kThreads) table_kernel(GROUPMM_GRID_CONSTANT Params params) {
  const GroupSource& source = params.groups;
  const int warp = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  const int warps = gridDim.x * kThreads / kWarpSize;
  pdl_wait();
  GroupChunk chunk;
  chunk.open(source);
  for (int first = 0; first < source.groups + source.writes_tail; first += kWarpSize) {
    chunk.advance(source, whole_groups());
    const Group& group = chunk.group;
    const bool is_given = chunk.index < source.groups, has_output = group.m > 0 && group.n > 0;
    if (is_given && first / kWarpSize % warps == warp) {
      const GroupTable& table = params.table;
      const bool has_work = has_output && group.k > 0;
      table.shapes[chunk.index] = {has_work ? group.m : 0, group.n, max(group.k, 1)};
      enter<uint16_t>(table.a, params.a, {chunk.index, group.start});
      enter<uint16_t>(table.b, params.b, {chunk.index, group.start});
      enter<OutputBits>(table.d, params.d, {chunk.index, group.start});
    }

    const bool is_written = is_given ? source.writes_zero_k_tiles : source.writes_tail;
    unsigned zeroed = __ballot_sync(kAllLanes, has_output && group.k == 0 && is_written);
    for (; zeroed; zeroed &= zeroed - 1) {
      const int owner = __ffs(zeroed) - 1;
      write_zeros(params.d.of<OutputBits>({first + owner, of_lane(owner, group.start)}),
                  of_lane(owner, group.m), of_lane(owner, group.n));
    }
  }
}

template <class T>
T* take(char*& memory, size_t count) {
  return reinterpret_cast<T*>(std::exchange(memory, memory + count * sizeof(T)));
}

}  // namespace

size_t GroupTable::bytes(size_t groups) {
  const size_t entry = sizeof *shapes + 3 * (sizeof *a.data + sizeof *a.leading_dimensions);
  return round_up<size_t>(groups * entry, GMM_WORKSPACE_ALIGNMENT);
}

GroupTable fill_table(const Job& job, char* memory, bool writes_f32) {
  const gmm_gemm& gemm = job.gemm();
  const Raggedness ragged = raggedness(gemm.form);
  Setup setup(job);
  Params params{};
  params.a = setup.operand(gemm.a, ragged.a);
  params.b = setup.operand(gemm.b, ragged.b);
  params.d = setup.operand(gemm.d, ragged.d);
  params.groups = setup.finish_without_tiles();

  GroupTable& table = params.table;
  for (GroupTable::Arrays* arrays : {&table.a, &table.b, &table.d}) {
    arrays->data = take<void*>(memory, gemm.groups);
    arrays->leading_dimensions = take<int64_t>(memory, gemm.groups);
  }
  table.shapes = reinterpret_cast<decltype(table.shapes)>(memory);
  enqueue(job, writes_f32 ? table_kernel<uint32_t> : table_kernel<uint16_t>,
          {job.launch.sms, kThreads}, params);
  return table;
}

void preload_table() {
  preload(table_kernel<uint16_t>);
  preload(table_kernel<uint32_t>);
}

}  // namespace groupmm::sm100
