/* The interface between groupmm's core and a vendor's shim. It is not the public C API.
 *
 * A shim exports one symbol, which returns a table. The core has validated all that it passes, and
 * embeds the shim that was built with it, so the interface has no versions. tests/abi.rs keeps
 * src/backend/abi.rs in step. */
#ifndef GROUPMM_SHIM_H
#define GROUPMM_SHIM_H

#include <stddef.h>

#include "groupmm_shim_auxiliary.h"

#ifdef __cplusplus
extern "C" {
#endif

#define GMM_MAX_RANK 32 /* 2^30 rows have at most 30 dimensions longer than 1 */
#define GMM_WORKSPACE_ALIGNMENT 256
/* A CTA of a GMM_N_LOOP kernel takes enough N-tiles to have this many k-blocks, up to the most. */
#define GMM_N_LOOP_K_BLOCKS 6
#define GMM_N_LOOP_MOST_TILES 4
/* A GMM_STREAM_K kernel keeps a table of its groups, or of its slots, in shared memory. */
#define GMM_STREAM_K_MOST_GROUPS 1024
#define GMM_STREAM_K_MOST_SLOTS 128

typedef enum gmm_status { GMM_OK, GMM_OUT_OF_MEMORY, GMM_FAILED } gmm_status;

/* Filled by a call that does not return GMM_OK. */
typedef struct gmm_error {
  char message[256];
} gmm_error;

typedef struct gmm_device {
  char name[256];
  char architecture[32];
  uint32_t architecture_id; /* in the vendor's numbering: 90 for sm90, 0x942 for gfx942 */
  uint32_t sms;
  uint64_t shared_bytes; /* the most that one CTA can have */
  uint64_t memory_bytes;
} gmm_device;

typedef enum gmm_operation {
  GMM_GEMM,
  GMM_BIAS_GRADIENT,  /* a GEMM whose `a` is absent and stands for one row of ones */
  GMM_ACTIVATED_GEMM, /* a GEMM with `gmm_epilogue.activation` */
  GMM_SPARSE_GEMM,    /* a GEMM with `gmm_gemm.sparsity` */
  GMM_SLOT_GEMM,      /* a GEMM with `gmm_gemm.slots` */
  GMM_AUX             /* every kind of launch but GMM_LAUNCH_GEMM */
} gmm_operation;

/* A kernel gets only launches whose features it has all declared. */
typedef enum gmm_feature {
  GMM_TAKES_RAGGED_ROWS = 1 << 0,
  GMM_TAKES_RAGGED_K = 1 << 1,
  GMM_TAKES_BATCHED = 1 << 2,
  GMM_TAKES_LIST = 1 << 3,
  GMM_TAKES_SEGMENTS = 1 << 4,
  GMM_TAKES_OPERAND_LISTS = 1 << 5, /* `gmm_operand.list` */
  GMM_TAKES_ALPHA = 1 << 6,         /* other than 1 */
  GMM_TAKES_BIAS = 1 << 7,
  GMM_TAKES_ACCUMULATE = 1 << 8,
  GMM_TAKES_SPLIT_K = 1 << 9,  /* it needs GMM_TAKES_RAGGED_K, and f32 among the outputs */
  GMM_TAKES_GATHER = 1 << 10,  /* a row index for `a`, or with ragged K for `a` or `b` */
  GMM_TAKES_SCATTER = 1 << 11, /* a row index for `d` */
  /* These let the scales of `b` differ from those of a pair that the kernel lists. */
  GMM_TAKES_NARROW_SCALES = 1 << 12,      /* bf16, f16 or E8M0 for f32 */
  GMM_TAKES_WIDE_COLUMN_SCALES = 1 << 13, /* any `block_cols` and `split_col` for GMM_WHOLE x 1 */
  GMM_TAKES_ANY_BLOCK_COLS = 1 << 14,     /* the same for other blocks */

  GMM_TAKES_HIDDEN = 1 << 15,        /* an activation's `hidden`, in either pass */
  GMM_TAKES_UNQUANTIZED_A = 1 << 16, /* `gmm_slot_rows.quantizes` */
  GMM_TAKES_EXTRA_K = 1 << 17,       /* `gmm_gemm.extra` */

  /* Beside an `a` that has no scales, a kernel lists blocks of `b` of 32 x 1, or 16 x 1. This lets
   * 32 be any multiple of that or GMM_WHOLE, and GMM_TAKES_ANY_BLOCK_COLS lets 1 be any width. */
  GMM_TAKES_ANY_BLOCK_ROWS = 1 << 18
} gmm_feature;

typedef enum gmm_support { GMM_ONLY_COMPILED, GMM_INTERPRETED, GMM_RUN_ON_HARDWARE } gmm_support;

/* How tiles reach CTAs. It selects the core's cost model. */
typedef enum gmm_schedule {
  GMM_PERSISTENT,   /* resident CTAs take tile after tile */
  GMM_CTA_PER_TILE, /* a decode kernel; each of a tile's `sms_per_tile` CTAs has a part of K */
  GMM_N_LOOP,       /* the same, but a CTA goes on through neighbouring N-tiles */
  GMM_STREAM_K,     /* each SM has an equal share of the tiles, and each warp of their k-blocks */
  GMM_ROUND_ROBIN   /* the SMs take whole tiles in turn, from a table as GMM_STREAM_K does */
} gmm_schedule;

/* What a kernel needs of an operand. Zeros take anything. */
typedef struct gmm_operand_rule {
  gmm_layout layout;
  /* It divides the contiguous dimension, which offsets and ranks then must not cut. */
  uint32_t contiguous_multiple;
  uint32_t max_leading_dimension_bytes;
} gmm_operand_rule;

typedef struct gmm_format_pair {
  gmm_format a, b;
} gmm_format_pair;

/* One kernel as built for one architecture: all that the core needs to choose it. */
typedef struct gmm_kernel {
  const char* name;
  const char* architecture;
  uint32_t first_architecture_id, last_architecture_id; /* the devices that can run it */
  uint32_t excluded_architecture_id;                    /* one among them that cannot, or 0 */
  gmm_support support;

  gmm_operation operation;
  /* The inputs that it takes: at least one pair. That of GMM_AUX has the tokens' type twice. */
  const gmm_format_pair* formats;
  uint32_t format_count;
  /* Bit `1 << dtype` for each type that it writes. FP8 gets an f32 scale for each 1 x GMM_BLOCK. */
  uint32_t outputs;
  uint32_t features;  /* bits of gmm_feature */
  uint32_t is_tuned;  /* whether it is a fast path, and not a fallback */
  uint32_t uses_tf32; /* it then gets only calls that allow TF32 */
  uint32_t upcasts;   /* whether it multiplies narrower inputs in 16 bits */

  uint32_t alignment_bytes; /* of `a` and `b`, which must not be GMM_STRIDED; 0 takes anything */
  gmm_operand_rule a, b;
  gmm_operand_rule d;    /* if it names a layout, `alignment_bytes` holds for `d` too */
  uint32_t shared_bytes; /* of one CTA; 0 if every device of the architecture has enough */
  uint32_t sms_per_tile; /* the CTAs of its cluster, or 1 */
  gmm_shape tile;        /* its M and N, and the k-block */
  gmm_schedule schedule;

  /* The rest only ranks it among the others. */
  uint32_t macs_per_cycle; /* of one SM, fitted to measured times */
  uint32_t trims_rows;     /* GMM_PERSISTENT: whether a tile with fewer rows takes less time */
  uint32_t row_overhead;   /* GMM_PERSISTENT: a tile costs as much as so many more rows would */
  uint32_t ctas_per_sm;    /* the others: how many an SM holds, if it has the shared memory */
} gmm_kernel;

/* A device, and a stream on it. A null stream is the device's default stream. */
typedef struct gmm_queue {
  int32_t device;
  /* Whether a graph that captures a launch may let a kernel start before the last has ended. */
  uint32_t keeps_programmatic_edges;
  void* stream;
} gmm_queue;

typedef enum gmm_launch_kind {
  GMM_LAUNCH_GEMM,
  GMM_LAUNCH_ROUTE,
  GMM_LAUNCH_ROUTE_SORTED,
  GMM_LAUNCH_GATHER,
  GMM_LAUNCH_ACTIVATE,
  GMM_LAUNCH_COMBINE,
  GMM_LAUNCH_ROUTING_GRADIENT,
  GMM_LAUNCH_QUANTIZE,
  GMM_LAUNCH_INDEX,
  GMM_LAUNCH_WIDEN,
  GMM_LAUNCH_CONVERT,
  GMM_LAUNCH_ADAPTER_IDS
} gmm_launch_kind;

typedef union gmm_work {
  gmm_gemm gemm;
  gmm_route route;
  gmm_route_sorted route_sorted;
  gmm_permute permute; /* a gather or a combine */
  gmm_activate activate;
  gmm_routing_gradient routing_gradient;
  gmm_quantize quantize;
  gmm_index index;
  gmm_widen widen;
  gmm_convert convert;
  gmm_adapter_ids adapter_ids;
} gmm_work;

typedef struct gmm_launch {
  uint32_t kernel;        /* index into the table's `kernels` */
  uint32_t sms;           /* how many the kernel may occupy */
  uint32_t is_sm_limited; /* whether that is fewer than the device has */
  void* workspace; /* the kernel's own part: uninitialised, aligned to GMM_WORKSPACE_ALIGNMENT */
  gmm_launch_kind kind; /* the member of `work` that is set */
  gmm_work work;
} gmm_launch;

/* An element-wise copy between two device tensors of one shape. */
typedef struct gmm_strided_copy {
  void* to;
  const void* from;
  uint32_t element_bytes, rank;
  int64_t shape[GMM_MAX_RANK], to_strides[GMM_MAX_RANK], from_strides[GMM_MAX_RANK];
} gmm_strided_copy;

/* Every call may come from any thread, and leaves the current device and context as they were. */
typedef struct gmm_shim {
  uint32_t runtime_version; /* the oldest that it runs on: 1000 * major + 10 * minor */
  uint32_t kernel_count;
  const gmm_kernel* kernels;

  /* Set if the shim has no runtime of its own. It takes the handle that `dlopen` gave for one, and
   * comes once, before any entry below. */
  gmm_status (*attach)(void* runtime, gmm_error*);

  /* These two create no context. */
  gmm_status (*device_count)(int32_t* count, gmm_error*);
  gmm_status (*device_info)(int32_t device, gmm_device* info, gmm_error*);
  /* Loads the kernels, so that no later call has to. */
  gmm_status (*init)(gmm_queue, gmm_error*);
  /* Waits for the device, then reads and clears its flags for bad offsets, ids or ranks. */
  gmm_status (*take_flag)(gmm_queue, uint32_t* flag, gmm_error*);
  /* Whether finished work had bad offsets, sizes or block indices that no earlier poll has
   * reported. It never waits, reports nothing under capture, and leaves the flag for `take_flag`.
   */
  gmm_status (*poll_flag)(gmm_queue, uint32_t* flag, gmm_error*);
  /* That of the queue's context. No other has it, even once that one has been destroyed. */
  gmm_status (*context_id)(gmm_queue, uint64_t* id, gmm_error*);
  /* The most CTAs that a cluster can have in the queue's context. Set if any kernel has one. */
  gmm_status (*largest_cluster)(gmm_queue, uint32_t* ctas, gmm_error*);

  /* What a GEMM needs as `gmm_launch.workspace`. */
  size_t (*workspace_bytes)(const gmm_launch*);
  /* These never wait, can be captured, and keep no host pointer. */
  gmm_status (*launch)(gmm_queue, const gmm_launch*, gmm_error*);
  gmm_status (*copy_strided)(gmm_queue, const gmm_strided_copy*, gmm_error*);
  gmm_status (*fill)(gmm_queue, void* to, uint8_t byte, size_t bytes, gmm_error*);

  gmm_status (*allocate)(gmm_queue, size_t bytes, void** memory, gmm_error*);
  /* Waits for any work that may use the memory. */
  gmm_status (*release)(gmm_queue, void* memory, gmm_error*);
  /* Either side may be host memory, which must stay valid until the stream has passed the copy. */
  gmm_status (*copy)(gmm_queue, void* to, const void* from, size_t bytes, gmm_error*);

  gmm_status (*create_stream)(gmm_queue, void** stream, gmm_error*);
  gmm_status (*destroy_stream)(gmm_queue, gmm_error*);
  gmm_status (*synchronize)(gmm_queue, gmm_error*);

  /* Creates an event and records it. */
  gmm_status (*record_event)(gmm_queue, void** event, gmm_error*);
  /* Waits for `end`. */
  gmm_status (*elapsed_ms)(gmm_queue, void* start, void* end, float* ms, gmm_error*);
  gmm_status (*destroy_event)(gmm_queue, void* event, gmm_error*);

  gmm_status (*begin_capture)(gmm_queue, gmm_error*);
  gmm_status (*end_capture)(gmm_queue, void** graph, gmm_error*);
  gmm_status (*launch_graph)(gmm_queue, void* graph, gmm_error*);
  gmm_status (*destroy_graph)(gmm_queue, void* graph, gmm_error*); /* waits for the device */
  /* Calls `work` with this thread in relaxed capture mode, so that it may allocate and wait. */
  gmm_status (*outside_capture)(gmm_queue, void (*work)(void*), void* argument, gmm_error*);

  gmm_status (*free_bytes)(gmm_queue, size_t* bytes, gmm_error*);
} gmm_shim;

const gmm_shim* groupmm_shim_entry(void);

#ifdef __cplusplus
}
#endif
#endif
