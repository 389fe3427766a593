// Grouped-query attention within rows. A token's keys and values lie together: its key heads, then its value heads.
// Scores exist for one block of queries at a time, and the backward pass computes them again.
#include "tile.h"

namespace {

constexpr Index QUERIES = 48, KEYS = 64;

// The same fields as _Layout in cpu/attention_ops.py.
// Row s has queries query_offsets[s] to query_offsets[s + 1], keys likewise.
struct Layout {
  Index sequences;
  const Index *query_offsets, *key_offsets;
  Index heads, groups, size, ldq, ldkv, causal, seed, longest, reach, window;  // a window or a cap of 0 is none
  double scale, dropout, cap;
  const float *q, *kv, *bias;
};

// One head of one row.
struct Task {
  const Layout& x;
  Index head, first_query, queries, first_key, keys, shift, padded;
  const float *q, *k, *v;
  std::vector<float> bias;  // by key minus query, so that a row of scores adds a contiguous run of it

  Task(const Layout& x, Index number) : x(x), head(number % x.heads), padded(round_up(x.size, LANES)) {
    const Index s = number / x.heads;
    first_query = x.query_offsets[s], queries = x.query_offsets[s + 1] - first_query;
    first_key = x.key_offsets[s], keys = x.key_offsets[s + 1] - first_key;
    shift = x.causal ? keys - queries : 0;
    q = x.q + first_query * x.ldq + head * x.size;
    k = x.kv + first_key * x.ldkv + head / (x.heads / x.groups) * x.size, v = k + x.groups * x.size;
    bias.resize(x.bias ? queries + keys + LANES : 0);
    for (size_t i = 0; i < bias.size(); ++i) bias[i] = x.bias[head * (2 * x.reach + 1) + bias_column(i)];
  }

  Index bias_column(Index i) const { return std::clamp(i - (queries - 1) - shift, -x.reach, x.reach) + x.reach; }
  Index bias_start(Index query) const { return queries - 1 - query; }
  Index seen(Index query) const { return x.causal ? query + shift + 1 : keys; }
  Index first_seen(Index query) const { return x.window ? std::max<Index>(0, seen(query) - x.window) : 0; }
  Index first_block(Index query) const { return first_seen(query) / KEYS * KEYS; }
  Index slot(Index query) const { return (first_query + query) * x.heads + head; }

  // Packs one head of every key as blocks of [size][KEYS].
  void pack_blocks(const float* from, float* to, float scale) const {
    for (Index j = 0; j < keys; j += KEYS)
      pack_transposed(std::min(KEYS, keys - j), x.size, from + j * x.ldkv, x.ldkv, to + j * x.size, KEYS, scale);
  }
};

Index work(const Layout& x) { return (x.query_offsets[x.sequences] + x.key_offsets[x.sequences]) * x.heads * x.size * 2; }

}  // namespace

// `log_total` [queries, heads] keeps each softmax's log-sum-exp.
EXPORT void attention(const Layout* layout, float* out, float* log_total) {
  const Layout& x = *layout;
  const Dropout drop(x.dropout, x.seed);
  const Index size = x.size, width = x.heads * size;
  each_when_free(x.sequences * x.heads, work(x), [&](Index number) {
    const Task t(x, number);
    const Index room = round_up(t.keys, KEYS), ld = room + LANES, padded = t.padded;
    static thread_local Scratch scratch;
    float *keys = scratch.get(2 * room * padded + QUERIES * ld), *values = keys + room * padded, *scores = values + room * padded;
    t.pack_blocks(t.k, keys, x.scale);
    pack(t.keys, size, t.v, x.ldkv, values, padded, 1);

    for (Index i = 0; i < t.queries; i += QUERIES) {
      const Index rows = std::min(QUERIES, t.queries - i), start = t.first_block(i), seen = t.seen(i + rows - 1);
      for (Index j = start; j < seen; j += KEYS)
        multiply_block(rows, std::min(KEYS, seen - j), size, {t.q + i * x.ldq, x.ldq, 1}, keys + j * size, KEYS, scores + j, ld, false);
      float inverse[QUERIES];
      for (Index r = 0; r < rows; ++r) {
        const Index first = t.first_seen(i + r), own = t.seen(i + r) - first, slot = t.slot(i + r);
        float* row = scores + r * ld + first;
        if (x.cap) cap_row(row, own, x.cap);
        if (x.bias) add_row(row, &t.bias[t.bias_start(i + r) + first], own);
        const float top = maximum(row, own), total = exponentiate(row, own, top);
        if (x.dropout) each_vector(own, [&](Index j, int n) { store(row + j, drop(load(row + j, n), slot * x.longest + first + j), n); });
        std::fill(scores + r * ld + start, row, 0.f);
        std::fill(row + own, scores + r * ld + seen, 0.f);
        inverse[r] = 1 / total;
        log_total[slot] = top + std::log(total);
      }
      float* y = out + t.slot(i) * size;
      for (Index j = start; j < seen; j += KEYS)
        multiply_block(rows, size, std::min(KEYS, seen - j), {scores + j, ld, 1}, values + j * padded, padded, y, width, j > start);
      for (Index r = 0; r < rows; ++r, y += width)
        each_vector(size, [&](Index d, int n) { store(y + d, load(y + d, n) * inverse[r], n); });
    }
  });
}

// With P the softmax and M the dropout: dV = (M P)' dO, dS = P (M dO V' - rowsum(dO O)), dQ = dS K scale, dK = dS' Q scale.
// `shares` [keys, heads, 2, size] is work space for each query head's share of dK and dV. `d_q` and `d_kv` have the
// strides of q and kv. `d_bias` [sequences, heads, 2 reach + 1] is added to, and may be null.
EXPORT void attention_backward(const Layout* layout, const float* out, const float* log_total, const float* d_out,
                               float* shares, float* d_q, float* d_kv, float* d_bias) {
  const Layout& x = *layout;
  const Dropout drop(x.dropout, x.seed);
  const Index size = x.size, width = x.heads * size;
  const float scale = x.scale;
  each_when_free(x.sequences * x.heads, work(x), [&](Index number) {
    const Task t(x, number);
    const Index padded = t.padded, area = round_up(t.keys, KEYS) * padded;
    static thread_local Scratch scratch;
    float *keys_t = scratch.get(5 * area + (2 * KEYS + 3 * padded) * QUERIES), *values_t = keys_t + area, *keys = values_t + area;
    float *d_keys = keys + area, *d_values = d_keys + area, *p = d_values + area, *ds = p + QUERIES * KEYS;
    float *q = ds + QUERIES * KEYS, *dy = q + QUERIES * padded, *dq = dy + QUERIES * padded;
    std::vector<float> bias_sums(d_bias ? t.bias.size() : 0);
    t.pack_blocks(t.k, keys_t, scale);
    t.pack_blocks(t.v, values_t, 1);
    pack(t.keys, size, t.k, x.ldkv, keys, padded, 1);
    std::fill(d_keys, d_keys + 2 * area, 0.f);

    for (Index i = 0; i < t.queries; i += QUERIES) {
      const Index rows = std::min(QUERIES, t.queries - i), at = t.slot(i) * size;
      const Index start = t.first_block(i), seen = t.seen(i + rows - 1);
      pack(rows, size, t.q + i * x.ldq, x.ldq, q, padded, 1);
      pack(rows, size, d_out + at, width, dy, padded, 1);
      float mean[QUERIES];
      for (Index r = 0; r < rows; ++r) mean[r] = dot(dy + r * padded, out + at + r * width, size);

      for (Index j = start; j < seen; j += KEYS) {
        const Index columns = std::min(KEYS, seen - j);
        multiply_block(rows, columns, size, {q, padded, 1}, keys_t + j * size, KEYS, p, KEYS, false);
        multiply_block(rows, columns, size, {dy, padded, 1}, values_t + j * size, KEYS, ds, KEYS, false);
        for (Index r = 0; r < rows; ++r)
          for (Index c = 0; c < columns; c += LANES) {
            const int first = int(std::clamp<Index>(t.first_seen(i + r) - j - c, 0, LANES));
            const int end = int(std::clamp<Index>(t.seen(i + r) - j - c, 0, LANES));
            const Index cell = r * KEYS + c, counter = t.slot(i + r) * x.longest + j + c, biased = t.bias_start(i + r) + j + c;
            const Vec product = x.cap ? capped(load(p + cell), x.cap) : load(p + cell);
            const Vec score = x.bias ? product + load(&t.bias[biased]) : product;
            const Vec weight = exponential(score - log_total[t.slot(i + r)]);
            const Vec slope = keep_between(weight * (drop(load(ds + cell), counter) - mean[r]), first, end);
            store(p + cell, keep_between(drop(weight, counter), first, end));
            store(ds + cell, (x.cap ? keep_between(slope * slope_of_cap(product, x.cap), first, end) : slope) * scale);
            if (d_bias) add_to(&bias_sums[biased], slope);
          }
        multiply_block(rows, size, columns, {ds, KEYS, 1}, keys + j * padded, padded, dq, padded, j > start);
        multiply_block(columns, size, rows, {ds, 1, KEYS}, q, padded, d_keys + j * padded, padded, true);
        multiply_block(columns, size, rows, {p, 1, KEYS}, dy, padded, d_values + j * padded, padded, true);
      }
      for (Index r = 0; r < rows; ++r) copy(d_q + (t.first_query + i + r) * x.ldq + t.head * size, dq + r * padded, size);
    }
    for (Index j = 0; j < t.keys; ++j) {
      float* share = shares + ((t.first_key + j) * x.heads + t.head) * 2 * size;
      copy(share, d_keys + j * padded, size);
      copy(share + size, d_values + j * padded, size);
    }
    for (size_t i = 0; i < bias_sums.size(); ++i) d_bias[number * (2 * x.reach + 1) + t.bias_column(i)] += bias_sums[i];
  });

  each_in_parallel(x.key_offsets[x.sequences], 2 * width, [&](Index token) {
    float* row = d_kv + token * x.ldkv;
    std::fill(row, row + 2 * x.groups * size, 0.f);
    for (Index head = 0; head < x.heads; ++head) {
      const float* share = shares + (token * x.heads + head) * 2 * size;
      const Index group = head / (x.heads / x.groups);
      add_row(row + group * size, share, size);
      add_row(row + (x.groups + group) * size, share + size, size);
    }
  });
}

// One new token a row, whose queries come before its keys and values in `qkv`. `cache` is [slots, capacity, 2, groups,
// size]; row r writes its key and value at (slots[r], positions[r]), and attends to that slot up to there.
EXPORT void cached_attention(Index rows, const Index* slots, const Index* positions, Index capacity, Index heads, Index groups,
                             Index size, double scale, Index window, double cap, const float* bias, Index reach, const float* qkv,
                             float* cache, float* out) {
  const Index entry = 2 * groups * size, width = heads * size + entry, sharing = heads / groups;
  for (Index r = 0; r < rows; ++r) copy(cache + (slots[r] * capacity + positions[r]) * entry, qkv + r * width + heads * size, entry);

  each_in_parallel(rows * groups, (positions[0] + 1) * size * sharing, [&](Index task) {
    const Index r = task / groups, group = task % groups;
    const Index length = std::min(window, positions[r] + 1), first = positions[r] + 1 - length;
    const float* keys = cache + (slots[r] * capacity + first) * entry + group * size;
    const float *values = keys + groups * size, *q = qkv + r * width + group * sharing * size;
    static thread_local Scratch scratch;
    float* scores = scratch.get(sharing * length);
    for (Index j = 0; j < length; ++j) {
      for (Index d = 0; d < size; d += 16) {
        __builtin_prefetch(values + j * entry + d, 0, 2);
        __builtin_prefetch(keys + std::min(j + 8, length - 1) * entry + d);
      }
      for (Index s = 0; s < sharing; ++s) scores[s * length + j] = dot(q + s * size, keys + j * entry, size) * float(scale);
    }
    for (Index head = group * sharing; head < (group + 1) * sharing; ++head, scores += length) {
      if (cap) cap_row(scores, length, cap);
      for (Index j = 0; bias && j < length; ++j) scores[j] += bias[head * (2 * reach + 1) + std::max(j + 1 - length, -reach) + reach];
      const float inverse = 1 / exponentiate(scores, length, maximum(scores, length));
      each_vector(size, [&](Index d, int n) {
        Vec sum{};
        for (Index j = 0; j < length; ++j) sum += scores[j] * load(values + j * entry + d, n);
        store(out + (r * heads + head) * size + d, sum * inverse, n);
      });
    }
  });
}
