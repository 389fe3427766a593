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

// The left factor: element (i, p) is at data[i * row + p * column].
struct Strided {
  const float* data;
  Index row, column;
  Strided from(Index i, Index p = 0) const { return {data + i * row + p * column, row, column}; }
};

// c (+)= a b. b's rows must be readable up to a whole number of vectors, for all functions here.
void multiply_block(Index m, Index n, Index k, Strided a, const float* b, Index ldb, float* c, Index ldc, bool add);

// to[i][j] = scale * from[i][j], with zeros after each row up to a whole number of vectors.
void pack(Index rows, Index columns, const float* from, Index ld_from, float* to, Index ld_to, float scale);

// to[j][i] = scale * from[i][j], padded likewise.
void pack_transposed(Index rows, Index columns, const float* from, Index ld_from, float* to, Index ld_to, float scale);
