/* A shim for the loader's tests. Its one device is host memory, and it computes only f32
 * GEMMs, plain or activated. Macros make it misbehave. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "groupmm_shim.h"

#ifndef TABLE
#define TABLE &table
#endif
#ifndef DEVICES
#define DEVICES 1
#endif
#ifndef ARCHITECTURE
#define ARCHITECTURE 80
#endif
#ifndef FAULT
#define FAULT NO_FAULT
#endif
/* If it is 1, the caller destroys its context after each self-test, and makes another. */
#ifndef CHANGES_CONTEXT
#define CHANGES_CONTEXT 0
#endif

/* How many calls fail before there is a context. */
#ifndef BUSY
#define BUSY 0
#endif

/* A stream is the number of its context. */
static uintptr_t context = 1;

/* What all of its kernels get wrong. */
enum {
  NO_FAULT,
  SUMS,
  ALPHA,
  BIAS,
  ACCUMULATION,
  KEPT_TAIL,
  LISTED_WEIGHTS,
  LISTED_SHAPES,
  GATES,
  HIDDEN,
  HIDDEN_GRADIENT,
  PARTIALS
};

/* In order of their claimed speed. There is a fourth if FOURTH has its further fields. */
enum { WRONG, FAILING, RIGHT };

static const gmm_format_pair f32 = {{GMM_F32}, {GMM_F32}}, f16 = {{GMM_F16}, {GMM_F16}};

#define KERNEL(name, speed, ...)                                                               \
  {name,                                                                                       \
   "sm80",                                                                                     \
   80,                                                                                         \
   89,                                                                                         \
   .formats = &f32,                                                                            \
   .format_count = 1,                                                                          \
   .outputs = 1 << GMM_F32,                                                                    \
   .features = GMM_TAKES_RAGGED_ROWS | GMM_TAKES_RAGGED_K | GMM_TAKES_LIST | GMM_TAKES_ALPHA | \
               GMM_TAKES_OPERAND_LISTS | GMM_TAKES_BIAS | GMM_TAKES_ACCUMULATE |               \
               GMM_TAKES_SPLIT_K | GMM_TAKES_HIDDEN,                                           \
   .tile = {64, 64, 8},                                                                        \
   .sms_per_tile = 1,                                                                          \
   .macs_per_cycle = speed,                                                                    \
   __VA_ARGS__}
static const gmm_kernel kernels[] = {
    KERNEL("wrong", 3),
    KERNEL("failing", 2),
    KERNEL("right", 1),
#ifdef FOURTH
    KERNEL("fourth", 1, FOURTH),
#endif
};

static gmm_status device_count(int32_t* count, gmm_error* error) {
  *count = DEVICES;
  return GMM_OK;
}

static gmm_status device_info(int32_t device, gmm_device* info, gmm_error* error) {
  *info = (gmm_device){"Fake GPU", "", ARCHITECTURE, 4};
  snprintf(info->architecture, sizeof info->architecture, "sm%d", ARCHITECTURE);
  return GMM_OK;
}

static float* at(gmm_matrix matrix, int row, int col) {
  return (float*)matrix.data + row * matrix.row_stride + col * matrix.col_stride;
}

static gmm_matrix of(const gmm_operand* operand, int group) {
  if (operand->list) return operand->list[group];
  gmm_matrix matrix = operand->first;
  matrix.data = (float*)matrix.data + group * operand->group_stride;
  return matrix;
}

/* One row, from its `sums`. Its functions are those of the self-test. */
static void activate(const gmm_gemm* gemm, int row, const float* sums) {
  const gmm_activation* given = gemm->epilogue.activation;
  const gmm_formula f = given->formula;
  const float* hidden = given->is_backward ? at(given->hidden, row, 0) : sums;
  if (!given->is_backward && given->hidden.data && FAULT != HIDDEN) {
    memcpy(at(given->hidden, row, 0), sums, gemm->shape.n * sizeof(float));
  }
  for (int col = 0; col < given->width; ++col) {
    const int alternates = f.gating == GMM_INTERLEAVED && FAULT != GATES;
    const int gate = alternates ? 2 * col : col, up = alternates ? gate + 1 : given->width + col;
    const float x = fminf(hidden[gate], f.limit), u = f.gating == GMM_UNGATED ? 0 : hidden[up];
    const float up_term = fmaxf(fminf(u, f.limit), -f.limit) + f.up_offset;
    const float sigmoid = 1 / (1 + expf(-f.linear * x));
    const int squares = f.function == GMM_SQUARED_RELU;
    const float height = x * (squares ? fmaxf(x, 0) : sigmoid);
    const float slope = squares ? 2 * fmaxf(x, 0) : sigmoid + f.linear * height * (1 - sigmoid);
    const float weight = given->is_backward ? given->weight_of_row[row] : 1;
    *at(gemm->d.first, row, col) = weight * height * up_term;
    if (!given->is_backward) continue;
    const float gradient = (FAULT == HIDDEN_GRADIENT ? 1 : weight) * sums[col];
    float* gradients = at(given->hidden_gradient, row, 0);
    gradients[gate] = hidden[gate] > f.limit ? 0 : gradient * slope * up_term;
    if (f.gating != GMM_UNGATED) gradients[up] = fabsf(u) > f.limit ? 0 : gradient * height;
    float* partial = at(given->partials, row, FAULT == PARTIALS ? 0 : col / GMM_BLOCK);
    *partial = (col % GMM_BLOCK ? *partial : 0) + sums[col] * height * up_term;
  }
}

static void multiply(const gmm_gemm* gemm, int kernel, int group) {
  const int is_list = gemm->form == GMM_LIST, is_gradient = gemm->form == GMM_RAGGED_K;
  if (is_list && FAULT == LISTED_SHAPES) return;
  const gmm_shape shape = is_list ? gemm->shapes[group] : gemm->shape;
  int rows[] = {0, shape.m}, ks[] = {0, shape.k};
  if (!is_list) {
    const int32_t* ends = gemm->offsets.data;
    int* ragged = is_gradient ? ks : rows;
    ragged[0] = group ? ends[group - 1] : 0, ragged[1] = ends[group];
  }
  const int takes_the_first = FAULT == LISTED_WEIGHTS && gemm->b.list && !is_list;
  const gmm_matrix a = of(&gemm->a, group), b = of(&gemm->b, takes_the_first ? 0 : group);
  for (int row = rows[0]; row < rows[1]; ++row) {
    float sums[shape.n];
    for (int col = 0; col < shape.n; ++col) {
      float sum = kernel == WRONG || FAULT == SUMS;
      for (int i = ks[0]; i < ks[1]; ++i) sum += *at(a, row, i) * *at(b, i, col);
      sums[col] = (FAULT == ALPHA ? 1 : gemm->epilogue.alpha) * sum;
      if (gemm->epilogue.has_bias && FAULT != BIAS)
        sums[col] += *at(of(&gemm->epilogue.bias, group), 0, col);
      if (gemm->epilogue.activation) continue;
      float* d = at(of(&gemm->d, group), row, col);
      *d = sums[col] + (gemm->epilogue.accumulate && FAULT != ACCUMULATION ? *d : 0);
    }
    if (gemm->epilogue.activation) activate(gemm, row, sums);
  }
}

static gmm_status launch(gmm_queue queue, const gmm_launch* launch, gmm_error* error) {
  const gmm_gemm* gemm = &launch->work.gemm;
  if (queue.stream && (uintptr_t)queue.stream != context) {
    strcpy(error->message, "the context is destroyed");
    return GMM_FAILED;
  }
  const int is_known = kernels[launch->kernel].operation != GMM_BIAS_GRADIENT && !gemm->segments;
  if (launch->kernel == FAILING || gemm->a.format.element != GMM_F32 || !is_known) {
    strcpy(error->message, "no kernel image");
    return GMM_FAILED;
  }
  for (uint32_t group = 0; group < gemm->groups; ++group) multiply(gemm, launch->kernel, group);
  const int keeps_tail =
      gemm->epilogue.accumulate || (gemm->epilogue.keep_tail && FAULT != KEPT_TAIL);
  if (gemm->form == GMM_RAGGED_ROWS && !keeps_tail) {
    const int32_t* ends = gemm->offsets.data;
    for (int row = ends[gemm->groups - 1]; row < gemm->shape.m; ++row) {
      memset(at(gemm->d.first, row, 0), 0, gemm->shape.n * sizeof(float));
    }
  }
  return GMM_OK;
}

static gmm_status allocate(gmm_queue queue, size_t bytes, void** memory, gmm_error* error) {
  strcpy(error->message, "out of memory");
  *memory = bytes < 1 << 24 ? calloc(bytes, 1) : NULL;
  return *memory ? GMM_OK : GMM_OUT_OF_MEMORY;
}

static gmm_status release(gmm_queue queue, void* memory, gmm_error* error) {
  free(memory);
  return GMM_OK;
}

static gmm_status copy(gmm_queue queue, void* to, const void* from, size_t bytes, gmm_error* e) {
  memcpy(to, from, bytes);
  return GMM_OK;
}

static gmm_status fill(gmm_queue queue, void* to, uint8_t byte, size_t bytes, gmm_error* error) {
  memset(to, byte, bytes);
  return GMM_OK;
}

static gmm_status create_stream(gmm_queue queue, void** stream, gmm_error* error) {
  *stream = (void*)context;
  return GMM_OK;
}

static gmm_status context_id(gmm_queue queue, uint64_t* id, gmm_error* error) {
  static int calls;
  strcpy(error->message, "the device is busy");
  *id = context;
  return calls++ < BUSY ? GMM_FAILED : GMM_OK;
}

static gmm_status succeed(gmm_queue queue, gmm_error* error) { return GMM_OK; }

static gmm_status poll_flag(gmm_queue queue, uint32_t* flag, gmm_error* error) {
  *flag = 0;
  return GMM_OK;
}

static gmm_status outside_capture(gmm_queue q, void (*work)(void*), void* argument, gmm_error* e) {
  work(argument);
  context += CHANGES_CONTEXT;
  return GMM_OK;
}

static const gmm_shim table = {
    .runtime_version = 13000,
    .kernel_count = sizeof kernels / sizeof *kernels,
    .kernels = kernels,
    .device_count = device_count,
    .device_info = device_info,
    .init = succeed,
    .poll_flag = poll_flag,
    .context_id = context_id,
    .launch = launch,
    .fill = fill,
    .allocate = allocate,
    .release = release,
    .copy = copy,
    .create_stream = create_stream,
    .destroy_stream = succeed,
    .synchronize = succeed,
    .outside_capture = outside_capture,
};

const gmm_shim* groupmm_shim_entry(void) { return TABLE; }
