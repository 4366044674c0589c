// A warp's cp.async copies, which run ahead of its MMAs from one tile into the next.
#pragma once

#include "small_m_mma.cuh"
#include "stage.cuh"
#include "tiles.cuh"

namespace groupmm::decode::stream_k {

template <class Config>
class Producer {
  using Input = typename Config::Input;
  using Scheduler = typename Config::Scheduler;
  static constexpr int kRowsAtOnce = kWarpSize / kRowVectors;

 public:
  __device__ __forceinline__ Producer(const Params& params, const Scheduler& scheduler,
                                      const Tiles& tiles, const Cursor& start, int k_blocks)
      : params_(params), scheduler_(scheduler), tiles_(tiles), at_(start), left_(k_blocks) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy_));
  }

  // Commits one group of copies, which is empty once the warp's share has ended.
  __device__ __forceinline__ void load(char* stage) {
    if (left_ > 0) {
      if (begins_tile_) enter_tile();
      const int k = (at_.k_block * kRowVectors + vector_) * (kVectorBytes / sizeof(Input));
      const uint32_t mine = __cvta_generic_to_shared(stage) + swizzled(first_row_, vector_);
      load_b(mine, k);
      if constexpr (!Config::kQuantizes) load_a(mine + Stage<Config>::kA, k);
      if constexpr (kIsFp8<Input>) load_scales(stage);
      --left_;
      begins_tile_ = ++at_.k_block == params_.k_blocks;
      if (begins_tile_) {
        at_.k_block = 0;
        ++at_.tile;
      }
    }
    cutlass::arch::cp_async_fence();
  }

 private:
  // The pair of columns in a row of the stage. An MMA has 8 first columns, and then 8 second ones.
  __device__ int pair_in(unsigned row) const {
    return at_.first_pair + row / kMmaCols * 8 + row % 8;
  }

  __device__ __forceinline__ void enter_tile() {
    if (at_.template find<Config>(params_, scheduler_, tiles_)) enter_m_tile(at_.m_tile);
    first_col_ = params_.columns.of(pair_in(first_row_), 0);
    pairs_left_ = at_.end_pair - pair_in(first_row_);
    if constexpr (kIsFp8<Input>) {
      const int own =
          params_.columns.of(min(pair_in(lane()), at_.end_pair - 1), unsigned(lane()) / 8 % 2);
      scales_of_b_ = params_.scales.b_address(at_.m_tile.group, 0, params_.scale_block_of(own));
    }
  }

  __device__ __forceinline__ void enter_m_tile(const MTile& tile) {
    const Matrix<const Input> b = params_.b.of<const Input>({tile.group});
    b_ = reinterpret_cast<const char*>(b.data);
    b_ld_bytes_ = b.col_stride * sizeof(Input);
    if constexpr (!Config::kQuantizes) {
      const int own = lane() < tile.rows ? scheduler_.row_of_a(tile.first_row + lane()) : -1;
#pragma unroll
      for (int i = 0; i < Config::kBlockM / kRowsAtOnce; ++i) {
        rows_[i] = of_lane(i * kRowsAtOnce + first_row_, own);
      }
      const gmm_matrix& scales = params_.scales.a;
      scales_of_a_ = static_cast<const float*>(scales.data) + own * scales.row_stride;
    }
  }

  // What lies past K or past the last pair is zero-filled.
  __device__ __forceinline__ void load_b(uint32_t to, int k) const {
    const char* const origin =
        small_m::opaque(strided_at(b_ + unsigned(k * sizeof(Input)), b_ld_bytes_, first_col_));
    to &= INT32_MAX;  // It changes no address: see `ThreadMap::to` in ../copies.cuh.
    const int pairs = k < params_.k ? pairs_left_ : 0;
#pragma unroll
    for (int row = 0; row < Config::kBlockN; row += kRowsAtOnce) {
      const int pair = row / kMmaCols * 8 + row % 8;
      asm volatile(
          "{ .reg .pred is_past; setp.ge.s32 is_past, %2, %3;\n"
          "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, is_past, %4; }" ::
              "r"(moved(to, row, 0)),
          "l"(strided_at(origin, b_ld_bytes_, params_.columns.of(pair, row / 8 % 2))), "r"(pair),
          "r"(pairs), "l"(policy_)
          : "memory");
    }
  }

  // Rows past the tile's keep what they held, which reaches no accumulator that is stored.
  __device__ __forceinline__ void load_a(uint32_t to, int k) const {
    const char* const origin = small_m::opaque(params_.a + unsigned(k * sizeof(Input)));
#pragma unroll
    for (int i = 0; i < Config::kBlockM / kRowsAtOnce; ++i) {
      if (i > 0 && i * kRowsAtOnce % kMmaRows == 0 && i * kRowsAtOnce >= at_.m_tile.rows) break;
      copy_row_of_a(moved(to, i * kRowsAtOnce, 0), strided_at(origin, params_.a_ld_bytes, rows_[i]),
                    rows_[i], k, params_.k);
    }
  }

  // Lane `i` copies those of row `i` of the stage's B, and of its A.
  __device__ __forceinline__ void load_scales(char* stage) const {
    char* const of_b = stage + Stage<Config>::kScalesOfB + lane() * sizeof(ColumnScales);
    char* const of_a = stage + Stage<Config>::kScalesOfA + lane() * kScales * sizeof(float);
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      const int block = at_.k_block * kScales + i;
      const bool is_there = block * GMM_BLOCK < params_.k;
      if (lane() < Config::kBlockN) {
        const char* const from = scales_of_b_ + block * params_.scales.b_row_bytes;
        copy<sizeof(float)>(of_b + i * sizeof(float), word_of(from), is_there);
        reinterpret_cast<ColumnScales*>(of_b)->addresses[i] = uintptr_t(from);
      }
      if (!Config::kQuantizes && lane() < at_.m_tile.rows) {
        copy<sizeof(float)>(of_a + i * sizeof(float),
                            scales_of_a_ + block * params_.scales.a.col_stride, is_there);
      }
    }
  }

  const Params& params_;
  const Scheduler& scheduler_;
  const Tiles& tiles_;
  const unsigned vector_ = unsigned(lane()) % kRowVectors,
                 first_row_ = unsigned(lane()) / kRowVectors;
  Cursor at_;
  int left_;
  bool begins_tile_ = true;
  uint64_t policy_;  // Weights are read once, and should evict nothing else from L2.
  const char* b_;
  uint32_t b_ld_bytes_;
  int first_col_, pairs_left_, rows_[Config::kBlockM / kRowsAtOnce];
  const char* scales_of_b_;
  const float* scales_of_a_;
};

}  // namespace groupmm::decode::stream_k
