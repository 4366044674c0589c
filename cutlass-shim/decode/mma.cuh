// The MMAs of one k-block: mma.sync on any GPU, or wgmma on Hopper.
//
// `multiply` is called after the wait for this thread's copies. It calls `load` once all threads
// have finished with the previous k-block.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/atom/mma_atom.hpp>
#include <utility>

// CuTe makes an omitted initialiser an error in all the code that follows it.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#include "../sm80/mainloop.cuh"
#include "stage.cuh"

namespace groupmm::decode {

template <class Config, bool kKMajor>
class WarpMma {
  using Warps = WarpLayout<Config>;
  using Accumulators = typename Warps::Accumulators;
  using Tiles = Stage<Config, kKMajor>;
  static_assert(Config::kWarpsK == 1 || Warps::kWarpK % 64 == 0, "a slice of K is whole panels");

 public:
  __device__ WarpMma(const Warps& warps, uint32_t stages, int rows)
      : a_(stages + Tiles::A::at(0, warps.k_slice * Warps::kWarpK), warps.first_row, warps.lane),
        b_(stages + Tiles::A::kBytes + Tiles::B::at(0, warps.k_slice * Warps::kWarpK),
           warps.first_col, warps.lane),
        mmas_m_(Warps::kMmasM == 1 ? 1
                                   : sm80::uniform(ceil_div<unsigned>(rows, Warps::kTiledMmaM))) {}

  template <class Load>
  __device__ __forceinline__ void multiply(int stage_offset, Load load, Accumulators& acc) const {
    __syncthreads();
    load();
    add<Warps::kMmasM>(stage_offset, acc);
  }

 private:
  // Skips the MMAs that lie past the tile's rows.
  template <int kMmasM>
  __device__ __forceinline__ void add(int stage_offset, Accumulators& acc) const {
    if constexpr (kMmasM > 1) {
      if (mmas_m_ < kMmasM) return add<kMmasM - 1>(stage_offset, acc);
    }
#pragma unroll
    for (int k = 0; k < Warps::kWarpK; k += Tiles::kMmaK) {
      sm80::Fragment a[kMmasM], b[Warps::kMmasN / 2];
#pragma unroll
      for (int i = 0; i < Warps::kMmasN / 2; ++i) {
        b_.read(stage_offset, i * 2 * Warps::kMmaN, k, b[i]);
      }
#pragma unroll
      for (int i = 0; i < kMmasM; ++i) a_.read(stage_offset, i * Warps::kTiledMmaM, k, a[i]);
#pragma unroll
      for (int i = 0; i < kMmasM * Warps::kMmasN; ++i) {
        const int mma_m = i / Warps::kMmasN, mma_n = i % Warps::kMmasN;
        const uint32_t *left = a[mma_m], *right = b[mma_n / 2] + mma_n % 2 * 2;
        auto& d = acc[mma_m][mma_n];
        sm80::Mma<typename Config::Input>::fma(d[0][0], d[0][1], d[1][0], d[1][1], left[0], left[1],
                                               left[2], left[3], right[0], right[1], d[0][0],
                                               d[0][1], d[1][0], d[1][1]);
      }
    }
  }

  const sm80::FragmentReader<typename Tiles::A, true> a_;
  const sm80::FragmentReader<typename Tiles::B, false> b_;
  const int mmas_m_;
};

// ldmatrix and cp.async wait in one queue. wgmma bypasses it, so the loads run beside the MMAs.
template <class Config, bool kKMajor>
class WarpgroupMma {
  using Input = typename Config::Input;
  using Warps = WarpLayout<Config>;
  using Accumulators = typename Warps::Accumulators;
  using Tiles = Stage<Config, kKMajor>;
  static constexpr int kRows = 64, kAccumulators = sizeof(Accumulators) / sizeof(float);
  static_assert(Warps::kMmasM == 1 && Config::kWarpsN == 1 && Config::kWarpsK == 1);

 public:
  __device__ WarpgroupMma(const Warps& warps, uint32_t stages, int /* rows */)
      : first_row_(Config::kBlockM == kRows ? 0 : sm80::uniform(warps.first_row / kRows * kRows)),
        a_(describe<typename Tiles::A>(stages + Tiles::A::at(first_row_, 0))),
        b_(describe<typename Tiles::B>(stages + Tiles::A::kBytes)) {}

  template <class Load>
  __device__ __forceinline__ void multiply(int stage_offset, Load load, Accumulators& acc) const {
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
    issue(stage_offset, &acc[0][0][0][0], std::make_index_sequence<kAccumulators>());
    load();
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) cute::warpgroup_fence_operand((&acc[0][0][0][0])[i]);
  }

 private:
  template <class SmemTile>
  __device__ static uint64_t describe(uint32_t smem) {
    using cute::GMMA::LayoutType;
    static_assert(SmemTile::kPanelWidth >= 64);
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.start_address_ = smem >> 4;
    descriptor.bitfield.leading_byte_offset_ = SmemTile::kPanelBytes >> 4;
    descriptor.bitfield.stride_byte_offset_ = 8 * SmemTile::kPanelWidth >> 4;
    descriptor.bitfield.layout_type_ =
        uint8_t(SmemTile::kPanelWidth == 64 ? LayoutType::B64 : LayoutType::B128);
    return descriptor;
  }

  template <size_t... kEach>
  __device__ __forceinline__ void issue(int stage_offset, float* acc,
                                        std::index_sequence<kEach...>) const {
    using cute::GMMA::Major;
    using Shape =
        cute::Shape<cute::Int<kRows>, cute::Int<Config::kBlockN>, cute::Int<Tiles::kMmaK>>;
    using Atom = decltype(cute::GMMA::ss_op_selector<Input, Input, float, Shape, Major::K,
                                                     kKMajor ? Major::K : Major::MN>());
    const uint64_t rows = a_ + (stage_offset >> 4), weights = b_ + (stage_offset >> 4);
    (cute::warpgroup_fence_operand(acc[kEach]), ...);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < Config::kBlockK; k += Tiles::kMmaK) {
      Atom::fma(rows + (Tiles::A::at(0, k) >> 4), weights + (Tiles::B::at(0, k) >> 4),
                acc[kEach]...);
    }
    cute::warpgroup_commit_batch();
  }

  const int first_row_;
  const uint64_t a_, b_;
};

template <class Config, bool kKMajor>
using KBlockMma = std::conditional_t<Config::kUsesWarpgroups, WarpgroupMma<Config, kKMajor>,
                                     WarpMma<Config, kKMajor>>;

}  // namespace groupmm::decode
