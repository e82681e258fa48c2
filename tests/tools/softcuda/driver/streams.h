// Streams, events, and the host's waits for them. Under CUDA's defaults every wait spins, except on a blocking event.
#pragma once

#include "order.h"

struct CUevent_st {
  int device;
  bool is_blocking;
  Clock clock = {};
  size_t recorded_ns = 0;
  int polls = 0;
};

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  std::lock_guard lock(state.mutex);
  bool joins_default = !(flags & cudaStreamNonBlocking);
  *stream = new CUstream_st{open_context(), priority, joins_default};
  state.streams.push_back(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }  // clocks still name it

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = resolve(stream)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  std::lock_guard lock(state.mutex);
  thread_local int polls;
  return query(resolve(stream)->clock, polls);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (is_dry) return cudaSuccess;
  count_call("stream syncs");
  std::lock_guard lock(state.mutex);
  count("spinning waits");
  return wait_for(resolve(stream)->clock);
}

cudaError_t cudaDeviceSynchronize() {
  count_call("device syncs");
  std::lock_guard lock(state.mutex);
  count("spinning waits");
  return wait_for_device(open_context());
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  count_call("event waits");
  std::lock_guard lock(state.mutex);
  merge(resolve(stream)->clock, event->clock);
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  bool is_blocking = flags & cudaEventBlockingSync;
  *event = new CUevent_st{open_context(), is_blocking};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  count_call("event records");
  std::lock_guard lock(state.mutex);
  stream = resolve(stream);
  if (stream->device != event->device) return fault("an event was recorded on another device's stream");
  event->clock = catch_up(stream);
  event->recorded_ns = nanoseconds(CLOCK_MONOTONIC);
  event->polls = 0;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  std::lock_guard lock(state.mutex);
  return query(event->clock, event->polls);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  count_call("event syncs");
  std::lock_guard lock(state.mutex);
  count(event->is_blocking ? "blocking waits" : "spinning waits");
  return wait_for(event->clock);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = long(end->recorded_ns - start->recorded_ns) / 1e6;
  if (cudaError_t error = cudaEventQuery(start)) return error;
  return cudaEventQuery(end);
}

// There are no graphs, so no stream is ever being captured.

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode current = cudaStreamCaptureModeGlobal;
  std::swap(*mode, current);
  return cudaSuccess;
}

}  // extern "C"
