// What the Python side calls, and the timing of the GIL.
#pragma once

#include <dlfcn.h>

#include <atomic>

#include "order.h"

namespace {

// CPython signals one condition as it drops the GIL and another as it takes it, which lets us time the holder.
pthread_cond_t* gil_dropped;
pthread_cond_t* gil_taken;
std::atomic<size_t> gil_nanoseconds;
std::atomic<size_t> gil_takes;
thread_local pthread_cond_t* last_signalled;
thread_local bool takes_gil_next;
thread_local size_t gil_held_since;

using Signal = int (*)(pthread_cond_t*);

// On x86-64, a lookup with no version may give an obsolete function. Newer architectures have only one.
Signal find_real_signal() {
  void* versioned = dlvsym(RTLD_NEXT, "pthread_cond_signal", "GLIBC_2.3.2");
  return Signal(versioned ? versioned : dlsym(RTLD_NEXT, "pthread_cond_signal"));
}

}  // namespace

extern "C" {

int pthread_cond_signal(pthread_cond_t* condition) noexcept {
  static Signal real_signal = find_real_signal();
  last_signalled = condition;
  if (std::exchange(takes_gil_next, false)) gil_taken = condition;
  if (condition == gil_dropped && gil_held_since) {
    gil_nanoseconds += nanoseconds(CLOCK_THREAD_CPUTIME_ID) - gil_held_since;
  }
  int result = real_signal(condition);
  if (condition == gil_taken) {
    gil_held_since = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    gil_takes++;
  }
  return result;
}

// ctypes has just dropped the GIL to call this, and takes it again on return, which shows both conditions.
void softcuda_time_gil() {
  if (gil_dropped) return;
  gil_dropped = last_signalled;
  takes_gil_next = true;
}

size_t softcuda_backdoor(size_t address) { return (size_t)contents((void*)address); }
void softcuda_set_emulator(Emulator emulator) { state.emulator = emulator; }
void softcuda_set_dry(bool value) { is_dry = value; }
bool softcuda_is_dry() { return is_dry; }
void softcuda_fault(const char* message) { fault(message); }

// Note a kernel's access. Returns a fault's message, or null.
const char* softcuda_touch(CUstream stream, const char* name, bool is_write, size_t start, size_t run,
                           const Repeat* repeats, int repeat_count) {
  std::lock_guard lock(state.mutex);
  stream = resolve(stream);
  if (touch(stream, {name, is_write, start, run, {repeats, repeats + repeat_count}})) {
    last_error = cudaSuccess;  // Python raises it, so torch must not raise it again
    return last_fault;
  }
  if (!is_write && !is_device_address(start)) hold_for_reading(stream, (void*)start, run);
  return nullptr;
}

// A line of "start size" for each allocation that the device's kernels may use.
const char* softcuda_reachable(int device) {
  std::lock_guard lock(state.mutex);
  string lines;
  for (auto& [start, allocation] : state.allocations) {
    if (allocation.device != device && allocation.device != PINNED) continue;
    lines += to_string(start) + " " + to_string(allocation.size) + "\n";
  }
  return lend(lines);
}

// A line of "name=value" for each counter.
const char* softcuda_counters() {
  std::lock_guard lock(state.mutex);
  std::map<string, size_t> counters = state.counters;
  counters.try_emplace("spinning waits", 0);
  counters.try_emplace("blocking waits", 0);
  counters["faults"] = state.faults;
  counters["GIL nanoseconds"] = gil_nanoseconds;
  counters["GIL takes"] = gil_takes;
  string lines;
  for (auto& [name, value] : counters) lines += name + "=" + to_string(value) + "\n";
  return lend(lines);
}

}  // extern "C"
