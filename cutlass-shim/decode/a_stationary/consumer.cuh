// A consumer warp. It keeps its slice of an M-tile's A in registers, and multiplies tile after tile
// by it.
#pragma once

#include "share.cuh"
#include "small_m_mma.cuh"

namespace groupmm::decode::a_stationary {

// The compiler would work out what follows from the lane's index again for each tile.
using small_m::opaque;

template <class Config>
class Consumer {
  using Input = typename Config::Input;
  static constexpr int kSteps = Config::kSteps;

  // In the order in which B is dequantised.
  template <int kMmasM>
  using SliceOfA = uint32_t[kMmasM][kSteps][kStepPairs];

 public:
  __device__ __forceinline__ Consumer(const Arguments& arguments, uint32_t ring, int warp)
      : arguments_(arguments),
        params_(arguments.params),
        stage_(arguments, ring),
        zeros_(ring + arguments.ring_bytes),
        sums_(opaque(arguments.sums_offset + warp * Config::kSumsBytes + lane() * kVectorBytes)) {
    const int mma = arguments.slices.divmod(slice_, warp);
    k_ = opaque(own_k(lane()));
    col_ = params_.columns.of(8 * mma + unsigned(lane()) / 4, 0);
  }

  __device__ __forceinline__ void run(const OffsetScheduler& scheduler, const Share& share) {
    share.for_each_m_tile([&](const MTile& tile, int /*first*/, int count) {
      SliceOfA<Config::kMmasM> a;
      load(scheduler, tile, a);
      const bool is_short = sm80::uniform(tile.rows) <= kMmaRows;
      with_codes(params_.quantized, [&](auto codes) {
        if constexpr (codes != Codes::kFp8) {
          if (Config::kMmasM == 1 || is_short) return multiply<1>(codes, a, count);
          multiply<Config::kMmasM>(codes, a, count);
        }
      });
    });
  }

 private:
  __device__ unsigned own_k(unsigned own) const {
    return slice_ * Config::kSliceK + own % 4 * kLaneK;
  }

  __device__ bool is_past_k(int step) const { return int(k_) >= params_.k - step * kStepK; }

  // What lies past K or past the tile's rows is zero.
  __device__ __forceinline__ void load(const OffsetScheduler& scheduler, const MTile& tile,
                                       SliceOfA<Config::kMmasM>& a) const {
    uint4 vectors[Config::kMmasM][kSteps][kLaneVectors]{};
    int rows[Config::kMmasM];
#pragma unroll
    for (int m = 0; m < Config::kMmasM; ++m) {
      const int row = m * kMmaRows + lane() / 4;
      rows[m] = row < tile.rows ? scheduler.row_of_a(tile.first_row + row) : -1;
    }
#pragma unroll
    for (int i = 0; i < Config::kMmasM * kSteps; ++i) {
      const int m = i / kSteps, step = i % kSteps;
      const auto* const from = reinterpret_cast<const uint4*>(
          strided_at(params_.a + 2u * k_, params_.a_ld_bytes, rows[m]) + 2 * step * kStepK);
      if (rows[m] < 0 || is_past_k(step)) continue;
#pragma unroll
      for (int j = 0; j < kLaneVectors; ++j) vectors[m][step][j] = from[j];
    }
#pragma unroll
    for (int i = 0; i < Config::kMmasM * kSteps * kStepPairs; ++i) {
      const int m = i / kStepPairs / kSteps, step = i / kStepPairs % kSteps, pair = i % kStepPairs;
      a[m][step][pair] = pair_up(vectors[m][step][pair / 4], pair % 4);
    }
  }

  // Where this lane's columns have their lines, from the first at their places.
  __device__ __forceinline__ BlockOrigins offsets(int which, unsigned block) const {
    const bool are_apart = params_.columns.step == 1;
    const unsigned col = col_ + (are_apart ? 0 : which);
    const unsigned in_words = col + (are_apart ? which * params_.columns.second % 8 : 0);
    return {opaque(col * arguments_.sources[kScales].line_bytes + block),
            in_words / 8 * arguments_.sources[kZeroPoints].line_bytes, in_words % 8 * 4};
  }

  // Most E8M0 scales are small, so it first multiplies as if all were. If a tile then has a large
  // one, it begins again from that tile.
  template <int kMmasM, bool kHasLargeScales = false, Codes kKind>
  __device__ __forceinline__ void multiply(CodesTag<kKind> kind, const SliceOfA<Config::kMmasM>& a,
                                           int count) {
    constexpr bool kMayFail = kKind == Codes::kMxfp4 && !kHasLargeScales;
    const Source& codes = arguments_.sources[kCodes];
    const uint32_t own_codes = codes.places[0] + col_ * codes.line_bytes + k_ / 2;
    const unsigned block = first_scale<kKind>(k_);
    const BlockOrigins own[] = {offsets(0, block), offsets(1, block)};
#pragma unroll 1
    for (; count > 0; --count, stage_.advance()) {
      Header& header = stage_.header();
      header.full.wait(stage_.phase());
      const uint4 first_lines = reinterpret_cast<const uint4&>(header.first_lines);
      const auto dequantizer = [&](int step) {
        BlockOrigins origins[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const auto in = [&](SourceIndex table, uint32_t offset) {
            return is_past_k(step) ? zeros_ : (&first_lines.x)[2 * (table - 1) + i] + offset;
          };
          origins[i] = {in(kScales, own[i].scale), in(kZeroPoints, own[i].zero_point),
                        own[i].zero_point_shift};
        }
        // Scaling in f32 leaves no registers in which to keep each step's block.
        const unsigned k = kKind == Codes::kInt4InF32 ? own_k(thread_index()) : k_;
        return Dequantizer<Input, kKind, kHasLargeScales>(params_, origins, k);
      };
      uint32_t exponents = 0;
#pragma unroll
      for (int i = 0; kMayFail && i < 2 * kSteps; ++i)
        exponents |= dequantizer(i / 2).exponent(i % 2, i / 2);
      exponents = opaque(exponents);
      add<kMmasM>(dequantizer, own_codes, a);
      if (kMayFail && __any_sync(kAllLanes, exponents >= kLargeScale)) break;
      header.summed.arrive();
    }
    if constexpr (kMayFail) multiply<kMmasM, true>(kind, a, count);
  }

  // Past K it takes other bytes of the stage for codes, whose scales and A are zero.
  template <int kMmasM, class Dequantizers>
  __device__ __forceinline__ void add(Dequantizers dequantizer, uint32_t own_codes,
                                      const SliceOfA<Config::kMmasM>& a) const {
    float sums[kMmasM][2][2]{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto read = [&](int col, int /*vector*/) {
        const uint32_t first = stage_.address() + own_codes + col * arguments_.second_column;
        return in_shared<uint4>(first + step * kStepK / 2);
      };
      StepOfB b;
      dequantizer(step).dequantize(step, read, b);
#pragma unroll
      for (int i = 0; i < kStepPairs / 2 * kMmasM; ++i) {
        const int k_step = i / kMmasM, m = i % kMmasM;
        mma_step<Input>(b, k_step, a[m][step][2 * k_step], a[m][step][2 * k_step + 1], sums[m]);
      }
    }
#pragma unroll
    for (int m = 0; m < kMmasM; ++m) {
      in_shared<float4>(stage_.address() + sums_ + m * Config::kMmaSumsBytes) = {
          sums[m][0][0], sums[m][0][1], sums[m][1][0], sums[m][1][1]};
    }
  }

  const Arguments& arguments_;
  const Params& params_;
  RingPosition stage_;
  const uint32_t zeros_, sums_;  // the latter within a stage
  int slice_;
  unsigned k_, col_;  // this lane's first; the column counts within a place
};

}  // namespace groupmm::decode::a_stationary
