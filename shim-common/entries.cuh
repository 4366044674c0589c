// The entries of a shim's table, on the vendor's `runtime.h`. No exception gets past this file.
#pragma once

#include <cstdio>
#include <new>

#include "capture.h"
#include "copy.cuh"
#include "flags.cuh"
#include "split_k.cuh"

namespace groupmm {
namespace {

using Event = GPU(Event_t);
using Graph = GPU(Graph_t);
using GraphExec = GPU(GraphExec_t);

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
  } catch (const std::bad_alloc&) {
    return report(GMM_OUT_OF_MEMORY, "the host has no memory for the launch's tables");
  } catch (const std::exception& failure) {
    return report(GMM_FAILED, failure.what());
  } catch (...) {
    return report(GMM_FAILED, "an unknown C++ exception");
  }
}

// Runs `body` with the queue's stream, on the queue's device.
template <class Body>
gmm_status on(gmm_queue queue, gmm_error* error, Body body) noexcept {
  return guarded(error, [&] {
    const QueueScope scope(queue);
    body(static_cast<Stream>(queue.stream));
  });
}

gmm_status device_count(int32_t* count, gmm_error* error) {
  return guarded(error, [&] { *count = count_devices(); });
}

gmm_status device_info(int32_t device, gmm_device* info, gmm_error* error) {
  return guarded(error, [&] { *info = describe_device(device); });
}

gmm_status init(gmm_queue queue, gmm_error* error) {
  return on(queue, error, [&](Stream) {
    const unsigned architecture = describe_device(queue.device).architecture_id;
    for (const Kernel& kernel : kernel_table().kernels) {
      if (kernel.first_architecture_id <= architecture &&
          architecture <= kernel.last_architecture_id &&
          architecture != kernel.excluded_architecture_id) {
        kernel.preload();
      }
    }
    preload_setup();
    preload_split_k();
    preload_copy();
    bad_offsets_flag(queue.device);
  });
}

gmm_status take_flag(gmm_queue queue, uint32_t* flag, gmm_error* error) {
  return on(queue, error, [&](Stream) { *flag = take_flags(queue.device); });
}

gmm_status poll_flag(gmm_queue queue, uint32_t* flag, gmm_error* error) {
  return guarded(error, [&] { *flag = poll_bad_offsets(queue); });
}

gmm_status context_id(gmm_queue queue, uint64_t* id, gmm_error* error) {
  return on(queue, error, [&](Stream) { *id = current_context_id(); });
}

size_t workspace_bytes(const gmm_launch* launch) {
  const Kernel& kernel = kernel_table().kernels[launch->kernel];
  return splits_k(*launch) ? split_k_workspace_bytes(*launch, kernel)
                           : kernel.workspace_bytes(*launch);
}

gmm_status launch(gmm_queue queue, const gmm_launch* given, gmm_error* error) {
  return on(queue, error, [&](Stream) {
    const Kernel& kernel = kernel_table().kernels.at(given->kernel);
    if ((given->kind == GMM_LAUNCH_GEMM) == (kernel.operation == GMM_AUX)) {
      throw std::invalid_argument(kernel.full_name + " does not take this kind of launch");
    }
    const Job job{*given, kernel, queue};
    splits_k(*given) ? launch_split_k(job, kernel) : kernel.launch(job);
  });
}

gmm_status copy_elements(gmm_queue queue, const gmm_strided_copy* copy, gmm_error* error) {
  return on(queue, error, [&](Stream stream) { copy_strided(*copy, stream); });
}

gmm_status fill(gmm_queue queue, void* to, uint8_t byte, size_t bytes, gmm_error* error) {
  return on(queue, error, [&](Stream stream) {
    check(GPU(MemsetAsync)(to, byte, bytes, stream), "filling memory");
  });
}

gmm_status allocate(gmm_queue queue, size_t bytes, void** memory, gmm_error* error) {
  return on(queue, error, [&](Stream) { check(GPU(Malloc)(memory, bytes), "allocating memory"); });
}

gmm_status release(gmm_queue queue, void* memory, gmm_error* error) {
  return on(queue, error, [&](Stream) { check(GPU(Free)(memory), "freeing memory"); });
}

gmm_status copy(gmm_queue queue, void* to, const void* from, size_t bytes, gmm_error* error) {
  return on(queue, error, [&](Stream stream) {
    check(GPU(MemcpyAsync)(to, from, bytes, GPU(MemcpyDefault), stream), "copying memory");
  });
}

gmm_status create_stream(gmm_queue queue, void** stream, gmm_error* error) {
  return on(queue, error, [&](Stream) {
    Stream created;
    check(GPU(StreamCreateWithFlags)(&created, GPU(StreamNonBlocking)), "creating a stream");
    *stream = created;
  });
}

gmm_status destroy_stream(gmm_queue queue, gmm_error* error) {
  return on(queue, error,
            [](Stream stream) { check(GPU(StreamDestroy)(stream), "destroying a stream"); });
}

gmm_status synchronize(gmm_queue queue, gmm_error* error) {
  return on(queue, error,
            [](Stream stream) { check(GPU(StreamSynchronize)(stream), "waiting for a stream"); });
}

gmm_status record_event(gmm_queue queue, void** event, gmm_error* error) {
  return on(queue, error, [&](Stream stream) {
    Event created;
    check(GPU(EventCreate)(&created), "creating an event");
    const auto recorded = GPU(EventRecord)(created, stream);
    if (recorded != GPU(Success)) (void)GPU(EventDestroy)(created);
    check(recorded, "recording an event");
    *event = created;
  });
}

gmm_status elapsed_ms(gmm_queue queue, void* start, void* end, float* ms, gmm_error* error) {
  return on(queue, error, [&](Stream) {
    check(GPU(EventSynchronize)(Event(end)), "waiting for an event");
    check(GPU(EventElapsedTime)(ms, Event(start), Event(end)), "reading events");
  });
}

gmm_status destroy_event(gmm_queue queue, void* event, gmm_error* error) {
  return on(queue, error,
            [&](Stream) { check(GPU(EventDestroy)(Event(event)), "destroying an event"); });
}

gmm_status begin_capture(gmm_queue queue, gmm_error* error) {
  return on(queue, error, [](Stream stream) {
    check(GPU(StreamBeginCapture)(stream, GPU(StreamCaptureModeThreadLocal)), "starting a capture");
  });
}

gmm_status end_capture(gmm_queue queue, void** graph, gmm_error* error) {
  return on(queue, error, [&](Stream stream) {
    Graph captured;
    GraphExec executable;
    check(GPU(StreamEndCapture)(stream, &captured), "ending a capture");
    const auto instantiated = GPU(GraphInstantiateWithFlags)(&executable, captured, 0);
    (void)GPU(GraphDestroy)(captured);
    check(instantiated, "instantiating a graph");
    *graph = executable;
  });
}

gmm_status launch_graph(gmm_queue queue, void* graph, gmm_error* error) {
  return on(queue, error, [&](Stream stream) {
    check(GPU(GraphLaunch)(GraphExec(graph), stream), "launching a graph");
  });
}

gmm_status destroy_graph(gmm_queue queue, void* graph, gmm_error* error) {
  return on(queue, error, [&](Stream) {
    // A graph with programmatic edges needs this: see "Graphs" in docs/nvidia.md.
    check(GPU(DeviceSynchronize)(), "waiting for a graph");
    check(GPU(GraphExecDestroy)(GraphExec(graph)), "destroying a graph");
  });
}

gmm_status outside_capture(gmm_queue queue, void (*work)(void*), void* argument, gmm_error* error) {
  return on(queue, error, [&](Stream) {
    const RelaxedCapture relaxed;
    work(argument);
  });
}

gmm_status free_bytes(gmm_queue queue, size_t* bytes, gmm_error* error) {
  return on(queue, error, [&](Stream) {
    size_t total;
    check(GPU(MemGetInfo)(bytes, &total), "measuring memory");
  });
}

// The table, or null if there is no memory for it.
const gmm_shim* shim_table(uint32_t runtime_version, decltype(gmm_shim::attach) attach,
                           decltype(gmm_shim::largest_cluster) largest_cluster) noexcept {
  try {
    static const gmm_shim shim{runtime_version,
                               uint32_t(kernel_table().descriptors.size()),
                               kernel_table().descriptors.data(),
                               attach,
                               device_count,
                               device_info,
                               init,
                               take_flag,
                               poll_flag,
                               context_id,
                               largest_cluster,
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
                               outside_capture,
                               free_bytes};
    return &shim;
  } catch (...) {
    return nullptr;
  }
}

}  // namespace
}  // namespace groupmm
