// The activation epilogue: a fourth warpgroup turns the staged tile into activations, or into their
// inputs' gradient, and stores them. It overlaps the next tile's mainloop, so unless K is small the
// tensor cores wait neither for an exponential nor for the saved rows.
#pragma once

#include "../staged_epilogue.cuh"
#include "experts/activation.cuh"

namespace groupmm::sm90::activated {

using experts::Hidden;
using experts::HiddenPlace;
using experts::kVectorCols;
using experts::Vector;

static_assert(kCtaN == GMM_BLOCK, "a CTA computes one partial of each row");

// The half tile that the consumers have staged, in the coordinates of the whole problem.
struct StagedRows {
  int row, rows, col;
};

// All rows are aligned to 16 bytes, and are whole vectors long.
template <class Input, Gather kGather>
class ActivationEpilogue {
 public:
  __device__ ActivationEpilogue(const Params& params, const gmm_activation& activation,
                                SharedStorage& shared)
      : params_(params), activation_(activation), shared_(shared) {}

  __device__ __forceinline__ void run() const {
    int phases = 0;  // a bit for each consumer
    for_each_half<kGather>(
        params_, shared_, [&](const Tile& tile, int first_row, int col, int consumers) {
          const StagedRows half{tile.start + tile.row + first_row,
                                min(tile.m - first_row, kHalfRows), tile.col + col};
          shared_.staging_full[0].wait(phases & 1);
          if (consumers > 1) shared_.staging_full[1].wait(phases >> 1);
          phases ^= (1 << consumers) - 1;
          experts::specialize(activation_.formula, [&](const gmm_formula& formula) {
            // A gradient that lacks its routing weight may not fit f16, so f16 is never used
            // backward.
            const bool is_backward = !std::is_same_v<Input, f16> && activation_.is_backward;
            is_backward ? differentiate(formula, half) : activate(formula, half);
          });
          // If every thread arrived, ptxas would spill. This shows racecheck the same order.
          cutlass::arch::NamedBarrier::sync(kWarpgroupSize, 0);
          if (lane() < consumers) shared_.staging_empty[lane()].arrive();
        });
  }

 private:
  __device__ static int thread() { return threadIdx.x % kWarpgroupSize; }

  __device__ const gmm_matrix& activations() const { return params_.output.d.first; }

  __device__ Vector<Input> staged(int row, int col) const {
    Box& box = shared_.staging[col / kBoxSize][row / kBoxSize];
    return box.at<Vector<Input>>(row % kBoxSize, col % kBoxSize * sizeof(Input));
  }

  __device__ static uint4* address(const gmm_matrix& matrix, int row, int col) {
    return reinterpret_cast<uint4*>(static_cast<Input*>(matrix.data) + row * matrix.row_stride +
                                    col);
  }

  // These rows are touched once, so they stream, and do not evict the tokens from L2.
  __device__ static void put(const gmm_matrix& to, int row, int col, const Vector<Input>& vector) {
    __stcs(address(to, row, col), reinterpret_cast<const uint4&>(vector));
  }

  __device__ static Vector<Input> get(const gmm_matrix& from, int row, int col) {
    const uint4 words = __ldcs(address(from, row, col));
    return reinterpret_cast<const Vector<Input>&>(words);
  }

  __device__ void put(const gmm_matrix& to, int row, const HiddenPlace& at,
                      const Hidden<Input>& hidden) const {
    put(to, row, at.cols[0], hidden.first);
    if (at.counts[1] > 0) put(to, row, at.cols[1], hidden.second);
  }

  __device__ __forceinline__ void activate(const gmm_formula& formula,
                                           const StagedRows& half) const {
    const int halvings = formula.gating != GMM_UNGATED,
              vectors_across = kCtaN / kVectorCols >> halvings;
    const int own_col = thread() % vectors_across * kVectorCols,
              col = (half.col >> halvings) + own_col;
    if (col >= activation_.width) return;
    const gmm_gating gating = formula.gating;
    const HiddenPlace here(gating, kBoxSize, own_col), there(gating, activation_.width, col);
#pragma unroll 1
    for (int i = thread() / vectors_across; i < half.rows; i += kWarpgroupSize / vectors_across) {
      Hidden<Input> hidden{staged(i, here.cols[0])};
      if (halvings) hidden.second = staged(i, here.cols[1]);
      if (activation_.hidden.data) put(activation_.hidden, half.row + i, there, hidden);
      const auto activated = experts::activate(formula, hidden);
      put(activations(), half.row + i, col, Vector<Input>::rounded(activated.values));
    }
  }

  __device__ __forceinline__ Hidden<Input> saved(int row, const HiddenPlace& at) const {
    Hidden<Input> hidden{get(activation_.hidden, row, at.cols[0])};
    if (at.counts[1] > 0) hidden.second = get(activation_.hidden, row, at.cols[1]);
    return hidden;
  }

  // Lanes past the last row or column repeat it and store nothing, since all join the reduction.
  __device__ __forceinline__ void differentiate(const gmm_formula& formula,
                                                const StagedRows& half) const {
    constexpr int kTeams = kWarpgroupSize / experts::kTeamLanes;
    const int own_col = thread() % experts::kTeamLanes * kVectorCols, col = half.col + own_col;
    const int team = thread() / experts::kTeamLanes, width = activation_.width;
    const int read_col = min(col, width - kVectorCols);
    const HiddenPlace there(formula.gating, width, read_col);
    const auto row_at = [&](int i) { return half.row + min(i, half.rows - 1); };
    // Registers hold only the next row, which hides L2's latency but not DRAM's.
#pragma unroll 1
    for (int i = team + kTeams; i < half.rows && own_col % (4 * kVectorCols) == 0; i += kTeams) {
      prefetch_to_l2(address(activation_.hidden, half.row + i, there.cols[0]));
      if (there.counts[1] > 0)
        prefetch_to_l2(address(activation_.hidden, half.row + i, there.cols[1]));
    }
    Hidden<Input> hidden = saved(row_at(team), there);
#pragma unroll 1
    for (int first = 0; first < half.rows; first += kTeams) {
      const int i = first + team;
      const float weight = __ldg(activation_.weight_of_row + row_at(i));
      const auto [gradient, weighted, partial] =
          experts::differentiate(formula, hidden, staged(i, read_col - half.col), weight);
      hidden = saved(row_at(i + kTeams), there);
      const float sum = experts::team_sum(col < width ? partial : 0);
      if (i >= half.rows || col >= width) continue;
      const int row = half.row + i;
      if (activations().data) put(activations(), row, col, weighted);
      put(activation_.hidden_gradient, row, there, gradient);
      if (own_col == 0)
        *experts::element_at<float>(activation_.partials, row, col / GMM_BLOCK) = sum;
    }
  }

  const Params& params_;
  const gmm_activation& activation_;
  SharedStorage& shared_;
};

}  // namespace groupmm::sm90::activated
