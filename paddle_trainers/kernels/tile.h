// The innermost matrix product: a tile of the result stays in registers while k runs.
// Every element is summed in the order of k, so a row's result does not depend on the rows beside it or on the threads.
#pragma once

#include "simd.h"

constexpr int TILE_ROWS = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int TILE_VECTORS = 4;  // 32 registers
#else
constexpr int TILE_VECTORS = 2;  // 16 registers
#endif
constexpr int TILE_COLUMNS = TILE_VECTORS * LANES;
constexpr int NARROW_TILE_ROWS = 12;  // of a tile that is one vector wide, as LoRA's are

// A lane of a `Paired` factor holds two bfloat16, and one instruction adds both their products to a float32 sum.
#ifdef __AVX512BF16__
constexpr bool HAS_PAIRS = true;
INLINE Vec add_pair_products(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

// The values of `first` and then of `second`, two to a lane.
INLINE Vec neighbour_pairs(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }

// Lane i holds first[i] and second[i].
INLINE Vec pairs(Vec first, Vec second) {
  const Bits order = (Bits)lane_numbers() * 0x10001 + (LANES << 16);
  return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)neighbour_pairs(first, second));
}
#else
constexpr bool HAS_PAIRS = false;
Vec add_pair_products(Vec, Vec, Vec), neighbour_pairs(Vec, Vec), pairs(Vec, Vec);  // named only by code that is left out
#endif

// Calls body(paired) with that as a constant of compile time.
template <class Body>
INLINE void with_pairing(bool paired, Body body) {
  if (paired) body(std::bool_constant<HAS_PAIRS>{});
  else body(std::false_type{});
}

// Names the fused instruction, since a compiler that is left to choose fuses it in some loops and not in others.
template <bool Paired>
INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
  if constexpr (Paired) return add_pair_products(sum, a, b);
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, sum);
#else
  return sum + a * b;
#endif
}

// The 32 bits at `p` in every lane.
INLINE Vec broadcast(const float* p) {
  uint32_t bits;
  std::memcpy(&bits, p, sizeof bits);
  return (Vec)(bits + Bits{});
}

// The left factor: element (i, p) is at data[i * row + p * column].
struct Strided {
  const float* data;
  Index row, column;
  Strided from(Index i, Index p = 0) const { return {data + i * row + p * column, row, column}; }
};

// `k` steps of a sum.
struct Run {
  Strided a;
  Index k;
};

// How many of the `left` rows the next tile takes. The last two share theirs evenly, since a low tile waits for its own sums.
INLINE Index tile_height(Index left, Index columns) {
  if (columns <= LANES && left >= NARROW_TILE_ROWS) return NARROW_TILE_ROWS;
  return left >= 2 * TILE_ROWS ? TILE_ROWS : left > TILE_ROWS ? (left + 1) / 2 : left;
}

// c (+)= rows [first_row, first_row + m) of the runs side by side, times b.
// b's rows must be readable up to a whole number of vectors, for all functions here.
void multiply_runs(bool paired, Index first_row, Index m, Index n, const Run* runs, Index count, const float* b, Index ldb,
                   float* c, Index ldc, bool add);

// c (+)= a b, in float32.
INLINE void multiply_block(Index m, Index n, Index k, Strided a, const float* b, Index ldb, float* c, Index ldc, bool add) {
  const Run run{a, k};
  multiply_runs(false, 0, m, n, &run, 1, b, ldb, c, ldc, add);
}

// Lane i of to[j] is from[i][j], or zero outside these rows and columns. The bits are only moved.
void turn_square(int rows, int columns, const float* from, Index ld_from, Vec* to);

// to[i][j] = scale * from[i][j], with zeros after each row up to a whole number of vectors.
void pack(Index rows, Index columns, const float* from, Index ld_from, float* to, Index ld_to, float scale);

// to[j][i] = scale * from[i][j], padded likewise. With a scale of 1, the bits are only moved.
void pack_transposed(Index rows, Index columns, const float* from, Index ld_from, float* to, Index ld_to, float scale);
