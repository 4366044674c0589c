/* The part of the shim interface that only FP8 and the expert layer use.
 *
 * T tokens have `top_k` slots each, and each slot with a local expert becomes a row. Rows are in
 * the order of their experts, and then of their slots. Those past the last expert's are never
 * touched. */
#ifndef GROUPMM_SHIM_EXPERTS_H
#define GROUPMM_SHIM_EXPERTS_H

#include "groupmm_shim.h"

/* The side of a block of FP8 scales, and how many columns one of `gmm_activating.dots` sums. */
#define GMM_BLOCK 128
/* How many partial maxima the quantising of a whole tensor may leave in its scratch. */
#define GMM_MOST_MAXIMA 1024

typedef enum gmm_scaling { GMM_PER_TENSOR, GMM_PER_ROW, GMM_PER_BLOCK } gmm_scaling;

/* Those of an FP8 product of ragged rows. A stride is 0 along what a scale does not vary with. */
typedef struct gmm_scales {
  gmm_scaling scaling;
  gmm_matrix a; /* rows x blocks of depth */
  gmm_matrix b; /* blocks of depth x columns, or x blocks of columns if GMM_PER_BLOCK */
  int64_t b_group_stride;
} gmm_scales;

typedef enum gmm_curve {
  GMM_SIGMOID_WEIGHTED, /* x * sigmoid(linear * x + cubic * x^3) */
  GMM_GELU,
  GMM_RELU,
  GMM_SQUARED_RELU
} gmm_curve;

/* Where a row of `hidden` has its gates and its ups. */
typedef enum gmm_gating { GMM_UNGATED, GMM_HALVES, GMM_INTERLEAVED } gmm_gating;

/* curve(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), where an absent up is 0. */
typedef struct gmm_activation {
  gmm_curve curve;
  gmm_gating gating;
  float linear, cubic, limit, up_offset;
} gmm_activation;

/* Forward, it turns `hidden` into activations. Backward, it turns their gradient, which lacks the
 * rows' weights, into the weighted activations. Matrices have the input's type. */
typedef struct gmm_activating {
  gmm_activation activation;
  int32_t width;     /* of the activations */
  gmm_matrix hidden; /* a forward product writes it, unless its `data` is null */

  uint32_t is_backward;
  const float* weight_of_row;
  gmm_matrix hidden_gradient;
  gmm_matrix dots; /* f32: the unrounded activations times their gradient, by blocks */
} gmm_activating;

typedef struct gmm_routing {
  int32_t tokens, top_k, experts;
  int32_t* bounds;      /* 0, and then where each expert's rows end */
  int32_t* row_of_slot; /* negative if it has none */
  int32_t* token_of_row;
  float* weight_of_row;
} gmm_routing;

typedef struct gmm_typed {
  gmm_matrix matrix;
  gmm_dtype dtype;
} gmm_typed;

typedef enum gmm_pass_kind {
  GMM_ROUTE,  /* fills `routing` from `ids` and the weights in `from`, if it has any */
  GMM_GATHER, /* each row of `to` is its token's of `from`; weighted ones may be f32 */
  /* `to` has the activations. Backward, `from` has their gradient, which is f32 if the input is f16
   * and may otherwise be `to` itself. */
  GMM_ACTIVATE,
  /* Each token of `to` is the sum of its rows of `from`, in the order of its slots. They may be f32
   * if the input is f16. */
  GMM_COMBINE,
  /* Each slot of `to` is the sum of its row's dots, plus its token's `from` times its `bias`. */
  GMM_SCORE,
  /* `to` and `scales` stand for `from`. Only block scales may have `routing`, to stand for its
   * gathered rows, or `activating` too, to stand for the activations. */
  GMM_QUANTIZE,
  GMM_INDEX /* `indexing`, which groupmm_shim_sparse.h has */
} gmm_pass_kind;

/* One sweep over memory. Matrices have the launch's input type unless they say otherwise. Gathered
 * and combined rows are scratch memory: aligned to 16 bytes, and padded to 8 columns. */
typedef struct gmm_pass {
  gmm_pass_kind kind;
  int32_t rows,
      cols; /* the columns of `from`, or of the activations; rows only without `routing` */
  const gmm_routing* routing;
  const gmm_activating* activating;
  gmm_typed from, to;
  uint32_t is_weighted; /* whether gathered or combined rows are multiplied by their weights */
  gmm_typed ids;
  gmm_typed bias; /* a row for each expert, unless its `data` is null */
  gmm_scaling scaling;
  gmm_matrix scales;
  /* The maxima. Or routing's counts, one for each expert and each of `parts` runs of slots, and
   * then each slot's expert. */
  void* scratch;
  int32_t parts;
  const struct gmm_indexing* indexing;
} gmm_pass;

#endif
