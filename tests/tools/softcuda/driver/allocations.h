// Memory on the devices, and pinned memory on the host.
#pragma once

#include <signal.h>
#include <sys/mman.h>

#include "order.h"

namespace {

constexpr size_t GRANULE = 2 << 20;
constexpr size_t MOST_POISONED = 64 << 20;  // the rest of a larger allocation takes no memory until it is used

struct sigaction next_segv_handler;

// The access runs again on return, and then meets the handler that was there before.
void explain_segv(int, siginfo_t* info, void*) {
  if (is_device_address((size_t)info->si_addr)) fputs("softcuda: the host dereferenced a device address\n", stderr);
  sigaction(SIGSEGV, &next_segv_handler, nullptr);
}

// New pages, anywhere if `address` is null.
void* map_pages(void* address, size_t size, int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  return mmap(address, size, protection, flags, -1, 0);
}

size_t next_granule(size_t address) { return (address / GRANULE + 1) * GRANULE; }

cudaError_t reserve_device_addresses() {
  void* range = map_pages(nullptr, 2 * BACKDOOR + GRANULE, PROT_NONE);
  if (range == MAP_FAILED) return fault("cannot reserve 8 TiB of addresses; is there a ulimit -v?");
  state.first_address = state.next_address = next_granule((size_t)range);
  struct sigaction handler = {};
  handler.sa_sigaction = explain_segv;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &next_segv_handler);
  return cudaSuccess;
}

void remember(Allocation allocation) {
  std::lock_guard lock(state.mutex);
  open_context();
  state.allocations[allocation.start] = allocation;
  state.used_bytes[allocation.device] += allocation.size;
  count("allocations " + device_name(allocation.device));
  size_t& peak = state.counters["peak bytes " + device_name(allocation.device)];
  peak = std::max(peak, state.used_bytes[allocation.device]);
}

void forget(Allocation allocation) {
  state.used_bytes[allocation.device] -= allocation.size;
  state.allocations.erase(allocation.start);
}

Allocation* allocation_at(void* pointer) {
  auto found = state.allocations.find((size_t)pointer);
  return found == state.allocations.end() ? nullptr : &found->second;
}

bool overlaps_an_allocation(size_t start, size_t size) {
  auto next = state.allocations.lower_bound(start);
  return find_allocation(start) || (next != state.allocations.end() && next->first < start + size);
}

}  // namespace

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard lock(state.mutex);
  *total = CAPACITY;
  *free = CAPACITY - state.used_bytes[open_context()];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  std::lock_guard lock(state.mutex);
  *pointer = nullptr;
  if (!size) return cudaSuccess;
  if (size > CAPACITY - state.used_bytes[open_context()]) return refuse(cudaErrorMemoryAllocation);
  if (!state.first_address && reserve_device_addresses()) return FAULT;

  size_t start = state.next_address;
  state.next_address = next_granule(start + size);  // no address is used twice
  if (!is_device_address(state.next_address)) return fault("out of addresses");
  *pointer = (void*)start;
  if (!NULL_MODE) {
    void* pages = map_pages(contents(*pointer), size, PROT_READ | PROT_WRITE);
    memset(pages, POISON, std::min(size, MOST_POISONED));
  }
  remember({start, size, current_device});
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  *pointer = nullptr;
  if (!size) return cudaSuccess;
  void* pages = map_pages(nullptr, size, PROT_READ | PROT_WRITE);
  if (pages == MAP_FAILED) return refuse(cudaErrorMemoryAllocation);
  *pointer = memset(pages, POISON, size);
  remember({(size_t)pages, size, PINNED});
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }

// Like CUDA's, this first waits for all work that could use the memory.
cudaError_t cudaFree(void* pointer) {
  std::lock_guard lock(state.mutex);
  if (!pointer) {
    open_context();
    return cudaSuccess;
  }
  Allocation* allocation = allocation_at(pointer);
  if (!allocation || allocation->is_registered) return refuse(cudaErrorInvalidValue);
  cudaError_t error;
  if (allocation->device == PINNED) {
    error = wait_for_all_devices();
    munmap(pointer, allocation->size);
  } else {
    error = wait_for_device(allocation->device);
    map_pages(contents(pointer), allocation->size, PROT_NONE);
  }
  forget(*allocation);
  return error;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned flags) {
  size_t start = (size_t)pointer;
  char* first_page = (char*)pointer - start % getpagesize();
  size_t span = (char*)pointer + size - first_page;
  bool is_mapped = msync(first_page, span, MS_ASYNC) == 0;
  if (!size || !is_mapped || is_device_address(start)) return refuse(cudaErrorInvalidValue);
  // Pinning gives every page its memory.
  madvise(first_page, span, flags & cudaHostRegisterReadOnly ? MADV_POPULATE_READ : MADV_POPULATE_WRITE);

  std::lock_guard lock(state.mutex);
  if (overlaps_an_allocation(start, size)) return refuse(cudaErrorHostMemoryAlreadyRegistered);
  remember({.start = start, .size = size, .device = PINNED, .is_registered = true});
  count("registrations");
  return cudaSuccess;
}

// CUDA does not promise that this waits.
cudaError_t cudaHostUnregister(void* pointer) {
  std::lock_guard lock(state.mutex);
  Allocation* allocation = allocation_at(pointer);
  if (!allocation || !allocation->is_registered) return refuse(cudaErrorHostMemoryNotRegistered);
  for (CUstream stream : state.streams) {
    for (Access& access : stream->accesses) {
      if (access.start < allocation->end() && allocation->start < access.end) {
        return fault("memory was unregistered with " + access.name + " in flight on " + stream_name(stream));
      }
    }
  }
  forget(*allocation);
  count("unregistrations");
  return cudaSuccess;
}

// Addresses are unified, so a kernel finds pinned memory where the host does.
cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned flags) {
  std::lock_guard lock(state.mutex);
  Allocation* home = find_allocation((size_t)on_host);
  if (flags || !home || home->device != PINNED) return refuse(cudaErrorInvalidValue);
  *on_device = on_host;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  std::lock_guard lock(state.mutex);
  Allocation* home = find_allocation((size_t)pointer);
  void* address = (void*)pointer;
  if (!home) {
    *attributes = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId, .hostPointer = address};
  } else if (home->device == PINNED) {
    *attributes = {
        .type = cudaMemoryTypeHost, .device = current_device, .devicePointer = address, .hostPointer = address};
  } else {
    *attributes = {.type = cudaMemoryTypeDevice, .device = home->device, .devicePointer = address};
  }
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  std::lock_guard lock(state.mutex);
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (!find_allocation(pointer)) return CUDA_ERROR_INVALID_VALUE;
  *(CUdeviceptr*)value = pointer;
  return CUDA_SUCCESS;
}

}  // extern "C"
