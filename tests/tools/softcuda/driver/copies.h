// Copies and memsets. The addresses tell a copy's direction, whatever its caller says.
#pragma once

#include "order.h"

namespace {

string memory_kind(const void* pointer) {
  if (is_device_address((size_t)pointer)) return "device";
  return find_allocation((size_t)pointer) ? "pinned" : "pageable";
}

void count_copy(const string& source, const string& target, size_t size) {
  int bits = 64 - __builtin_clzl(size);
  count(source + " to " + target);
  count(source + " to " + target + " bytes", size);
  count("copies under 2^" + to_string(bits));
  if (source == "device" && target == "pageable") count("spinning waits");
}

bool overlaps(const Transfer& transfer, const void* start, size_t size) {
  return start < transfer.host + transfer.size && transfer.host < (const char*)start + size;
}

// A copy that races with nothing comes after the transfers that it conflicts with, so they finish first.
cudaError_t settle_before_copy(void* to, const void* from, size_t size) {
  for (CUstream stream : state.streams) {
    for (Transfer& transfer : stream->transfers) {
      bool reads_a_download = !transfer.downloaded.empty() && overlaps(transfer, from, size);
      if (!reads_a_download && !overlaps(transfer, to, size)) continue;
      if (cudaError_t error = settle(transfer)) return error;
    }
  }
  return cudaSuccess;
}

cudaError_t copy(void* to, const void* from, size_t size, CUstream stream) {
  if (is_dry || !size) return cudaSuccess;
  count_call("copies");
  std::lock_guard lock(state.mutex);
  stream = resolve(stream);
  string source = memory_kind(from);
  string target = memory_kind(to);
  count_copy(source, target, size);
  if (NULL_MODE) {
    if (target != "device") memset(to, 0, size);
    return cudaSuccess;
  }

  if (touch(stream, {.name = "a copy", .is_write = false, .start = (size_t)from, .run = size})) return FAULT;
  if (touch(stream, {.name = "a copy", .is_write = true, .start = (size_t)to, .run = size})) return FAULT;
  if (settle_before_copy(to, from, size)) return FAULT;
  if (source == "device" && target == "pinned") {
    hold_for_writing(stream, to, contents(from), size);
    return cudaSuccess;
  }
  memmove(contents(to), contents(from), size);
  if (target != "device") return wait_for(stream->clock);  // CUDA finishes such a copy before it returns
  if (source == "pinned") hold_for_reading(stream, from, size);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  return copy(to, from, size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return copy(to, from, size, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  if (cudaError_t error = copy(to, from, size, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

// Each row is counted as a copy.
cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows,
                              cudaMemcpyKind, cudaStream_t stream) {
  if (width > to_pitch || width > from_pitch) return refuse(cudaErrorInvalidPitchValue);
  for (size_t row = 0; row < rows; row++) {
    cudaError_t error = copy((char*)to + row * to_pitch, (const char*)from + row * from_pitch, width, stream);
    if (error) return error;
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  count_call("memsets");
  std::lock_guard lock(state.mutex);
  if (skips_work() || !size) return cudaSuccess;
  if (touch(resolve(stream), {.name = "a memset", .is_write = true, .start = (size_t)to, .run = size})) return FAULT;
  memset(contents(to), value, size);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

}  // extern "C"
