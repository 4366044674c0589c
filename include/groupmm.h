/* groupmm's C API: grouped GEMM, or many matrix products of different sizes in one launch.
 *
 * For each group g it computes out[g] = alpha * a[g] * b[g] + bias[g], accumulated in f32 and
 * rounded once. Any thread may call any function. None aborts the process, or changes the current
 * device.
 *
 *   groupmm_problem problem = GROUPMM_PROBLEM_INIT;
 *   ... set its form, device and operands ...
 *   size_t bytes;
 *   if (groupmm_workspace_bytes(&problem, NULL, &bytes) != GROUPMM_OK ||
 *       groupmm_run(&problem, NULL, workspace, bytes, stream) != GROUPMM_OK)
 *     fprintf(stderr, "%s\n", groupmm_last_error());
 *
 * The structs that begin with their size may grow at the end. A later library takes the earlier
 * sizes too, and leaves the fields that they lack as zeros. It refuses a larger size than its own.
 * A `reserved` field is never read: it fills padding, so that the next field changes the size. */
#ifndef GROUPMM_H
#define GROUPMM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Each failure leaves a message for groupmm_last_error. Arguments are refused before any write. */
typedef enum groupmm_status {
  GROUPMM_OK = 0,
  GROUPMM_INVALID_ARGUMENT = 1, /* a pointer, shape, stride, offset or setting breaks a rule */
  GROUPMM_INVALID_TYPE = 2,     /* an operand has a type that the call does not take */
  GROUPMM_UNSUPPORTED = 3,      /* the kernel that GROUPMM_KERNEL forces cannot serve the call */
  GROUPMM_UNAVAILABLE = 4,      /* the device cannot be used; the message has the remedy */
  GROUPMM_OUT_OF_MEMORY = 5,
  GROUPMM_RUNTIME_ERROR = 6, /* the GPU's runtime reported a failure */
  GROUPMM_BAD_OFFSETS = 7,   /* of an earlier call: see groupmm_run and groupmm_check_device */
  GROUPMM_INTERNAL_ERROR = 8 /* a fault in groupmm; please report it */
} groupmm_status;

typedef enum groupmm_runtime { GROUPMM_CPU = 1, GROUPMM_CUDA = 2, GROUPMM_HIP = 3 } groupmm_runtime;

typedef struct groupmm_device {
  groupmm_runtime runtime;
  int32_t index; /* in that runtime's numbering; 0 for the CPU */
} groupmm_device;

/* `a` and `b` are BF16, F16 or F32, and a bias or an output is their type or F32. With scales they
 * are both of one FP8 format, and a bias or an output is any of those three. */
typedef enum groupmm_dtype {
  GROUPMM_BF16 = 1,
  GROUPMM_F16 = 2,
  GROUPMM_F32 = 3,
  GROUPMM_I32 = 4,
  GROUPMM_I64 = 5,
  GROUPMM_E4M3 = 6,      /* OCP's FP8, up to 448 */
  GROUPMM_E4M3_FNUZ = 7, /* that of AMD's gfx942, up to 240 */
  GROUPMM_E8M0 = 8,      /* a power of two, for scales */
  GROUPMM_U8 = 9         /* the bytes of quantised weights */
} groupmm_dtype;

#define GROUPMM_MAX_RANK 4

/* Any strides and alignment work. A transpose is a swap of two lengths and their strides. */
typedef struct groupmm_tensor {
  void* data; /* only an output's is written; an empty tensor's may be NULL */
  groupmm_dtype dtype;
  int32_t rank; /* 1 to 4, or 0 where there is no tensor */
  int64_t shape[GROUPMM_MAX_RANK];
  int64_t strides[GROUPMM_MAX_RANK]; /* in elements, and not negative */
} groupmm_tensor;

/* Either `tensor`, in which the groups are packed or stacked, or a list with a tensor for each. */
typedef struct groupmm_operand {
  groupmm_tensor tensor;
  const groupmm_tensor* list; /* on the host; it is not read after the call returns */
  int64_t list_length;
} groupmm_operand;

/* T is the ragged dimension, and G the number of groups. Any stack of G may be a list. */
typedef enum groupmm_form {
  GROUPMM_RAGGED_ROWS = 1,    /* [T, K] x [G, K, N] -> [T, N] */
  GROUPMM_RAGGED_DEPTH = 2,   /* ragged K: [M, T] x [T, N] -> [G, M, N] */
  GROUPMM_RAGGED_COLUMNS = 3, /* [G, M, K] x [K, T] -> [M, T] */
  GROUPMM_BATCHED = 4,        /* [G, M, K] x [G, K, N] -> [G, M, N] */
  GROUPMM_LIST = 5,           /* three lists, in which each group has its own M, N and K */
  /* A bias gradient, with no `b`. `a` is [T, N] with sizes or offsets, or else [G, M, N], and
   * `out` is [G, N]. A list of [M, N] gives a list of [N]. */
  GROUPMM_COLUMN_SUMS = 6
} groupmm_form;

/* Which FP8 elements share a scale, which is F32. An element stands for its value times its scale.
 * These are the shapes of the scales of [T, K] and of [G, K, N], with quotients rounded up. */
typedef enum groupmm_scaling {
  GROUPMM_TENSOR_SCALES = 1, /* [1] and [G] */
  GROUPMM_ROW_SCALES = 2,    /* [T] and [G, N] */
  GROUPMM_BLOCK_SCALES = 3   /* [T, K / 128] and [G, K / 128, N / 128] */
} groupmm_scaling;

/* The tensors of each format, as checkpoints store them. 4-bit codes are contiguous along K, and a
 * byte has the even K in its low nibble. Scales in E8M0, and those of NVFP4, may be given as U8. */
typedef enum groupmm_weight_format {
  GROUPMM_MXFP4 = 1, /* U8 [E, N, K / 2], and E8M0 scales [E, N, K / 32] */
  /* U8 [E, N, K / 2], E4M3 scales [E, N, K / 16], and F32 `global_scales` [E] or [E, N]. */
  GROUPMM_NVFP4 = 2,
  /* Unsigned codes in I32 [E, N, K / 8], and BF16, F16 or F32 scales [E, N, K / g], where g is K or
   * a multiple of 32. Any `zero_points` are I32 [E, N / 8, K / g], rounded up and packed along N.
   * Without them, each is 8. */
  GROUPMM_INT4 = 3,
  /* Either E4M3, [E, N, K]. The scales are as a layer's `scale_in`, with K last, or [E, N, K / g].
   */
  GROUPMM_FP8 = 4
} groupmm_weight_format;

/* Stands for a stack [E, K, N], beside rows of BF16, F16 or F32. A weight is (code - zero point) *
 * (scale * global scale) in F32, rounded to the rows' type. */
typedef struct groupmm_quantized {
  size_t struct_size;
  groupmm_weight_format format;
  int32_t is_transposed; /* whether it stands for [E, N, K], as the gradient of the rows needs */
  groupmm_tensor packed, scales;
  groupmm_tensor global_scales, zero_points; /* left as zeros unless the format has them */
} groupmm_quantized;

/* How other libraries store int4 weights. All have `scales` [E, K / g, N], and I32 `qzeros`
 * [E, K / g, N / 8]. */
typedef enum groupmm_int4_layout {
  GROUPMM_GPTQ = 1,    /* `qweight` is I32 [E, K / 8, N], and each zero point is stored less one */
  GROUPMM_GPTQ_V2 = 2, /* the same, with the zero points as they are */
  GROUPMM_AWQ = 3      /* `qweight` is I32 [E, K, N / 8], with a word's even columns first */
} groupmm_int4_layout;

typedef struct groupmm_problem {
  size_t struct_size;
  groupmm_form form;
  groupmm_device device; /* where all tensors are */
  groupmm_operand a, b, out;
  groupmm_operand bias; /* [G, N], or [G, M] for ragged columns; or left as zeros */
  /* A ragged form takes one of these: G integers that are each group's length, or its end. Rows
   * past the last group are zeroed. */
  groupmm_tensor sizes, offs;
  /* If set, those are in host memory, and are read and checked during the call. On a GPU they are
   * read when the kernel runs, and bad ones are clamped. */
  int32_t groups_on_host;
  /* For ragged rows in FP8, or left as zeros. */
  groupmm_tensor scale_a, scale_b;
  groupmm_scaling scaling;
  int32_t reserved;
  /* If set, these take the place of `b` in ragged rows or a batch, or of `a` in ragged columns.
   * That operand is left as zeros. */
  const groupmm_quantized* quantized;
} groupmm_problem;

typedef struct groupmm_options {
  size_t struct_size;
  float alpha;             /* scales a * b, but not the bias or the old output */
  int32_t accumulate;      /* adds to the output */
  int32_t keep_tail;       /* leaves the rows past the last group alone */
  int32_t batch_invariant; /* makes each ragged row's bits independent of the other rows */
  int32_t allow_tf32;      /* lets a GPU round F32 inputs to TF32 */
  int32_t max_sms;         /* the most multiprocessors to occupy, or 0 for all */
  int64_t rows_hint;       /* how many rows a non-empty group usually has, or 0 if unknown */
} groupmm_options;

/* A [K, N] matrix for each of S adapters. */
typedef struct groupmm_weights {
  groupmm_operand matrices; /* a stack or a list, or left as zeros for the pointers below */
  /* S addresses of type I64. Each matrix begins `offset` elements further on, in the type of `x`.
   * Only those that some row uses are read, and only within their rank. */
  groupmm_tensor addresses;
  int64_t offset, shape[2], strides[2]; /* left as zeros without `addresses` */
} groupmm_weights;

/* One output of a call on segments, such as Q, K or V, and the weights that produce it. */
typedef struct groupmm_slice {
  groupmm_tensor out;   /* [T, N] */
  groupmm_weights a, b; /* `b` is only for GROUPMM_LORA */
} groupmm_slice;

typedef enum groupmm_segment_form {
  GROUPMM_SHRINK = 1, /* out = scale * x * a, where a rank limits N and the rest is as the tail */
  GROUPMM_EXPAND = 2, /* the same, where a rank limits K */
  /* out += scale * x * a * b for each output, such as Q, K and V, where `a` is [S, K, R] and `b`
   * [S, R, N]. x * a is rounded to the type of `x`. */
  GROUPMM_LORA = 3
} groupmm_segment_form;

/* Rows that choose their weights among adapters. One with a negative id is treated as the tail. */
typedef struct groupmm_segments {
  size_t struct_size;
  groupmm_segment_form form;
  groupmm_device device;
  groupmm_tensor x;            /* [T, K] */
  const groupmm_slice* slices; /* on the host: one, or for GROUPMM_LORA any number */
  int64_t slice_count;
  /* Segment i ends at `offs[i]` and uses adapter `ids[i]`, or i without `ids`. Without `offs`,
   * `ids` has one for each row, in any order. */
  groupmm_tensor offs, ids;
  groupmm_tensor ranks, scales; /* for each adapter, or left as zeros; scales are F32 */
  /* As `groups_on_host`, for those four and for any addresses. */
  int32_t tables_on_host;
  int32_t reserved;
} groupmm_segments;

/* Makes `out` and `scales` stand for `x`, as the `a` and `scale_a` of an FP8 GEMM. A scale is
 * the largest magnitude among its elements over the format's largest value, but at least FLT_MIN.
 * Each element is divided by it, and rounded to nearest even. */
typedef struct groupmm_quantization {
  size_t struct_size;
  groupmm_scaling scaling;
  groupmm_device device;
  groupmm_tensor x, out; /* [T, K]; the type of `out` decides the format */
  groupmm_tensor scales;
} groupmm_quantization;

/* With a gate, each row of the first GEMM's output is gates and then ups. */
typedef enum groupmm_activation {
  /* silu(gate) * up. With `gate_limit`, gates are first clamped to at most it, and ups to within.
   */
  GROUPMM_SWIGLU = 1,
  GROUPMM_GEGLU = 2,      /* gelu(gate) * up */
  GROUPMM_GEGLU_TANH = 3, /* the same, with GELU's approximation by tanh */
  /* gate * sigmoid(gate_alpha * gate) * (up + 1), where gates and ups alternate instead. Gates are
   * first clamped to at most `gate_limit`, and ups to within it. The model has 1.702 and 7. */
  GROUPMM_GPT_OSS = 4,
  /* These five have no gate. */
  GROUPMM_SILU = 5,
  GROUPMM_GELU = 6,
  GROUPMM_GELU_TANH = 7,
  GROUPMM_RELU = 8,
  GROUPMM_RELU2 = 9, /* its square */

  GROUPMM_GPT_OSS_HALVES = 10, /* as GROUPMM_GPT_OSS, with the gates first */
  /* min(silu(gate), gate_limit) * up, with ups clamped to within `gate_limit`. */
  GROUPMM_SWIGLU_STEP = 11,
  /* gate_softcap * tanh(gate / gate_softcap) * sigmoid(gate) * up. With `up_softcap`, each up is
   * first replaced by up_softcap * tanh(up / up_softcap). */
  GROUPMM_SWIGLU_SOFTCAP = 12,
  GROUPMM_REGLU = 13, /* relu(gate) * up */
  GROUPMM_REGLU2 = 14 /* relu(gate)^2 * up */
} groupmm_activation;

typedef enum groupmm_pass { GROUPMM_FORWARD = 1, GROUPMM_BACKWARD = 2 } groupmm_pass;

/* A low-rank adapter of one of a layer's GEMMs, or left as zeros. For weights of [E, K, N], that
 * GEMM gains (scale * rows * a) * b, whose first product is rounded to the type of `x`. */
typedef struct groupmm_lora {
  /* [E, K, r] and [E, r, N], in the type of `x` or F32. With 1 for E, all experts share one. Or
   * else both are as PEFT stores them: [E * r, K] and [N, r * E]. */
  groupmm_tensor a, b;
  groupmm_tensor da,
      db;      /* the backward pass writes those that are set, or with `accumulate` adds */
  float scale; /* not 0 */
  int32_t reserved;
} groupmm_lora;

/* A layer of E experts. A slot is one of a token's top_k choices. Each token becomes the sum, over
 * its slots, of the routing weight times activation(x * w_in + bias_in) * w_out + bias_out with the
 * slot's expert. The first GEMM's output and the activations are rounded to the type of `x`. So is
 * the second GEMM's output, but in F16 the routing weight is applied first. A slot whose id is
 * negative, or E or more, belongs to an expert on another rank, and adds nothing.
 *
 * In place of `expert_ids`, one of `offs`, `sizes` and `counts` may describe tokens that are
 * already in their experts' order. Each then has one slot. Tokens of no expert may hold anything.
 * Their rows of `y` and `dx` are zeroed, or left alone with `keep_tail`.
 *
 * The activations have a width of I. W is 2 I with a gate, and else I. A pass ignores the fields
 * that are only the other's, so one struct serves both. */
typedef struct groupmm_moe {
  size_t struct_size;
  groupmm_pass pass;
  groupmm_device device;
  groupmm_activation activation;
  float gate_alpha, gate_limit; /* 0 unless the activation takes them */
  groupmm_tensor x;             /* [T, H], or with `counts` [E, capacity, H] */
  /* [T, top_k]: I32 or I64, and BF16, F16 or F32. Without ids, the weights have the shape of `x`
   * less H. If they are left as zeros, each is 1. */
  groupmm_tensor expert_ids, expert_weights;
  groupmm_operand w_in, w_out;      /* [E, H, W] and [E, I, H] */
  groupmm_tensor bias_in, bias_out; /* [E, W] and [E, H]; each may be left as zeros */
  /* The scales of FP8 weights of [E, K, N], or left as zeros. Those get no gradients. They
   * are F32, BF16, F16 or E8M0, and their shape says what one covers, with quotients rounded up:
   * [E, K / b, N / b] for blocks of 128, 64 or 32; [E, K / b, 2, I / b] where gates and ups have
   * blocks apart; [E, K / 32, N]; [E, N] for each channel; [E, 2] for gates and ups; or [E]. */
  groupmm_tensor scale_in, scale_out;
  /* [T * top_k, W], in the type of `x`. The forward pass writes it for the backward one, unless it
   * is left as zeros. */
  groupmm_tensor saved;
  groupmm_tensor y;  /* the forward pass writes it, in the shape of `x` */
  groupmm_tensor dy; /* the backward pass reads it: the gradient of `y`, in the type of `x` */
  /* The backward pass writes those that are set, each in the shape of its input. With `accumulate`,
   * it adds to the last four. */
  groupmm_tensor dx, d_expert_weights;
  groupmm_operand dw_in, dw_out;
  groupmm_tensor d_bias_in, d_bias_out;
  /* Integers that make id i name the expert `expert_map[i]`, or left as zeros. An id that is
   * negative or past its end names an expert on another rank. */
  groupmm_tensor expert_map;
  /* [E]: where each expert's tokens end, how many it has, or how many of its capacity it uses. */
  groupmm_tensor offs, sizes, counts;
  int32_t groups_on_host; /* for those three, as in groupmm_problem */
  /* If set, `y` and `dy` are [T, top_k, H]: each slot's weighted row, or zeros, with no sum. */
  int32_t is_unsummed;
  /* If not 0, it replaces the usual bound on the workspace. A forward pass with ids that saves
   * nothing works in as few chunks of tokens as fit. Any other is refused if it needs more. */
  size_t workspace_limit;
  float gate_softcap, up_softcap; /* 0 unless the activation takes them */
  /* If set, `x` has the FP8 type of the weights, and these are its scales: [1], [T], or [T, H / b]
   * for blocks that are no finer than those of `w_in`. `y` is BF16, F16 or F32, and the layer
   * rounds to F16 for the second, and else to BF16. */
  groupmm_tensor x_scale;
  /* With `lora_in`, each row of `saved` has r more columns, rounded up to a multiple of 64. */
  groupmm_lora lora_in, lora_out;
  /* For inference, or left as zeros: each token's adapter, as I32 or I64 in the shape of `x` less
   * H. Factors are then [S, E, K, r] and [S, E, r, N]. A negative id is none. One of S or more is
   * an error on the CPU, and none on a GPU. */
  groupmm_tensor lora_ids;
  /* If set, these take the place of `w_in` and `w_out`, which are left as zeros. */
  const groupmm_quantized *quantized_in, *quantized_out;
} groupmm_moe;

typedef enum groupmm_routing_step {
  /* Sorts the slots of `expert_ids` stably by expert, under any `expert_map`. It writes `offs`,
   * `row_of_slot`, and `row_experts` if that is set. The other steps read the first two. */
  GROUPMM_SORT = 1,
  GROUPMM_GATHER = 2,  /* makes each of `rows` its token times its slot's weight */
  GROUPMM_COMBINE = 3, /* makes each of `tokens` the weighted sum of its rows */
  /* Makes each of `d_expert_weights` the dot product of its slot's token and row. */
  GROUPMM_WEIGHTS_GRADIENT = 4
} groupmm_routing_step;

/* The steps of a layer, for code that runs its own between them. A gather and a combine are each
 * other's gradient. The row of a slot whose expert is on another rank lies past the last offset. It
 * is gathered as zeros, and never read. A step ignores the fields that are only the others'. */
typedef struct groupmm_routing {
  size_t struct_size;
  groupmm_routing_step step;
  groupmm_device device;
  int32_t reserved;
  groupmm_tensor expert_ids, expert_weights, expert_map; /* as in groupmm_moe */
  groupmm_tensor offs;        /* [E], I32: where each expert's rows end */
  groupmm_tensor row_of_slot; /* [T, top_k], I32 */
  groupmm_tensor row_experts; /* [T * top_k], I32: each row's expert, or E past the last offset */
  /* [T, H] and [T * top_k, H]. The one that is written has the other's type, or is F32. */
  groupmm_tensor tokens, rows;
  groupmm_tensor d_expert_weights;
} groupmm_routing;

/* Which blocks a sparse tensor stores. That is [batch, blocks, block, block], and stands for
 * [batch, heads, rows * block, cols * block]. */
typedef struct groupmm_layout {
  int64_t heads, rows, cols; /* in blocks */
  int64_t block;             /* their side: 16, 32, 64 or 128 */
  int64_t blocks;            /* how many all heads store together */
  /* groupmm_layout_bytes on the device, aligned to 4, which groupmm_indexing_run has filled with
   * these sizes. They hold no addresses, so a copy serves on any device with this library. */
  void* tables;
} groupmm_layout;

/* Fills a layout's tables from BSR indices on its device, which are I32 or I64. Block row r of head
 * h has the blocks from `row_starts[h * rows + r]` to the next start. Its columns may come in any
 * order, and a repeated one counts twice. Bad values are errors on the CPU, and clamped on a GPU.
 */
typedef struct groupmm_indexing {
  size_t struct_size;
  groupmm_device device;
  groupmm_layout layout;
  groupmm_tensor row_starts; /* [heads * rows + 1] */
  groupmm_tensor columns;    /* [blocks] */
} groupmm_indexing;

/* Whether `out`, `a` and `b` are sparse or dense, in that order. */
typedef enum groupmm_sparse_mode {
  GROUPMM_SDD = 1,
  GROUPMM_DSD = 2,
  GROUPMM_DDS = 3
} groupmm_sparse_mode;

/* out = alpha * a * b. A dense operand is [batch, heads, rows, cols]. Any operand may lack the
 * batch, and a dense one the heads too. */
typedef struct groupmm_sparse {
  size_t struct_size;
  groupmm_sparse_mode mode;
  groupmm_device device;
  groupmm_layout layout;
  groupmm_tensor a, b, out;
  int32_t is_transposed; /* whether the sparse operand stands for the transpose of each head */
  int32_t reserved;
} groupmm_sparse;

/* Each sets the size, and the defaults. */
#ifdef __cplusplus
#define GROUPMM_PROBLEM_INIT                                                      \
  {                                                                               \
    sizeof(groupmm_problem), {}, {}, {}, {}, {}, {}, {}, {}, 0, {}, {}, {}, 0, {} \
  }
#define GROUPMM_QUANTIZED_INIT                       \
  {                                                  \
    sizeof(groupmm_quantized), {}, 0, {}, {}, {}, {} \
  }
#define GROUPMM_SEGMENTS_INIT {sizeof(groupmm_segments), {}, {}, {}, {}, 0, {}, {}, {}, {}, 0, 0}
#define GROUPMM_QUANTIZATION_INIT                    \
  {                                                  \
    sizeof(groupmm_quantization), {}, {}, {}, {}, {} \
  }
/* clang-format off */
#define GROUPMM_MOE_INIT \
  {sizeof(groupmm_moe), {}, {}, {}, 0, 0, {}, {}, {}, {}, {}, {}, {}, {}, {}, \
   {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, 0, 0, 0, 0, 0, {}, {}, {}, {}, {}, {}}
#define GROUPMM_ROUTING_INIT {sizeof(groupmm_routing), {}, {}, 0, {}, {}, {}, {}, {}, {}, {}, {}, {}}
#define GROUPMM_INDEXING_INIT {sizeof(groupmm_indexing), {}, {}, {}, {}}
#define GROUPMM_SPARSE_INIT {sizeof(groupmm_sparse), {}, {}, {}, {}, {}, {}, 0, 0}
/* clang-format on */
#else
#define GROUPMM_PROBLEM_INIT {.struct_size = sizeof(groupmm_problem)}
#define GROUPMM_QUANTIZED_INIT {.struct_size = sizeof(groupmm_quantized)}
#define GROUPMM_SEGMENTS_INIT {.struct_size = sizeof(groupmm_segments)}
#define GROUPMM_QUANTIZATION_INIT {.struct_size = sizeof(groupmm_quantization)}
#define GROUPMM_MOE_INIT {.struct_size = sizeof(groupmm_moe)}
#define GROUPMM_ROUTING_INIT {.struct_size = sizeof(groupmm_routing)}
#define GROUPMM_INDEXING_INIT {.struct_size = sizeof(groupmm_indexing)}
#define GROUPMM_SPARSE_INIT {.struct_size = sizeof(groupmm_sparse)}
#endif
#define GROUPMM_OPTIONS_INIT {sizeof(groupmm_options), 1.0f, 0, 0, 0, 0, 0, 0}

/* The library's version, such as "1.2.3". */
const char* groupmm_version(void);

/* Why this thread's last failed call failed, or "". It is valid until its next failure. */
const char* groupmm_last_error(void);

/* The device that GROUPMM_BACKEND picks: by default the first usable GPU, or else the CPU. */
groupmm_status groupmm_preferred_device(groupmm_device* device);

/* Loads the device's kernels now, instead of in the first call. It is never required. It returns
 * GROUPMM_UNAVAILABLE if some kind of call has no kernel that passes its self-test. */
groupmm_status groupmm_init(groupmm_device device);

/* Checks a problem as groupmm_run would, and gives the workspace size that it needs. That does not
 * depend on the values of sizes or offsets. `options` may be NULL for the defaults. */
groupmm_status groupmm_workspace_bytes(const groupmm_problem* problem,
                                       const groupmm_options* options, size_t* bytes);

/* Queues the problem on `stream`, a cudaStream_t or hipStream_t of its device. It neither waits nor
 * allocates device memory, so a graph can capture it. The CPU ignores `stream`, and is done when
 * this returns.
 *
 * Once work with bad sizes, offsets or block indices on a GPU has run, the next function here that
 * would queue work on that device returns GROUPMM_BAD_OFFSETS instead, unless it is being captured.
 * It has written nothing, and may be called again.
 *
 * `workspace` is on the device. It may be dirty, have any alignment, and be NULL if none is needed.
 * Nothing else may use it until the stream has passed this call. */
groupmm_status groupmm_run(const groupmm_problem* problem, const groupmm_options* options,
                           void* workspace, size_t workspace_bytes, void* stream);

/* The same two functions, for segments. */
groupmm_status groupmm_segments_workspace_bytes(const groupmm_segments* segments,
                                                const groupmm_options* options, size_t* bytes);
groupmm_status groupmm_segments_run(const groupmm_segments* segments,
                                    const groupmm_options* options, void* workspace,
                                    size_t workspace_bytes, void* stream);

/* For quantising. Of the options, only `max_sms` has an effect. */
groupmm_status groupmm_quantization_workspace_bytes(const groupmm_quantization* quantization,
                                                    const groupmm_options* options, size_t* bytes);
groupmm_status groupmm_quantization_run(const groupmm_quantization* quantization,
                                        const groupmm_options* options, void* workspace,
                                        size_t workspace_bytes, void* stream);

/* Queues the writing of what `weights` stand for to `out`, which has that shape and is BF16, F16 or
 * F32. It is as groupmm_run, but needs no workspace. */
groupmm_status groupmm_dequantize(const groupmm_quantized* weights, const groupmm_tensor* out,
                                  groupmm_device device, void* stream);

/* Fills the tensors of `to` with the nearest values to finite `weights` of [E, K, N]. The shape of
 * its scales decides the size of a block, and it has no zero points. All are in host memory. */
groupmm_status groupmm_quantize_weights(const groupmm_tensor* weights, const groupmm_quantized* to);

/* Fills the tensors of `to`, which is GROUPMM_INT4 with zero points, from those of another layout.
 * All are in host memory. `g_idx` is [E, K] or NULL, and is refused if it has act-order. */
groupmm_status groupmm_repack_int4(groupmm_int4_layout layout, const groupmm_tensor* qweight,
                                   const groupmm_tensor* scales, const groupmm_tensor* qzeros,
                                   const groupmm_tensor* g_idx, const groupmm_quantized* to);

/* Writes E4M3_FNUZ weights and scales that stand for exactly the same values as the given E4M3
 * ones, for the matrix cores of an MI300. Each output has the shape of its input, and the scales
 * have one type: F32, BF16, F16, E8M0 or U8. All are in host memory. A scale is refused if its
 * double would overflow. */
groupmm_status groupmm_fp8_to_fnuz(const groupmm_tensor* weights, const groupmm_tensor* scales,
                                   const groupmm_tensor* to_weights,
                                   const groupmm_tensor* to_scales);

/* For either pass of a layer. `alpha` must be 1, and only the backward pass takes `accumulate`. The
 * workspace does not depend on the ids' values, and carries nothing from one pass to the other. */
groupmm_status groupmm_moe_workspace_bytes(const groupmm_moe* moe, const groupmm_options* options,
                                           size_t* bytes);
groupmm_status groupmm_moe_run(const groupmm_moe* moe, const groupmm_options* options,
                               void* workspace, size_t workspace_bytes, void* stream);

/* Says which kernel each step of the pass gets, and why. As snprintf does, it writes at most
 * `*bytes` to `report`, which ends in a zero. It then sets `*bytes` to the size of the whole. */
groupmm_status groupmm_moe_explain(const groupmm_moe* moe, const groupmm_options* options,
                                   char* report, size_t* bytes);

/* For a step of a routing. It refuses `alpha`, `accumulate` and `keep_tail`. */
groupmm_status groupmm_routing_workspace_bytes(const groupmm_routing* routing,
                                               const groupmm_options* options, size_t* bytes);
groupmm_status groupmm_routing_run(const groupmm_routing* routing, const groupmm_options* options,
                                   void* workspace, size_t workspace_bytes, void* stream);

/* The size of a layout's tables. It does not read `tables`. */
groupmm_status groupmm_layout_bytes(const groupmm_layout* layout, size_t* bytes);

/* For filling a layout's tables. No option has any effect. */
groupmm_status groupmm_indexing_workspace_bytes(const groupmm_indexing* indexing,
                                                const groupmm_options* options, size_t* bytes);
groupmm_status groupmm_indexing_run(const groupmm_indexing* indexing,
                                    const groupmm_options* options, void* workspace,
                                    size_t workspace_bytes, void* stream);

/* For a block-sparse GEMM. */
groupmm_status groupmm_sparse_workspace_bytes(const groupmm_sparse* sparse,
                                              const groupmm_options* options, size_t* bytes);
groupmm_status groupmm_sparse_run(const groupmm_sparse* sparse, const groupmm_options* options,
                                  void* workspace, size_t workspace_bytes, void* stream);

/* Waits for the device. It returns GROUPMM_BAD_OFFSETS if a call since the last check had sizes,
 * offsets or block indices there that were negative, decreasing or past their tensor, or an id, a
 * rank or an address that did not fit its weights. */
groupmm_status groupmm_check_device(groupmm_device device);

#ifdef __cplusplus
}
#endif

#endif /* GROUPMM_H */
