// The MMAs of one step, by warps on any GPU or by warpgroups on Hopper.
//
// `step` follows the wait for this thread's copies. It calls `load` once all have left the last
// step.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/atom/mma_atom.hpp>
#include <utility>

#include "../sm80/pipeline.cuh"
#include "stage.cuh"

namespace groupmm::serving {

template <class Config, bool kAlongDepth>
class WarpMultiplier {
  using Grid = Warps<Config>;
  using Sums = typename Grid::Sums;
  using Slabs = Stage<Config, kAlongDepth>;
  static_assert(Config::kWarpsDeep == 1 || Grid::kDepth % 64 == 0, "a part is whole panels");

 public:
  __device__ WarpMultiplier(const Grid& grid, uint32_t stages, int rows)
      : rows_(stages + Slabs::Rows::at(0, grid.part * Grid::kDepth), grid.first_row, grid.lane),
        weights_(stages + Slabs::Rows::kBytes + Slabs::Weights::at(0, grid.part * Grid::kDepth),
                 grid.first_col, grid.lane),
        strips_(Grid::kStrips == 1 ? 1 : sm80::uniform(ceil_div<unsigned>(rows, Grid::kRowStep))) {}

  template <class Load>
  __device__ __forceinline__ void step(int stage_offset, Load load, Sums& sums) const {
    __syncthreads();
    load();
    add<Grid::kStrips>(stage_offset, sums);
  }

 private:
  // Only the strips that have rows.
  template <int kStrips>
  __device__ __forceinline__ void add(int stage_offset, Sums& sums) const {
    if constexpr (kStrips > 1) {
      if (strips_ < kStrips) return add<kStrips - 1>(stage_offset, sums);
    }
#pragma unroll
    for (int depth = 0; depth < Grid::kDepth; depth += Slabs::kMmaDepth) {
      sm80::Fragment a[kStrips], b[Grid::kBlocks / 2];
#pragma unroll
      for (int i = 0; i < Grid::kBlocks / 2; ++i) {
        weights_.read(stage_offset, i * 2 * Grid::kBlockCols, depth, b[i]);
      }
#pragma unroll
      for (int i = 0; i < kStrips; ++i) rows_.read(stage_offset, i * Grid::kRowStep, depth, a[i]);
#pragma unroll
      for (int i = 0; i < kStrips * Grid::kBlocks; ++i) {
        const int strip = i / Grid::kBlocks, block = i % Grid::kBlocks;
        const uint32_t *left = a[strip], *right = b[block / 2] + block % 2 * 2;
        auto& d = sums[strip][block];
        sm80::Mma<typename Config::Input>::fma(d[0][0], d[0][1], d[1][0], d[1][1], left[0], left[1],
                                               left[2], left[3], right[0], right[1], d[0][0],
                                               d[0][1], d[1][0], d[1][1]);
      }
    }
  }

  const sm80::Reader<typename Slabs::Rows, true> rows_;
  const sm80::Reader<typename Slabs::Weights, false> weights_;
  const int strips_;
};

// ldmatrix and cp.async wait in one queue. wgmma bypasses it, so the loads run beside the MMAs.
template <class Config, bool kAlongDepth>
class WarpgroupMultiplier {
  using Input = typename Config::Input;
  using Grid = Warps<Config>;
  using Sums = typename Grid::Sums;
  using Slabs = Stage<Config, kAlongDepth>;
  static constexpr int kRows = 64, kSums = sizeof(Sums) / sizeof(float);
  static_assert(Grid::kStrips == 1 && Config::kWarpsAcross == 1 && Config::kWarpsDeep == 1);

 public:
  __device__ WarpgroupMultiplier(const Grid& grid, uint32_t stages, int /* rows */)
      : first_row_(Config::kBlockM == kRows ? 0 : sm80::uniform(grid.first_row / kRows * kRows)),
        rows_(describe<typename Slabs::Rows>(stages + Slabs::Rows::at(first_row_, 0))),
        weights_(describe<typename Slabs::Weights>(stages + Slabs::Rows::kBytes)) {}

  template <class Load>
  __device__ __forceinline__ void step(int stage_offset, Load load, Sums& sums) const {
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
    issue(stage_offset, &sums[0][0][0][0], std::make_index_sequence<kSums>());
    load();
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < kSums; ++i) cute::warpgroup_fence_operand((&sums[0][0][0][0])[i]);
  }

 private:
  template <class Slab>
  __device__ static uint64_t describe(uint32_t slab) {
    using cute::GMMA::LayoutType;
    static_assert(Slab::kPanelWidth >= 64);
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.start_address_ = slab >> 4;
    descriptor.bitfield.leading_byte_offset_ = Slab::kPanelBytes >> 4;
    descriptor.bitfield.stride_byte_offset_ = 8 * Slab::kPanelWidth >> 4;
    descriptor.bitfield.layout_type_ =
        uint8_t(Slab::kPanelWidth == 64 ? LayoutType::B64 : LayoutType::B128);
    return descriptor;
  }

  template <size_t... kSum>
  __device__ __forceinline__ void issue(int stage_offset, float* sums,
                                        std::index_sequence<kSum...>) const {
    using cute::GMMA::Major;
    using Shape =
        cute::Shape<cute::Int<kRows>, cute::Int<Config::kBlockN>, cute::Int<Slabs::kMmaDepth>>;
    using Atom = decltype(cute::GMMA::ss_op_selector<Input, Input, float, Shape, Major::K,
                                                     kAlongDepth ? Major::K : Major::MN>());
    const uint64_t rows = rows_ + (stage_offset >> 4), weights = weights_ + (stage_offset >> 4);
    (cute::warpgroup_fence_operand(sums[kSum]), ...);
    cute::warpgroup_arrive();
#pragma unroll
    for (int depth = 0; depth < Config::kBlockK; depth += Slabs::kMmaDepth) {
      Atom::fma(rows + (Slabs::Rows::at(0, depth) >> 4),
                weights + (Slabs::Weights::at(0, depth) >> 4), sums[kSum]...);
    }
    cute::warpgroup_commit_batch();
  }

  const int first_row_;
  const uint64_t rows_, weights_;
};

template <class Config, bool kAlongDepth>
using Multiplier =
    std::conditional_t<Config::kUsesWarpgroups, WarpgroupMultiplier<Config, kAlongDepth>,
                       WarpMultiplier<Config, kAlongDepth>>;

}  // namespace groupmm::serving
