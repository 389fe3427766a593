// Expands pieces of a matrix into cells, the 32 bits that a product multiplies at a time: one float32, or with `Paired`
// two bfloat16 that follow each other along the sum. A stored weight is never expanded whole.
#pragma once

#include "matrix.h"
#include "tile.h"

constexpr int PANEL = 64;  // columns of the right factor that are expanded at a time

INLINE Index cells_of(Index values, bool paired) { return paired ? ceil_div(values, 2) : values; }

// Where an expanded panel goes: a strip for each tile's width of its columns, `apart` floats from one to the next.
struct Strips {
  float* data;
  Index ld, apart;
  float* at(Index cell, Index column) const { return data + column / TILE_COLUMNS * apart + cell * ld + column % TILE_COLUMNS; }
};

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

// Rounds to bfloat16, each value at a threshold of its own, which its place in the matrix decides: `first` in lane 0,
// and `step` more in each next lane. Weights from a bfloat16 file start exactly on its values. Rounded to the nearest,
// they would all stand still until their updates had added up to half a gap. So they move by the right amount on average.
INLINE Vec dithered(Vec values, Index first, Index step) {
  constexpr uint32_t GOLDEN = 0x9e3779b9;  // its multiples spread evenly
  const Bits thresholds = ((Bits)lane_numbers() * (uint32_t(step) * GOLDEN) + uint32_t(first) * GOLDEN) >> 16;
  return (Vec)(((Bits)values + thresholds) & 0xffff0000u);
}

// `count` values of a stored row, on their way into cells.
template <Format F, bool Paired>
INLINE Vec read_factors(const Matrix& x, Index row, Index column, int count) {
  const Vec values = read_values<F>(x, row, column, count);
  return Paired && F == FLOAT32 && x.trained ? dithered(values, row * x.stride + column, 1) : values;
}

// The cells of `count` stored columns, for a sum that runs from one stored row to the next and ends before row `end`.
template <Format F, bool Paired>
INLINE Vec cell_across(const Matrix& x, Index row, Index end, Index column, int count) {
  const Vec first = read_factors<F, Paired>(x, row, column, count);
  if constexpr (Paired) {
    const Vec second = row + 1 < end ? read_factors<F, Paired>(x, row + 1, column, count) : Vec{};
    return F == BFLOAT16 ? (Vec)((Bits)first >> 16 | (Bits)second) : pairs(first, second);
  }
  return first;
}

constexpr int TURNED_VECTORS = 4, TURNED_ROWS = TURNED_VECTORS * LANES;  // enough sums to hide a multiplication's latency

// Whether `each_turned_cell` can read this matrix: its rows are whole words, and NF4's blocks start with a word.
INLINE bool has_whole_words(const Matrix& x) {
  const Index unit = x.format == NF4 ? 32 : 4;
  return x.stride % unit == 0 && x.columns % unit == 0 && x.factor == 1;
}

// Reads TURNED_ROWS stored rows side by side, one in each lane, from `column` (a multiple of 32) on. Calls
// take(p, j, cells) with cell p of the rows of vector j, in the order of p. Lanes past the last row are of no use.
// Words are turned round while they are still packed, which for NF4 is an eighth of the work.
template <Format F, bool Paired, class Take>
INLINE void each_turned_cell(const Matrix& x, Index row, Index column, Index count, Prefetcher& prefetcher, Take take) {
  constexpr int PER_WORD = 1 << F, STEP = Paired && F == FLOAT32 ? 2 : 1, CELLS = STEP * PER_WORD / (Paired ? 2 : 1);
  const Index words = count / PER_WORD, last = x.rows - 1 - row, ld = x.stride / PER_WORD, block = (Index(1) << x.block_bits) - 1;
  const float *start = reinterpret_cast<const float*>(x.at(row, column)), *levels = x.levels;
  const bool is_trained = x.trained;
  alignas(64) float scales[TURNED_ROWS] = {};
  if constexpr (F == INT8)
    for (Index i = 0; i < TURNED_ROWS; ++i) scales[i] = x.scales[row + std::min(i, last)];
  Prefetcher next = prefetcher;

  for (Index first = 0; first < words; first += LANES) {
    const int present = int(std::min<Index>(LANES, words - first));
    Vec turned[TURNED_VECTORS][LANES];
    for (int j = 0; j < TURNED_VECTORS; ++j) {
      const Index top = std::min<Index>(j * LANES, last);
      turn_square(int(std::min<Index>(LANES, last + 1 - top)), present, start + top * ld + first, ld, turned[j]);
      next.fetch(LANES * LANES / 32);
    }
    for (int w = 0; w < present; w += STEP) {
      const Index value = column + (first + w) * PER_WORD;
      if (F == NF4 && value % 32 == 0 && (value == column || ((value | x.stride) & block) == 0 || x.stride & block))
        for (Index i = 0; i < TURNED_ROWS; ++i) scales[i] = x.block_scale((row + std::min(i, last)) * x.stride + value);
      next.fetch(ceil_div(STEP * TURNED_ROWS, 32));
#pragma GCC unroll 8
      for (int cell = 0; cell < CELLS; ++cell)
#pragma GCC unroll 4
        for (int j = 0; j < TURNED_VECTORS; ++j) {
          const auto value_at = [&](int number) { return value_in_word<F>(levels, (Bits)turned[j][w], number, load(scales + j * LANES)); };
          const auto float_at = [&](int number) {
            const Vec values = turned[j][w + number];
            return is_trained ? dithered(values, (row + j * LANES) * ld + value + number, ld) : values;
          };
          const Index p = (first + w) / STEP * CELLS + cell;
          if constexpr (!Paired) take(p, j, value_at(cell));
          else if constexpr (F == BFLOAT16) take(p, j, turned[j][w]);
          else if constexpr (F == FLOAT32) take(p, j, pairs(float_at(0), float_at(1)));
          else take(p, j, pairs(value_at(2 * cell), value_at(2 * cell + 1)));
        }
    }
  }
  prefetcher = next;
}

// The right factor's rows [p, p + depth) and columns [j, j + width), with `width` <= PANEL and `p` a multiple of 32.
// Each row of `to` is written up to a whole number of vectors. With strips of a tile's width, all PANEL columns may be.
void expand_right(const Matrix& b, bool paired, Index p, Index depth, Index j, Index width, Strips to, Prefetcher& next);

// The left factor's rows [i, i + rows) as to[row][cell], written likewise.
void expand_left(const Matrix& a, bool paired, Index i, Index rows, float* to, Index ld);
