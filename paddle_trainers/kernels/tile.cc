#include "tile.h"

namespace {

template <bool Paired, int Rows, int Vectors>
void tile(Index first_row, const Run* runs, Index count, const float* b, Index ldb, float* c, Index ldc, int last_lanes, bool add) {
  Vec sum[Rows][Vectors];
#pragma GCC unroll 12
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j)
      sum[i][j] = add ? load(c + i * ldc + j * LANES, j == Vectors - 1 ? last_lanes : LANES) : Vec{};

  for (const Run* run = runs; run < runs + count; ++run) {
    const Index row = run->a.row, column = run->a.column;
    const float* left = run->a.data + first_row * row;
    for (Index p = run->k; p; --p, left += column, b += ldb) {
      Vec right[Vectors];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) right[j] = load(b + j * LANES);
#pragma GCC unroll 12
      for (int i = 0; i < Rows; ++i) {
        const Vec factor = broadcast(left + i * row);
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) sum[i][j] = multiply_add<Paired>(sum[i][j], factor, right[j]);
      }
    }
  }

#pragma GCC unroll 12
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j)
      store(c + i * ldc + j * LANES, sum[i][j], j == Vectors - 1 ? last_lanes : LANES);
}

template <bool Paired, int... I>
INLINE auto tile_for(Index rows, Index vectors, std::integer_sequence<int, I...>) {
  static constexpr decltype(&tile<Paired, 1, 1>) table[] = {tile<Paired, I / TILE_VECTORS + 1, I % TILE_VECTORS + 1>...};
  return rows == NARROW_TILE_ROWS ? tile<Paired, NARROW_TILE_ROWS, 1> : table[(rows - 1) * TILE_VECTORS + vectors - 1];
}

// Interleaving row i with row i + LANES / 2, log2(LANES) times over, transposes a square.
INLINE void transpose(Vec (&square)[LANES]) {
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    Vec next[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + LANES / 2]);
      next[2 * i + 1] = interleave<1>(square[i], square[i + LANES / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i) square[i] = next[i];
  }
}

INLINE void read_turned(int rows, int columns, const float* from, Index ld_from, Vec (&square)[LANES]) {
#if defined(__AVX__) && !defined(__AVX512F__)
  // Moves between a vector's halves are slow here, so the loads make them.
  if (rows == LANES && columns == LANES) {
#pragma GCC unroll 2
    for (int j = 0; j < LANES; j += 4) {
      const auto quads = [&](int i) {
        return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from + i * ld_from + j)), _mm_loadu_ps(from + (i + 4) * ld_from + j), 1);
      };
      const Vec low[] = {_mm256_unpacklo_ps(quads(0), quads(1)), _mm256_unpacklo_ps(quads(2), quads(3))};
      const Vec high[] = {_mm256_unpackhi_ps(quads(0), quads(1)), _mm256_unpackhi_ps(quads(2), quads(3))};
      square[j] = _mm256_shuffle_ps(low[0], low[1], 0x44), square[j + 1] = _mm256_shuffle_ps(low[0], low[1], 0xee);
      square[j + 2] = _mm256_shuffle_ps(high[0], high[1], 0x44), square[j + 3] = _mm256_shuffle_ps(high[0], high[1], 0xee);
    }
    return;
  }
#endif
#pragma GCC unroll 16
  for (int i = 0; i < LANES; ++i) square[i] = i < rows ? load(from + i * ld_from, columns) : Vec{};
  transpose(square);
}

INLINE void transpose_square(int rows, int columns, const float* from, Index ld_from, float* to, Index ld_to, float scale) {
  Vec square[LANES];
  read_turned(rows, columns, from, ld_from, square);
#pragma GCC unroll 16
  for (int j = 0; j < LANES; ++j)
    if (j < columns) store(to + j * ld_to, scale == 1 ? square[j] : square[j] * scale);
}

}  // namespace

void multiply_runs(bool paired, Index first_row, Index m, Index n, const Run* runs, Index count, const float* b, Index ldb,
                   float* c, Index ldc, bool add) {
  constexpr auto shapes = std::make_integer_sequence<int, TILE_ROWS * TILE_VECTORS>{};
  for (Index i = 0, rows; i < m; i += rows) {
    rows = tile_height(m - i, n);
    for (Index j = 0; j < n; j += TILE_COLUMNS) {
      const Index columns = std::min<Index>(TILE_COLUMNS, n - j), vectors = ceil_div(columns, LANES);
      const auto run_tile = paired ? tile_for<HAS_PAIRS>(rows, vectors, shapes) : tile_for<false>(rows, vectors, shapes);
      run_tile(first_row + i, runs, count, b + j, ldb, c + i * ldc + j, ldc, int(columns - (vectors - 1) * LANES), add);
    }
  }
}

void turn_square(int rows, int columns, const float* from, Index ld_from, Vec* to) {
  if (rows == LANES && columns == LANES) return transpose_square(LANES, LANES, from, ld_from, reinterpret_cast<float*>(to), LANES, 1);
  transpose_square(rows, columns, from, ld_from, reinterpret_cast<float*>(to), LANES, 1);
}

void pack(Index rows, Index columns, const float* from, Index ld_from, float* to, Index ld_to, float scale) {
  for (Index i = 0; i < rows; ++i, from += ld_from, to += ld_to)
    each_vector(columns, [&](Index j, int count) { store(to + j, load(from + j, count) * scale); });
}

void pack_transposed(Index rows, Index columns, const float* from, Index ld_from, float* to, Index ld_to, float scale) {
  for (Index i = 0; i < rows; i += LANES)
    for (Index j = 0; j < columns; j += LANES) {
      const float* source = from + i * ld_from + j;
      if (i + LANES <= rows && j + LANES <= columns)
        transpose_square(LANES, LANES, source, ld_from, to + j * ld_to + i, ld_to, scale);
      else
        transpose_square(int(std::min<Index>(LANES, rows - i)), int(std::min<Index>(LANES, columns - j)), source,
                         ld_from, to + j * ld_to + i, ld_to, scale);
    }
}

EXPORT void set_threads(Index threads) { thread_limit = int(threads); }
