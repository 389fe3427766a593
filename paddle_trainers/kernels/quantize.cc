// Rounds weights to NF4 as bitsandbytes does, for loading. models/frozen/quantize.py has the same in NumPy.
#include <cfloat>

#include "simd.h"

namespace {

constexpr int BOUNDS = 15;
constexpr Index LARGEST_BLOCK = 4096;
constexpr Index PIECE = 16384;

void quantize_block(Index size, const float* values, const float* bounds, uint8_t* packed, float* scale) {
  // The bits of a float without its sign are ordered as its magnitude is.
  int32_t largest_bits = 0;
  for (Index i = 0; i < size; ++i) {
    int32_t bits;
    std::memcpy(&bits, values + i, sizeof bits);
    largest_bits = std::max(largest_bits, bits & INT32_MAX);
  }
  std::memcpy(scale, &largest_bits, sizeof largest_bits);

  const float inverse = 1 / std::max(*scale, FLT_MIN);
  int32_t codes[LARGEST_BLOCK];
  for (Index i = 0; i < size; i += LANES) {
    const Vec scaled = load(values + i) * inverse;
    IntVec below{};
    for (int bound = 0; bound < BOUNDS; ++bound) below -= scaled > bounds[bound];
    std::memcpy(codes + i, &below, sizeof below);
  }
  for (Index i = 0; i < size / 2; ++i) packed[i] = codes[2 * i] << 4 | codes[2 * i + 1];
}

}  // namespace

// A value's code is the number of `bounds` below it, once its block is scaled to [-1, 1].
// `size` is a power of two from 32 to LARGEST_BLOCK.
EXPORT void quantize_nf4(Index blocks, Index size, const float* values, const float* bounds, uint8_t* packed,
                         float* scales) {
  const Index together = PIECE / size;
  each_in_parallel(ceil_div(blocks, together), PIECE, [&](Index piece) {
    for (Index block = piece * together; block < std::min(blocks, (piece + 1) * together); ++block)
      quantize_block(size, values + block * size, bounds, packed + block * size / 2, scales + block);
  });
}
