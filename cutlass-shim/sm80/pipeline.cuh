// The main loop: cp.async fills a ring of stages, and mma.sync empties it.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cute/arch/mma_sm80.hpp>

#include "slab.cuh"
#include "warps.cuh"

namespace groupmm::sm80 {

template <class Input>
using Mma = std::conditional_t<
    std::is_same_v<Input, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
    std::conditional_t<std::is_same_v<Input, f16>, cute::SM80_16x8x16_F32F16F16F32_TN,
                       cute::SM80_16x8x8_F32TF32TF32F32_TN>>;

// The whole block calls each method.
template <class Config, bool kAAlongDepth, bool kBAlongDepth>
class Pipeline {
  using Input = typename Config::Input;
  using Grid = Warps<Config>;
  using Sums = typename Grid::Sums;
  using ASlab = Slab<Input, Config::kBlockM, Config::kBlockK, kAAlongDepth>;
  using BSlab = Slab<Input, Config::kBlockN, Config::kBlockK, kBAlongDepth>;
  using ALoader = Loader<ASlab, Config::kThreads>;
  using BLoader = Loader<BSlab, Config::kThreads>;

  static constexpr int kStageBytes = ASlab::kBytes + BSlab::kBytes;
  // A step is a few slices, each as deep as one MMA.
  static constexpr int kSliceDepth = 2 * ASlab::kChunk, kSlices = Config::kBlockK / kSliceDepth;
  static_assert(kSlices % 2 == 0, "the slices take turns in two sets of registers");
  static_assert(Config::kStages > 2, "the step that has the lead must be among the first loads");

 public:
  static constexpr int kBytes = Config::kStages * kStageBytes;

  __device__ explicit Pipeline(char* stages) : stages_(stages) {}

  // The stage that stays free from the end of one `multiply` to the beginning of the next.
  template <class T>
  __device__ T& spare_stage() const {
    static_assert(sizeof(T) <= kStageBytes);
    return *reinterpret_cast<T*>(stages_ + kBytes - kStageBytes);
  }

  // Starts a tile's first loads. Its last step goes first, so that the main loop loads only whole
  // ones. A tile of zero depth may have no operands.
  __device__ __forceinline__ void start(const Operand& a, const Operand& b, const Tile& tile) {
    if (tile.k == 0) return;
    const uint32_t first = cute::cast_smem_ptr_to_uint(stages_);
    a_.start(a.of<const Input>(tile).from(tile.row, 0), tile.m, tile.k, first);
    b_.start(b.of<const Input>(tile).transposed().from(tile.col, 0), tile.n, tile.k,
             first + ASlab::kBytes);
    cutlass::arch::cp_async_fence();
#pragma unroll 1
    for (int stage = 1; stage < Config::kStages - 1; ++stage) {
      if (stage * Config::kBlockK >= tile.k) stop();
      load<Grid::kStrips>(stage * kStageBytes);
    }
  }

  // Multiplies the started tile, but for the first `lead` of its depth. It ends with a barrier,
  // after which the stages are free.
  __device__ __forceinline__ void multiply(const Tile& tile, int lead, Sums& sums) {
#pragma unroll
    for (int i = 0; i < sizeof sums / sizeof(float); ++i) (&sums[0][0][0][0])[i] = 0;
    const int steps = uniform(ceil_div(tile.k, Config::kBlockK));
    if (uniform(lead) > 0) clear_lead(lead, stages_ + (steps > 1) * kStageBytes);
    switch (steps == 0 ? 0 : uniform(ceil_div(tile.m, Grid::kRowStep))) {
      case 1:
        run<1>(steps, sums);
        break;
      case 2:
        run<2>(steps, sums);
        break;
      case 3:
        run<3>(steps, sums);
        break;
      case 4:
        run<4>(steps, sums);
        break;
    }
    cutlass::arch::cp_async_wait<0>();
    __syncthreads();
  }

 private:
  template <int kStrips>
  struct Slice {
    Fragment a[kStrips], b[Grid::kBlocks / 2];
  };

  // A step's copies start together, since ptxas pads each run of them with three instructions.
  template <int kStrips>
  __device__ __forceinline__ void load(int stage_offset) {
    const uint32_t stage = cute::cast_smem_ptr_to_uint(stages_) + stage_offset;
#pragma unroll
    for (int i = 0; i < ALoader::kCopies; ++i) {
      if (ALoader::place_of(i) < kStrips * Grid::kRowStep) a_.copy(i, stage);
    }
#pragma unroll
    for (int i = 0; i < BLoader::kCopies; ++i) b_.copy(i, stage + ASlab::kBytes);
    a_.advance();
    b_.advance();
    cutlass::arch::cp_async_fence();
  }

  __device__ __forceinline__ void stop() {
    a_.stop();
    b_.stop();
  }

  // Waits until every thread's copies for the next step have landed, and all have left the last.
  __device__ __forceinline__ static void await_step() {
    cutlass::arch::cp_async_wait<Config::kStages - 2>();
    __syncthreads();
  }

  // A group that begins within a chunk is loaded with the end of the one before it.
  __device__ __forceinline__ static void clear_lead(int lead, char* stage) {
    const auto clear = [&](auto layout, char* slab) {
      using Layout = decltype(layout);
#pragma unroll 1
      for (int i = thread_index(); i < Layout::kExtent * lead; i += Config::kThreads) {
        const uint32_t offset = Layout::at(i % Layout::kExtent, i / Layout::kExtent);
        *reinterpret_cast<Input*>(slab + offset) = Input(0.f);
      }
    };
    cutlass::arch::cp_async_wait<0>();
    __syncthreads();
    clear(ASlab{}, stage);
    clear(BSlab{}, stage + ASlab::kBytes);
  }

  template <int kStrips>
  __device__ __forceinline__ static void add(Slice<kStrips>& slice, Sums& sums) {
    if constexpr (std::is_same_v<Input, f32>) {
      // The tensor cores would truncate.
      const auto round = [](auto& fragments) {
#pragma unroll
        for (Fragment& fragment : fragments) {
#pragma unroll
          for (uint32_t& bits : fragment) bits = tf32(__uint_as_float(bits)).storage;
        }
      };
      round(slice.a);
      round(slice.b);
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int turn = 0; turn < Grid::kBlocks; ++turn) {
        // To and fro, so that each MMA can reuse an operand of the one before.
        const int block = strip % 2 ? Grid::kBlocks - 1 - turn : turn;
        const uint32_t *a = slice.a[strip], *b = slice.b[block / 2] + block % 2 * 2;
        auto& d = sums[strip][block];
        Mma<Input>::fma(d[0][0], d[0][1], d[1][0], d[1][1], a[0], a[1], a[2], a[3], b[0], b[1],
                        d[0][0], d[0][1], d[1][0], d[1][1]);
      }
    }
  }

  // Each slice is read while the one before it is multiplied, across the barrier too. The loop
  // is limited by its count of instructions, and ptxas schedules it well only as one block.
  template <int kStrips>
  __device__ __forceinline__ void run(int steps, Sums& sums) {
    const Grid grid;
    const uint32_t first = cute::cast_smem_ptr_to_uint(stages_);
    const Reader<ASlab, true> a(first, grid.first_row, grid.lane);
    const Reader<BSlab, false> b(first + ASlab::kBytes, grid.first_col, grid.lane);
    const auto read = [&](int stage_offset, int slice, Slice<kStrips>& to) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        a.read(stage_offset, i * Grid::kRowStep, slice * kSliceDepth, to.a[i]);
      }
#pragma unroll
      for (int i = 0; i < Grid::kBlocks / 2; ++i) {
        b.read(stage_offset, i * 2 * Grid::kBlockCols, slice * kSliceDepth, to.b[i]);
      }
    };

    Slice<kStrips> slices[2];
    int full = 0, free = kBytes - kStageBytes;
    await_step();
    read(full, 0, slices[0]);
#pragma unroll 1
    do {
      if (steps < Config::kStages) stop();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) {
          await_step();
          free = full;
          full = full == kBytes - kStageBytes ? 0 : full + kStageBytes;
        }
        read(full, (slice + 1) % kSlices, slices[1 - slice % 2]);
        if (slice == 0) load<kStrips>(free);
        add(slices[slice % 2], sums);
      }
    } while (--steps > 0);
  }

  char* const stages_;
  ALoader a_;
  BLoader b_;
};

}  // namespace groupmm::sm80
