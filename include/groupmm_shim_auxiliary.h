/* The part of the shim interface that describes the auxiliary kernels: those that are no GEMM.
 *
 * T tokens have `top_k` slots each, and each slot with a local expert becomes a row. Rows are in
 * the order of their experts, and then of their slots. Those past the last expert's are never
 * touched, except as `gmm_permutation.has_tail` says. A plain matrix has the tokens' type, which is
 * the kernel's. */
#ifndef GROUPMM_SHIM_AUXILIARY_H
#define GROUPMM_SHIM_AUXILIARY_H

#include "groupmm_shim_gemm.h"

/* The length of `gmm_quantize.maxima`. */
#define GMM_MOST_MAXIMA 1024

typedef struct gmm_routing {
  int32_t tokens, top_k, experts;
  int32_t* bounds;      /* 0, and then where each expert's rows end */
  int32_t* row_of_slot; /* negative if it has none */
  int32_t* token_of_row;
  float* weight_of_row;
} gmm_routing;

/* A stable counting sort of slots by their experts, which fills `routing`. If that has one more
 * expert than `slots`, the last one takes the slots whose experts are elsewhere. */
typedef struct gmm_route {
  gmm_routing routing;
  gmm_slots slots;
  int32_t parts;   /* how many ranges of slots are counted apart */
  int32_t* counts; /* scratch: one for each expert and part, and then each slot's expert */
  /* The caller's i32 tables, which it also fills unless their `data` is null. `row_of_slot` is
   * tokens x top_k, and the others are columns. `ends` has the experts of `slots`. */
  gmm_matrix ends, row_of_slot, expert_of_row;
} gmm_route;

/* Fills `routing` for tokens that have one slot each, and are already in their experts' order. With
 * a `top_k` of 0, it fills only the bounds. */
typedef struct gmm_route_sorted {
  gmm_routing routing;
  gmm_offsets offsets;
  /* If not 0, the tokens of expert e begin at e * capacity, and offsets on the device are sizes. */
  int32_t capacity;
  gmm_typed weights; /* as in gmm_slots */
} gmm_route_sorted;

/* Which rows belong to which tokens. Its tables may be the caller's, and then hold anything. */
typedef struct gmm_permutation {
  int32_t tokens, top_k, experts;
  /* i32, tokens x top_k. A slot has no row if this is negative, or tokens * top_k or more. */
  gmm_matrix row_of_slot;
  gmm_typed ends;    /* a column of integers: where each expert's rows end */
  gmm_typed weights; /* as in gmm_slots */
  /* Whether slots may have rows past the last end. Those are gathered as zeros, and never read. */
  uint32_t has_tail;
  uint32_t is_per_slot; /* whether the matrix of tokens has a row for each slot instead */
  /* If set, `top_k` is 1, and tokens that have no row are left alone. */
  const int32_t* token_of_row;
} gmm_permutation;

/* A gather makes each row, which may be f32, its token times its weight. A combine makes each token
 * the weighted sum of its rows, in the order of its slots. Rows of f16 tokens may then be f32, and
 * so may any tokens. */
typedef struct gmm_permute {
  gmm_permutation permutation;
  int32_t cols;
  gmm_typed tokens, rows;
} gmm_permute;

typedef struct gmm_activate {
  gmm_routing routing;
  gmm_activation activation;
  /* Backward, that of the activations. It is f32 for f16 tokens, or else may be `activations`. */
  gmm_matrix gradient;
  gmm_matrix activations;
} gmm_activate;

/* Each slot's `gradient` is the sum of its row's partials, plus the dot product of its token's `dy`
 * and a row of `factors`. It is 0 for a slot with no row. */
typedef struct gmm_routing_gradient {
  gmm_permutation permutation;
  gmm_matrix partials; /* as in gmm_activation */
  int32_t partials_per_row;
  int32_t cols; /* of `dy` and `factors` */
  gmm_matrix dy;
  gmm_typed factors; /* none if its `data` is null */
  uint32_t are_bias; /* whether they have a row for each expert, or else one for each row */
  gmm_typed gradient;
} gmm_routing_gradient;

/* Makes `to` and `scales` stand for `from`, or for the activations. The format is E4M3 of either
 * kind, with f32 scales for the whole, for each row, or for each 32, 64 or 128 columns of a row.
 * The first has no `live_rows`, `row_of_slot`, activation or `from_scales`. */
typedef struct gmm_quantize {
  int32_t rows, cols;
  const int32_t* live_rows; /* if set, the device's count of the rows that are quantised */
  gmm_matrix from;
  /* If this has scales, `from` already has the elements of `format`, in blocks that are no
   * narrower. Those are copied, and each block gets the scale that covers it. */
  gmm_format from_format;
  gmm_matrix from_scales;
  /* If set, `from` has tokens, and each is written to all of its rows, as in gmm_routing. */
  const int32_t* row_of_slot;
  int32_t top_k;
  uint32_t has_activation;
  gmm_activation activation;
  gmm_format format;
  gmm_matrix to, scales;
  uint32_t* maxima; /* scratch for a scale of the whole */
} gmm_quantize;

/* Writes what a stack of quantised matrices stands for, in the tokens' type. Any 4-bit elements are
 * packed along the rows. */
typedef struct gmm_widen {
  int32_t groups, rows, cols;
  gmm_operand from; /* it has no list, layout or alignment */
  gmm_stack to;
  const int32_t* bounds; /* if set, it skips each group whose entry here equals the next */
} gmm_widen;

/* Copies a 4-D tensor. Each side is f32 or has the tokens' type, and one has a last stride of 1. */
typedef struct gmm_convert {
  int32_t shape[4];
  gmm_dtype from_dtype, to_dtype;
  const void* from;
  void* to;
  int64_t from_strides[4], to_strides[4];
} gmm_convert;

/* Finds each row's factors in a bank of adapters. Both tables have an entry for each slot, which is
 * negative past the last expert's rows, and for a token that has no adapter. */
typedef struct gmm_adapter_ids {
  gmm_routing routing;
  gmm_typed ids; /* a column of integers with each token's adapter, which may hold anything */
  int32_t adapters;
  int32_t* adapter_of_row;
  int32_t* matrix_of_row; /* adapter * experts + expert */
} gmm_adapter_ids;

/* Fills a sparse layout's tables from BSR indices, which may hold anything. */
typedef struct gmm_index {
  gmm_grid grid;
  gmm_table row_starts, columns;
  gmm_block_rows rows, cols;
  int32_t *clamped_starts, *row_of_block; /* scratch */
  /* Scratch too. It sorts the blocks by their columns, which the kernel first writes to `ids`. */
  gmm_route sort;
} gmm_index;

#endif
