/* What the C tests share. */
#include <groupmm.h>
#include <stdio.h>
#include <string.h>

static int failures;

#define EXPECT(condition)                                                                  \
  do {                                                                                     \
    if (!(condition)) {                                                                    \
      printf("line %d: %s; last error: %s\n", __LINE__, #condition, groupmm_last_error()); \
      ++failures;                                                                          \
    }                                                                                      \
  } while (0)

#define FAILS(call, status, words) \
  EXPECT((call) == GROUPMM_##status && strstr(groupmm_last_error(), words))

#define HOLDS(array, ...)                                           \
  do {                                                              \
    const float expected[] = {__VA_ARGS__};                         \
    for (size_t i = 0; i < sizeof expected / sizeof *expected; ++i) \
      EXPECT((array)[i] == expected[i]);                            \
  } while (0)

/* Makes a struct that of an earlier header, which garbage follows. */
#define END_BEFORE(given, field)                                            \
  ((given).struct_size = (size_t)((char*)&(given).field - (char*)&(given)), \
   memset((char*)&(given) + (given).struct_size, 0xa5, sizeof(given) - (given).struct_size))

static groupmm_tensor dense(void* data, int32_t rank, int64_t i, int64_t j, int64_t k) {
  groupmm_tensor tensor = {data, GROUPMM_F32, rank, {i, j, k}, {j * k, k, 1}};
  return tensor;
}

static inline groupmm_tensor typed(groupmm_dtype dtype, groupmm_tensor tensor) {
  tensor.dtype = dtype;
  return tensor;
}

static int report(void) {
  printf("%d failures\n", failures);
  return failures != 0;
}
