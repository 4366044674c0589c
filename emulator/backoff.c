// Preloaded by `ci/with-emulator.sh --hip`. It makes the runtime's threads sleep where they would
// spin, since the interpreter needs their cores.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <unistd.h>

enum { kLocksBetweenPauses = 64, kPauseMicroseconds = 1000, kHsaWaitStateBlocked = 0 };

// In its software-model mode, ROCr 7.2 takes every event for set once it has woken. Two of its
// threads then lock one mutex over and over.
int pthread_mutex_lock(pthread_mutex_t* mutex) {
  static _Thread_local __typeof__(pthread_mutex_lock)* next;
  static _Thread_local pthread_mutex_t* previous;
  static _Thread_local unsigned locks;
  if (!next) next = dlsym(RTLD_NEXT, __func__);
  locks = mutex == previous ? locks + 1 : 1;
  previous = mutex;
  if (locks % kLocksBetweenPauses == 0) usleep(kPauseMicroseconds);
  return next(mutex);
}

// HIP asks ROCr to spin until the GPU has finished.
int64_t hsa_signal_wait_scacquire(uint64_t signal, int condition, int64_t value, uint64_t timeout,
                                  int wait_state) {
  static _Thread_local __typeof__(hsa_signal_wait_scacquire)* next;
  if (!next) next = dlsym(dlopen("libhsa-runtime64.so.1", RTLD_LAZY | RTLD_NOLOAD), __func__);
  (void)wait_state;
  return next(signal, condition, value, timeout, kHsaWaitStateBlocked);
}
