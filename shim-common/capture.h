// What a shim must know of a graph that is being captured.
#pragma once

#include "runtime.h"

namespace groupmm {

inline bool is_capturing(Stream stream) {
  GPU(StreamCaptureStatus) status;
  check(GPU(StreamIsCapturing)(stream, &status), "asking whether a stream is being captured");
  return status != GPU(StreamCaptureStatusNone);
}

// While it lives, this thread may allocate and wait without invalidating a capture.
class RelaxedCapture {
 public:
  RelaxedCapture() {
    check(GPU(ThreadExchangeStreamCaptureMode)(&mode_), "relaxing the capture mode");
  }
  ~RelaxedCapture() { (void)GPU(ThreadExchangeStreamCaptureMode)(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  GPU(StreamCaptureMode) mode_ = GPU(StreamCaptureModeRelaxed);
};

}  // namespace groupmm
