#include "cells.h"

namespace {

struct Block {  // of stored rows and columns
  Index row, rows, column, columns;
};

// to[stored row][cell], for a sum that runs along the stored rows.
template <Format F, bool Paired>
void cells_along(const Matrix x, Block block, float* to, Index ld) {
  for (Index row = block.row; row < block.row + block.rows; ++row, to += ld) {
    const auto values = [&](Index i, int count) { return read_values<F>(x, row, block.column + i, count); };
    if constexpr (Paired) {
      Index i = 0;
      for (; i + 2 * LANES <= block.columns; i += 2 * LANES) store(to + i / 2, neighbour_pairs(values(i, LANES), values(i + LANES, LANES)));
      const int rest = int(block.columns - i);
      if (rest) store(to + i / 2, neighbour_pairs(values(i, std::min(rest, LANES)), values(i + LANES, std::max(rest - LANES, 0))));
    } else {
      each_vector(block.columns, [&](Index i, int count) ALWAYS { store(to + i, values(i, count)); });
    }
  }
}

// to[cell][stored column], for a sum that runs from one stored row to the next.
template <Format F, bool Paired>
void cells_across(const Matrix x, Block block, float* to, Index ld) {
  if constexpr (Paired) {
    const Index end = block.row + block.rows;
    for (Index row = block.row; row < end; row += 2, to += ld)
      each_vector(block.columns, [&](Index i, int count) ALWAYS {
        const Vec first = read_values<F>(x, row, block.column + i, count);
        const Vec second = row + 1 < end ? read_values<F>(x, row + 1, block.column + i, count) : Vec{};
        store(to + i, F == BFLOAT16 ? (Vec)((Bits)first >> 16 | (Bits)second) : pairs(first, second));
      });
  } else {
    cells_along<F, false>(x, block, to, ld);
  }
}

void expand(const Matrix& x, bool paired, bool along, Block block, float* to, Index ld) {
  with_format(x.format, [&](auto format) {
    with_pairing(paired, [&](auto pairing) { (along ? cells_along<format, pairing> : cells_across<format, pairing>)(x, block, to, ld); });
  });
}

// The transpose of what `expand` gives, by way of a strip that stays in the first-level cache.
void expand_turned(const Matrix& x, bool paired, bool along, Block block, float* to, Index ld) {
  constexpr Index STRIP = 128;
  const Index down = paired && !along ? 2 : 1, over = paired && along ? 2 : 1;  // values in a cell
  alignas(64) float strip[LANES * STRIP];
  for (Index i = 0; i < block.rows; i += LANES * down)
    for (Index j = 0; j < block.columns; j += STRIP * over) {
      const Index rows = std::min(LANES * down, block.rows - i), columns = std::min(STRIP * over, block.columns - j);
      expand(x, paired, along, {block.row + i, rows, block.column + j, columns}, strip, STRIP);
      pack_transposed(ceil_div(rows, down), ceil_div(columns, over), strip, STRIP, to + j / over * ld + i / down, ld, 1);
    }
}

}  // namespace

void expand_right(const Matrix& b, bool paired, Index p, Index depth, Index j, Index width, float* to, Index ld, Prefetcher& next) {
  if (!b.transposed) return expand(b, paired, false, {p, depth, j, width}, to, ld);
  if (ld != TILE_COLUMNS || !has_whole_words(b)) return expand_turned(b, paired, true, {j, width, p, depth}, to, ld);
  with_format(b.format, [&](auto format) {
    with_pairing(paired, [&](auto pairing) {
      const auto keep_cells = [to](Index cell, int vector, Vec cells) ALWAYS { store(to + cell * TILE_COLUMNS + vector * LANES, cells); };
      each_turned_cell<format, pairing>(b, j, p, depth, next, keep_cells);
    });
  });
}

void expand_left(const Matrix& a, bool paired, Index i, Index rows, float* to, Index ld) {
  if (a.transposed) expand_turned(a, paired, false, {0, a.rows, i, rows}, to, ld);
  else expand(a, paired, true, {i, rows, 0, a.columns}, to, ld);
}

// out[i] = table[ids[i]], in float32.
EXPORT void gather_rows(Index count, const Index* ids, const Matrix* table, float* out) {
  with_format(table->format, [&](auto format) {
    for (Index i = 0; i < count; ++i, out += table->columns)
      each_vector(table->columns, [&](Index j, int n) { store(out + j, read_values<format>(*table, ids[i], j, n), n); });
  });
}
