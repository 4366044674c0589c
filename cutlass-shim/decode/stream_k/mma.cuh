// A warp's MMAs on one stage. FP8 is upcast to f16 in registers, which is exact, runs on every GPU,
// and accumulates in f32.
#pragma once

#include "../../sm80/mainloop.cuh"
#include "resident_a.cuh"
#include "tiles.cuh"
#include "upcast.cuh"

namespace groupmm::decode::stream_k {

template <class Config>
class WarpMma {
  using Input = typename Config::Input;
  using Sums = Accumulators<Config>;
  using Layout = Stage<Config>;
  static constexpr bool kHasScales = Layout::kHasScales;
  // One ldmatrix gives this much of 8 rows of A, or half as much of 16 columns of B.
  static constexpr int kReadBytes = 4 * kVectorBytes;

 public:
  __device__ WarpMma(const Params& params, const char* resident_a)
      : params_(params), resident_a_(resident_a) {
    if constexpr (!Config::kQuantizes) {
#pragma unroll
      for (int m = 0; m < Config::kMmasM; ++m) {
        read_rows_[m] = swizzled(min(m * kMmaRows + own_ % 8, params.tile_rows - 1), own_ / 8);
      }
    }
  }

  __device__ __forceinline__ void enter_m_tile(const typename Config::Scheduler& scheduler,
                                               const MTile& tile) {
    rows_ = tile.rows;
    if constexpr (Config::kQuantizes) {
      static_assert(Config::kMmasM == 1);
      const int row = scheduler.row_of_a(tile.first_row + min(own_ % kMmaRows, tile.rows - 1));
      const int offset = row * ResidentA::pitch(params_);
      read_rows_[0] = offset + own_ / 8 * kVectorBytes;
      for (int i = 0; i < 2; ++i) scaled_rows_[i] = of_lane(own_ % 4 * 2 + i, offset);
    }
  }

  // Each lane's own copies to the stage have arrived.
  __device__ __forceinline__ void multiply(char* stage, int k_block, Sums& acc) const {
    if (kHasScales && params_.scales.b_dtype != GMM_F32 && own_ < Config::kBlockN) {
      widen(reinterpret_cast<ColumnScales*>(stage + Layout::kScalesOfB)[own_]);
    }
    __syncwarp();
    add<Config::kMmasM>(
        Config::kQuantizes ? resident_a_ + k_block * ResidentA::kKBlockBytes : stage + Layout::kA,
        stage, acc);
    __syncwarp();
  }

 private:
  __device__ __forceinline__ void widen(ColumnScales& scales) const {
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      scales.values[i] =
          scale_in_word(params_.scales.b_dtype, scales.values[i], scales.addresses[i]);
    }
  }

  // Skips the MMAs that lie past the tile's rows.
  template <int kMmasM>
  __device__ __forceinline__ void add(const char* a, const char* stage, Sums& acc) const {
    if constexpr (kMmasM > 1) {
      if (rows_ <= (kMmasM - 1) * kMmaRows) return add<kMmasM - 1>(a, stage, acc);
    }
    if constexpr (kHasScales) {
      // Wide tiles have enough to overlap within a block, and no registers for two.
#pragma unroll(Config::kMmasN > 1 ? 1 : kScales)
      for (int i = 0; i < kScales; ++i) {
        Sums partial{};
        add_bytes<kMmasM, GMM_BLOCK>(a, stage, i, partial);
        add_scaled<kMmasM>(a, stage, i, partial, acc);
      }
    } else {
      add_bytes<kMmasM, kRowBytes>(a, stage, 0, acc);
    }
  }

  // Adds the products of each row's `part`th run of so many bytes.
  template <int kMmasM, int kBytes>
  __device__ __forceinline__ void add_bytes(const char* a, const char* stage, int part,
                                            Sums& acc) const {
    const uint32_t b = __cvta_generic_to_shared(stage) + swizzled(own_ % kMmaCols, own_ / kMmaCols);
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += kReadBytes) {
      sm80::Fragment rows[kMmasM];
#pragma unroll
      for (int m = 0; m < kMmasM; ++m) {
        const uint32_t first = __cvta_generic_to_shared(a) + read_rows_[m];
        read_fragment(Config::kQuantizes ? first + part * ResidentA::kBlockBytes + byte
                                         : moved(first + part * kBytes, 0, byte),
                      rows[m]);
      }
#pragma unroll
      for (int i = 0; i < 2 * Config::kMmasN; ++i) {
        const int half = i / Config::kMmasN, n = i % Config::kMmasN;
        sm80::Fragment cols;
        read_fragment(moved(b + part * kBytes, n * kMmaCols, byte + half * kReadBytes / 2), cols);
#pragma unroll
        for (int m = 0; m < kMmasM; ++m) mma(cols, rows[m] + 2 * half, acc.values[m][n]);
      }
    }
  }

  // Both operands permute K in the same way as they are upcast.
  __device__ __forceinline__ static void mma(const uint32_t* b, const uint32_t* a,
                                             float (&d)[2][2]) {
    using Wide = std::conditional_t<kHasScales, f16, Input>;
    const auto fma = [&](auto... fragments) {
      sm80::Mma<Wide>::fma(d[0][0], d[0][1], d[1][0], d[1][1], fragments..., d[0][0], d[0][1],
                           d[1][0], d[1][1]);
    };
    if constexpr (kHasScales) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 top = as_f16(b[2 * i]), bottom = as_f16(b[2 * i + 1]), rows = as_f16(a[i]);
        fma(top.x, bottom.x, top.y, bottom.y, rows.x, rows.y);
      }
    } else {
      fma(b[0], b[1], b[2], b[3], a[0], a[1]);
    }
  }

  template <int kMmasM>
  __device__ __forceinline__ void add_scaled(const char* a, const char* stage, int block,
                                             const Sums& partial, Sums& acc) const {
    const auto* const of_cols =
        reinterpret_cast<const ColumnScales*>(stage + Layout::kScalesOfB) + own_ / 4;
    const auto* const of_rows =
        reinterpret_cast<const float (*)[kScales]>(stage + Layout::kScalesOfA) + own_ % 4 * 2;
#pragma unroll
    for (int i = 0; i < kMmasM * Config::kMmasN * 4; ++i) {
      const int m = i / 4 / Config::kMmasN, n = i / 4 % Config::kMmasN, col = i / 2 % 2,
                row = i % 2;
      const float of_a = Config::kQuantizes ? ResidentA::scale(a + scaled_rows_[row], block)
                                            : of_rows[m * kMmaRows + row][block];
      const float of_b = of_cols[n * kMmaCols + col * 8].values[block];
      acc[i] = fmaf(of_a * partial.values[m][n][col][row], of_b, acc[i]);
    }
  }

  const Params& params_;
  const char* const resident_a_;
  const unsigned own_ = lane();
  int rows_;
  // The offsets of the rows of A that this lane names for ldmatrix, and of the resident ones that
  // it has accumulators of.
  int read_rows_[Config::kMmasM], scaled_rows_[2];
};

}  // namespace groupmm::decode::stream_k
