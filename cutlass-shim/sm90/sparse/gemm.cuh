// The Hopper kernel for block-sparse products of 16-bit inputs.
#pragma once

#include "../roles.cuh"
#include "../steps.cuh"
#include "epilogue.cuh"
#include "helpers.cuh"
#include "params.cuh"

namespace groupmm::sm90::sparse {

constexpr int kHelperRegisters = 56, kConsumerRegisters = 224;
static_assert(kShareTheFile<kHelperRegisters, kConsumerRegisters, kConsumerRegisters>);

template <class Input, int kBlock, Major kMajorA, Major kMajorB>
class MmaLoop {
 public:
  __device__ MmaLoop(const Params& params, Shared<kBlock>& shared, int consumer)
      : stages_(shared),
        a_slab_(Slabs{kBlock, params.samples()}.a(kMajorA == Major::K)),
        b_slab_(Slabs{kBlock, params.samples()}.b(kMajorB == Major::MN)),
        a_(a_slab_.describe(&shared.stages[0].a)),
        b_(b_slab_.describe(shared.stages[0].b) +
           (b_slab_.offset(first_col(consumer, 0), 0) >> 4)) {}

  __device__ void skip(int depth) {
    stages_.skip(ceil_div(depth, kBoxSize), [] {});
  }

  // The sums of so many halves, times `scale`. The rest are zeros.
  template <int kLive>
  __device__ __forceinline__ void multiply(int depth, float scale,
                                           HalfSums<kBlock> (&sums)[kHalves]) {
    HalfSums<kBlock> values[kHalves];
    if constexpr (kLive > 0) {
      const auto issue = [&](int slice, ScaleOut old_sums) {
#pragma unroll
        for (int half = 0; half < kLive; ++half) {
          fma(half, slice, values[half], old_sums, std::make_index_sequence<kBlock / 2>());
        }
      };
      run_steps(stages_, depth, issue, [] {}, [] {});
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < kBlock / 2; ++i) {
        if (half < kLive) cute::warpgroup_fence_operand(values[half][i]);
        sums[half][i] = half < kLive ? scale * values[half][i] : 0;
      }
    }
  }

 private:
  template <size_t... kAll>
  __device__ __forceinline__ void fma(int half, int slice, float* values, ScaleOut old_sums,
                                      std::index_sequence<kAll...>) const {
    using Shape = cute::Shape<cute::_64, cute::Int<kBlock>, cute::Int<kMmaDepth>>;
    using Atom =
        decltype(cute::GMMA::ss_op_selector<Input, Input, float, Shape, kMajorB, kMajorA>());
    const uint32_t stage = stages_.slot() * (sizeof(typename Shared<kBlock>::Stage) >> 4);
    Atom::fma(moved(b_, stage + (b_slab_.offset(first_col(0, half), slice * kMmaDepth) >> 4)),
              moved(a_, stage + (a_slab_.offset(0, slice * kMmaDepth) >> 4)), values[kAll]...,
              old_sums);
  }

  StageReaderOf<Shared<kBlock>, 1> stages_;
  const Slab a_slab_, b_slab_;
  const uint64_t a_, b_;
};

template <class Input, int kBlock, Major kMajorA, Major kMajorB>
__device__ __forceinline__ void run_consumer(const Params& params, Shared<kBlock>& shared,
                                             int consumer) {
  MmaLoop<Input, kBlock, kMajorA, kMajorB> mma(params, shared, consumer);
  Epilogue<Input, kBlock> epilogue(params, shared, consumer);
  for_each_posted(shared, [&](const Tile& tile) {
    const int depth = uniform(tile.k), cols = uniform(tile.n);
    if (cols <= first_col(consumer, 0)) return mma.skip(depth);
    HalfSums<kBlock> sums[kHalves];
    epilogue.prepare(tile);
    if (depth == 0) {
      mma.template multiply<0>(depth, params.output.alpha, sums);
    } else if (cols > first_col(consumer, 1)) {
      mma.template multiply<2>(depth, params.output.alpha, sums);
    } else {
      mma.template multiply<1>(depth, params.output.alpha, sums);
    }
    epilogue.store(tile, sums);
  });
  epilogue.finish();
}

template <class Memory>
__device__ inline void init_barriers(Memory& shared) {
  for (int i = 0; i < Memory::kStages; ++i) {
    shared.full[i].init(1);
    shared.empty[i].init(kConsumerWarps);
  }
  for (int i = 0; i < kTileSlots; ++i) {
    shared.tile_posted[i].init(1);
    shared.tile_taken[i].init((kConsumerWarps + kLoaders) * kWarpSize);
  }
  shared.tile_wanted.init(1);
  cutlass::arch::fence_barrier_init();
}

template <class Input, int kBlock, Major kMajorA, Major kMajorB>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH__  // the host's pass lacks the MMA shapes
  auto& shared = block_memory<Shared<kBlock>>();
  if (threadIdx.x == 0) {
    init_barriers(shared);
    cute::prefetch_tma_descriptor(&params.a.map);
    cute::prefetch_tma_descriptor(&params.b.map);
  }
  __syncthreads();
  pdl_wait();
  const int warpgroup = my_warpgroup(), warp = uniform(warp_in_group());
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<kHelperRegisters>();
    if (warp == kLoaders) {
      run_scheduler(params, shared);
    } else {
      run_loader(params, shared, warp);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer<Input, kBlock, kMajorA, kMajorB>(params, shared, warpgroup - 1);
  }
#endif
}

// Calls `use` with each kernel, its block's side, its layouts and its shared memory.
template <class Input, class Use>
void for_each_kernel(Use use) {
  const auto with_block = [&](auto block) {
    constexpr int kBlock = decltype(block)::value;
    constexpr size_t kBytes = sizeof(Shared<kBlock>);
    use(gemm_kernel<Input, kBlock, Major::K, Major::K>, kBlock, true, false, kBytes);
    use(gemm_kernel<Input, kBlock, Major::K, Major::MN>, kBlock, true, true, kBytes);
    use(gemm_kernel<Input, kBlock, Major::MN, Major::K>, kBlock, false, false, kBytes);
    use(gemm_kernel<Input, kBlock, Major::MN, Major::MN>, kBlock, false, true, kBytes);
  };
  with_block(cute::_16{});
  with_block(cute::_32{});
  with_block(cute::_64{});
  with_block(cute::_128{});
}

}  // namespace groupmm::sm90::sparse

namespace groupmm {

template <class Input>
void Sm90Sparse<Input>::launch(const Job& job) {
  const sm90::sparse::Params params = sm90::sparse::prepare(job);
  sm90::sparse::for_each_kernel<Input>(
      [&](auto kernel, int block, bool a_is_row_major, bool b_is_row_major, size_t bytes) {
        if (block != job.launch.sparsity->grid.block || a_is_row_major != params.a.is_row_major ||
            b_is_row_major != params.b.is_row_major) {
          return;
        }
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
              "reserving shared memory");
        enqueue(job, kernel, {job.launch.sms, sm90::kThreads, bytes}, params);
      });
}

template <class Input>
void Sm90Sparse<Input>::preload() {
  sm90::sparse::for_each_kernel<Input>([](auto kernel, auto...) { groupmm::preload(kernel); });
}

}  // namespace groupmm
