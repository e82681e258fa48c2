// A stand-in for libcudart and libcuda, for LD_PRELOAD. A call that is missing here falls to the real libcudart, which
// finds no driver and fails.
//
// The parts are compiled as one unit, which is several times quicker than apart.

#include "allocations.h"
#include "copies.h"
#include "devices.h"
#include "launches.h"
#include "python.h"
#include "streams.h"

// Whatever was never waited for is checked now. Any fault fails the process, even if the program caught its error.
__attribute__((destructor)) static void finish() {
  if (!state.mutex.try_lock()) return;  // a forked child
  wait_for_all_devices();
  if (setting("SOFTCUDA_COUNTERS", 0)) {
    for (auto& [name, value] : state.counters) fprintf(stderr, "%16zu  %s\n", value, name.c_str());
  }
  if (state.faults) {
    fprintf(stderr, "softcuda: %zu fault(s)\n", state.faults);
    fflush(nullptr);
    _exit(70);
  }
  state.mutex.unlock();
}
