// A warpgroup that turns rounded sums into activations, or into their inputs' gradient, and stores
// them. It works while the consumers multiply the next tile, so unless the depth is short the
// tensor cores wait neither for an exponential nor for the saved rows.
#pragma once

#include "../handover.cuh"
#include "experts/activation.cuh"

namespace groupmm::sm90::activated {

using experts::Hidden;
using experts::HiddenPlace;
using experts::kVectorCols;
using experts::Vector;

static_assert(kBlockCols == GMM_BLOCK, "a block sums one of a row's dots");

// What the consumers have handed over: rows of the whole problem, from a column on.
struct HandedRows {
  int row, rows, col;
};

// All rows are aligned, and as wide as whole runs.
template <class Input>
class Activator {
 public:
  __device__ Activator(const Params& params, const gmm_activating& activating, Shared& shared)
      : params_(params), activating_(activating), shared_(shared) {}

  __device__ __forceinline__ void run() const {
    int phases = 0;  // a bit for each consumer
    for_each_half(params_, shared_, [&](const Tile& tile, int first_row, int consumers) {
      const HandedRows half{tile.start + tile.row + first_row, min(tile.m - first_row, kHalfRows),
                            tile.col + block_col()};
      shared_.handed_over[0].wait(phases & 1);
      if (consumers > 1) shared_.handed_over[1].wait(phases >> 1);
      phases ^= (1 << consumers) - 1;
      experts::specialize(activating_.activation, [&](const gmm_activation& activation) {
        // f16 cannot hold a gradient that lacks its weight, so a layer never hands one over in it.
        const bool is_backward = !std::is_same_v<Input, f16> && activating_.is_backward;
        is_backward ? differentiate(activation, half) : activate(activation, half);
      });
      // If every thread arrived, ptxas would spill. This shows racecheck the same order.
      cutlass::arch::NamedBarrier::sync(kWarpgroupSize, 0);
      if (lane() < consumers) shared_.handed_back[lane()].arrive();
    });
  }

 private:
  __device__ static int thread() { return threadIdx.x % kWarpgroupSize; }

  __device__ const gmm_matrix& activations() const { return params_.output.d.first; }

  __device__ Vector<Input> handed(int row, int col) const {
    Box& box = shared_.outgoing[col / kBoxSize][row / kBoxSize];
    return box.at<Vector<Input>>(row % kBoxSize, col % kBoxSize * sizeof(Input));
  }

  __device__ static uint4* place(const gmm_matrix& matrix, int row, int col) {
    return reinterpret_cast<uint4*>(static_cast<Input*>(matrix.data) + row * matrix.row_stride +
                                    col);
  }

  // Each of these rows passes once, and must not push the tokens out of the cache.
  __device__ static void put(const gmm_matrix& to, int row, int col, const Vector<Input>& run) {
    __stcs(place(to, row, col), reinterpret_cast<const uint4&>(run));
  }

  __device__ static Vector<Input> get(const gmm_matrix& from, int row, int col) {
    const uint4 words = __ldcs(place(from, row, col));
    return reinterpret_cast<const Vector<Input>&>(words);
  }

  __device__ void put(const gmm_matrix& to, int row, const HiddenPlace& at,
                      const Hidden<Input>& hidden) const {
    put(to, row, at.cols[0], hidden.first);
    if (at.counts[1] > 0) put(to, row, at.cols[1], hidden.second);
  }

  __device__ __forceinline__ void activate(const gmm_activation& activation,
                                           const HandedRows& half) const {
    const int halvings = activation.gating != GMM_UNGATED,
              runs_across = kBlockCols / kVectorCols >> halvings;
    const int own_col = thread() % runs_across * kVectorCols,
              col = (half.col >> halvings) + own_col;
    if (col >= activating_.width) return;
    const gmm_gating gating = activation.gating;
    const HiddenPlace here(gating, kBoxSize, own_col), there(gating, activating_.width, col);
#pragma unroll 1
    for (int i = thread() / runs_across; i < half.m; i += kWarpgroupSize / runs_across) {
      Hidden<Input> hidden{handed(i, here.cols[0])};
      if (halvings) hidden.second = handed(i, here.cols[1]);
      if (activating_.hidden.data) put(activating_.hidden, half.row + i, there, hidden);
      const auto activated = experts::activate(activation, hidden);
      put(activations(), half.row + i, col, Vector<Input>::rounded(activated.values));
    }
  }

  __device__ __forceinline__ Hidden<Input> saved(int row, const HiddenPlace& at) const {
    Hidden<Input> hidden{get(activating_.hidden, row, at.cols[0])};
    if (at.counts[1] > 0) hidden.second = get(activating_.hidden, row, at.cols[1]);
    return hidden;
  }

  // Lanes past the last row or column repeat it and store nothing, since all take part in the sums.
  __device__ __forceinline__ void differentiate(const gmm_activation& activation,
                                                const HandedRows& half) const {
    constexpr int kTeams = kWarpgroupSize / experts::kTeamLanes;
    const int own_col = thread() % experts::kTeamLanes * kVectorCols, col = half.col + own_col;
    const int team = thread() / experts::kTeamLanes, width = activating_.width;
    const int read_col = min(col, width - kVectorCols);
    const HiddenPlace there(activation.gating, width, read_col);
    const auto row_at = [&](int i) { return half.row + min(i, half.m - 1); };
    // Registers hold only the next row, which hides no more than the cache's latency.
#pragma unroll 1
    for (int i = team + kTeams; i < half.m && own_col % (4 * kVectorCols) == 0; i += kTeams) {
      prefetch_to_l2(place(activating_.hidden, half.row + i, there.cols[0]));
      if (there.counts[1] > 0)
        prefetch_to_l2(place(activating_.hidden, half.row + i, there.cols[1]));
    }
    Hidden<Input> hidden = saved(row_at(team), there);
#pragma unroll 1
    for (int first = 0; first < half.m; first += kTeams) {
      const int i = first + team;
      const float weight = __ldg(activating_.weight_of_row + row_at(i));
      const auto [gradient, weighted, dot] =
          experts::differentiate(activation, hidden, handed(i, read_col - half.col), weight);
      hidden = saved(row_at(i + kTeams), there);
      const float sum = experts::team_sum(col < width ? dot : 0);
      if (i >= half.m || col >= width) continue;
      const int row = half.row + i;
      put(activations(), row, col, weighted);
      put(activating_.hidden_gradient, row, there, gradient);
      if (own_col == 0) *experts::element_at<float>(activating_.dots, row, col / GMM_BLOCK) = sum;
    }
  }

  const Params& params_;
  const gmm_activating& activating_;
  Shared& shared_;
};

}  // namespace groupmm::sm90::activated
