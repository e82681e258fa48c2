// What is ordered before what, and the races that follow. Callers hold the mutex, except for `resolve`.
//
// Work is done at once, but counts as unfinished until the host has waited for it. Two unfinished accesses that
// conflict, with neither ordered before the other, are a fault.
#pragma once

#include "state.h"

namespace {

constexpr int POLLS_IN_A_WAIT = 1000;

// The handles 0, 1 and 2 all stand for the current device's default stream.
CUstream resolve(CUstream stream) {
  std::lock_guard lock(state.mutex);
  return (size_t)stream > 2 ? stream : state.streams[open_context()];
}

string stream_name(CUstream stream) {
  long index = std::find(state.streams.begin(), state.streams.end(), stream) - state.streams.begin();
  return device_name(stream->device) + (index < DEVICES ? "'s default stream" : "'s stream " + to_string(index));
}

void merge(Clock& into, const Clock& from) {
  for (auto [stream, tick] : from) into[stream] = std::max(into[stream], tick);
}

// The clock of a stream's next work, which follows what the host has waited for and the streams that it joins.
Clock& catch_up(CUstream stream) {
  CUstream default_stream = state.streams[stream->device];
  merge(stream->clock, state.waited);
  if (stream->joins_default) merge(stream->clock, default_stream->clock);
  if (stream == default_stream) {
    for (CUstream other : state.streams) {
      if (other->joins_default && other->device == stream->device) merge(stream->clock, other->clock);
    }
  }
  return stream->clock;
}

// Pinned memory

size_t hash_bytes(const char* bytes, size_t size) { return std::hash<std::string_view>()({bytes, size}); }

// The stream's latest access read these bytes, so they must stay as they are.
void hold_for_reading(CUstream stream, const void* host, size_t size) {
  stream->transfers.push_back({(char*)host, size, stream->clock[stream], hash_bytes((char*)host, size), ""});
}

// The stream's latest access writes these bytes, so they are junk until it has finished.
void hold_for_writing(CUstream stream, void* host, const char* bytes, size_t size) {
  stream->transfers.push_back({(char*)host, size, stream->clock[stream], 0, string(bytes, size)});
  memset(host, POISON, size);
}

cudaError_t settle(Transfer& transfer) {
  size_t size = std::exchange(transfer.size, 0);
  if (!size) return cudaSuccess;
  if (!transfer.downloaded.empty()) {
    memcpy(transfer.host, transfer.downloaded.data(), size);
  } else if (hash_bytes(transfer.host, size) != transfer.hash) {
    return fault("the host changed " + to_string(size) + " pinned bytes before waiting for what reads them");
  }
  return cudaSuccess;
}

// Waiting

cudaError_t wait_for(const Clock& clock) {
  cudaError_t error = cudaSuccess;
  merge(state.waited, clock);
  for (auto [stream, tick] : state.waited) {
    while (!stream->accesses.empty() && stream->accesses.front().tick <= tick) stream->accesses.pop_front();
    while (!stream->transfers.empty() && stream->transfers.front().tick <= tick) {
      if (settle(stream->transfers.front())) error = FAULT;
      stream->transfers.pop_front();
    }
  }
  return error;
}

cudaError_t wait_for_device(int device) {
  Clock everything;
  for (CUstream stream : state.streams) {
    if (stream->device == device) merge(everything, stream->clock);
  }
  return wait_for(everything);
}

cudaError_t wait_for_all_devices() {
  Clock everything;
  for (CUstream stream : state.streams) merge(everything, stream->clock);
  return wait_for(everything);
}

bool has_finished(const Clock& clock) {
  for (auto [stream, tick] : clock) {
    if (state.waited[stream] < tick) return false;
  }
  return true;
}

// Nothing finishes by itself, unless someone is spinning on it.
cudaError_t query(const Clock& clock, int& polls) {
  if (has_finished(clock)) return cudaSuccess;
  if (++polls % POLLS_IN_A_WAIT) return cudaErrorNotReady;
  count("spinning waits");
  return wait_for(clock);
}

// Races

// Which of the bytes from `low` to `high` an access touches.
std::vector<bool> touched_bytes(const Access& access, size_t low, size_t high) {
  std::vector<size_t> starts = {access.start};
  for (Repeat repeat : access.repeats) {
    std::vector<size_t> repeated;
    for (size_t start : starts) {
      for (size_t index = 0; index < repeat.count; index++) repeated.push_back(start + index * repeat.stride);
    }
    starts = std::move(repeated);
  }
  std::vector<bool> touched(high - low);
  for (size_t start : starts) {
    size_t end = std::min(start + access.run, high);
    for (size_t address = std::max(start, low); address < end; address++) touched[address - low] = true;
  }
  return touched;
}

bool conflict(const Access& first, const Access& second) {
  size_t low = std::max(first.start, second.start);
  size_t high = std::min(first.end, second.end);
  if (low >= high || !(first.is_write || second.is_write)) return false;
  std::vector<bool> by_first = touched_bytes(first, low, high);
  std::vector<bool> by_second = touched_bytes(second, low, high);
  for (size_t index = 0; index < high - low; index++) {
    if (by_first[index] && by_second[index]) return true;
  }
  return false;
}

string describe(const Access& access, CUstream stream) {
  return access.name + (access.is_write ? " writes on " : " reads on ") + stream_name(stream);
}

// Queue an access on a stream, and check it against every unfinished one that is not ordered before it.
cudaError_t touch(CUstream stream, Access access) {
  access.end = access.start + access.run;
  for (Repeat repeat : access.repeats) access.end += (repeat.count - 1) * repeat.stride;
  Allocation* home = find_allocation(access.start);
  if (!home && !is_device_address(access.start)) return cudaSuccess;  // pageable memory is free once the call returns
  if (!home || access.end > home->end()) return fault(access.name + " reaches outside every allocation");

  Clock& clock = catch_up(stream);
  access.tick = ++clock[stream];
  stream->accesses.push_back(access);
  for (CUstream other : state.streams) {
    for (auto earlier = other->accesses.rbegin(); earlier != other->accesses.rend(); ++earlier) {
      if (earlier->tick <= clock[other]) break;
      if (conflict(access, *earlier)) {
        return fault("race: " + describe(access, stream) + ", not ordered after " + describe(*earlier, other));
      }
    }
  }
  return cudaSuccess;
}

}  // namespace
