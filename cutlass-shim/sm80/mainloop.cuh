// The multistage mainloop: cp.async fills a ring of shared-memory stages, and mma.sync reads them.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cute/arch/mma_sm80.hpp>

#include "smem_tile.cuh"
#include "warp_layout.cuh"

namespace groupmm::sm80 {

template <class Input>
using Mma = std::conditional_t<
    std::is_same_v<Input, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
    std::conditional_t<std::is_same_v<Input, f16>, cute::SM80_16x8x16_F32F16F16F32_TN,
                       cute::SM80_16x8x8_F32TF32TF32F32_TN>>;

// The whole CTA calls each method.
template <class Config, bool kAKMajor, bool kBKMajor>
class Mainloop {
  using Input = typename Config::Input;
  using Warps = WarpLayout<Config>;
  using Accumulators = typename Warps::Accumulators;
  using TileA = SmemTile<Input, Config::kBlockM, Config::kBlockK, kAKMajor>;
  using TileB = SmemTile<Input, Config::kBlockN, Config::kBlockK, kBKMajor>;
  using CopyA = AsyncCopy<TileA, Config::kThreads>;
  using CopyB = AsyncCopy<TileB, Config::kThreads>;

  static constexpr int kStageBytes = TileA::kBytes + TileB::kBytes;
  // A k-block is a few MMA k-steps.
  static constexpr int kMmaK = 2 * TileA::kVector, kKSteps = Config::kBlockK / kMmaK;
  static_assert(kKSteps % 2 == 0, "the k-steps alternate between two sets of registers");
  static_assert(Config::kStages > 2,
                "the prologue must load the first k-block, which may skip elements");

 public:
  static constexpr int kBytes = Config::kStages * kStageBytes;

  __device__ explicit Mainloop(char* stages) : stages_(stages) {}

  // The stage that stays free from the end of one `multiply` to the beginning of the next.
  template <class T>
  __device__ T& spare_stage() const {
    static_assert(sizeof(T) <= kStageBytes);
    return *reinterpret_cast<T*>(stages_ + kBytes - kStageBytes);
  }

  // The prologue, which starts a tile's first loads. The last k-block, which may be partial, goes
  // first, so that the mainloop loads only whole ones. With K = 0 the operands may be null.
  __device__ __forceinline__ void start(const Operand& a, const Operand& b, const Tile& tile) {
    if (tile.k == 0) return;
    const uint32_t first = cute::cast_smem_ptr_to_uint(stages_);
    a_.start(a.of<const Input>(tile).from(tile.row, 0), tile.m, tile.k, first);
    b_.start(b.of<const Input>(tile).transposed().from(tile.col, 0), tile.n, tile.k,
             first + TileA::kBytes);
    cutlass::arch::cp_async_fence();
#pragma unroll 1
    for (int stage = 1; stage < Config::kStages - 1; ++stage) {
      if (stage * Config::kBlockK >= tile.k) stop();
      load<Warps::kMmasM>(stage * kStageBytes);
    }
  }

  // Multiplies the started tile, leaving out the first `align_skip` elements along K. It ends with
  // a barrier, after which the stages are free.
  __device__ __forceinline__ void multiply(const Tile& tile, int align_skip, Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < sizeof acc / sizeof(float); ++i) (&acc[0][0][0][0])[i] = 0;
    const int k_blocks = uniform(ceil_div(tile.k, Config::kBlockK));
    if (uniform(align_skip) > 0) clear_lead(align_skip, stages_ + (k_blocks > 1) * kStageBytes);
    switch (k_blocks == 0 ? 0 : uniform(ceil_div(tile.m, Warps::kTiledMmaM))) {
      case 1:
        run<1>(k_blocks, acc);
        break;
      case 2:
        run<2>(k_blocks, acc);
        break;
      case 3:
        run<3>(k_blocks, acc);
        break;
      case 4:
        run<4>(k_blocks, acc);
        break;
    }
    cutlass::arch::cp_async_wait<0>();
    __syncthreads();
  }

 private:
  template <int kMmasM>
  struct Fragments {
    Fragment a[kMmasM], b[Warps::kMmasN / 2];
  };

  // A k-block's copies are issued together, since ptxas pads each batch with three instructions.
  template <int kMmasM>
  __device__ __forceinline__ void load(int stage_offset) {
    const uint32_t stage = cute::cast_smem_ptr_to_uint(stages_) + stage_offset;
#pragma unroll
    for (int i = 0; i < CopyA::kCopies; ++i) {
      if (CopyA::mn_of(i) < kMmasM * Warps::kTiledMmaM) a_.copy(i, stage);
    }
#pragma unroll
    for (int i = 0; i < CopyB::kCopies; ++i) b_.copy(i, stage + TileA::kBytes);
    a_.advance();
    b_.advance();
    cutlass::arch::cp_async_fence();
  }

  __device__ __forceinline__ void stop() {
    a_.stop();
    b_.stop();
  }

  // Waits until the next k-block has landed, and all threads have finished with the previous one.
  __device__ __forceinline__ static void wait_for_k_block() {
    cutlass::arch::cp_async_wait<Config::kStages - 2>();
    __syncthreads();
  }

  // A group that starts off a 16-byte boundary is loaded with the end of the group before it.
  __device__ __forceinline__ static void clear_lead(int align_skip, char* stage) {
    const auto clear = [&](auto layout, char* smem) {
      using Layout = decltype(layout);
#pragma unroll 1
      for (int i = thread_index(); i < Layout::kBlockMN * align_skip; i += Config::kThreads) {
        const uint32_t offset = Layout::at(i % Layout::kBlockMN, i / Layout::kBlockMN);
        *reinterpret_cast<Input*>(smem + offset) = Input(0.f);
      }
    };
    cutlass::arch::cp_async_wait<0>();
    __syncthreads();
    clear(TileA{}, stage);
    clear(TileB{}, stage + TileA::kBytes);
  }

  template <int kMmasM>
  __device__ __forceinline__ static void add(Fragments<kMmasM>& operands, Accumulators& acc) {
    if constexpr (std::is_same_v<Input, f32>) {
      // The tensor cores would truncate to TF32 instead of rounding.
      const auto round = [](auto& fragments) {
#pragma unroll
        for (Fragment& fragment : fragments) {
#pragma unroll
          for (uint32_t& bits : fragment) bits = tf32(__uint_as_float(bits)).storage;
        }
      };
      round(operands.a);
      round(operands.b);
    }
#pragma unroll
    for (int mma_m = 0; mma_m < kMmasM; ++mma_m) {
#pragma unroll
      for (int turn = 0; turn < Warps::kMmasN; ++turn) {
        // Serpentine order, so that each MMA can reuse an operand of the one before.
        const int mma_n = mma_m % 2 ? Warps::kMmasN - 1 - turn : turn;
        const uint32_t *a = operands.a[mma_m], *b = operands.b[mma_n / 2] + mma_n % 2 * 2;
        auto& d = acc[mma_m][mma_n];
        Mma<Input>::fma(d[0][0], d[0][1], d[1][0], d[1][1], a[0], a[1], a[2], a[3], b[0], b[1],
                        d[0][0], d[0][1], d[1][0], d[1][1]);
      }
    }
  }

  // Each k-step's fragments are read while the previous ones are multiplied, across the barrier
  // too. The loop is bound by instruction issue, and ptxas schedules it well only as one basic
  // block.
  template <int kMmasM>
  __device__ __forceinline__ void run(int k_blocks, Accumulators& acc) {
    const Warps warps;
    const uint32_t first = cute::cast_smem_ptr_to_uint(stages_);
    const FragmentReader<TileA, true> a(first, warps.first_row, warps.lane);
    const FragmentReader<TileB, false> b(first + TileA::kBytes, warps.first_col, warps.lane);
    const auto read = [&](int stage_offset, int k_step, Fragments<kMmasM>& to) {
#pragma unroll
      for (int i = 0; i < kMmasM; ++i) {
        a.read(stage_offset, i * Warps::kTiledMmaM, k_step * kMmaK, to.a[i]);
      }
#pragma unroll
      for (int i = 0; i < Warps::kMmasN / 2; ++i) {
        b.read(stage_offset, i * 2 * Warps::kMmaN, k_step * kMmaK, to.b[i]);
      }
    };

    Fragments<kMmasM> registers[2];
    int full = 0, free = kBytes - kStageBytes;
    wait_for_k_block();
    read(full, 0, registers[0]);
#pragma unroll 1
    do {
      if (k_blocks < Config::kStages) stop();
#pragma unroll
      for (int k_step = 0; k_step < kKSteps; ++k_step) {
        if (k_step == kKSteps - 1) {
          wait_for_k_block();
          free = full;
          full = full == kBytes - kStageBytes ? 0 : full + kStageBytes;
        }
        read(full, (k_step + 1) % kKSteps, registers[1 - k_step % 2]);
        if (k_step == 0) load<kMmasM>(free);
        add(registers[k_step % 2], acc);
      }
    } while (--k_blocks > 0);
  }

  char* const stages_;
  CopyA a_;
  CopyB b_;
};

}  // namespace groupmm::sm80
