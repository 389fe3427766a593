#include "cells.h"

namespace {

struct Block {  // of stored rows and columns
  Index row, rows, column, columns;
};

// to[stored row][cell], for a sum that runs along the stored rows.
template <Format F, bool Paired>
void cells_along(const Matrix x, Block block, float* to, Index ld) {
  for (Index row = block.row; row < block.row + block.rows; ++row, to += ld) {
    const auto values = [&](Index i, int count) { return read_factors<F, Paired>(x, row, block.column + i, count); };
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
void cells_across(const Matrix x, Block block, const Strips to) {
  const Index end = block.row + block.rows;
  for (Index row = block.row, cell = 0; row < end; row += Paired ? 2 : 1, ++cell) {
    const auto put = [&](size_t i, int count) ALWAYS { store(to.at(cell, i), cell_across<F, Paired>(x, row, end, block.column + i, count)); };
    if (F == NF4 || block.columns != PANEL) {
      each_vector(block.columns, put);
      continue;
    }
#pragma GCC unroll 16
    for (int i = 0; i < PANEL; i += LANES) put(i, LANES);
  }
}

void expand_along(const Matrix& x, bool paired, Block block, float* to, Index ld) {
  with_format(x.format, [&](auto format) { with_pairing(paired, [&](auto pairing) { cells_along<format, pairing>(x, block, to, ld); }); });
}

void expand_across(const Matrix& x, bool paired, Block block, Strips to) {
  with_format(x.format, [&](auto format) { with_pairing(paired, [&](auto pairing) { cells_across<format, pairing>(x, block, to); }); });
}

// The transpose of what those two give, by way of a strip that stays in the first-level cache.
void expand_turned(const Matrix& x, bool paired, bool along, Block block, float* to, Index ld) {
  constexpr Index STRIP = 128;
  const Index down = paired && !along ? 2 : 1, over = paired && along ? 2 : 1;  // values in a cell
  alignas(64) float strip[LANES * STRIP];
  for (Index i = 0; i < block.rows; i += LANES * down)
    for (Index j = 0; j < block.columns; j += STRIP * over) {
      const Index rows = std::min(LANES * down, block.rows - i), columns = std::min(STRIP * over, block.columns - j);
      const Block part{block.row + i, rows, block.column + j, columns};
      if (along) expand_along(x, paired, part, strip, STRIP);
      else expand_across(x, paired, part, {strip, STRIP, TILE_COLUMNS});
      pack_transposed(ceil_div(rows, down), ceil_div(columns, over), strip, STRIP, to + j / over * ld + i / down, ld, 1);
    }
}

}  // namespace

void expand_right(const Matrix& b, bool paired, Index p, Index depth, Index j, Index width, Strips to, Prefetcher& next) {
  if (!b.transposed) return expand_across(b, paired, {p, depth, j, width}, to);
  if (to.ld != TILE_COLUMNS || !has_whole_words(b)) {
    for (Index s = 0; s < width; s += TILE_COLUMNS)
      expand_turned(b, paired, true, {j + s, std::min<Index>(TILE_COLUMNS, width - s), p, depth}, to.at(0, s), to.ld);
    return;
  }
  for (Index s = 0; s < width; s += TURNED_ROWS) {
    const Strips part{to.at(0, s), TILE_COLUMNS, to.apart};
    const auto keep_cells = [part](Index cell, int vector, Vec cells) ALWAYS { store(part.at(0, vector * LANES) + cell * TILE_COLUMNS, cells); };
    with_format(b.format, [&](auto format) {
      with_pairing(paired, [&](auto pairing) { each_turned_cell<format, pairing>(b, j + s, p, depth, next, keep_cells); });
    });
  }
}

void expand_left(const Matrix& a, bool paired, Index i, Index rows, float* to, Index ld) {
  if (a.transposed) expand_turned(a, paired, false, {0, a.rows, i, rows}, to, ld);
  else expand_along(a, paired, {i, rows, 0, a.columns}, to, ld);
}

// out[i] = table[ids[i]], in float32.
EXPORT void gather_rows(Index count, const Index* ids, const Matrix* table, float* out) {
  with_format(table->format, [&](auto format) {
    for (Index i = 0; i < count; ++i, out += table->columns)
      each_vector(table->columns, [&](Index j, int n) { store(out + j, read_values<format>(*table, ids[i], j, n), n); });
  });
}
