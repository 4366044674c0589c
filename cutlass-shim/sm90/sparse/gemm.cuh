// The Hopper kernel for block-sparse GEMMs in bf16 and f16.
#pragma once

#include "../k_loop.cuh"
#include "../roles.cuh"
#include "epilogue.cuh"
#include "params.cuh"
#include "producer.cuh"

namespace groupmm::sm90::sparse {

constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;
static_assert(kFitsRegisterFile<kProducerRegisters, kConsumerRegisters, kConsumerRegisters>);

template <class Input, int kBlock, Major kMajorA, Major kMajorB>
class Mainloop {
 public:
  __device__ Mainloop(const Params& params, SharedStorage<kBlock>& shared, int consumer)
      : stages_(shared),
        a_tile_(SmemTiles{kBlock, params.is_output_sparse()}.a(kMajorA == Major::K)),
        b_tile_(SmemTiles{kBlock, params.is_output_sparse()}.b(kMajorB == Major::MN)),
        a_(a_tile_.smem_descriptor(&shared.stages[0].a)),
        b_(b_tile_.smem_descriptor(shared.stages[0].b) +
           (b_tile_.offset(first_col(consumer, 0), 0) >> 4)) {}

  __device__ void skip(int k) {
    stages_.skip(ceil_div(k, kBoxSize), [] {});
  }

  // Computes the first `kLive` halves, times `scale`. The others are zeros.
  template <int kLive>
  __device__ __forceinline__ void multiply(int k, float scale,
                                           HalfAccumulators<kBlock> (&acc)[kHalves]) {
    HalfAccumulators<kBlock> values[kHalves];
    if constexpr (kLive > 0) {
      const auto issue = [&](int k_step, ScaleOut scale_d) {
#pragma unroll
        for (int half = 0; half < kLive; ++half) {
          fma(half, k_step, values[half], scale_d, std::make_index_sequence<kBlock / 2>());
        }
      };
      run_k_loop(stages_, k, issue, [] {}, [] {});
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < kBlock / 2; ++i) {
        if (half < kLive) cute::warpgroup_fence_operand(values[half][i]);
        acc[half][i] = half < kLive ? scale * values[half][i] : 0;
      }
    }
  }

 private:
  template <size_t... kAll>
  __device__ __forceinline__ void fma(int half, int k_step, float* values, ScaleOut scale_d,
                                      std::index_sequence<kAll...>) const {
    using Shape = cute::Shape<cute::_64, cute::Int<kBlock>, cute::Int<kMmaK>>;
    using Atom =
        decltype(cute::GMMA::ss_op_selector<Input, Input, float, Shape, kMajorB, kMajorA>());
    const uint32_t stage = stages_.index() * (sizeof(typename SharedStorage<kBlock>::Stage) >> 4);
    Atom::fma(advanced(b_, stage + (b_tile_.offset(first_col(0, half), k_step * kMmaK) >> 4)),
              advanced(a_, stage + (a_tile_.offset(0, k_step * kMmaK) >> 4)), values[kAll]...,
              scale_d);
  }

  StageConsumerOf<SharedStorage<kBlock>, 1> stages_;
  const SmemTile a_tile_, b_tile_;
  const uint64_t a_, b_;
};

template <class Input, int kBlock, Major kMajorA, Major kMajorB>
__device__ __forceinline__ void run_consumer(const Params& params, SharedStorage<kBlock>& shared,
                                             int consumer) {
  Mainloop<Input, kBlock, kMajorA, kMajorB> mainloop(params, shared, consumer);
  Epilogue<Input, kBlock> epilogue(params, shared, consumer);
  for_each_scheduled_tile(shared, [&](const Tile& tile) {
    const int k = uniform(tile.k), n = uniform(tile.n);
    if (n <= first_col(consumer, 0)) return mainloop.skip(k);
    HalfAccumulators<kBlock> acc[kHalves];
    epilogue.prepare(tile);
    if (k == 0) {
      mainloop.template multiply<0>(k, params.output.alpha, acc);
    } else if (n > first_col(consumer, 1)) {
      mainloop.template multiply<2>(k, params.output.alpha, acc);
    } else {
      mainloop.template multiply<1>(k, params.output.alpha, acc);
    }
    epilogue.store(tile, acc);
  });
  epilogue.finish();
}

template <class Storage>
__device__ inline void init_barriers(Storage& shared) {
  for (int i = 0; i < Storage::kStages; ++i) {
    shared.full[i].init(1);
    shared.empty[i].init(kConsumerWarps);
  }
  for (int i = 0; i < kTileStages; ++i) {
    shared.tile_full[i].init(1);
    shared.tile_empty[i].init((kConsumerWarps + kTmaWarps) * kWarpSize);
  }
  shared.tile_wanted.init(1);
  cutlass::arch::fence_barrier_init();
}

template <class Input, int kBlock, Major kMajorA, Major kMajorB>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH__  // The host pass lacks the MMA shapes.
  auto& shared = shared_storage<SharedStorage<kBlock>>();
  if (threadIdx.x == 0) {
    init_barriers(shared);
    cute::prefetch_tma_descriptor(&params.a.map);
    cute::prefetch_tma_descriptor(&params.b.map);
  }
  __syncthreads();
  pdl_wait();
  const int warpgroup = my_warpgroup(), warp = uniform(warp_in_group());
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == kTmaWarps) {
      run_scheduler_warp(params, shared);
    } else {
      run_tma_warp(params, shared, warp);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer<Input, kBlock, kMajorA, kMajorB>(params, shared, warpgroup - 1);
  }
#endif
}

// Calls `use` with each kernel, its sparse block size, whether A and B are row-major, and its bytes
// of shared memory.
template <class Input, class Use>
void for_each_kernel(Use use) {
  const auto with_block = [&](auto block) {
    constexpr int kBlock = decltype(block)::value;
    constexpr size_t kBytes = sizeof(SharedStorage<kBlock>);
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

template <class Input>
void launch(const Job& job) {
  const Params params = prepare(job);
  for_each_kernel<Input>(
      [&](auto kernel, int block, bool a_is_row_major, bool b_is_row_major, size_t bytes) {
        if (block != job.gemm().sparsity->grid.block || a_is_row_major != params.a.is_row_major ||
            b_is_row_major != params.b.is_row_major) {
          return;
        }
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
              "reserving shared memory");
        enqueue(job, kernel, {job.launch.sms, kThreads, bytes}, params);
      });
}

template <class Input>
void preload() {
  for_each_kernel<Input>([](auto kernel, auto...) { groupmm::preload(kernel); });
}

template <class Input>
Kernel instance(int tile_n) {
  const std::string name = "sm90_" + name_of<Input>() + "_sparse_" + std::to_string(tile_n);
  Kernel kernel = groupmm::sparse::describe<Input>(name, tile_n, /*macs_per_cycle=*/2048);
  kernel.is_tuned = true;
  kernel.alignment_bytes = kMapAlignment;
  kernel.launch = launch<Input>;
  kernel.preload = preload<Input>;
  return kernel;
}

// Both run the same code. The narrower tile fills the GPU when there are few blocks.
template <class Input>
std::vector<Kernel> kernels(unsigned /*architecture*/) {
  return {instance<Input>(256), instance<Input>(128)};
}

}  // namespace groupmm::sm90::sparse
