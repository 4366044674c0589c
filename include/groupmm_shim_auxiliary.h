/* The part of the shim interface that describes the auxiliary kernels: those that are no GEMM.
 *
 * T tokens have `top_k` slots each, and each slot with a local expert becomes a row. Rows are in
 * the order of their experts, and then of their slots. Those past the last expert's are never
 * touched. A plain matrix has the tokens' type, which is the kernel's. Rows that are gathered or
 * combined are scratch: aligned to 16 bytes, and padded to 8 columns. */
#ifndef GROUPMM_SHIM_AUXILIARY_H
#define GROUPMM_SHIM_AUXILIARY_H

#include "groupmm_shim_gemm.h"

/* The length of `gmm_quantize.maxima`. */
#define GMM_MOST_MAXIMA 1024

typedef struct gmm_typed {
  gmm_matrix matrix;
  gmm_dtype dtype;
} gmm_typed;

typedef struct gmm_routing {
  int32_t tokens, top_k, experts;
  int32_t* bounds;      /* 0, and then where each expert's rows end */
  int32_t* row_of_slot; /* negative if it has none */
  int32_t* token_of_row;
  float* weight_of_row;
} gmm_routing;

/* A stable counting sort of slots by their ids, which fills `routing`. */
typedef struct gmm_route {
  gmm_routing routing;
  gmm_typed ids;
  gmm_typed weights; /* none if its `data` is null */
  int32_t parts;     /* how many ranges of slots are counted apart */
  int32_t* counts;   /* scratch: one for each expert and part, and then each slot's expert */
} gmm_route;

/* Each row becomes its token, times its routing weight if `is_weighted`. Only then may it be f32.
 */
typedef struct gmm_gather {
  gmm_routing routing;
  int32_t cols;
  gmm_matrix tokens;
  gmm_typed rows;
  uint32_t is_weighted;
} gmm_gather;

typedef struct gmm_activate {
  gmm_routing routing;
  gmm_activation activation;
  /* Backward, that of the activations. It is f32 for f16 tokens, or else may be `activations`. */
  gmm_matrix gradient;
  gmm_matrix activations;
} gmm_activate;

/* Each token becomes the sum of its rows, in the order of its slots. Rows of f16 tokens may be f32,
 * and so may any tokens. */
typedef struct gmm_combine {
  gmm_routing routing;
  int32_t cols;
  gmm_typed rows, tokens;
  uint32_t is_weighted;
} gmm_combine;

/* Each slot's `gradient` is the sum of its row's partials, plus its token's `dy` times its expert's
 * `bias`. */
typedef struct gmm_routing_gradient {
  gmm_routing routing;
  gmm_matrix partials; /* as in gmm_activation */
  int32_t partials_per_row;
  gmm_typed ids;
  int32_t cols; /* of `dy` and `bias` */
  gmm_matrix dy;
  gmm_typed bias; /* a row for each expert, unless its `data` is null */
  gmm_typed gradient;
} gmm_routing_gradient;

/* Makes `to` and `scales` stand for `from`, or for the activations. The format is E4M3 of either
 * kind, with f32 scales for the whole, for each row or for each 1 x GMM_BLOCK. Only the last may
 * have `live_rows`, `row_index` or an activation. */
typedef struct gmm_quantize {
  int32_t rows, cols;
  const int32_t* live_rows; /* if set, the device's count of the rows that are quantised */
  gmm_matrix from;
  const int32_t* row_index; /* of `from`, as in gmm_operand */
  uint32_t has_activation;
  gmm_activation activation;
  gmm_format format;
  gmm_matrix to, scales;
  uint32_t* maxima; /* scratch for a scale of the whole */
} gmm_quantize;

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
