// A line is a run of elements along the destination's shortest stride. Lines are written in aligned
// 16-byte vectors and read in aligned ones too, wherever either side begins. Only their ends go
// element by element, so no byte outside a line is touched.
#include "copy.cuh"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "launch.cuh"
#include "tile.cuh"
#include "words.cuh"

namespace groupmm {
namespace {

constexpr int kThreads = 256;
// Far more CTAs than are resident, so that the hardware evens them out.
constexpr unsigned kCtasPerSm = 64, kMostCtas = 8192;
// A thread has so many vectors of a line in flight, and a line is shared by up to so many threads.
constexpr int kVectorsInFlight = 4, kMostLanes = 32;
// A tile that is transposed has lines of so many vectors on both sides.
constexpr int kTileVectors = 8;
// Lines that are shorter would leave a tile nearly empty, and the cache gathers them as well.
constexpr int kShortestTransposed = 8;
// Longer lines are not made by merging, so that an index within one has 32 bits.
constexpr int64_t kLongestLine = int64_t(1) << 30;

struct Axis {
  int64_t length, to_stride, from_stride;
};

struct Params {
  void* to;
  const void* from;
  // Along the destination's lines, and along the source's if those differ.
  Axis line, across;
  // A task is a part of a line, or a tile. These count the tasks along those two axes.
  int64_t line_tasks, across_tasks, tasks;
  int lane_bits, rank;
  Axis outer[GMM_MAX_RANK];
};

template <class Word>
constexpr int kPerVector = kVectorBytes / sizeof(Word);

// A task's place along the two axes, and where its matrix begins on each side.
template <class Word>
struct Task {
  int along, across;
  Word* to;
  const Word* from;

  __device__ __forceinline__ Task(const Params& params, uint64_t index)
      : to(static_cast<Word*>(params.to)), from(static_cast<const Word*>(params.from)) {
    const auto next = [&](uint64_t length) {
      const uint64_t at = index % length;
      index /= length;
      return at;
    };
    along = next(params.line_tasks);
    across = next(params.across_tasks);
    for (int axis = 0; axis < params.rank; ++axis) {
      const int64_t at = next(params.outer[axis].length);
      to += at * params.outer[axis].to_stride;
      from += at * params.outer[axis].from_stride;
    }
  }
};

// Reads the elements of a line from `first` on, which may lie partly outside it. The loads are
// issued here, and waited for only in `get`.
template <class Word>
class Read {
 public:
  __device__ __forceinline__ void start(const Word* line, int64_t stride, int length, int first) {
    const Word* const begin = line + first * stride;
    shift_ = uintptr_t(begin) % kVectorBytes;
    const int low = first - int(shift_ / sizeof(Word));
    const int end = low + (shift_ ? 2 : 1) * kPerVector<Word>;
    low_ = high_ = {};
    if (stride == 1 && low >= 0 && end <= length) {
      const auto* const vectors = reinterpret_cast<const Vec128<Word>*>(line + low);
      low_ = vectors[0];
      if (shift_) high_ = vectors[1];
      return;
    }
    shift_ = 0;
    if (first >= length) return;
#pragma unroll
    for (int i = 0; i < kPerVector<Word>; ++i) {
      low_.set(i, unsigned(first + i) < unsigned(length) ? begin[i * stride] : 0);
    }
  }

  // Registers cannot be indexed, so the words move by two places and then by one.
  __device__ __forceinline__ Vec128<Word> get() const {
    uint32_t words[8], by_two[6], by_one[5];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = low_.words[i], words[4 + i] = high_.words[i];
#pragma unroll
    for (int i = 0; i < 6; ++i) by_two[i] = either(shift_ & 8, words[i + 2], words[i]);
#pragma unroll
    for (int i = 0; i < 5; ++i) by_one[i] = either(shift_ & 4, by_two[i + 1], by_two[i]);
    Vec128<Word> vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      vector.words[i] = (uint64_t(by_one[i + 1]) << 32 | by_one[i]) >> shift_ % 4 * 8;
    }
    return vector;
  }

 private:
  // By value, or the compiler chooses between addresses and keeps the words in memory.
  __device__ __forceinline__ static uint32_t either(bool is_first, uint32_t first, uint32_t other) {
    return is_first ? first : other;
  }

  Vec128<Word> low_, high_;
  unsigned shift_;
};

// How many elements lie between the last vector boundary and a line's start.
template <class Word>
__device__ __forceinline__ int lead_of(const Word* line, int64_t stride) {
  return stride == 1 ? uintptr_t(line) % kVectorBytes / sizeof(Word) : 0;
}

// Writes what lies within the line. A vector begins at `first`, if the line is contiguous.
template <class Word>
__device__ __forceinline__ void write(Word* line, int64_t stride, int length, int first,
                                      const Vec128<Word>& vector) {
  Word* const begin = line + first * stride;
  if (stride == 1 && first >= 0 && first + kPerVector<Word> <= length) {
    *reinterpret_cast<Vec128<Word>*>(begin) = vector;
  } else if (first < length) {
#pragma unroll
    for (int i = 0; i < kPerVector<Word>; ++i) {
      if (unsigned(first + i) < unsigned(length)) begin[i * stride] = vector.get(i);
    }
  }
}

// Neighbouring threads share a part of a line.
template <class Word>
__global__ void __launch_bounds__(kThreads) copy_kernel(GROUPMM_GRID_CONSTANT Params params) {
  pdl_wait();
  pdl_launch_dependents();
  const Axis& line = params.line;
  const int lanes = 1 << params.lane_bits, lane = threadIdx.x & (lanes - 1), length = line.length;
  const int step = lanes * kPerVector<Word>;
  for (int64_t index = (blockIdx.x * kThreads + threadIdx.x) >> params.lane_bits;
       index < params.tasks; index += gridDim.x * kThreads >> params.lane_bits) {
    const Task<Word> task(params, index);
    Word* const to = task.to + task.across * params.across.to_stride;
    const Word* const from = task.from + task.across * params.across.from_stride;
    const int first = task.along * kVectorsInFlight * step + lane * kPerVector<Word> -
                      lead_of(to, line.to_stride);
    Read<Word> reads[kVectorsInFlight];
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      reads[i].start(from, line.from_stride, params.from ? length : 0, first + i * step);
    }
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      write(to, line.to_stride, length, first + i * step, reads[i].get());
    }
  }
}

// A CTA reads a square tile by the source's lines, and writes it by the destination's.
template <class Word>
__global__ void __launch_bounds__(kThreads) transpose_kernel(GROUPMM_GRID_CONSTANT Params params) {
  constexpr int kPer = kPerVector<Word>, kSide = kTileVectors * kPer;
  constexpr int kLinesAtOnce = kThreads / kTileVectors, kTurns = kSide / kLinesAtOnce;
  // Each `kPer` rows lie one vector further on, so that a column's vectors are in different banks.
  __shared__ Vec128<Word> tile[(kSide + 1) * kTileVectors];
  const auto start_of = [](int row) { return row * kTileVectors + row / kPer; };
  pdl_wait();
  pdl_launch_dependents();
  const Axis &line = params.line, &across = params.across;
  const int lane = threadIdx.x % kTileVectors, own = threadIdx.x / kTileVectors;
  for (int64_t index = blockIdx.x; index < params.tasks; index += gridDim.x) {
    const Task<Word> task(params, index);
    const int first_row = task.along * kSide, first_col = task.across * kSide;
    const int rows = min(kSide, int(line.length) - first_row);
    Read<Word> reads[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = own + turn * kLinesAtOnce;
      reads[turn].start(task.from + (first_row + row) * line.from_stride, 1,
                        row < rows ? across.length : 0, first_col + lane * kPer);
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      tile[start_of(own + turn * kLinesAtOnce) + lane] = reads[turn].get();
    }
    __syncthreads();
#pragma unroll 1
    for (int col = own; col < min(kSide, int(across.length) - first_col); col += kLinesAtOnce) {
      Word* const to = task.to + (first_col + col) * across.to_stride + first_row;
      const int first = lane * kPer - lead_of(to, 1);
      // The first lane's vector may begin before the tile. It then holds the tile's last rows
      // there.
      Vec128<Word> vector{};
#pragma unroll
      for (int i = 0; i < kPer; ++i) {
        const int row = (first + i) & (kSide - 1);
        vector.set(i, reinterpret_cast<const Word*>(tile + start_of(row))[col]);
      }
      write(to, 1, rows, first, vector);
      if (first < 0) write(to, 1, rows, first + kSide, vector);
    }
    __syncthreads();
  }
}

using CopyKernel = void (*)(Params);

template <class Word>
CopyKernel kernel_for(bool transposes) {
  return transposes ? transpose_kernel<Word> : copy_kernel<Word>;
}

CopyKernel kernel_for(unsigned word_bytes, bool transposes) {
  if (word_bytes == 1) return kernel_for<uint8_t>(transposes);
  if (word_bytes == 2) return kernel_for<uint16_t>(transposes);
  if (word_bytes == 4) return kernel_for<uint32_t>(transposes);
  throw std::invalid_argument("no kernel copies elements of this size");
}

// From the destination's shortest stride on, with neighbours merged. There are at least two.
std::vector<Axis> axes_of(const gmm_strided_copy& copy, int64_t words_per_element) {
  std::vector<Axis> given{{words_per_element, 1, 1}}, axes;
  for (unsigned i = 0; i < copy.rank; ++i) {
    given.push_back({copy.shape[i], copy.to_strides[i] * words_per_element,
                     copy.from_strides[i] * words_per_element});
  }
  std::sort(given.begin(), given.end(), [](auto a, auto b) { return a.to_stride < b.to_stride; });
  for (const Axis& axis : given) {
    if (axis.length == 1) continue;
    Axis* const last = axes.empty() ? nullptr : &axes.back();
    if (last && axis.to_stride == last->length * last->to_stride &&
        axis.from_stride == last->length * last->from_stride &&
        axis.length * last->length <= kLongestLine) {
      last->length *= axis.length;
    } else {
      axes.push_back(axis);
    }
  }
  axes.resize(std::max<size_t>(axes.size(), 2), {1, 0, 0});
  return axes;
}

// `on` is a stream or a job.
template <class On>
void enqueue_copy(const gmm_strided_copy& copy, const On& on, unsigned most_ctas) {
  const unsigned word_bytes = std::min<unsigned>(copy.element_bytes, sizeof(uint32_t));
  const int64_t per_vector = kVectorBytes / word_bytes;
  std::vector<Axis> axes = axes_of(copy, copy.element_bytes / word_bytes);
  const auto across = std::find_if(axes.begin() + 1, axes.end(), [](const Axis& axis) {
    return axis.from_stride == 1 && axis.length >= kShortestTransposed;
  });
  const bool transposes = across != axes.end() && axes[0].to_stride == 1 &&
                          axes[0].from_stride != 1 && axes[0].length >= kShortestTransposed;
  if (transposes) std::iter_swap(axes.begin() + 1, across);

  Params params{copy.to, copy.from, axes[0], axes[1]};
  params.rank = std::copy(axes.begin() + 2, axes.end(), params.outer) - params.outer;
  int64_t tasks_per_cta = 1;
  if (transposes) {
    params.line_tasks = ceil_div(axes[0].length, kTileVectors * per_vector);
    params.across_tasks = ceil_div(axes[1].length, kTileVectors * per_vector);
  } else {
    // A line that begins within a vector may reach into one more.
    uintptr_t bits = uintptr_t(copy.to);
    for (size_t i = 1; i < axes.size(); ++i) bits |= axes[i].to_stride * word_bytes;
    const int64_t vectors = ceil_div(axes[0].length, per_vector) + (bits % kVectorBytes > 0);
    const int64_t threads = ceil_div<int64_t>(vectors, kVectorsInFlight);
    while (1 << params.lane_bits < std::min<int64_t>(threads, kMostLanes)) ++params.lane_bits;
    params.line_tasks = ceil_div(threads, int64_t(1) << params.lane_bits);
    params.across_tasks = axes[1].length;
    tasks_per_cta = kThreads >> params.lane_bits;
  }
  params.tasks = params.line_tasks * params.across_tasks;
  for (int i = 0; i < params.rank; ++i) params.tasks *= params.outer[i].length;
  const unsigned ctas = std::min<int64_t>(ceil_div(params.tasks, tasks_per_cta), most_ctas);
  if (ctas > 0) enqueue(on, kernel_for(word_bytes, transposes), {ctas, kThreads}, params);
}

}  // namespace

void copy_strided(const gmm_strided_copy& copy, Stream stream) {
  enqueue_copy(copy, stream, kMostCtas);
}

void copy_strided(const gmm_strided_copy& copy, const Job& job) {
  enqueue_copy(copy, job, job.resident_ctas(kCtasPerSm));
}

void preload_copy() {
  for (const unsigned bytes : {1, 2, 4}) {
    for (const bool transposes : {false, true}) preload(kernel_for(bytes, transposes));
  }
}

}  // namespace groupmm
