// Errors, versions, contexts, and what the devices say that they are: H100s with no peer access.
#pragma once

#include <dlfcn.h>

#include "state.h"

namespace {

constexpr int FIRST_BUS = 0x3B;  // has a letter, which CUDA writes as a capital and sysfs does not

const std::map<int, int> H100 = {
    {cudaDevAttrComputeCapabilityMajor, 9},
    {cudaDevAttrMultiProcessorCount, 132},
    {cudaDevAttrWarpSize, 32},
    {cudaDevAttrMaxThreadsPerBlock, 1024},
    {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
    {cudaDevAttrMaxGridDimX, INT32_MAX},
    {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
    {cudaDevAttrMaxSharedMemoryPerBlockOptin, 232448},
    {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 233472},
    {cudaDevAttrMaxRegistersPerBlock, 65536},
    {cudaDevAttrL2CacheSize, 50 << 20},
    {cudaDevAttrClockRate, 1980000},
    {cudaDevAttrMemoryClockRate, 2619000},
    {cudaDevAttrGlobalMemoryBusWidth, 5120},
    {cudaDevAttrUnifiedAddressing, 1},
    {cudaDevAttrCanMapHostMemory, 1},
    {cudaDevAttrHostRegisterSupported, 1},
    {cudaDevAttrCanUseHostPointerForRegisteredMem, 1},
};

const std::map<int, const char*> ERROR_TEXTS = {
    {cudaErrorInvalidValue, "invalid argument"},
    {cudaErrorInvalidDevice, "invalid device ordinal"},
    {cudaErrorMemoryAllocation, "out of memory"},
    {cudaErrorHostMemoryAlreadyRegistered, "the memory range is already registered"},
    {cudaErrorHostMemoryNotRegistered, "the pointer is not that of a registered range"},
    {cudaErrorCallRequiresNewerDriver, "softcuda has no stand-in for this call"},
};

// The runtime and the driver number their attributes alike.
int attribute(int which, int device) {
  if (which == cudaDevAttrPciBusId) return FIRST_BUS + device;
  return H100.count(which) ? H100.at(which) : 0;
}

bool exists(int device) { return 0 <= device && device < DEVICES; }

// A context's handle is its device's number plus one, so that none is null.
CUcontext context_of(int device) { return CUcontext(device + 1l); }
int device_of(CUcontext context) { return (long)context - 1; }

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

extern "C" {

// The runtime

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == FAULT) return last_fault;
  return ERROR_TEXTS.count(error) ? ERROR_TEXTS.at(error) : lend("cudaError " + to_string(error));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : (void*)unsupported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* devices) {
  *devices = DEVICES;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return refuse(cudaErrorInvalidDevice);
  if (device != current_device) has_context = false;
  current_device = device;
  open_context();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  *value = attribute(which, device);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  if (!exists(device)) return refuse(cudaErrorInvalidDevice);
  snprintf(id, size, "0000:%02X:00.0", attribute(cudaDevAttrPciBusId, device));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535}};
  strcpy(properties->name, "softcuda");
  properties->uuid.bytes[0] = device;
  properties->pciBusID = attribute(cudaDevAttrPciBusId, device);
  properties->totalGlobalMem = CAPACITY;
  properties->major = H100.at(cudaDevAttrComputeCapabilityMajor);
  properties->multiProcessorCount = H100.at(cudaDevAttrMultiProcessorCount);
  properties->warpSize = H100.at(cudaDevAttrWarpSize);
  properties->maxThreadsPerBlock = H100.at(cudaDevAttrMaxThreadsPerBlock);
  properties->maxThreadsPerMultiProcessor = H100.at(cudaDevAttrMaxThreadsPerMultiProcessor);
  properties->maxBlocksPerMultiProcessor = 32;
  properties->sharedMemPerBlock = H100.at(cudaDevAttrMaxSharedMemoryPerBlock);
  properties->sharedMemPerBlockOptin = H100.at(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  properties->sharedMemPerMultiprocessor = H100.at(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  properties->regsPerBlock = H100.at(cudaDevAttrMaxRegistersPerBlock);
  properties->regsPerMultiprocessor = H100.at(cudaDevAttrMaxRegistersPerBlock);
  properties->l2CacheSize = H100.at(cudaDevAttrL2CacheSize);
  properties->unifiedAddressing = H100.at(cudaDevAttrUnifiedAddressing);
  properties->canMapHostMemory = H100.at(cudaDevAttrCanMapHostMemory);
  properties->hostRegisterSupported = H100.at(cudaDevAttrHostRegisterSupported);
  return cudaSuccess;
}

// The driver, whose error codes are the runtime's

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* devices) { return CUresult(cudaGetDeviceCount(devices)); }

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  *value = attribute(which, device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  std::lock_guard lock(state.mutex);
  *flags = 0;
  *is_active = state.counters.count("context " + device_name(device));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_context ? context_of(current_device) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context) return CUresult(cudaSetDevice(device_of(context)));
  has_context = false;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device;
  return has_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetLimit(size_t* value, CUlimit) {
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

}  // extern "C"
