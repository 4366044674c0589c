// A whole program, so that clang's own registration and launch code calls the interpreter. It
// prints the version and a line for each device, and declares what it needs of HIP's headers.
#define DEVICE __attribute__((device))

using size_t = unsigned long;
using hipStream_t = struct Stream*;
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1) : x(x), y(1), z(1) {}
};
struct Properties {
  char name[256], identifiers[32];
  size_t totalGlobalMem, sharedMemPerBlock;
  char limits[84];
  int multiProcessorCount;
  char features[768], gcnArchName[256], rest[56];
};

extern "C" {
int __hipPushCallConfiguration(dim3, dim3, size_t = 0, hipStream_t = nullptr);
int hipGetDeviceCount(int*);
int hipGetDevicePropertiesR0600(Properties*, int);
int hipGetLastError();
int hipLaunchKernel(const void*, dim3, dim3, void**, size_t, hipStream_t);
int hipMemcpyFromSymbol(void*, const void*, size_t, size_t, int);
int hipMemcpyToSymbol(const void*, const void*, size_t, size_t, int);
int hipRuntimeGetVersion(int*);
int hipSetDevice(int);
int printf(const char*, ...);
}

DEVICE int total = 1000;
DEVICE int bonus;
DEVICE int* bonus_pointer = &bonus;
DEVICE const int kPrimes[] = {2, 3, 5, 7, 11, 13, 17, 19};

// Over a grid of 2 x 4 threads it adds 77 * scale + 8 * (bonus + 2).
__attribute__((global)) void add(char scale) {
  const int thread = __builtin_amdgcn_workgroup_id_x() * __builtin_amdgcn_workgroup_size_x() +
                     __builtin_amdgcn_workitem_id_x();
  const int term = kPrimes[thread] * scale + *bonus_pointer + __builtin_amdgcn_grid_size_x() / 4;
  __atomic_fetch_add(&total, term, __ATOMIC_RELAXED);
}

int main() {
  constexpr int kCopyDefault = 4;
  int version, count;
  hipRuntimeGetVersion(&version);
  printf("%d\n", version);
  if (int status = hipGetDeviceCount(&count)) return status;
  for (int device = 0; device < count; ++device) {
    Properties properties;
    hipGetDevicePropertiesR0600(&properties, device);
    hipSetDevice(device);
    hipMemcpyToSymbol(&bonus, &device, sizeof device, 0, kCopyDefault);
    add<<<2, 4>>>(2);
    int status = hipGetLastError(), sum = 0;
    hipMemcpyFromSymbol(&sum, &total, sizeof sum, 0, kCopyDefault);
    printf("%s, %s, %d CUs, %zu KiB: status %d, sum %d\n", properties.name, properties.gcnArchName,
           properties.multiProcessorCount, properties.sharedMemPerBlock >> 10, status, sum);
  }
}
