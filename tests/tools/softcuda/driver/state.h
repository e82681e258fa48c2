// The records, the settings, and all that the driver remembers.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

using std::string, std::to_string;

// A vector clock: for each stream, the tick of its last access that is known to come earlier.
using Clock = std::map<CUstream, size_t>;

// Executes a kernel's PTX, and returns nonzero on a fault.
using Emulator = int (*)(const char* ptx, const CUlaunchConfig* config, void** params, int device);

struct Repeat {
  size_t count;
  size_t stride;
};

// A read or a write of one run of bytes, repeated. The left half of a 4x8 matrix of floats is a run of 16 bytes with
// one repeat of {4, 32}.
struct Access {
  string name;  // of the kernel or the operation
  bool is_write;
  size_t start;
  size_t run;
  std::vector<Repeat> repeats = {};
  size_t end = 0;   // just past the last byte
  size_t tick = 0;  // on its stream's clock
};

// Pinned memory that unfinished work reads or writes. The host must not change the first, nor yet see the second.
struct Transfer {
  char* host;
  size_t size;  // 0 once it is settled
  size_t tick;
  size_t hash;        // of the bytes that were read
  string downloaded;  // the bytes to write, if it writes
};

struct CUstream_st {
  int device;
  int priority = 0;
  bool joins_default = false;  // whether it and its device's default stream wait for each other
  Clock clock = {};
  std::deque<Access> accesses = {};  // these two hold unfinished work, oldest first
  std::deque<Transfer> transfers = {};
};

struct Allocation {
  size_t start;
  size_t size;
  int device;  // or PINNED
  bool is_registered = false;

  size_t end() const { return start + size; }
};

namespace {

constexpr int PINNED = -1;
constexpr int POISON = 0xA5;  // fills memory whose contents are undefined
constexpr cudaError_t FAULT = cudaErrorLaunchFailure;

// Device addresses lie in a range that the host cannot touch. Their contents lie BACKDOOR bytes further on.
constexpr size_t BACKDOOR = 1ul << 42;

long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}

const long DEVICES = setting("SOFTCUDA_DEVICES", 2);
const size_t CAPACITY = setting("SOFTCUDA_BYTES", 4l << 30);
const size_t LATENCY_NS = setting("SOFTCUDA_LATENCY_NS", 0);
const bool NULL_MODE = setting("SOFTCUDA_NULL", 0);

struct State {
  std::recursive_mutex mutex;
  size_t first_address = 0;
  size_t next_address = 0;
  std::map<size_t, Allocation> allocations;  // by start
  std::map<int, size_t> used_bytes;          // by device
  std::vector<CUstream> streams;             // first the devices' default streams
  Clock waited;                              // what any thread of the host has waited for
  std::map<const void*, const char*> kernel_names;
  std::map<string, size_t> counters;
  size_t faults = 0;
  Emulator emulator = nullptr;

  State() {
    for (int device = 0; device < DEVICES; device++) streams.push_back(new CUstream_st{device});
  }
};

State& state = *new State;  // never destroyed, as torch calls in from its own destructors

thread_local int current_device = 0;
thread_local bool has_context = false;
thread_local bool is_dry = false;  // while torch runs an operator only for its checks
thread_local cudaError_t last_error = cudaSuccess;
thread_local char last_fault[1024];

size_t nanoseconds(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000ul + time.tv_nsec;
}

// A C string that lasts until this thread's next call.
const char* lend(const string& text) {
  thread_local string kept;
  kept = text;
  return kept.c_str();
}

string device_name(int device) { return device == PINNED ? "pinned" : "cuda:" + to_string(device); }

bool skips_work() { return NULL_MODE || is_dry; }

void count(const string& name, size_t amount = 1) {
  std::lock_guard lock(state.mutex);
  state.counters[name] += amount;
}

// Count a call that a real driver spends time on, and spend what --latency asks for.
void count_call(const string& name) {
  if (!is_dry) count(name);
  if (!LATENCY_NS) return;
  size_t end = nanoseconds(CLOCK_MONOTONIC) + LATENCY_NS;
  while (nanoseconds(CLOCK_MONOTONIC) < end) continue;
}

// An error that CUDA gives too, and that a program may handle.
cudaError_t refuse(cudaError_t error) {
  last_error = error;
  return error;
}

// A mistake that CUDA might let pass.
cudaError_t fault(const string& message) {
  std::lock_guard lock(state.mutex);
  state.faults++;
  snprintf(last_fault, sizeof last_fault, "softcuda: %s", message.c_str());
  fprintf(stderr, "%s\n", last_fault);
  return refuse(FAULT);
}

// The thread's device, on which any real work opens a context.
int open_context() {
  if (!has_context) {
    std::lock_guard lock(state.mutex);
    state.counters["context " + device_name(current_device)] = 1;
    has_context = true;
  }
  return current_device;
}

bool is_device_address(size_t address) { return state.first_address && address - state.first_address < BACKDOOR; }

// Where the host finds the bytes at an address of any kind.
char* contents(const void* pointer) { return (char*)pointer + (is_device_address((size_t)pointer) ? BACKDOOR : 0); }

Allocation* find_allocation(size_t address) {
  auto after = state.allocations.upper_bound(address);
  if (after == state.allocations.begin()) return nullptr;
  Allocation& before = std::prev(after)->second;
  return address < before.end() ? &before : nullptr;
}

}  // namespace
