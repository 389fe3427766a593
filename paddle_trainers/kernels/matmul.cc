// Matrix products that add into their result and write into a slice of it, which Paddle's own cannot.
// Weights come from main memory at every use, so the next piece is fetched while this one is multiplied.
#include "tile.h"

namespace {

constexpr Index PANEL = 64;                        // columns of b packed at a time
constexpr Index DEPTH = LANES == 16 ? 768 : 384;   // and rows: the panel fits in the second-level cache twice
constexpr Index BAND = 1536;                       // rows of a transposed `a` packed at a time
constexpr Index THIN_ROWS = 24, THIN_DEPTH = 16;

// Fetches a block of memory into the cache in `steps` instalments.
class Prefetcher {
  const float* line = nullptr;
  Index rows = 0, columns = 0, stride = 0, offset = 0, per_step = 0;

 public:
  Prefetcher() = default;
  Prefetcher(const float* start, Index rows, Index columns, Index stride, Index steps)
      : line(start), rows(rows), columns(columns), stride(stride), per_step(ceil_div(rows * ceil_div(columns, 16), steps)) {}

  INLINE void step() {
    for (Index n = per_step; n && rows; --n) {
      __builtin_prefetch(line + offset, 0, 2);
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
        next.step();
        multiply_block(std::min<Index>(TILE_ROWS, x.m - i), std::min<Index>(TILE_COLUMNS, last - j), depth, x.a.from(i, p),
                       x.b + p * x.ldb + j, x.ldb, x.c + i * x.ldc + j, x.ldc, x.add || p);
      }
  }
}

// Each thread takes an equal run of the (panel, tile of rows) pairs. `tiled_a` is `a` as tile_rows() left it, or null.
void multiply_panels(const Product& x, const float* tiled_a, int thread, int threads) {
  static thread_local Scratch scratch;
  float* packed = scratch.get(DEPTH * PANEL);
  const Index tiles = ceil_div(x.m, TILE_ROWS), pairs = tiles * ceil_div(x.n, PANEL);
  const Index begin = pairs * thread / threads, end = pairs * (thread + 1) / threads;
  if (begin == end) return;
  const Index first_panel = begin / tiles, last_panel = (end - 1) / tiles;
  const Index stride = round_up(ceil_div(x.k, ceil_div(x.k, DEPTH)), 16);
  const auto corner = [&](Index p, Index j) { return x.b + (x.b_transposed ? j * x.ldb + p : p * x.ldb + j); };

  for (Index p = 0; p < x.k; p += stride)
    for (Index panel = first_panel; panel <= last_panel; ++panel) {
      const Index j = panel * PANEL, width = std::min(PANEL, x.n - j), depth = std::min(stride, x.k - p);
      // One strip per tile's width, each contiguous.
      const Index ld = std::min<Index>(TILE_COLUMNS, round_up(width, LANES));
      for (Index s = 0; s < width; s += TILE_COLUMNS) {
        const Index columns = std::min<Index>(TILE_COLUMNS, width - s);
        if (x.b_transposed)
          pack_transposed(columns, depth, corner(p, j + s), x.ldb, packed + s * depth, ld, x.scale);
        else
          pack(depth, columns, corner(p, j + s), x.ldb, packed + s * depth, ld, x.scale);
      }

      const Index from = std::max<Index>(begin - panel * tiles, 0), to = std::min(end - panel * tiles, tiles);
      const Index next_p = panel < last_panel ? p : p + stride, next_j = (panel < last_panel ? panel + 1 : first_panel) * PANEL;
      Prefetcher next;
      if (next_p < x.k) {
        const Index rows = std::min(stride, x.k - next_p), columns = std::min(PANEL, x.n - next_j);
        next = Prefetcher(corner(next_p, next_j), x.b_transposed ? columns : rows, x.b_transposed ? rows : columns, x.ldb, to - from);
      }

      for (Index t = from; t < to; ++t) {
        const Index i = t * TILE_ROWS, rows = std::min<Index>(TILE_ROWS, x.m - i);
        float* c = x.c + i * x.ldc + j;
        Prefetcher(c + rows * x.ldc, std::min<Index>(TILE_ROWS, x.m - i - rows), width, x.ldc, 1).step();
        next.step();
        const Strided a = tiled_a ? Strided{tiled_a + (t * x.k + p) * TILE_ROWS, 1, TILE_ROWS} : x.a.from(i, p);
        for (Index s = 0; s < width; s += TILE_COLUMNS)
          multiply_block(rows, std::min<Index>(TILE_COLUMNS, width - s), depth, a, packed + s * depth, ld, c + s, x.ldc, x.add || p);
      }
    }
}

// Copies a transposed `a` to [tile][k][TILE_ROWS], so that a tile reads it in order.
void tile_rows(const Product& x, float* tiled) {
  each_in_parallel(ceil_div(x.k, 8), 8 * x.m, [&](Index block) {
    const Index first = block * 8, last = std::min(first + 8, x.k);
    for (Index i = 0; i < x.m; i += TILE_ROWS)
      for (Index p = first; p < last; ++p) {
        float* to = tiled + i * x.k + p * TILE_ROWS;
        if (i + TILE_ROWS <= x.m)
          std::memcpy(to, x.a.from(i, p).data, TILE_ROWS * sizeof(float));
        else
          std::memcpy(to, x.a.from(i, p).data, (x.m - i) * sizeof(float));
      }
  });
}

}  // namespace

// c[m, n] (+)= scale * a[m, k] b[k, n], where a transposed factor is stored the other way round. m, n, k > 0.
EXPORT void matmul(Index m, Index n, Index k, const float* a, Index lda, Index a_transposed, const float* b, Index ldb,
                   Index b_transposed, float* c, Index ldc, double scale, Index add) {
  const Strided left = a_transposed ? Strided{a, 1, lda} : Strided{a, lda, 1};
  Product x{m, n, k, left, b, ldb, b_transposed != 0, c, ldc, float(scale), add != 0};
  const Index work = (m + 8) * n * k / 8;
  if (m <= THIN_ROWS && !b_transposed && n % LANES == 0 && n >= PANEL && scale == 1)
    return on_threads(work, [&](int thread, int threads) { multiply_thin(x, thread, threads); });
  if (!a_transposed || n <= LANES)
    return on_threads(work, [&](int thread, int threads) { multiply_panels(x, nullptr, thread, threads); });

  static thread_local Scratch scratch;
  float* tiled = scratch.get(round_up(std::min(m, BAND), TILE_ROWS) * k);
  for (Index i = 0; i < m; i += BAND) {
    x.m = std::min(BAND, m - i), x.a = left.from(i), x.c = c + i * ldc;
    tile_rows(x, tiled);
    on_threads(work, [&](int thread, int threads) { multiply_panels(x, tiled, thread, threads); });
  }
}
