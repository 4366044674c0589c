/* A CUDA driver that knows only its version, which the test defines. */
int cuDriverGetVersion(int* version) {
  *version = VERSION;
  return 0;
}
