// What the device has been asked to do since the process began. counters.py reads this.
#pragma once
#include <cstdint>

struct Counters {
  int64_t uploads;
  int64_t uploaded_bytes;
  int64_t reads;
  int64_t read_bytes;
  int64_t syncs;
  int64_t kernels;
  int64_t collectives;
};

extern "C" Counters simulated_counters;
