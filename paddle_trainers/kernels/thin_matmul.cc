// Products of a few rows. Each weight is used about once, so the next ones are fetched all the while, a few lines at a time.
#include "matmul.h"

namespace {

constexpr Index DEPTH = 64;           // values of b along the sum that are expanded at a time
constexpr Index ONE_ROW_DEPTH = 8;    // stored rows that are read side by side
constexpr Index TURNED_BYTES = 2048;  // of each stored row that are fetched ahead

// One thread's part of a product's term: columns [first, last).
struct Part {
  const Product& x;
  const Term& term;
  bool paired, add;
  Index first, last;

  int lanes_at(Index j) const { return int(std::clamp<Index>(last - j, 0, LANES)); }

  // Adds rows [p, p + depth) of the panel at column j, and fetches this many lines meanwhile.
  void multiply_panel(Index p, Index depth, Index j, Prefetcher& next, Index lines) const {
    const Matrix& b = term.b;
    const Index width = std::min<Index>(PANEL, last - j);
    const Index share = ceil_div(lines, ceil_div(x.m, TILE_ROWS) * ceil_div(width, TILE_COLUMNS) + 1);
    const bool in_place = !paired && !b.transposed && b.format == FLOAT32 && b.factor == 1 && b.columns % LANES == 0;
    alignas(64) float cells[DEPTH * PANEL];
    const Strips strips{cells, TILE_COLUMNS, DEPTH * TILE_COLUMNS};
    Prefetcher none;
    next.fetch(share);
    if (!in_place) expand_right(b, paired, p, depth, j, width, strips, none);

    const Run run{term.a.from(0, cells_of(p, paired)), cells_of(depth, paired)};
    for (Index s = 0; s < width; s += TILE_COLUMNS) {
      const float* strip = in_place ? reinterpret_cast<const float*>(b.at(p, j + s)) : strips.at(0, s);
      for (Index i = 0, rows; i < x.m; i += rows) {
        rows = tile_height(x.m - i, width);
        next.fetch(share);
        multiply_runs(paired, i, rows, std::min<Index>(TILE_COLUMNS, width - s), &run, 1, strip, in_place ? b.stride : TILE_COLUMNS,
                      x.c + i * x.ldc + j + s, x.ldc, add || p);
      }
    }
  }

  // b is stored as [k, n], and is read in the order in which it lies in memory.
  void stream() const {
    const Matrix& b = term.b;
    if (x.m == 1 && b.format == FLOAT32) return with_pairing(paired, [&](auto pairing) { stream_one_row<FLOAT32, pairing>(); });
    if (x.m == 1 && b.format == BFLOAT16) return with_pairing(paired, [&](auto pairing) { stream_one_row<BFLOAT16, pairing>(); });
    for (Index p = 0; p < b.rows; p += DEPTH) {
      Prefetcher next(b, p + DEPTH, DEPTH, first, last - first);
      const Index lines = ceil_div(next.lines(), ceil_div(last - first, PANEL));
      for (Index j = first; j < last; j += PANEL) multiply_panel(p, std::min(DEPTH, b.rows - p), j, next, lines);
    }
  }

  // With one row a cell is used once, so it goes straight into the sum.
  template <Format F, bool Paired>
  void stream_one_row() const {
    constexpr int STEP = Paired ? 2 : 1, VECTORS = PANEL / LANES;
    const Matrix b = term.b;
    const Strided a = term.a;
    float* const c = x.c;
    for (Index p = 0; p < b.rows; p += ONE_ROW_DEPTH) {
      const Index end = std::min(b.rows, p + ONE_ROW_DEPTH);
      const auto add_rows = [&](Index j, auto vectors, int lanes) ALWAYS {
        Vec sums[vectors];
#pragma GCC unroll 16
        for (int v = 0; v < vectors; ++v) sums[v] = add || p ? load(c + j + v * LANES, lanes) : Vec{};
        for (Index row = p; row < end; row += STEP) {
          const Vec factor = broadcast(a.data + row / STEP * a.column);
#pragma GCC unroll 8
          for (int line = 0; line < STEP * (4 >> F); ++line)
            __builtin_prefetch(b.at(row + ONE_ROW_DEPTH + line % STEP, j) + line / STEP * 64, 0, 2);
#pragma GCC unroll 16
          for (int v = 0; v < vectors; ++v)
            sums[v] = multiply_add<Paired>(sums[v], factor, cell_across<F, Paired>(b, row, end, j + v * LANES, lanes));
        }
#pragma GCC unroll 16
        for (int v = 0; v < vectors; ++v) store(c + j + v * LANES, sums[v], lanes);
      };
      Index j = first;
      for (; j + PANEL <= last; j += PANEL) add_rows(j, std::integral_constant<int, VECTORS>{}, LANES);
      for (; j < last; j += LANES) add_rows(j, std::integral_constant<int, 1>{}, lanes_at(j));
    }
  }

  // b is stored as [n, k]. Many of its rows are read side by side, which keeps each sum in the order of k.
  void stream_turned() const {
    const Matrix& b = term.b;
    const bool one_row = x.m == 1 && has_whole_words(b);
    const Index width = one_row ? TURNED_ROWS : PANEL, k = b.columns;
    const Index stretch = round_up(ceil_div(k, ceil_div(k * b.bits(), 8 * TURNED_BYTES)), DEPTH);
    for (Index j = first; j < last; j += width)
      for (Index start = 0; start < k; start += stretch) {
        const Index end = std::min(k, start + stretch);
        Prefetcher next = end < k ? Prefetcher(b, j, width, end, stretch) : Prefetcher(b, j + width < last ? j + width : b.rows, width, 0, stretch);
        if (one_row) {
          with_format(b.format, [&](auto format) {
            with_pairing(paired, [&](auto pairing) { turned_one_row<format, pairing>(start, end - start, j, next); });
          });
          continue;
        }
        const Index lines = ceil_div(next.lines(), ceil_div(end - start, DEPTH));
        for (Index p = start; p < end; p += DEPTH) multiply_panel(p, std::min(DEPTH, end - p), j, next, lines);
      }
  }

  template <Format F, bool Paired>
  void turned_one_row(Index p, Index depth, Index j, Prefetcher& next) const {
    const Strided a = term.a.from(0, cells_of(p, Paired));
    Vec sums[TURNED_VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < TURNED_VECTORS; ++v) sums[v] = add || p ? load(x.c + j + v * LANES, lanes_at(j + v * LANES)) : Vec{};
    each_turned_cell<F, Paired>(term.b, j, p, depth, next, [&](Index cell, int v, Vec cells) ALWAYS {
      sums[v] = multiply_add<Paired>(sums[v], broadcast(a.data + cell * a.column), cells);
    });
#pragma GCC unroll 4
    for (int v = 0; v < TURNED_VECTORS; ++v) store(x.c + j + v * LANES, sums[v], lanes_at(j + v * LANES));
  }
};

}  // namespace

// Each thread takes one run of all the panels.
void multiply_thin(const std::vector<Product>& products, bool paired, int thread, int threads) {
  Index panels = 0;
  for (const Product& x : products) panels += ceil_div(x.n, PANEL);
  Index first = panels * thread / threads * PANEL, last = panels * (thread + 1) / threads * PANEL;
  for (const Product& x : products) {
    for (const Term& term : x.terms) {
      const Part part{x, term, paired, x.add || &term != &x.terms[0], std::max<Index>(first, 0), std::min(last, x.n)};
      if (part.first < part.last) term.b.transposed ? part.stream_turned() : part.stream();
    }
    first -= round_up(x.n, PANEL), last -= round_up(x.n, PANEL);
  }
}
