/* A shim for the loader's tests. Its one device is host memory, and it computes only dense f32
 * ragged rows and weight gradients with host offsets. Macros make it misbehave. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "groupmm_shim.h"

#ifndef VERSION
#define VERSION GMM_ABI_VERSION
#endif
#ifndef TABLE_BYTES
#define TABLE_BYTES sizeof(gmm_shim)
#endif
#ifndef TABLE
#define TABLE &table
#endif
#ifndef DEVICES
#define DEVICES 1
#endif
#ifndef ARCHITECTURE
#define ARCHITECTURE 80
#endif

/* In order of their claimed speed. */
enum { WRONG, FAILING, RIGHT, KERNELS };

#define KERNEL(name, rate) \
  {name,                   \
   "sm80",                 \
   80,                     \
   89,                     \
   .input = GMM_F32,       \
   .tile_m = 64,           \
   .tile_n = 64,           \
   .tile_k = 8,            \
   .sms_per_tile = 1,      \
   .macs_per_cycle = rate}
static const gmm_kernel kernels[] = {KERNEL("wrong", 3), KERNEL("failing", 2), KERNEL("right", 1)};

static gmm_status device_count(int32_t* count, gmm_error* error) {
  *count = DEVICES;
  return GMM_OK;
}

static gmm_status device_info(int32_t device, gmm_device* info, gmm_error* error) {
  *info = (gmm_device){"Fake GPU", "", ARCHITECTURE, 4};
  snprintf(info->architecture, sizeof info->architecture, "sm%d", ARCHITECTURE);
  return GMM_OK;
}

static gmm_status launch(gmm_queue queue, const gmm_launch* launch, gmm_error* error) {
  if (launch->kernel == FAILING) {
    strcpy(error->message, "no kernel image");
    return GMM_FAILED;
  }
  const int32_t *ends = launch->offsets.data, n = launch->shape.n, k = launch->shape.k;
  const float *a = launch->a.first.data, *b = launch->b.first.data;
  float* d = launch->d.first.data;
  const int32_t m = launch->shape.m, is_gradient = launch->form == GMM_RAGGED_DEPTH;
  memset(d, 0, sizeof(float) * m * n * (is_gradient ? launch->groups : 1));
  for (uint32_t group = 0, row = 0; group < launch->groups; ++group) {
    for (; row < ends[group]; ++row) {
      for (int i = 0; i < (is_gradient ? m : k) * n; ++i) {
        if (is_gradient) {
          d[group * m * n + i] += a[row * m + i / n] * b[row * n + i % n];
        } else {
          d[row * n + i % n] += a[row * k + i / n] * b[group * k * n + i];
        }
      }
    }
  }
  d[0] += launch->kernel == WRONG;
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

static gmm_status create_stream(gmm_queue queue, void** stream, gmm_error* error) { return GMM_OK; }

static gmm_status succeed(gmm_queue queue, gmm_error* error) { return GMM_OK; }

static gmm_status poll_flag(gmm_queue queue, uint32_t* flag, gmm_error* error) {
  *flag = 0;
  return GMM_OK;
}

static gmm_status outside_capture(gmm_queue q, void (*work)(void*), void* argument, gmm_error* e) {
  work(argument);
  return GMM_OK;
}

static const gmm_shim table = {
    .abi_version = VERSION,
    .struct_size = TABLE_BYTES,
    .runtime_version = 13000,
    .kernel_count = KERNELS,
    .kernels = kernels,
    .device_count = device_count,
    .device_info = device_info,
    .init = succeed,
    .poll_flag = poll_flag,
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
