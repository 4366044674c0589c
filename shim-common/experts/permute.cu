// Moves tokens to their slots' rows and back. No sum's order depends on the grid.
#include "auxiliary.cuh"

namespace groupmm::experts {
namespace {

constexpr int kSlotsAtOnce = 4;

// Where the last expert's rows end.
__device__ inline int last_end(const gmm_permutation& order) {
  const int64_t end = order.experts > 0 ? read_integer(order.ends, order.experts - 1, 0) : 0;
  return end < 0 ? 0 : end > slots_of(order) ? slots_of(order) : end;
}

// The rows before this one count. As an unsigned number, a negative row lies past it.
__device__ inline unsigned live_rows(const gmm_permutation& order) {
  return order.has_tail ? last_end(order) : slots_of(order);
}

// The slots that one row of the matrix of tokens stands for.
struct Places {
  int token, first, end;
};

// The rows of the first few of those, which are loaded together. Negative ones do not exist.
struct RowsOfSlots {
  int rows[kSlotsAtOnce];

  __device__ RowsOfSlots(const gmm_permutation& order, const Places& places) {
    const int* row = element_at<const int>(order.row_of_slot, places.token, places.first);
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i, row += order.row_of_slot.col_stride) {
      rows[i] = places.first + i < places.end ? *row : -1;
    }
  }
};

__host__ __device__ inline int token_rows(const gmm_permutation& order) {
  return order.is_per_slot ? slots_of(order) : order.tokens;
}

// Calls `visit` for each lane's vector of the matrix of tokens.
template <class Visit>
__device__ __forceinline__ void for_each_token(const gmm_permute& work, Visit visit) {
  const gmm_permutation& order = work.permutation;
  const int count = order.token_of_row ? last_end(order) : token_rows(order);
  for_each_block(count, blocks_across(work.cols), work.cols, [&](Place at) {
    if (at.count == 0) return;
    if (order.token_of_row) at.row = order.token_of_row[at.row];
    Places places{at.row, 0, order.top_k};
    if (order.is_per_slot) {
      const int place = at.row % order.top_k;
      places = {at.row / order.top_k, place, place + 1};
    }
    visit(at, places);
  });
}

// Whether each lane has a whole, aligned vector of the rows, as it has in most layers. Its loads
// then need no branch, and are in flight together.
bool has_whole_vectors(const gmm_permute& work) {
  const gmm_matrix& rows = work.rows.matrix;
  return rows.col_stride == 1 && (work.cols | rows.row_stride) % kVectorCols == 0 &&
         uintptr_t(rows.data) % kVectorBytes == 0;
}

template <class Row>
__device__ Vector<Row>& whole_vector(const gmm_matrix& rows, int row, int col) {
  return *reinterpret_cast<Vector<Row>*>(element_at<Row>(rows, row, 0) + col);
}

// `to` has the tokens' type, or is f32.
template <class T>
__device__ __forceinline__ void store_as(const gmm_typed& to, int row, const Place& at,
                                         const Floats& values) {
  if (to.dtype == GMM_F32) {
    store(to.matrix, row, at.col, at.count, Vector<f32>::rounded(values));
  } else {
    store(to.matrix, row, at.col, at.count, Vector<T>::rounded(values));
  }
}

// The usual gather: of whole vectors, with no weights. It goes by tokens, so that each
// is read once however many rows it has.
template <class T>
__global__ void __launch_bounds__(kThreads)
    copy_rows_kernel(GROUPMM_GRID_CONSTANT gmm_permute work) {
  pdl_sync();
  const unsigned live = live_rows(work.permutation), end = slots_of(work.permutation);
  for_each_token(work, [&](const Place& at, Places places) {
    const Vector<T> token = load<T>(work.tokens.matrix, at.row, at.col, at.count);
#pragma unroll 1
    for (; places.first < places.end; places.first += kSlotsAtOnce) {
      const RowsOfSlots slots(work.permutation, places);
#pragma unroll
      for (const unsigned row : slots.rows) {
        if (row < end)
          whole_vector<T>(work.rows.matrix, row, at.col) = row < live ? token : Vector<T>{};
      }
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) gather_kernel(GROUPMM_GRID_CONSTANT gmm_permute work) {
  const gmm_permutation& order = work.permutation;
  pdl_sync();
  const unsigned live = live_rows(order);
  for_each_token(work, [&](const Place& at, const Places& places) {
    const Vector<T> token = load<T>(work.tokens.matrix, at.row, at.col, at.count);
#pragma unroll 1
    for (int place = places.first; place < places.end; ++place) {
      const unsigned row = *element_at<const int>(order.row_of_slot, places.token, place);
      const float weight = weight_of(order.weights, places.token, place);
      if (row >= unsigned(slots_of(order))) continue;
      Floats values = token.to_floats();
#pragma unroll
      for (float& value : values.values) value = row < live ? value * weight : 0;
      store_as<T>(work.rows, row, at, values);
    }
  });
}

template <class Row, bool kIsWhole>
__device__ __forceinline__ void add_rows(const gmm_permute& work, const Places& places,
                                         unsigned live, const Place& at, Floats& totals) {
  const RowsOfSlots slots(work.permutation, places);
  Vector<Row> vectors[kSlotsAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kSlotsAtOnce; ++i) {
    const unsigned row = slots.rows[i];
    if (row >= live) continue;
    vectors[i] = kIsWhole ? whole_vector<Row>(work.rows.matrix, row, at.col)
                          : load<Row>(work.rows.matrix, row, at.col, at.count);
  }
  float weights[kSlotsAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kSlotsAtOnce; ++i) {
    if (unsigned(slots.rows[i]) >= live) continue;
    weights[i] = weight_of(work.permutation.weights, places.token, places.first + i);
  }
#pragma unroll
  for (int i = 0; i < kSlotsAtOnce; ++i) {
    const Floats terms = vectors[i].to_floats();
#pragma unroll
    for (int c = 0; c < kVectorCols; ++c) totals[c] = fmaf(weights[i], terms[c], totals[c]);
  }
}

template <class T, class Row, bool kIsWhole>
__global__ void __launch_bounds__(kThreads) combine_kernel(GROUPMM_GRID_CONSTANT gmm_permute work) {
  pdl_sync();
  const unsigned live = live_rows(work.permutation);
  for_each_token(work, [&](const Place& at, Places places) {
    Floats totals{};
#pragma unroll 1
    for (; places.first < places.end; places.first += kSlotsAtOnce) {
      add_rows<Row, kIsWhole>(work, places, live, at, totals);
    }
    store_as<T>(work.tokens, at.row, at, totals);
  });
}

// The row is before the last end.
__device__ inline int expert_of_row(const gmm_permutation& order, int row) {
  int first = 0;
  for (int last = order.experts - 1; first < last;) {
    const int middle = (first + last) / 2;
    if (read_integer(order.ends, middle, 0) > row) {
      last = middle;
    } else {
      first = middle + 1;
    }
  }
  return first;
}

// This lane's part of the dot product of a row of `dy` and one of `factors`.
template <class T>
__device__ __forceinline__ float dot(const gmm_routing_gradient& work, int of_dy, int of_factors,
                                     int col) {
  const gmm_typed& from = work.factors;
  float sum = 0;
  for (; col < work.cols; col += GMM_BLOCK) {
    const int count = work.cols - col;
    const Vector<T> packed = load<T>(work.dy, of_dy, col, count);
    const Floats factors = from.dtype == GMM_F32
                               ? load<f32>(from.matrix, of_factors, col, count).to_floats()
                               : load<T>(from.matrix, of_factors, col, count).to_floats();
    const Floats dy = packed.to_floats();
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) sum = fmaf(dy[i], factors[i], sum);
  }
  return sum;
}

// A team has a slot.
template <class T>
__global__ void __launch_bounds__(kThreads)
    routing_gradient_kernel(GROUPMM_GRID_CONSTANT gmm_routing_gradient work) {
  const gmm_permutation& order = work.permutation;
  pdl_sync();
  const unsigned live = live_rows(order);
  for_each_block(slots_of(order), 1, 0, [&](const Place& at) {
    const int token = at.row / order.top_k, place = at.row % order.top_k;
    const int row = *element_at<const int>(order.row_of_slot, token, place);
    const int blocks = unsigned(row) < live ? work.partials_per_row : 0;
    float sum = 0;
    for (int block = at.col / kVectorCols; block < blocks; block += kTeamLanes) {
      sum += *element_at<const float>(work.partials, row, block);
    }
    if (unsigned(row) < live && work.factors.matrix.data) {
      sum += dot<T>(work, order.is_per_slot ? at.row : token,
                    work.are_bias ? expert_of_row(order, row) : row, at.col);
    }
    sum = team_sum(sum);
    if (!at.is_first) return;
    with_type(work.gradient.dtype, [&](auto* type) {
      using Gradient = std::remove_pointer_t<decltype(type)>;
      *element_at<Gradient>(work.gradient.matrix, token, place) = downcast<Gradient>(sum);
    });
  });
}

void expect_permutation(const gmm_permutation& order) {
  expect_dtype(order.ends.dtype, kIntegerTypes, "offsets");
  expect_weights(order.weights);
}

using PermuteKernel = void (*)(gmm_permute);

void run(const Job& job, const gmm_permute& work, PermuteKernel whole, PermuteKernel any) {
  expect_permutation(work.permutation);
  run_blocks(job, has_whole_vectors(work) ? whole : any, work, token_rows(work.permutation),
             blocks_across(work.cols));
}

}  // namespace

template <class T>
void Permuter<T>::gather(const Job& job, const gmm_permute& work) {
  expect_dtype(work.tokens.dtype, kDtypeSet<T>, "gathered tokens");
  expect_dtype(work.rows.dtype, kDtypeSet<T, f32>, "gathered rows");
  const bool is_copy = !work.permutation.weights.matrix.data && work.rows.dtype == kDtypeOf<T>;
  run(job, work, is_copy ? copy_rows_kernel<T> : gather_kernel<T>, gather_kernel<T>);
}

template <class T>
void Permuter<T>::combine(const Job& job, const gmm_permute& work) {
  using Wide = Unweighted<T>;
  expect_dtype(work.rows.dtype, kDtypeSet<T, Wide>, "combined rows");
  expect_dtype(work.tokens.dtype, kDtypeSet<T, f32>, "combined tokens");
  if (work.rows.dtype == GMM_F32) {
    return run(job, work, combine_kernel<T, Wide, true>, combine_kernel<T, Wide, false>);
  }
  run(job, work, combine_kernel<T, T, true>, combine_kernel<T, T, false>);
}

template <class T>
void Permuter<T>::routing_gradient(const Job& job, const gmm_routing_gradient& work) {
  expect_permutation(work.permutation);
  expect_dtype(work.gradient.dtype, kFloatTypes, "the routing weights' gradient");
  if (work.factors.matrix.data) expect_dtype(work.factors.dtype, kDtypeSet<T, f32>, "factors");
  run_blocks(job, routing_gradient_kernel<T>, work, slots_of(work.permutation), 1);
}

template <class T>
void Permuter<T>::preload() {
  for (const PermuteKernel kernel :
       {copy_rows_kernel<T>, gather_kernel<T>, combine_kernel<T, T, true>,
        combine_kernel<T, T, false>, combine_kernel<T, Unweighted<T>, true>,
        combine_kernel<T, Unweighted<T>, false>}) {
    groupmm::preload(kernel);
  }
  groupmm::preload(routing_gradient_kernel<T>);
}

template struct Permuter<bf16>;
template struct Permuter<f16>;
template struct Permuter<f32>;

}  // namespace groupmm::experts
