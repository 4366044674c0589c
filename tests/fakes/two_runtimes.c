/* With OTHER, a HIP runtime that is too old to use. Without it, a library that loads that one with
 * the given SCOPE, and then PyTorch. */
#ifdef OTHER
int hipRuntimeGetVersion(int* version) {
  *version = 50700000;
  return 0;
}

int hipMalloc(void) { return 1; }
#else
#include <dlfcn.h>
#include <stdlib.h>

__attribute__((constructor)) static void load(void) {
  if (!dlopen("./libamdhip64.so.5", RTLD_NOW | SCOPE)) abort();
  if (!dlopen("./libc10_hip.so", RTLD_NOW)) abort();
}
#endif
