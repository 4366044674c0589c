// Turns a staged tile into quantised activations, with the bits that the auxiliary kernel gives.
//
// A block of 128 activations comes from both CTAs' columns, so each CTA takes half of the rows, and
// reads the other's shared memory too. The consumers do this themselves, since they leave no
// registers for another warpgroup. Meanwhile TMA fills the stages for the next tile.
#pragma once

#include "experts/activation.cuh"
#include "experts/quantize.cuh"
#include "store_warp.cuh"

namespace groupmm::sm90::fp8 {

struct QuantizedActivations {
  gmm_formula formula;
  gmm_matrix scales;
};

struct ActivatedStorage : Fp8Storage {
  // Every consumer thread of the cluster arrives on each CTA's, twice for a tile.
  ArrivalBarrier consumers;

  __device__ void init_barrier() { consumers.init(kClusterSize * kConsumers * kWarpgroupSize); }
};

class ActivationEpilogue {
 public:
  __device__ ActivationEpilogue(const Params& params, const QuantizedActivations& activations,
                                ActivatedStorage& shared)
      : params_(params), activations_(activations), shared_(shared) {}

  // Until then, some thread of the cluster may read what this CTA staged for the last tile.
  __device__ void wait_for_readers() const { shared_.consumers.wait(kIsRead); }

  __device__ __forceinline__ void run(const Tile& tile, int last_stage, bool is_f16) const {
    cute::tma_store_fence();  // TMA will overwrite the rows that were staged in a pipeline stage.
    // A fence for all memory would wait for the last tile's stores.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    arrive();
    shared_.consumers.wait(kIsStaged);
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
    experts::specialize(activations_.formula, [&](const gmm_formula& formula) {
      // Without gates, each CTA's columns make a block.
      const int cols = formula.gating == GMM_UNGATED ? tile.n : kCtaN;
#pragma unroll 1
      for (int col = 0; col < cols; col += GMM_BLOCK) {
        is_f16 ? quantize_block<f16>(formula, tile, col, last_stage)
               : quantize_block<bf16>(formula, tile, col, last_stage);
      }
    });
    arrive();
    // A stage is empty once both CTAs have released it, but one with no columns has done that
    // early.
    if (tile.n <= kCtaN) wait_for_readers();
  }

 private:
  template <class T>
  using Vector = experts::Vector<T>;

  enum Phase { kIsStaged, kIsRead };

  // A team has one row of each box, and each of its lanes a vector of each half of the block.
  static constexpr int kHalves = 2, kHalfCols = GMM_BLOCK / kHalves;
  static constexpr int kTeamLanes = kHalfCols / experts::kVectorCols;
  static constexpr int kTeamsInWarp = kWarpSize / kTeamLanes;
  static_assert(kClusterSize * kConsumerWarps * kTeamsInWarp == kBoxSize);

  template <class T>
  struct Row {
    experts::Hidden<T> halves[kHalves];
  };

  __device__ void arrive() const {
#pragma unroll
    for (int cta = 0; cta < kClusterSize; ++cta) shared_.consumers.arrive(cta);
  }

  // The tile's row in the box that begins at `top`, from its column `col` on.
  template <class T>
  __device__ Vector<T> staged(const Tile& tile, int last_stage, int top, int row, int col) const {
    const int subtile = top / kHalfRows, part = col % kCtaN / kBoxSize;
    const bool is_wide = Subtile(subtile, tile.m, 0).cols == kCtaN;
    const int consumer = is_wide ? top / kBoxSize % kConsumers : part;
    Box& box = staging_box(shared_, last_stage, subtile, consumer, is_wide ? part : 0);
    const uint32_t address =
        address_in_cta(col / kCtaN, &box.at<Vector<T>>(row, col % kBoxSize * sizeof(T)));
    Vector<T> vector;
    asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(vector.words[0]), "=r"(vector.words[1]), "=r"(vector.words[2]),
                   "=r"(vector.words[3])
                 : "r"(address));
    return vector;
  }

  // The tile's first column of activations. This undoes `gates_or_ups`.
  __device__ int first_activation(const gmm_formula& formula, const Tile& tile) const {
    if (formula.gating == GMM_UNGATED) return tile.col;
    if (formula.gating == GMM_INTERLEAVED) return tile.col / 2;
    return tile.col - cute::block_rank_in_cluster() * (params_.cta_gate_cols - kCtaN);
  }

  // Rows past the tile's last hold anything, and are not stored.
  template <class T>
  __device__ __forceinline__ void quantize_block(const gmm_formula& formula, const Tile& tile,
                                                 int first_col, int last_stage) const {
    const unsigned thread = thread_index() - kWarpgroupSize;
    // The CTAs alternate, so that both have a share of a few rows.
    const int warp = thread / kWarpSize * kClusterSize + cute::block_rank_in_cluster();
    const int team = warp * kTeamsInWarp + thread % kWarpSize / kTeamLanes;
    const int member = thread % kTeamLanes, own_col = first_col + member * experts::kVectorCols;
    const auto load = [&](int top) {
      Row<T> row{};
#pragma unroll
      for (int i = 0; i < kHalves; ++i) {
        const experts::HiddenPlace place(formula.gating, kCtaN, own_col + i * kHalfCols);
        row.halves[i].first = staged<T>(tile, last_stage, top, team, place.cols[0]);
        if (formula.gating == GMM_UNGATED) continue;
        row.halves[i].second = staged<T>(tile, last_stage, top, team, place.cols[1]);
      }
      return row;
    };

    const int first_row = tile.start + tile.row + team;
    const int col = first_activation(formula, tile) + own_col;
    const gmm_matrix &elements = params_.output.d.first, &scales = activations_.scales;
    uint8_t* to = static_cast<uint8_t*>(elements.data) + first_row * elements.row_stride + col;
    float* to_scale = experts::element_at<float>(scales, first_row, col / GMM_BLOCK);
    Row<T> row = load(0);
#pragma unroll 1
    for (int top = 0; top < tile.m; top += kBoxSize) {
      experts::Floats values[kHalves];
      unsigned largest = 0;
#pragma unroll
      for (int i = 0; i < kHalves; ++i) {
        const experts::Floats exact = experts::activate(formula, row.halves[i]).values;
        values[i] = Vector<T>::rounded(exact).to_floats();
        largest = experts::largest_of(values[i], largest);
      }
      // These loads overlap the reduction and the divisions, which are all latency.
      if (top + kBoxSize < tile.m) row = load(top + kBoxSize);
      largest = experts::team_largest(largest, kHalfCols);
      const experts::Divisor scale(experts::scale_for(largest, e4m3::kLargest));
      if (top + team < tile.m) {
#pragma unroll
        for (int i = 0; i < kHalves; ++i) {
          *reinterpret_cast<Vector<uint8_t>*>(to + i * kHalfCols) =
              experts::quantized<e4m3>(values[i], scale);
        }
        if (member == 0) *to_scale = scale.value;
      }
      to += kBoxSize * elements.row_stride;
      to_scale += kBoxSize * scales.row_stride;
    }
  }

  const Params& params_;
  const QuantizedActivations& activations_;
  ActivatedStorage& shared_;
};

}  // namespace groupmm::sm90::fp8
