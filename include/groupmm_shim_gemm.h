/* The part of the shim interface that describes a GEMM and its operands. */
#ifndef GROUPMM_SHIM_GEMM_H
#define GROUPMM_SHIM_GEMM_H

#include <stdint.h>

/* It divides `gmm_gemm.split_k`. */
#define GMM_SPLIT_K_MULTIPLE 64
/* The side of a block of FP8 scales, and how many columns one of the activation's partials sums. */
#define GMM_BLOCK 128
/* The side of a block of scales that covers a whole dimension. */
#define GMM_WHOLE 0
/* The most columns that the blocks of one of `gmm_block_rows.spans` have together. */
#define GMM_SPAN_COLS 256

typedef enum gmm_dtype {
  GMM_BF16,
  GMM_F16,
  GMM_F32,
  GMM_E4M3,
  GMM_E4M3_FNUZ,
  GMM_I32,
  GMM_I64,
  GMM_U8,
  GMM_E8M0,
  /* Two to a byte, the even index in the low nibble. The dimension along which they are packed has
   * a stride of 1, and every other stride is even. */
  GMM_E2M1,
  GMM_U4
} gmm_dtype;

/* An element stands for (its value - its zero point) * its scale. Those are shared by a block of
 * `block_rows` x `block_cols` elements, and either side may be GMM_WHOLE. Beside an operand that
 * has no scales, that number is computed in f32 and rounded to the other operand's type. */
typedef struct gmm_format {
  gmm_dtype element;
  uint32_t has_scales; /* without them, the fields below are 0 */
  gmm_dtype scale;
  uint32_t block_rows, block_cols;
  uint32_t has_zero_points;      /* of GMM_U4, whose zero point is otherwise 8 */
  uint32_t split_col, split_row; /* if not 0, the blocks begin anew at this column or row */
  uint32_t has_global_scales;    /* each scale is first multiplied by one */
} gmm_format;

/* Row- or column-major: one stride is 1, and the other, the leading dimension, is at least the
 * contiguous dimension and under 16 GiB. */
typedef enum gmm_layout { GMM_STRIDED, GMM_ROW_MAJOR, GMM_COLUMN_MAJOR } gmm_layout;

/* Strides count elements. */
typedef struct gmm_matrix {
  void* data;
  int64_t row_stride, col_stride;
} gmm_matrix;

typedef struct gmm_typed {
  gmm_matrix matrix;
  gmm_dtype dtype;
} gmm_typed;

/* Matrices that lie `group_stride` apart. With 0 there is one, which may be ragged. */
typedef struct gmm_stack {
  gmm_matrix first;
  int64_t group_stride;
} gmm_stack;

/* Integers or floats, or none if `data` is null. Those on the host are valid and contiguous, and
 * their integers have 64 bits. Those on the device may hold anything. */
typedef struct gmm_table {
  const void* data;
  int64_t stride;
  uint32_t on_device, is_64_bit;
} gmm_table;

typedef struct gmm_operand {
  gmm_format format;
  gmm_matrix first;
  int64_t group_stride;     /* as in gmm_stack */
  const gmm_matrix* list;   /* if set, it replaces those two: on the host, one for each group */
  gmm_table addresses;      /* of segments' `b`: each adapter's is added to `first.data` */
  gmm_layout layout;        /* shared by all of its non-empty matrices */
  uint32_t alignment_bytes; /* divides every address and every stride that is not 1 */
  /* One for each block of the format. A stride is 0 along a side that is GMM_WHOLE. */
  gmm_stack scales;
  /* 32-bit words. Each has the zero points of eight neighbouring blocks, from its lowest bits up,
   * along the side on which a block has length 1. */
  gmm_stack zero_points;
  gmm_stack global_scales; /* f32, one for each element: at least one of its strides is 0 */
  /* If set, index i of the ragged dimension is `row_index[i]` in the data and in its scales. It is
   * on the device and valid, and an output's has no row twice. */
  const int32_t* row_index;
} gmm_operand;

/* `a` is m x k, `b` is k x n, and `d` is m x n. */
typedef struct gmm_shape {
  int32_t m, n, k;
} gmm_shape;

/* Ragged columns arrive transposed, as ragged rows. */
typedef enum gmm_form { GMM_RAGGED_ROWS, GMM_RAGGED_K, GMM_BATCHED, GMM_LIST } gmm_form;

/* Host offsets are valid, contiguous 32-bit ends. Device offsets may hold anything. */
typedef struct gmm_offsets {
  const void* data;
  int64_t stride;
  uint32_t on_device, is_64_bit, are_sizes;
  /* If set, the groups are a range of a longer list of ragged rows. They have valid, contiguous
   * 32-bit ends on the device, and the first group begins at the end before `data`. */
  uint32_t has_start;
} gmm_offsets;

/* Ragged rows whose groups choose among `adapters` matrices of `b`. */
typedef struct gmm_segments {
  uint32_t adapters;
  gmm_table ids;           /* for each group; without them, group i has adapter i */
  gmm_table ranks, scales; /* for each adapter */
  uint32_t rank_limits_k;  /* or else N */
  /* There are then no offsets, and `ids` are for each row. Without `grouping`, each row is a group.
   * With it each adapter is one: it has room for `adapters` + 1 ends and then the rows' order. */
  uint32_t has_ids_per_row;
  int32_t* grouping;
  uint32_t is_grouped; /* whether an earlier launch has filled `grouping` */
} gmm_segments;

/* The caller's routing for an expert layer. Slot `token * top_k + place` is one of a token's
 * choices of expert. All is on the device, and may hold anything. shim-common/experts/slots.cuh
 * reads it. */
typedef struct gmm_slots {
  int32_t tokens, top_k, experts;
  int32_t id_count;     /* the length of the map, or without one `experts` */
  gmm_typed ids;        /* tokens x top_k */
  gmm_typed expert_map; /* a column with each id's expert, unless its `data` is null */
  gmm_typed weights;    /* tokens x top_k; all are 1 if its `data` is null */
} gmm_slots;

/* Ragged rows that are a layer's slots, unsorted and with no offsets. With an activation, `a` has a
 * row for each token and `d` for each slot. Without one it is the reverse, and each token gets the
 * weighted sum of its slots in order. A slot whose expert is elsewhere writes and adds nothing. */
typedef struct gmm_slot_rows {
  gmm_slots slots;
  /* Whether `a` lies in memory in the tokens' type, to be quantised as gmm_quantize does. */
  uint32_t quantizes;
} gmm_slot_rows;

typedef enum gmm_function {
  GMM_SIGMOID_WEIGHTED, /* x * sigmoid(linear * x + cubic * x^3) */
  GMM_GELU,
  GMM_RELU,
  GMM_SQUARED_RELU,
  GMM_SOFT_CAPPED_SILU /* gate_softcap * tanh(x / gate_softcap) * sigmoid(x) */
} gmm_function;

/* Where a row of `hidden` has its gates and its ups. */
typedef enum gmm_gating { GMM_UNGATED, GMM_HALVES, GMM_INTERLEAVED } gmm_gating;

/* function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), where an absent up is 0. */
typedef struct gmm_formula {
  gmm_function function;
  gmm_gating gating;
  float linear, cubic, limit, up_offset;
  uint32_t clamps_after; /* whether `limit` bounds the function's value, and not the gate */
  float gate_softcap;
  float up_softcap; /* if not 0, the clamped up becomes up_softcap * tanh(up / up_softcap) */
} gmm_formula;

/* Forward, it turns `hidden` into activations. Backward, it turns their gradient, which lacks the
 * routing weights, into the weighted activations, unless the `data` of those is null. Matrices have
 * the tokens' type. */
typedef struct gmm_activation {
  gmm_formula formula;
  int32_t width;     /* of the activations */
  gmm_matrix hidden; /* a forward GEMM writes it, unless its `data` is null */

  uint32_t is_backward;
  const float* weight_of_row;
  gmm_matrix hidden_gradient;
  /* f32 partial sums of the routing weight's gradient: the unrounded activations times their
   * gradient, over each GMM_BLOCK columns. */
  gmm_matrix partials;
} gmm_activation;

/* d = alpha * accumulators + bias, plus the old d when accumulating. */
typedef struct gmm_epilogue {
  float alpha;
  uint32_t has_bias;
  gmm_operand bias; /* one row for each group */
  uint32_t accumulate;
  uint32_t keep_tail; /* whether rows past the last offset are left alone, or else zeroed */
  const gmm_activation* activation; /* if set, `d` receives what it makes of the result */
  /* Of a layer's GEMM with slots or an activation: the tokens' type, to which its result is
   * rounded. */
  gmm_dtype token_dtype;
} gmm_epilogue;

/* A sparse layout has a table of block rows, and another for its transpose. Block row `i` of head
 * `h` has the number `h * per_head + i`. Each value in them is within its range at all times, also
 * while they are being rewritten, and zeros are valid. */
typedef struct gmm_grid {
  int32_t heads, block, blocks; /* a block's side, and how many are stored */
} gmm_grid;

/* A block of a block row: its block column, and its index among the stored ones. */
typedef struct gmm_entry {
  int32_t col, block;
} gmm_entry;

/* Consecutive entries of one block row. */
typedef struct gmm_span {
  int32_t row, first, end;
} gmm_span;

typedef struct gmm_block_rows {
  int32_t per_head;
  gmm_entry* entries;
  gmm_span* by_length; /* every block row whole, the longer ones first */
  gmm_span* spans;     /* the block rows in order, in parts of at most GMM_SPAN_COLS */
  int32_t* span_count;
} gmm_block_rows;

/* It makes a batched GEMM sparse. The sparse operand is a stack of blocks, and a dense one a stack
 * of heads. The GEMM's shape is that of one head. */
typedef struct gmm_sparsity {
  gmm_grid grid;
  gmm_block_rows rows;       /* of the sparse operand */
  uint32_t is_output_sparse; /* whether that is `d`, or else `a` */
  int32_t batches;
  int64_t a_batch_stride, b_batch_stride, d_batch_stride;
} gmm_sparsity;

/* A second product of ragged rows, which joins the same accumulators as `k` more of K. Both
 * operands have the type of `gmm_gemm.a` and are aligned to 16 bytes. `a` is row-major and has no
 * row index, and `b` is a stack in the layout of `gmm_gemm.b`. */
typedef struct gmm_extra_k {
  int32_t k;
  gmm_operand a, b;
} gmm_extra_k;

/* For each group, `d` receives the epilogue of a * b. */
typedef struct gmm_gemm {
  gmm_form form;
  uint32_t groups;
  gmm_shape shape;         /* a ragged dimension holds its total */
  const gmm_shape* shapes; /* GMM_LIST: on the host, one for each group */
  gmm_offsets offsets;
  gmm_operand a, b, d;
  gmm_epilogue epilogue;
  const gmm_segments* segments;
  const gmm_sparsity* sparsity;
  const gmm_slot_rows* slots;
  const gmm_extra_k* extra;
  /* Further work on the same segments, which differs only in its operands and their n and k. */
  const struct gmm_gemm* next_output;
  /* If not 0, ragged K is summed in splits of at most this length. There is then a group. */
  uint32_t split_k;
  /* If not 0, each group that has more than 1 / `hot_splits` of ragged K is summed in splits, and
   * there are at most so many of those. There is then a group, no bias and no `split_k`. */
  uint32_t hot_splits;
} gmm_gemm;

#endif
