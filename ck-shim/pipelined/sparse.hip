// The pipelined block-sparse GEMM, for blocks of 64 and 128. A tile is one or two sub-tiles.
// build: slow
#include "../sparse_params.cuh"
#include "params.cuh"

namespace groupmm::pipelined::blocks {

// The loaders transpose only 256 lines, so the stages have room for more rows than a block has.
constexpr int kSubTiles = 2, kLines = 256, kSmallestBlock = 64;

__device__ inline const SparseParams& params() { return reread_params<SparseParams>(); }

// With a sparse `a`, K goes through a block row. With a sparse output, the columns of `b` do.
template <class Input, bool kAIsKMajor, bool kBIsKMajor>
class SparseProduct
    : public Product<Loader<Input, kLines, kAIsKMajor>, Loader<Input, kTileN, kBIsKMajor>> {
 public:
  __device__ __forceinline__ SparseProduct(const Thread& thread, const SparseParams& given,
                                           const Tile& tile)
      : SparseProduct::Product{
            {thread, a_of(given, tile),
             consecutive(is_output_sparse(given) ? tile.row : 0, tile.m)},
            {thread, given.operands.b.of<const Input>(tile).transposed(), columns(given, tile)},
            tile.k},
        entries_((Constant*)(given.tiles.sparsity.rows.entries + tile.first_entry)) {
    if (is_output_sparse(given)) return;
    block_stride_ = given.operands.a.group_stride;
    block_ = given.tiles.block();
    block_bits_ = __builtin_ctz(block_);
  }

  __device__ __forceinline__ void seek(uint32_t first_k) {
    const auto& entry = entries_[min(first_k, uint32_t(this->k - 1)) >> block_bits_];
    const uint32_t within = first_k & (block_ - 1);
    this->a.seek(within, entry.block * block_stride_);
    this->b.seek(entry.col * block_ + within);
  }

 private:
  // Reading them as constant memory keeps the addresses in scalar registers.
  using Constant = const __attribute__((address_space(4))) gmm_entry;

  __device__ static bool is_output_sparse(const SparseParams& given) {
    return given.tiles.sparsity.is_output_sparse;
  }

  __device__ static Matrix<const Input> a_of(const SparseParams& given, Tile tile) {
    if (!is_output_sparse(given)) tile.group = 0;
    return given.operands.a.of<const Input>(tile);
  }

  __device__ static auto columns(const SparseParams& given, const Tile& tile) {
    return [&](int line) {
      const int col = consecutive(tile.col, tile.n)(line), block = given.tiles.block();
      if (!is_output_sparse(given) || col == kNoLine) return col;
      return given.tiles.entry(tile, col).col * block + col % block;
    };
  }

  Constant* entries_;
  // With a sparse output, these make all of K one block, whose entry moves neither operand.
  int64_t block_stride_ = 0;
  uint32_t block_ = 0, block_bits_ = 31;
};

template <class Input, bool kAIsKMajor, bool kBIsKMajor>
__global__ void __launch_bounds__(kThreads) sparse_kernel(SparseParams) {
  for_each_sparse_tile([](const Tile tile) {
    Waves<kSubTiles>::Accumulators accumulators;
    clear(accumulators);
    if (tile.k > 0) {
      const Thread thread;
      const SparseProduct<Input, kAIsKMajor, kBIsKMajor> product(thread, params(), tile);
      accumulate(thread, lds<kLines>(), product, tile.m, accumulators);
    }
    // All of a thread's vectors have the same columns, so they lie in one sparse block.
    const SparseParams& given = params();
    const Tile mine = given.tiles.for_output(tile, Epilogue<Input, Waves<kSubTiles>>::my_col());
    store<Input>(given.output, {}, mine, accumulators, lds<kLines>());
  });
}

template <class Input>
Kernel instance(unsigned architecture) {
  static constexpr void (*kKernels[2][2])(SparseParams) = {
      {sparse_kernel<Input, false, false>, sparse_kernel<Input, false, true>},
      {sparse_kernel<Input, true, false>, sparse_kernel<Input, true, true>}};
  const std::string name = architecture_name(architecture) + "_" + name_of<Input>() + "_sparse_";
  Kernel kernel = sparse::describe<Input>(name + std::to_string(kTileN), kTileN, 1024);
  describe_mainloop<Input>(kernel, architecture, kLines);
  kernel.tile.k = kSmallestBlock;
  kernel.launch = [](const Job& job) {
    enqueue(job, by_layouts(kKernels, job.gemm()), {job.resident_ctas(1), kThreads},
            SparseParams::of(job));
  };
  kernel.preload = [] { preload_all(kKernels); };
  return kernel;
}

static std::vector<Kernel> kernels(unsigned architecture) {
  return {instance<bf16>(architecture), instance<f16>(architecture)};
}

const Registration registration({.order = 23,
                                 .interpreted = {0x90a, 0x942, 0x950},
                                 .kernels = kernels});

}  // namespace groupmm::pipelined::blocks
