// Kernels. Triton's are executed from their PTX. Those that nvcc compiled are machine code, and cannot be.
#pragma once

#include <elf.h>

#include "order.h"

// A module holds one kernel, so its handle also serves as that function's.
struct CUmod_st {
  int device;
  string ptx;
};

namespace {

struct CallConfiguration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  CUstream stream;
};

thread_local CallConfiguration pushed;

// With line info, a cubin holds its own PTX. Without, this is empty.
string find_ptx(const char* cubin) {
  if (strncmp(cubin, ELFMAG, SELFMAG)) return "";
  auto header = (const Elf64_Ehdr*)cubin;
  auto sections = (const Elf64_Shdr*)(cubin + header->e_shoff);
  const char* names = cubin + sections[header->e_shstrndx].sh_offset;
  for (auto section = sections; section < sections + header->e_shnum; section++) {
    if (strcmp(names + section->sh_name, ".nv_debug_ptx_txt")) continue;
    string ptx(cubin + section->sh_offset, section->sh_size);
    std::replace(ptx.begin(), ptx.end(), '\0', '\n');
    return ptx;
  }
  return "";
}

cudaError_t launch_machine_code(const void* kernel, CUstream stream) {
  count_call("other launches");
  std::lock_guard lock(state.mutex);
  if (resolve(stream)->device != open_context()) return fault("a launch on another device's stream");
  string name = state.kernel_names.count(kernel) ? state.kernel_names[kernel] : "a kernel";
  bool only_sleeps = name.find("spin_kernel") != string::npos;  // torch.cuda._sleep
  return skips_work() || only_sleeps ? cudaSuccess : fault("cannot execute the machine code of " + name);
}

// The mutex is not held, since the emulator takes the GIL.
cudaError_t launch_ptx(CUmodule module, const CUlaunchConfig* config, void** params) {
  count_call("Triton launches");
  int device = open_context();
  if (module->device != device || resolve(config->hStream)->device != device) {
    return fault("a launch on the wrong device");
  }
  if (config->gridDimX > INT32_MAX || std::max(config->gridDimY, config->gridDimZ) > 65535) {
    return fault("too large a grid");
  }
  if (skips_work()) return cudaSuccess;
  if (!state.emulator || module->ptx.empty()) {
    return fault("cannot execute a kernel without torch imported, or without line info");
  }
  return state.emulator(module->ptx.c_str(), config, params, device) ? FAULT : cudaSuccess;
}

}  // namespace

extern "C" {

// What nvcc's code calls

void** __cudaRegisterFatBinary(void*) { return new void*; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const void* kernel, const char* name) {
  std::lock_guard lock(state.mutex);
  state.kernel_names[kernel] = name;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, CUstream stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, CUstream* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_machine_code(kernel, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_machine_code(kernel, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  return launch_machine_code(kernel, config->stream);
}

// The driver. torch launches with cuLaunchKernel what it compiles at run time, and Triton uses cuLaunchKernelEx.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  count("modules");
  *module = new CUmod_st{open_context(), find_ptx((const char*)image)};
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return CUresult(launch_machine_code(function, stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** params, void**) {
  cudaError_t error = launch_ptx((CUmodule)function, config, params);
  if (error) last_error = cudaSuccess;  // Triton raises it, so torch must not raise it again
  return CUresult(error);
}

}  // extern "C"
