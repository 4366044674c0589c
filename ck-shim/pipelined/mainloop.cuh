// The main loop: two stages in LDS, and one barrier for each k-block.
//
// A k-block is multiplied in phases, each of one sub-tile and one MFMA's K. A phase first reads the
// next one's fragments. So the last phase of a k-block needs nothing more of its stage: the barrier
// comes before it, and its MFMAs run while that stage is refilled and the other is first read.
//
// The last k-block of K is taken first. Only it can be partial, so the loop itself masks nothing.
// The loop takes two k-blocks at a time, and an odd count ends with one of zeros.
#pragma once

#include "loader.cuh"

namespace groupmm::pipelined {

// Two stages, or the epilogue's rows.
constexpr int lds_bytes(bool is_cdna4, int tile_m) {
  return std::max(2 * (tile_m + kTileN) * line_bytes(is_cdna4), 64 << 10);
}

// Adds each product to the accumulators as it is.
struct Unscaled {
  __device__ void load(int /*first_k*/, bool /*exists*/) {}
  __device__ void advance() {}

  template <class Multiply>
  __device__ __forceinline__ void add(mfma::Sums& sums, int /*repeat*/, Multiply multiply) const {
    sums = multiply(sums);
  }
};

// `Scaling::load` is called for each k-block two ahead of its turn, and `advance` as each begins.
template <int kMostSubTiles, class Product, class Scaling>
class Mainloop {
  using A = typename Product::A;
  using B = typename Product::B;
  using Input =
      std::conditional_t<mfma::kIsHalved<typename A::Input>, mfma::NativeFp8, typename A::Input>;
  using Accumulators = typename Waves<kMostSubTiles>::Accumulators;
  static constexpr int kBlockK = A::Tile::kBlockK, kFragments = mfma::kFragments<Input>;
  // An operand's stages lie side by side, so that 16-bit immediate offsets reach both.
  static constexpr int kStartOfB = 2 * A::Tile::kBytes;

  struct Loaded {
    typename A::Loaded a;
    typename B::Loaded b;
  };

  struct Fragments {
    Fragment a[kRepeatsM][kFragments], b[kRepeatsN][kFragments];
  };

 public:
  __device__ __forceinline__ Mainloop(const Thread& thread, SharedBytes* lds, Product& product,
                                      Scaling& scaling)
      : thread_(thread),
        lds_(lds),
        product_(product),
        scaling_(scaling),
        a_(thread, 0, thread.first_row),
        b_(thread, kStartOfB, thread.first_col) {}

  // K is not 0. LDS must be free, and is free again afterwards.
  __device__ __forceinline__ void run(int rows, Accumulators& accumulators) {
    last_k_ = (product_.k - 1) / kBlockK * kBlockK;
    product_.seek(last_k_);
    const Loaded first = load(0, true, product_.k - last_k_);
    scaling_.load(last_k_, true);
    product_.seek(0);
    const Loaded second = load_next(1);
    scaling_.load(0, last_k_ > 0);
    store(0, first);
    store(1, second);
    if constexpr (!mfma::kIsCdna4) loaded_ = load_next(0);
    synchronize();
    read(0, 0, 0, fragments_);
    // Only one of these loops runs. As branches of one choice, they would copy the accumulators.
    unrolled<kMostSubTiles>([&](auto index) {
      const uint32_t end = rows <= (index + 1) * kSubTileM ? last_k_ + kLead + kBlockK : 0;
#pragma nounroll
      while (next_k_ < end) {
        multiply<index + 1>(0, accumulators);
        multiply<index + 1>(1, accumulators);
      }
    });
    // The last MFMA's result needs up to 12 wait states, and LLVM misses some paths out of a loop.
    asm volatile("s_nop 7\ns_nop 3");
    synchronize();
  }

 private:
  // How much of K the loads are ahead when the first k-block begins, beyond that k-block.
  static constexpr int kLead = (mfma::kIsCdna4 ? 1 : 2) * kBlockK;
  // Whether a k-block's last phase first reads the next one's fragments. gfx90a lacks the
  // registers.
#ifdef __gfx90a__
  static constexpr bool kReadsAhead = kMostSubTiles < 4;
#else
  static constexpr bool kReadsAhead = true;
#endif

  __device__ SharedBytes* of_a(int stage) const { return lds_ + stage * A::Tile::kBytes; }
  // It lacks `kStartOfB`, which would not fit an immediate offset.
  __device__ SharedBytes* of_b(int stage) const { return lds_ + stage * B::Tile::kBytes; }

  __device__ __forceinline__ static void synchronize() {
    __builtin_amdgcn_s_waitcnt(0);  // the compiler does not know of loads into LDS
    __syncthreads();
  }

  __device__ __forceinline__ Loaded load(int stage, bool exists, int k) {
    return {product_.a.load(thread_, of_a(stage), exists, k,
                            [&](int i) { return product_.further_in_a(i); }),
            product_.b.load(thread_, of_b(stage) + kStartOfB, exists, k,
                            [&](int i) { return product_.further_in_b(i); })};
  }

  __device__ __forceinline__ Loaded load_next(int stage) {
    const Loaded loaded = load(stage, next_k_ < last_k_, kBlockK);
    product_.seek(next_k_ += kBlockK);
    return loaded;
  }

  __device__ __forceinline__ void store(int stage, const Loaded& loaded) const {
    A::store(thread_, of_a(stage), loaded.a);
    B::store(thread_, of_b(stage) + kStartOfB, loaded.b);
  }

  __device__ __forceinline__ void refill(int stage) {
    const uint32_t scaled_k = next_k_ - kLead + kBlockK;
    scaling_.load(scaled_k, scaled_k < last_k_);
    store(stage, loaded_);
    loaded_ = load_next(stage);
  }

  // The sub-tiles of a k-step share the fragments of B.
  __device__ __forceinline__ void read(int stage, int step, int sub_tile, Fragments& to) const {
#pragma unroll
    for (int part = 0; part < kFragments; ++part) {
#pragma unroll
      for (int j = 0; j < kRepeatsN && sub_tile == 0; ++j) {
        to.b[j][part] = b_.read(of_b(stage), j * mfma::kSide, step + part);
      }
#pragma unroll
      for (int i = 0; i < kRepeatsM; ++i) {
        to.a[i][part] =
            a_.read(of_a(stage), Thread::rows_before(sub_tile * kRepeatsM + i), step + part);
      }
    }
  }

  // One k-block.
  template <int kSubTiles>
  __device__ __forceinline__ void multiply(int stage, Accumulators& accumulators) {
    constexpr int kPhases = kSteps / kFragments * kSubTiles;
    scaling_.advance();
    unrolled<kPhases>([&](auto phase) {
      constexpr int kNext = (phase + 1) % kPhases, kSubTile = phase % kSubTiles;
      const Fragments now = fragments_;
      if constexpr (kNext == 0) {
        synchronize();
        if constexpr (kReadsAhead) read(1 - stage, 0, 0, fragments_);
      } else {
        // One wait for all of this phase's fragments, in place of one before each first use.
        mfma::wait_for_lds();
        read(stage, kNext / kSubTiles * kFragments, kNext % kSubTiles, fragments_);
        __builtin_amdgcn_sched_barrier(0);
      }
#pragma unroll
      for (int i = 0; i < kRepeatsM; ++i) {
#pragma unroll
        for (int j = 0; j < kRepeatsN; ++j) {
          const int repeat = kSubTile * kRepeatsM + i;
          scaling_.add(accumulators[repeat][j], repeat,
                       [&](mfma::Sums sums) { return mfma::add<Input>(now.b[j], now.a[i], sums); });
        }
        if (kNext == 0 && i == 0) refill(stage);
      }
      __builtin_amdgcn_sched_barrier(0);
      if constexpr (kNext == 0 && !kReadsAhead) read(1 - stage, 0, 0, fragments_);
    });
  }

  const Thread& thread_;
  SharedBytes* lds_;
  Product& product_;
  Scaling& scaling_;
  FragmentReader<typename A::Tile> a_;
  FragmentReader<typename B::Tile> b_;
  uint32_t last_k_, next_k_ = 0;
  Loaded loaded_{};
  Fragments fragments_;
};

// Adds a product to the accumulators of a tile that has so many rows.
template <int kRepeats, class Product, class Scaling = Unscaled>
__device__ __forceinline__ void accumulate(const Thread& thread, SharedBytes* lds, Product product,
                                           int rows, mfma::Sums (&sums)[kRepeats][kRepeatsN],
                                           Scaling scaling = {}) {
  Mainloop<kRepeats / kRepeatsM, Product, Scaling>(thread, lds, product, scaling).run(rows, sums);
}

}  // namespace groupmm::pipelined
