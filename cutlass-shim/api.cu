// The shim's one exported symbol, and the table behind it. No exception gets past this file.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "kernels.cuh"
#include "setup.cuh"

namespace groupmm {
namespace {

template <class Body>
gmm_status guarded(gmm_error* error, Body body) noexcept {
  const auto report = [&](gmm_status status, const char* message) {
    std::snprintf(error->message, sizeof error->message, "%s", message);
    return status;
  };
  try {
    body();
    return GMM_OK;
  } catch (const OutOfMemory& failure) {
    return report(GMM_OUT_OF_MEMORY, failure.what());
  } catch (const std::exception& failure) {
    return report(GMM_FAILED, failure.what());
  } catch (...) {
    return report(GMM_FAILED, "an unknown C++ exception");
  }
}

// Runs `body` with the queue's stream, in the queue's context.
template <class Body>
gmm_status on(gmm_queue queue, gmm_error* error, Body body) noexcept {
  return guarded(error, [&] {
    const ContextScope scope(queue);
    body(static_cast<cudaStream_t>(queue.stream));
  });
}

// Fields that an older caller does not know read as zero.
gmm_launch widened(const gmm_launch* given) {
  gmm_launch launch{};
  std::memcpy(&launch, given, std::min<size_t>(given->struct_size, sizeof launch));
  return launch;
}

gmm_status device_count(int32_t* count, gmm_error* error) {
  return guarded(error, [&] {
    const cudaError_t result = cudaGetDeviceCount(count);
    if (result == cudaErrorNoDevice) {
      *count = 0;
      return;
    }
    check(result, "starting CUDA");
    driver();
  });
}

gmm_status device_info(int32_t device, gmm_device* info, gmm_error* error) {
  return guarded(error, [&] { *info = describe_device(device); });
}

gmm_status init(gmm_queue queue, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t) {
    const KernelTable& table = kernel_table();
    const unsigned architecture = describe_device(queue.device).architecture_id;
    for (size_t i = 0; i < table.descriptors.size(); ++i) {
      const gmm_kernel& kernel = table.descriptors[i];
      if (kernel.first_architecture_id <= architecture &&
          architecture <= kernel.last_architecture_id) {
        table.launchers[i].preload();
      }
    }
    preload_setup();
    preload_copy();
  });
}

gmm_status take_flag(gmm_queue queue, uint32_t* flag, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t) { *flag = take_bad_offsets_flag(); });
}

size_t workspace_bytes(const gmm_launch* launch) { return Setup::workspace_bytes(widened(launch)); }

gmm_status launch(gmm_queue queue, const gmm_launch* given, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t stream) {
    if (given->struct_size > sizeof(gmm_launch)) {
      throw std::runtime_error("the launch has fields that this shim does not know");
    }
    const gmm_launch launch = widened(given);
    const KernelTable& table = kernel_table();
    table.launchers.at(launch.kernel).launch({launch, table.descriptors[launch.kernel], stream});
  });
}

gmm_status copy_elements(gmm_queue queue, const gmm_strided_copy* copy, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t stream) { copy_strided(*copy, stream); });
}

gmm_status fill(gmm_queue queue, void* to, uint8_t byte, size_t bytes, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t stream) {
    check(cudaMemsetAsync(to, byte, bytes, stream), "filling memory");
  });
}

gmm_status allocate(gmm_queue queue, size_t bytes, void** memory, gmm_error* error) {
  return on(queue, error,
            [&](cudaStream_t) { check(cudaMalloc(memory, bytes), "allocating memory"); });
}

gmm_status release(gmm_queue queue, void* memory, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t) { check(cudaFree(memory), "freeing memory"); });
}

gmm_status copy(gmm_queue queue, void* to, const void* from, size_t bytes, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t stream) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying memory");
  });
}

gmm_status create_stream(gmm_queue queue, void** stream, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t) {
    cudaStream_t created;
    check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking), "creating a stream");
    *stream = created;
  });
}

gmm_status destroy_stream(gmm_queue queue, gmm_error* error) {
  return on(queue, error,
            [](cudaStream_t stream) { check(cudaStreamDestroy(stream), "destroying a stream"); });
}

gmm_status synchronize(gmm_queue queue, gmm_error* error) {
  return on(queue, error, [](cudaStream_t stream) {
    check(cudaStreamSynchronize(stream), "waiting for a stream");
  });
}

gmm_status record_event(gmm_queue queue, void** event, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t stream) {
    cudaEvent_t created;
    check(cudaEventCreate(&created), "creating an event");
    const cudaError_t recorded = cudaEventRecord(created, stream);
    if (recorded != cudaSuccess) cudaEventDestroy(created);
    check(recorded, "recording an event");
    *event = created;
  });
}

gmm_status elapsed_ms(gmm_queue queue, void* start, void* end, float* ms, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t) {
    check(cudaEventSynchronize(cudaEvent_t(end)), "waiting for an event");
    check(cudaEventElapsedTime(ms, cudaEvent_t(start), cudaEvent_t(end)), "reading events");
  });
}

gmm_status destroy_event(gmm_queue queue, void* event, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t) {
    check(cudaEventDestroy(cudaEvent_t(event)), "destroying an event");
  });
}

gmm_status begin_capture(gmm_queue queue, gmm_error* error) {
  return on(queue, error, [](cudaStream_t stream) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting a capture");
  });
}

gmm_status end_capture(gmm_queue queue, void** graph, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t stream) {
    cudaGraph_t captured;
    cudaGraphExec_t executable;
    check(cudaStreamEndCapture(stream, &captured), "ending a capture");
    const cudaError_t instantiated = cudaGraphInstantiate(&executable, captured);
    cudaGraphDestroy(captured);
    check(instantiated, "instantiating a graph");
    *graph = executable;
  });
}

gmm_status launch_graph(gmm_queue queue, void* graph, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t stream) {
    check(cudaGraphLaunch(cudaGraphExec_t(graph), stream), "launching a graph");
  });
}

gmm_status destroy_graph(gmm_queue queue, void* graph, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t) {
    check(cudaGraphExecDestroy(cudaGraphExec_t(graph)), "destroying a graph");
  });
}

gmm_status outside_capture(gmm_queue queue, void (*work)(void*), void* argument, gmm_error* error) {
  return on(queue, error, [&](cudaStream_t) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture mode");
    work(argument);
    check(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture mode");
  });
}

}  // namespace
}  // namespace groupmm

extern "C" __attribute__((visibility("default"))) const gmm_shim* groupmm_shim_entry(void) {
  using namespace groupmm;
  try {
    static const gmm_shim shim{GMM_ABI_VERSION,
                               sizeof(gmm_shim),
                               CUDART_VERSION,
                               uint32_t(kernel_table().descriptors.size()),
                               kernel_table().descriptors.data(),
                               device_count,
                               device_info,
                               init,
                               take_flag,
                               workspace_bytes,
                               launch,
                               copy_elements,
                               fill,
                               allocate,
                               release,
                               copy,
                               create_stream,
                               destroy_stream,
                               synchronize,
                               record_event,
                               elapsed_ms,
                               destroy_event,
                               begin_capture,
                               end_capture,
                               launch_graph,
                               destroy_graph,
                               outside_capture};
    return &shim;
  } catch (...) {
    return nullptr;
  }
}
