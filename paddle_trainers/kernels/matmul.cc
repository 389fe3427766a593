// Weights come from main memory at every use, so the next piece is fetched while this one is multiplied.
#include "matmul.h"

namespace {

constexpr Index DEPTH = LANES == 16 ? 768 : 384;  // cells of a panel, which then fits in the second-level cache twice
constexpr Index UNIT_ROWS = 4 * TILE_ROWS;
constexpr Index THIN_ROWS = 24;

// Rows [p, p + depth) of a term's b.
struct Piece {
  const Matrix* b;
  Index p, depth;

  Prefetcher prefetcher(Index j) const { return b->transposed ? Prefetcher(*b, j, PANEL, p, depth) : Prefetcher(*b, p, depth, j, PANEL); }
};

// About DEPTH cells of a product's sum, which a tile adds up in one go. LoRA's term rides along with its weight's.
struct Slab {
  const Product* x;
  bool add;
  Index cells = 0;
  std::vector<Piece> pieces;
  std::vector<Run> runs;
};

std::vector<Slab> slabs_of(const Product& x, bool paired) {
  constexpr Index SLACK = 64;
  Index total = 0;
  for (const Term& term : x.terms) total += cells_of(term.b.height(), paired);
  const Index even = ceil_div(total, ceil_div(total, DEPTH + SLACK));
  std::vector<Slab> slabs{{&x, x.add}};
  for (const Term& term : x.terms)
    for (Index p = 0, k = term.b.height(); p < k;) {
      if (slabs.back().cells >= even && cells_of(k - p, paired) > SLACK) slabs.push_back({&x, true});
      Slab& slab = slabs.back();
      const Index room = round_up(std::max(even - slab.cells, SLACK), SLACK), depth = std::min(k - p, paired ? 2 * room : room);
      slab.pieces.push_back({&term.b, p, depth});
      slab.runs.push_back({term.a.from(0, cells_of(p, paired)), cells_of(depth, paired)});
      slab.cells += cells_of(depth, paired), p += depth;
    }
  return slabs;
}

// UNIT_ROWS rows against one panel of a slab.
struct Unit {
  const Slab* slab;
  Index j, i;
};

// The same slab of each product. Their units are numbered by slab, then panel, then rows.
struct Round {
  std::vector<Slab> slabs;

  static Index units_of(const Slab& slab) { return ceil_div(slab.x->n, PANEL) * ceil_div(slab.x->m, UNIT_ROWS); }

  Index units() const {
    Index count = 0;
    for (const Slab& slab : slabs) count += units_of(slab);
    return count;
  }

  Unit unit(Index number) const {
    const Slab* slab = slabs.data();
    while (number >= units_of(*slab)) number -= units_of(*slab++);
    const Index per_panel = ceil_div(slab->x->m, UNIT_ROWS);
    return {slab, number / per_panel * PANEL, number % per_panel * UNIT_ROWS};
  }
};

// Fetches a panel's pieces in equal instalments.
class PanelPrefetcher {
  std::vector<Prefetcher> pieces;  // the first comes last
  Index lines = 0;

 public:
  void start(const Unit* unit, Index instalments) {
    pieces.clear(), lines = 0;
    if (!unit) return;
    for (auto piece = unit->slab->pieces.rbegin(); piece != unit->slab->pieces.rend(); ++piece) {
      pieces.push_back(piece->prefetcher(unit->j));
      lines += pieces.back().lines();
    }
    lines = ceil_div(lines, std::max<Index>(1, instalments - pieces.size()));
  }

  INLINE void step() {
    if (pieces.empty()) return;
    pieces.back().fetch(lines);
    if (pieces.back().done()) pieces.pop_back();
  }
};

void multiply_round(const Round& round, const Round* following, bool paired, Shares& shares, int thread, int threads) {
  static thread_local Scratch scratch;
  float* panel = nullptr;
  Unit expanded{};
  PanelPrefetcher next;

  for (Index number; shares.take(thread, number);) {
    const Unit unit = round.unit(number);
    const Slab& slab = *unit.slab;
    const Product& x = *slab.x;
    const Index width = std::min<Index>(PANEL, x.n - unit.j), step = width <= LANES ? NARROW_TILE_ROWS : TILE_ROWS;
    const Index ld = std::min<Index>(TILE_COLUMNS, round_up(width, LANES));  // one strip per tile's width, each contiguous
    if (unit.slab != expanded.slab || unit.j != expanded.j) {
      expanded = unit, panel = scratch.get(slab.cells * PANEL);
      Prefetcher none;
      Strips to{panel, ld, slab.cells * ld};
      for (const Piece& piece : slab.pieces) {
        expand_right(*piece.b, paired, piece.p, piece.depth, unit.j, width, to, none);
        to.data += cells_of(piece.depth, paired) * ld;
      }
      // This thread's next panel is the one after this, or its first one in the next round.
      const Index after = number + ceil_div(x.m - unit.i, UNIT_ROWS), end = std::min(after, shares.end(thread));
      const bool more = after < shares.end(thread), last = !more && !following;
      const Unit ahead = more ? round.unit(after) : last ? unit : following->unit(following->units() * thread / threads);
      next.start(last ? nullptr : &ahead, std::min((end - number) * UNIT_ROWS, x.m - unit.i) / step);
    }

    for (Index i = unit.i; i < std::min(unit.i + UNIT_ROWS, x.m); i += step) {
      const Index rows = std::min(step, x.m - i);
      float* c = x.c + i * x.ldc + unit.j;
      for (Index r = rows; r < std::min(2 * step, x.m - i); ++r)
        for (Index s = 0; s < width + 15; s += 16) __builtin_prefetch(c + r * x.ldc + std::min(s, width - 1), 1, 2);
      next.step();
      for (Index s = 0; s < width; s += TILE_COLUMNS)
        multiply_runs(paired, i, rows, std::min<Index>(TILE_COLUMNS, width - s), slab.runs.data(), slab.runs.size(),
                      panel + s * slab.cells, ld, c + s, x.ldc, slab.add);
    }
  }
}

}  // namespace

void multiply(const std::vector<Product>& products, bool paired) {
  Index work = 0, most_rows = 0;
  for (const Product& x : products) {
    for (const Term& term : x.terms) work += (x.m + 8) * x.n * term.b.height() / 8;
    most_rows = std::max(most_rows, x.m);
  }
  if (!work) return;
  if (most_rows <= THIN_ROWS) return on_threads(work, [&](int thread, int threads) { multiply_thin(products, paired, thread, threads); });

  std::vector<Round> rounds;
  for (const Product& x : products) {
    std::vector<Slab> slabs = slabs_of(x, paired);
    rounds.resize(std::max(rounds.size(), slabs.size()));
    for (size_t i = 0; i < slabs.size(); ++i) rounds[i].slabs.push_back(std::move(slabs[i]));
  }
  for (const Round& round : rounds) {
    const Round* following = &round == &rounds.back() ? nullptr : &round + 1;
    Shares shares(round.units());
    on_threads(work, [&](int thread, int threads) { multiply_round(round, following, paired, shares, thread, threads); });
  }
}
