/* The interface between groupmm's core and a vendor's shim. It is not the public C API.
 *
 * A shim exports one symbol, which returns a table. The core has validated all that it passes.
 * `gmm_shim` and `gmm_launch` carry their size and grow at the end, where zero means "not used";
 * any other change raises GMM_ABI_VERSION. tests/abi.rs keeps src/backend/abi.rs in step. */
#ifndef GROUPMM_SHIM_H
#define GROUPMM_SHIM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GMM_ABI_VERSION 9
#define GMM_MAX_RANK 32 /* 2^30 rows have at most 30 dimensions longer than 1 */
#define GMM_WORKSPACE_ALIGNMENT 256
#define GMM_PIECE_GRANULE 64

typedef enum gmm_status { GMM_OK, GMM_OUT_OF_MEMORY, GMM_FAILED } gmm_status;

/* Filled by a call that does not return GMM_OK. */
typedef struct gmm_error {
  char message[256];
} gmm_error;

typedef enum gmm_dtype {
  GMM_BF16,
  GMM_F16,
  GMM_F32,
  GMM_E4M3,
  GMM_E4M3_FNUZ,
  GMM_I32,
  GMM_I64
} gmm_dtype;

typedef enum gmm_operation {
  GMM_PRODUCT,
  GMM_COLUMN_SUMS,       /* a product whose `a` is absent and stands for one row of ones */
  GMM_ACTIVATED_PRODUCT, /* ragged rows, of which `activating` makes what `d` receives */
  GMM_PASS,              /* of the launch, only `pass`, `input` and the limit on SMs count */
  GMM_SPARSE_PRODUCT     /* batched, with `sparsity` and without a bias */
} gmm_operation;

/* Ragged columns arrive transposed, as ragged rows. */
typedef enum gmm_form { GMM_RAGGED_ROWS, GMM_RAGGED_DEPTH, GMM_BATCHED, GMM_LIST } gmm_form;

/* Row- or column-major: one stride is 1, and the other is at least a line and under 16 GiB. */
typedef enum gmm_layout { GMM_STRIDED, GMM_ROW_MAJOR, GMM_COLUMN_MAJOR } gmm_layout;

typedef enum gmm_support { GMM_ONLY_COMPILED, GMM_INTERPRETED, GMM_RUN_ON_HARDWARE } gmm_support;

typedef struct gmm_device {
  char name[256];
  char architecture[32];
  uint32_t architecture_id; /* in the vendor's numbering: 90 for sm90, 0x942 for gfx942 */
  uint32_t sms;
  uint64_t shared_bytes; /* the most that one block can have */
  uint64_t memory_bytes;
} gmm_device;

/* An FP8 kernel takes only ragged rows, and writes bf16, f16 or f32. */
typedef enum gmm_outputs { GMM_EITHER_TYPE, GMM_ONLY_INPUT_TYPE, GMM_ONLY_F32 } gmm_outputs;

/* What a kernel needs of an operand. Its lines are its rows, or its columns if it is column-major.
 * Zeros take anything. */
typedef struct gmm_operand_rule {
  gmm_layout layout;
  uint32_t line_granule; /* divides the length of every line, so nothing may cut lines short */
  uint32_t max_line_stride_bytes;
} gmm_operand_rule;

/* One kernel as built for one architecture: all that the core needs to choose it. */
typedef struct gmm_kernel {
  const char* name;
  const char* architecture;
  uint32_t first_architecture_id, last_architecture_id; /* the devices that can run it */
  uint32_t excluded_architecture_id;                    /* one among them that cannot, or 0 */
  gmm_support support;
  gmm_operation operation;
  gmm_dtype input;
  uint32_t tuned;
  uint32_t uses_tf32;
  uint32_t alignment_bytes; /* of `a` and `b`, which must not be GMM_STRIDED; 0 takes anything */
  gmm_operand_rule a, b;
  gmm_operand_rule d; /* if it names a layout, `alignment_bytes` holds for `d` too */
  gmm_outputs outputs;
  uint32_t lacks_bias, lacks_accumulate, lacks_block_scales;
  uint32_t widens;          /* whether it multiplies FP8 as bf16 */
  uint32_t is_for_segments; /* it takes those and plain ragged rows, and no other form */
  uint32_t tile_m, tile_n, tile_k;
  uint32_t trims_rows;   /* whether a tile with fewer rows takes less time */
  uint32_t row_overhead; /* a persistent kernel's tile costs as much as so many more rows would */
  uint32_t shared_bytes; /* of one block; 0 if every device of the architecture has enough */
  uint32_t sms_per_tile;
  uint32_t macs_per_cycle; /* of one SM: a rough rate, for ranking kernels */
  /* Set for a serving kernel, which has a block for each tile, or for each of its `sms_per_tile`
   * parts of the depth: how many an SM holds if it has the shared memory. */
  uint32_t blocks_per_sm;
  uint32_t sweeps; /* whether such a block goes on through neighbouring tiles */
} gmm_kernel;

/* Strides count elements. */
typedef struct gmm_matrix {
  void* data;
  int64_t row_stride, col_stride;
} gmm_matrix;

/* A list if `list` is set; otherwise one tensor, packed along the ragged dimension or stacked. */
typedef struct gmm_operand {
  gmm_matrix first;
  int64_t group_stride;
  const gmm_matrix* list;   /* on the host, one per group */
  gmm_layout layout;        /* shared by all of its non-empty matrices */
  uint32_t alignment_bytes; /* divides every address and every stride that is not 1 */
} gmm_operand;

typedef struct gmm_shape {
  int32_t m, n, k;
} gmm_shape;

/* Host offsets are valid, contiguous 32-bit ends. Device offsets may hold anything. */
typedef struct gmm_offsets {
  const void* data;
  int64_t stride;
  uint32_t on_device, is_64_bit, are_sizes;
} gmm_offsets;

/* Integers or floats, or none if `data` is null. Those on the host are valid and contiguous, and
 * their integers have 64 bits. Those on the device may hold anything. */
typedef struct gmm_table {
  const void* data;
  int64_t stride;
  uint32_t on_device, is_64_bit;
} gmm_table;

/* Ragged rows whose groups choose among `adapters` matrices of `b`. */
typedef struct gmm_segments {
  uint32_t adapters;
  gmm_table ids;              /* for each group; without them, group i has adapter i */
  gmm_table ranks, scales;    /* for each adapter */
  uint32_t rank_limits_depth; /* or else the columns */
  /* There are then no offsets, and `ids` are for each row. Without `grouping`, each row is a group.
   * With it each adapter is one: it has room for `adapters` + 1 ends and then the rows' order. */
  uint32_t has_ids_per_row;
  int32_t* grouping;
  uint32_t is_grouped; /* whether an earlier launch has filled `grouping` */
} gmm_segments;

/* A null stream is the device's default stream. */
typedef struct gmm_queue {
  int32_t device;
  /* Whether a graph that captures a launch may let a kernel start before the last has ended. */
  uint32_t keeps_programmatic_edges;
  void* stream;
} gmm_queue;

/* For each group: d = alpha * a * b + bias, plus the old d when accumulating. */
typedef struct gmm_launch {
  uint32_t struct_size;
  uint32_t kernel; /* index into the table's `kernels` */
  gmm_form form;
  gmm_dtype input, output, bias_dtype;
  uint32_t groups;
  gmm_shape shape;         /* a ragged dimension holds its total */
  const gmm_shape* shapes; /* GMM_LIST: on the host, one per group */
  gmm_operand a, b, d;
  gmm_operand bias; /* one row per group */
  gmm_offsets offsets;
  float alpha;
  uint32_t has_bias, accumulate, keep_tail;
  uint32_t sms;        /* how many the kernel may occupy */
  uint32_t shares_sms; /* whether that is fewer than the device has */
  void* workspace;     /* dirty, aligned to GMM_WORKSPACE_ALIGNMENT */

  const gmm_segments* segments;
  gmm_table addresses; /* if set, each adapter's is added to `b.first.data` */
  /* Further work on the same segments, which differs only in its operands and their n and k. */
  const struct gmm_launch* next_slice;

  /* groupmm_shim_experts.h has these. */
  const struct gmm_scales* scales;
  const struct gmm_activating* activating;
  const struct gmm_pass* pass;
  const struct gmm_sparsity* sparsity; /* groupmm_shim_sparse.h */

  /* If not 0, ragged depth is summed in pieces of at most this, a multiple of GMM_PIECE_GRANULE.
   * The kernel can then write f32, and there is a group. */
  uint32_t piece_depth;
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
  uint32_t abi_version, struct_size;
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
  /* The most blocks that a cluster can have in the queue's context. Set if any kernel has one. */
  gmm_status (*largest_cluster)(gmm_queue, uint32_t* blocks, gmm_error*);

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
