// Expands pieces of a matrix into cells, the 32 bits that a product multiplies at a time: one float32, or with `Paired`
// two bfloat16 that follow each other along the sum. A stored weight is never expanded whole.
#pragma once

#include "matrix.h"
#include "tile.h"

// Fetches blocks of memory into the second-level cache, a few lines at a time.
class Prefetcher {
  const char* line = nullptr;
  Index rows = 0, bytes = 0, stride = 0, offset = 0;

 public:
  Prefetcher() = default;

  // Of the stored rows and columns from these on, as far as there are any.
  Prefetcher(const Matrix& x, Index row, Index most_rows, Index column, Index most_columns) {
    if (row >= x.rows || column >= x.columns) return;
    line = x.at(row, column), stride = x.stride * x.bits() / 8;
    rows = std::min(most_rows, x.rows - row), bytes = std::min(most_columns, x.columns - column) * x.bits() / 8;
    if (bytes == stride) bytes *= rows, rows = 1;
    else if ((stride | reinterpret_cast<uintptr_t>(line)) % 64) bytes += 63;
  }

  Index lines() const { return rows * ceil_div(bytes, 64); }
  bool done() const { return !rows; }

  INLINE void fetch(Index count) {
    for (; count && rows; --count) {
      __builtin_prefetch(line + offset, 0, 2);
      if ((offset += 64) >= bytes) offset = 0, line += stride, --rows;
    }
  }
};

// Whether `each_turned_cell` can read this matrix: its rows are whole words, and NF4's blocks start with a word.
INLINE bool has_whole_words(const Matrix& x) {
  const Index unit = x.format == NF4 ? 32 : 4;
  return x.stride % unit == 0 && x.columns % unit == 0 && x.factor == 1;
}

// Reads TILE_COLUMNS stored rows side by side, one in each lane, from `column` (a multiple of 32) on. Calls
// take(p, j, cells) with cell p of the rows of vector j, in the order of p. Lanes past the last row are of no use.
// Words are turned round while they are still packed, which for NF4 is an eighth of the work.
template <Format F, bool Paired, class Take>
INLINE void each_turned_cell(const Matrix& x, Index row, Index column, Index count, Prefetcher& prefetcher, Take take) {
  constexpr int PER_WORD = 1 << F, STEP = Paired && F == FLOAT32 ? 2 : 1, CELLS = STEP * PER_WORD / (Paired ? 2 : 1);
  const Index words = count / PER_WORD, last = x.rows - 1 - row, ld = x.stride / PER_WORD, block = (Index(1) << x.block_bits) - 1;
  const float *start = reinterpret_cast<const float*>(x.at(row, column)), *levels = x.levels;
  alignas(64) float scales[TILE_COLUMNS] = {};
  if constexpr (F == INT8)
    for (Index i = 0; i < TILE_COLUMNS; ++i) scales[i] = x.scales[row + std::min(i, last)];
  Prefetcher next = prefetcher;

  for (Index first = 0; first < words; first += LANES) {
    const int present = int(std::min<Index>(LANES, words - first));
    Vec turned[TILE_VECTORS][LANES];
    for (int j = 0; j < TILE_VECTORS; ++j) {
      const Index top = std::min<Index>(j * LANES, last);
      turn_square(int(std::min<Index>(LANES, last + 1 - top)), present, start + top * ld + first, ld, turned[j]);
      next.fetch(LANES * LANES / 32);
    }
    for (int w = 0; w < present; w += STEP) {
      const Index value = column + (first + w) * PER_WORD;
      if (F == NF4 && value % 32 == 0 && (value == column || ((value | x.stride) & block) == 0 || x.stride & block))
        for (Index i = 0; i < TILE_COLUMNS; ++i) scales[i] = x.block_scale((row + std::min(i, last)) * x.stride + value);
      next.fetch(ceil_div(STEP * TILE_COLUMNS, 32));
#pragma GCC unroll 8
      for (int cell = 0; cell < CELLS; ++cell)
#pragma GCC unroll 4
        for (int j = 0; j < TILE_VECTORS; ++j) {
          const auto value_at = [&](int number) { return value_in_word<F>(levels, (Bits)turned[j][w], number, load(scales + j * LANES)); };
          const Index p = (first + w) / STEP * CELLS + cell;
          if constexpr (!Paired) take(p, j, value_at(cell));
          else if constexpr (F == BFLOAT16) take(p, j, turned[j][w]);
          else if constexpr (F == FLOAT32) take(p, j, pairs(turned[j][w], turned[j][w + 1]));
          else take(p, j, pairs(value_at(2 * cell), value_at(2 * cell + 1)));
        }
    }
  }
  prefetcher = next;
}

// The right factor's rows [p, p + depth) and columns [j, j + width) as to[cell][column], with `width` <= TILE_COLUMNS.
// Each row of `to` is written up to a whole number of vectors. `p` is a multiple of 32.
void expand_right(const Matrix& b, bool paired, Index p, Index depth, Index j, Index width, float* to, Index ld, Prefetcher& next);

// The left factor's rows [i, i + rows) as to[row][cell], written likewise.
void expand_left(const Matrix& a, bool paired, Index i, Index rows, float* to, Index ld);
