// Causal grouped-query attention. A token's row of `qkv` holds its query heads, then its key heads, then its value heads.
// Scores exist for one block of queries at a time, and the backward pass computes them again.
#include "tile.h"

namespace {

constexpr Index QUERIES = 48, KEYS = 64;

struct Heads {
  Index queries, groups, size;
  Index width() const { return (queries + 2 * groups) * size; }
  Index padded() const { return round_up(size, LANES); }
  Index group(Index head) const { return head / (queries / groups); }
  Index key(Index head) const { return (queries + group(head)) * size; }
  Index value(Index head) const { return (queries + groups + group(head)) * size; }
  float scale() const { return 1 / std::sqrt(float(size)); }
};

// Packs one head of `length` tokens as blocks of [size][KEYS].
void pack_blocks(Index length, Index size, const float* from, Index ld, float* to, float scale) {
  for (Index j = 0; j < length; j += KEYS)
    pack_transposed(std::min(KEYS, length - j), size, from + j * ld, ld, to + j * size, KEYS, scale);
}

}  // namespace

// Sequence s is tokens offsets[s] to offsets[s + 1]. `log_total` [tokens, heads] keeps each softmax's log-sum-exp.
EXPORT void attention(Index sequences, const Index* offsets, Index heads, Index groups, Index size, const float* qkv,
                      float* out, float* log_total) {
  const Heads h{heads, groups, size};
  const Index width = h.width(), padded = h.padded();
  each_when_free(sequences * heads, offsets[sequences] * width * 4, [&](Index task) {
    const Index head = task % heads, start = offsets[task / heads], length = offsets[task / heads + 1] - start;
    const Index room = round_up(length, KEYS), ld = room + LANES;
    static thread_local Scratch scratch;
    float *keys = scratch.get(2 * room * padded + QUERIES * ld), *values = keys + room * padded, *scores = values + room * padded;
    const float* x = qkv + start * width;
    pack_blocks(length, size, x + h.key(head), width, keys, h.scale());
    pack(length, size, x + h.value(head), width, values, padded, 1);

    for (Index i = 0; i < length; i += QUERIES) {
      const Index rows = std::min(QUERIES, length - i), seen = i + rows;
      for (Index j = 0; j < seen; j += KEYS)
        multiply_block(rows, std::min(KEYS, seen - j), size, {x + i * width + head * size, width, 1}, keys + j * size, KEYS,
                       scores + j, ld, false);
      float inverse[QUERIES];
      for (Index r = 0; r < rows; ++r) {
        float* row = scores + r * ld;
        const float top = maximum(row, i + r + 1), total = exponentiate(row, i + r + 1, top);
        std::fill(row + i + r + 1, row + seen, 0.f);
        inverse[r] = 1 / total;
        log_total[(start + i + r) * heads + head] = top + std::log(total);
      }
      float* y = out + ((start + i) * heads + head) * size;
      for (Index j = 0; j < seen; j += KEYS)
        multiply_block(rows, size, std::min(KEYS, seen - j), {scores + j, ld, 1}, values + j * padded, padded, y, heads * size, j > 0);
      for (Index r = 0; r < rows; ++r, y += heads * size)
        each_vector(size, [&](Index d, int n) { store(y + d, load(y + d, n) * inverse[r], n); });
    }
  });
}

// With P the softmax: dV = P' dO, dS = P (dO V' - rowsum(dO O)), dQ = dS K scale, dK = dS' Q scale.
// `shares` [tokens, heads, 2, size] is work space for each query head's share of dK and dV.
EXPORT void attention_backward(Index sequences, const Index* offsets, Index heads, Index groups, Index size, const float* qkv,
                               const float* out, const float* log_total, const float* d_out, float* shares, float* d_qkv) {
  const Heads h{heads, groups, size};
  const Index width = h.width(), padded = h.padded(), out_width = heads * size, tokens = offsets[sequences];
  each_when_free(sequences * heads, tokens * width * 4, [&](Index task) {
    const Index head = task % heads, start = offsets[task / heads], length = offsets[task / heads + 1] - start;
    const Index area = round_up(length, KEYS) * padded;
    static thread_local Scratch scratch;
    float *keys_t = scratch.get(5 * area + (2 * KEYS + 3 * padded) * QUERIES), *values_t = keys_t + area, *keys = values_t + area;
    float *d_keys = keys + area, *d_values = d_keys + area, *p = d_values + area, *ds = p + QUERIES * KEYS;
    float *q = ds + QUERIES * KEYS, *dy = q + QUERIES * padded, *dq = dy + QUERIES * padded;
    const float* x = qkv + start * width;
    pack_blocks(length, size, x + h.key(head), width, keys_t, h.scale());
    pack_blocks(length, size, x + h.value(head), width, values_t, 1);
    pack(length, size, x + h.key(head), width, keys, padded, 1);
    std::fill(d_keys, d_keys + 2 * area, 0.f);

    for (Index i = 0; i < length; i += QUERIES) {
      const Index rows = std::min(QUERIES, length - i), seen = i + rows, at = (start + i) * out_width + head * size;
      pack(rows, size, x + i * width + head * size, width, q, padded, 1);
      pack(rows, size, d_out + at, out_width, dy, padded, 1);
      float mean[QUERIES];
      for (Index r = 0; r < rows; ++r) mean[r] = dot(dy + r * padded, out + at + r * out_width, size);

      for (Index j = 0; j < seen; j += KEYS) {
        const Index columns = std::min(KEYS, seen - j);
        multiply_block(rows, columns, size, {q, padded, 1}, keys_t + j * size, KEYS, p, KEYS, false);
        multiply_block(rows, columns, size, {dy, padded, 1}, values_t + j * size, KEYS, ds, KEYS, false);
        for (Index r = 0; r < rows; ++r) {
          const float total = log_total[(start + i + r) * heads + head];
          for (Index c = 0; c < columns; c += LANES) {
            const int visible = int(std::clamp<Index>(i + r + 1 - j - c, 0, LANES));
            const Vec weight = exponential(load(p + r * KEYS + c) - total);
            store(p + r * KEYS + c, keep(weight, visible, 0));
            store(ds + r * KEYS + c, keep(weight * (load(ds + r * KEYS + c) - mean[r]) * h.scale(), visible, 0));
          }
        }
        multiply_block(rows, size, columns, {ds, KEYS, 1}, keys + j * padded, padded, dq, padded, j > 0);
        multiply_block(columns, size, rows, {ds, 1, KEYS}, q, padded, d_keys + j * padded, padded, true);
        multiply_block(columns, size, rows, {p, 1, KEYS}, dy, padded, d_values + j * padded, padded, true);
      }
      for (Index r = 0; r < rows; ++r) copy(d_qkv + (start + i + r) * width + head * size, dq + r * padded, size);
    }
    for (Index j = 0; j < length; ++j) {
      float* share = shares + ((start + j) * heads + head) * 2 * size;
      copy(share, d_keys + j * padded, size);
      copy(share + size, d_values + j * padded, size);
    }
  });

  each_in_parallel(tokens, 2 * out_width, [&](Index token) {
    float* row = d_qkv + token * width;
    std::fill(row + out_width, row + width, 0.f);
    for (Index head = 0; head < heads; ++head) {
      const float* share = shares + (token * heads + head) * 2 * size;
      float *dk = row + h.key(head), *dv = row + h.value(head);
      each_vector(size, [&](Index d, int n) {
        store(dk + d, load(dk + d, n) + load(share + d, n), n);
        store(dv + d, load(dv + d, n) + load(share + size + d, n), n);
      });
    }
  });
}

// One new token a row. `cache` is [slots, capacity, 2, groups, size]; row r writes its key and value at
// (slots[r], positions[r]), and attends to that slot up to there.
EXPORT void cached_attention(Index rows, const Index* slots, const Index* positions, Index capacity, Index heads, Index groups,
                             Index size, const float* qkv, float* cache, float* out) {
  const Heads h{heads, groups, size};
  const Index entry = 2 * groups * size;
  for (Index r = 0; r < rows; ++r)
    copy(cache + (slots[r] * capacity + positions[r]) * entry, qkv + r * h.width() + heads * size, entry);

  const Index sharing = heads / groups;
  each_in_parallel(rows * groups, (positions[0] + 1) * size * sharing, [&](Index task) {
    const Index r = task / groups, group = task % groups, length = positions[r] + 1;
    const float* keys = cache + slots[r] * capacity * entry + group * size;
    const float *values = keys + groups * size, *q = qkv + r * h.width() + group * sharing * size;
    static thread_local Scratch scratch;
    float* scores = scratch.get(sharing * length);
    for (Index j = 0; j < length; ++j) {
      for (Index d = 0; d < size; d += 16) {
        __builtin_prefetch(values + j * entry + d, 0, 2);
        __builtin_prefetch(keys + std::min(j + 8, length - 1) * entry + d);
      }
      for (Index s = 0; s < sharing; ++s) scores[s * length + j] = dot(q + s * size, keys + j * entry, size) * h.scale();
    }
    for (Index s = 0; s < sharing; ++s, scores += length) {
      const float inverse = 1 / exponentiate(scores, length, maximum(scores, length));
      each_vector(size, [&](Index d, int n) {
        Vec sum{};
        for (Index j = 0; j < length; ++j) sum += scores[j] * load(values + j * entry + d, n);
        store(out + (r * heads + group * sharing + s) * size + d, sum * inverse, n);
      });
    }
  });
}
