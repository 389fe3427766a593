// Matrix products that add into their result and write into a slice of it, which Paddle's own cannot.
// Weights come from main memory at every use, so the next piece is fetched while this one is multiplied.
#include "tile.h"

namespace {

constexpr Index PANEL = 64;                        // columns of b packed at a time
constexpr Index DEPTH = LANES == 16 ? 768 : 384;   // and rows: the panel fits in the second-level cache twice
constexpr Index BAND = 1536;                       // rows of a transposed `a` turned round at a time
constexpr Index RUN = 4;
constexpr Index THIN_ROWS = 24, THIN_DEPTH = 16;

// Fetches a block of memory into the cache in `steps` instalments.
class Prefetcher {
  const float* line = nullptr;
  Index rows = 0, columns = 0, stride = 0, offset = 0, per_step = 0;

 public:
  Prefetcher() = default;
  Prefetcher(const float* start, Index rows, Index columns, Index stride, Index steps)
      : line(start), rows(rows), columns(columns), stride(stride), per_step(ceil_div(rows * ceil_div(columns, 16), steps)) {}

  template <int Level>  // of the cache
  INLINE void step() {
    for (Index n = per_step; n && rows; --n) {
      __builtin_prefetch(line + offset, 0, 4 - Level);
      if ((offset += 16) >= columns) offset = 0, line += stride, --rows;
    }
  }
};

struct Product {
  Index m, n, k;
  Strided a;
  const float* b;
  Index ldb;
  bool b_transposed;
  float* c;
  Index ldc;
  float scale;
  bool add;
};

// Few rows: b is used about once, so it is read in place, in the order in which it lies in memory.
void multiply_thin(const Product& x, int thread, int threads) {
  const Index vectors = x.n / LANES;
  const Index first = vectors * thread / threads * LANES, last = vectors * (thread + 1) / threads * LANES;
  if (first == last) return;
  const Index tiles = ceil_div(x.m, TILE_ROWS) * ceil_div(last - first, TILE_COLUMNS);
  for (Index p = 0; p < x.k; p += THIN_DEPTH) {
    const Index depth = std::min(THIN_DEPTH, x.k - p);
    Prefetcher next(x.b + (p + depth) * x.ldb + first, std::min(THIN_DEPTH, x.k - p - depth), last - first, x.ldb, tiles);
    for (Index j = first; j < last; j += TILE_COLUMNS)
      for (Index i = 0; i < x.m; i += TILE_ROWS) {
        next.step<1>();
        multiply_block(std::min<Index>(TILE_ROWS, x.m - i), std::min<Index>(TILE_COLUMNS, last - j), depth, x.a.from(i, p),
                       x.b + p * x.ldb + j, x.ldb, x.c + i * x.ldc + j, x.ldc, x.add || p);
      }
  }
}

// Multiplies by rows [p, p + depth) of b. A unit of work is RUN tiles of rows against one panel.
void multiply_slab(const Product& x, Index p, Index depth, Shares& shares, int thread) {
  static thread_local Scratch scratch;
  float* packed = scratch.get(DEPTH * PANEL);
  const Index tiles = ceil_div(x.m, TILE_ROWS), runs = ceil_div(tiles, RUN);
  const auto corner = [&](Index p, Index j) { return x.b + (x.b_transposed ? j * x.ldb + p : p * x.ldb + j); };
  Index packed_panel = -1;
  Prefetcher next;

  for (Index unit; shares.take(thread, unit);) {
    const Index panel = unit / runs, j = panel * PANEL, width = std::min(PANEL, x.n - j), first_tile = unit % runs * RUN;
    const Index ld = std::min<Index>(TILE_COLUMNS, round_up(width, LANES));  // one strip per tile's width, each contiguous
    if (panel != packed_panel) {
      packed_panel = panel;
      for (Index s = 0; s < width; s += TILE_COLUMNS) {
        const Index columns = std::min<Index>(TILE_COLUMNS, width - s);
        if (x.b_transposed)
          pack_transposed(columns, depth, corner(p, j + s), x.ldb, packed + s * depth, ld, x.scale);
        else
          pack(depth, columns, corner(p, j + s), x.ldb, packed + s * depth, ld, x.scale);
      }
      // This thread's next panel is the one to the right, or its first one in the next slab.
      const bool more = (panel + 1) * runs < shares.end(thread);
      const Index next_p = more ? p : p + depth, next_j = (more ? panel + 1 : shares.begin(thread) / runs) * PANEL;
      const Index rows = std::min(depth, x.k - next_p), columns = std::min(PANEL, x.n - next_j);
      const Index steps = std::clamp<Index>((shares.end(thread) - unit) * RUN, 1, tiles - first_tile);
      next = rows && columns > 0 ? Prefetcher(corner(next_p, next_j), x.b_transposed ? columns : rows,
                                              x.b_transposed ? rows : columns, x.ldb, steps)
                                 : Prefetcher();
    }

    for (Index t = first_tile; t < std::min(first_tile + RUN, tiles); ++t) {
      const Index i = t * TILE_ROWS, rows = std::min<Index>(TILE_ROWS, x.m - i);
      float* c = x.c + i * x.ldc + j;
      for (Index r = rows; r < std::min<Index>(2 * TILE_ROWS, x.m - i); ++r)
        for (Index s = 0; s < width; s += 16) __builtin_prefetch(c + r * x.ldc + s, 1, 2);
      next.step<2>();
      const Strided a = x.a.from(i, p);
      for (Index s = 0; s < width; s += TILE_COLUMNS)
        multiply_block(rows, std::min<Index>(TILE_COLUMNS, width - s), depth, a, packed + s * depth, ld, c + s, x.ldc, x.add || p);
    }
  }
}

void multiply_panels(const Product& x, Index work) {
  const Index depth = round_up(ceil_div(x.k, ceil_div(x.k, DEPTH)), 16);
  for (Index p = 0; p < x.k; p += depth) {
    Shares shares(ceil_div(x.n, PANEL) * ceil_div(x.m, TILE_ROWS * RUN));
    on_threads(work, [&](int thread, int) { multiply_slab(x, p, std::min(depth, x.k - p), shares, thread); });
  }
}

}  // namespace

// to[j][i] = from[i][j]. The rows of `to` are filled with zeros up to a whole number of vectors.
EXPORT void transpose(Index rows, Index columns, const float* from, Index ld_from, float* to, Index ld_to) {
  each_in_parallel(ceil_div(rows, LANES), LANES * columns, [&](Index block) {
    const Index i = block * LANES;
    pack_transposed(std::min<Index>(LANES, rows - i), columns, from + i * ld_from, ld_from, to + i, ld_to, 1);
  });
}

// c[m, n] (+)= scale * a[m, k] b[k, n], where a transposed factor is stored the other way round. m, n, k > 0.
EXPORT void matmul(Index m, Index n, Index k, const float* a, Index lda, Index a_transposed, const float* b, Index ldb,
                   Index b_transposed, float* c, Index ldc, double scale, Index add) {
  const Strided left = a_transposed ? Strided{a, 1, lda} : Strided{a, lda, 1};
  Product x{m, n, k, left, b, ldb, b_transposed != 0, c, ldc, float(scale), add != 0};
  const Index work = (m + 8) * n * k / 8;
  if (m <= THIN_ROWS && !b_transposed && n % LANES == 0 && n >= PANEL && scale == 1)
    return on_threads(work, [&](int thread, int threads) { multiply_thin(x, thread, threads); });
  if (!a_transposed || n <= LANES) return multiply_panels(x, work);

  static thread_local Scratch scratch;
  const Index ld = round_up(k, LANES);
  float* turned = scratch.get(std::min(m, BAND) * ld);
  for (Index i = 0; i < m; i += BAND) {
    x.m = std::min(BAND, m - i), x.a = {turned, ld, 1}, x.c = c + i * ldc;
    transpose(k, x.m, a + i, lda, turned, ld);
    multiply_panels(x, work);
  }
}
