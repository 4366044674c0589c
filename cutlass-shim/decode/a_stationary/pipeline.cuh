// The A-stationary kernel's configuration, and its ring of stages.
//
// A tile is the columns of a few MMAs, for all of K. A stage has a header, then the tile's codes
// and tables as they lie in memory, and then each consumer warp's partial sums.
#pragma once

#include <cutlass/arch/barrier.h>

#include "../stream_k/dequantizer.cuh"
#include "../stream_k/offset_scheduler.cuh"

namespace groupmm::decode::a_stationary {

using namespace stream_k;

// The consumers come first, then the producer, and then the warps for the epilogue.
// src/select/support.rs knows how many consumers there can be.
constexpr int kWarps = 16, kUsualConsumers = 12, kMostConsumers = kWarps - 2;

// A consumer has `kSteps` of K, so its slice of A takes 64 registers.
template <class Input, int kSteps_>
struct Config : stream_k::Config<Input, OffsetScheduler, 4 / kSteps_ * kMmaRows, kMmaCols, kWarps,
                                 Operands::kSharedA> {
  static constexpr int kSteps = kSteps_, kSliceK = kSteps * kStepK;
  // One MMA's accumulators are a vector for each lane.
  static constexpr int kMmaSumsBytes = kWarpSize * kVectorBytes;
  static constexpr int kSumsBytes = Config::kMmasM * kMmaSumsBytes;
};

// One of B's arrays. Its lines lie end to end, and each has all of K for one column, or for eight.
struct Source {
  const char* data;
  int64_t group_bytes;
  uint32_t line_bytes;  // 0 if there is no such array
  int log_cols;
  // Where a stage has the lines of the pairs' first columns, and of the second ones. They are the
  // same place unless the gates and the ups lie apart.
  uint32_t places[2];
};

enum SourceIndex { kCodes, kScales, kZeroPoints, kSources };
constexpr int kPlaces = 2 * kSources;

// How long an M-tile takes, as a multiple of a tile whose rows fit one MMA.
struct Costs {
  float of_a;       // to load it
  float of_m_tile;  // with that
  float of_mma;     // what is added for each MMA that its rows take

  // For so many tiles, each with so many bytes of codes. The constants are fitted on an H100.
  static Costs of(int tiles, int codes_bytes) {
    constexpr float kMma = 0.22f, kBytesLikeA = 24 << 10;
    const float of_a = kBytesLikeA / codes_bytes;
    return {of_a, of_a + (1 - kMma) * tiles, kMma * tiles};
  }
};

struct Arguments {
  Params params;  // `warps` counts the consumers
  OffsetScheduler::Arguments scheduler;
  Source sources[kSources];
  cutlass::FastDivmod slices;  // of K
  int mmas;                    // of a tile, along N
  int epilogue_warps;
  Costs costs;
  uint32_t second_column;  // how far apart a stage has the codes of a pair's columns
  uint32_t sums_offset, stage_bytes, ring_bytes;
  // After the ring lie zeros, which stand for the scales past K, and then the scheduler's table.
  uint32_t scheduler_offset;
};

struct alignas(kLineBytes) Header {
  // It waits for the copies, and for the epilogue to have read the sums of the stage's last tile.
  cutlass::arch::ClusterTransactionBarrier full;
  cutlass::arch::ClusterBarrier summed;
  // The address of the first line at each of a table's places. The copies are of whole vectors, so
  // it varies with the line's alignment.
  alignas(kVectorBytes) uint32_t first_lines[kSources - 1][2];

  // The CTA then needs a barrier. Each lane arrives for itself, which racecheck can follow.
  __device__ void init(int consumers, int mmas) {
    const uint32_t readers = mmas * kWarpSize;
    full.init(kPlaces + readers);
    summed.init(consumers * kWarpSize);
    // The first tile has no sums before it.
    asm volatile(
        "mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(cute::cast_smem_ptr_to_uint(&full)),
        "r"(readers)
        : "memory");
    cutlass::arch::fence_barrier_init();
  }
};

// A position in the ring.
class RingPosition {
 public:
  __device__ RingPosition(const Arguments& arguments, uint32_t ring)
      : arguments_(arguments), ring_(ring), address_(ring) {}

  __device__ uint32_t address() const { return address_; }
  __device__ Header& header() const { return in_shared<Header>(address_); }
  __device__ int phase() const { return phase_; }

  __device__ void advance() {
    if ((address_ += arguments_.stage_bytes) == ring_ + arguments_.ring_bytes) {
      address_ = ring_;
      phase_ ^= 1;
    }
  }

 private:
  const Arguments& arguments_;
  const uint32_t ring_;
  uint32_t address_;
  int phase_ = 0;
};

}  // namespace groupmm::decode::a_stationary
