// Operations that treat each token's row by itself. reference.py has their definitions.
#include "simd.h"

namespace {

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exponential(-x)); }

struct Activated {
  Vec value, slope;
};

enum Kind { SILU, RELU, GELU, GELU_TANH };  // in the order of ACTIVATIONS in operands.py

INLINE Activated activated(Vec x, Index kind) {
  if (kind == RELU) return {x < 0.f ? Vec{} : x, x > 0.f ? splat(1) : Vec{}};
  if (kind == GELU) {  // the normal distribution's tail by Abramowitz and Stegun 7.1.26
    const Vec t = 1.f / (1.f + 0.231641888f * larger(x, -x)), bell = exponential(-0.5f * x * x);
    const Vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const Vec tail = 0.5f * series * bell, below = x < 0.f ? tail : 1.f - tail;
    return {x * below, below + x * bell * 0.398942280f};
  }
  // Both others are x sigmoid(u(x)).
  const Vec u = kind == SILU ? x : x * (1.595769122f + 0.0713548163f * x * x);
  const Vec du = kind == SILU ? splat(1) : 1.595769122f + 0.214064449f * x * x, s = sigmoid(u);
  return {x * s, s * (1.f + x * du * (1.f - s))};
}

struct Moments {
  float mean, inverse;
};

INLINE Moments moments(const float* x, Index width, bool centred, double epsilon) {
  Vec sum{}, squares{};
  if (centred) each_vector(width, [&](Index i, int n) { sum += load(x + i, n); });
  const float mean = centred ? sum_lanes(sum) / width : 0;
  each_vector(width, [&](Index i, int n) {
    const Vec away = keep(load(x + i, n) - mean, n, 0);
    squares += away * away;
  });
  return {mean, 1 / std::sqrt(sum_lanes(squares) / width + float(epsilon))};
}

}  // namespace

// A layer norm, or without `bias` an RMS norm. `update` may be null, and then `total` is not written.
EXPORT void add_norm(Index rows, Index width, const float* x, const float* update, const float* weight, const float* bias,
                     double epsilon, float* total, float* normed) {
  each_in_parallel(rows, width, [&](Index row) {
    const Index at = row * width;
    const float* source = x + at;
    if (update) {
      each_vector(width, [&](Index i, int n) { store(total + at + i, load(source + i, n) + load(update + at + i, n), n); });
      source = total + at;
    }
    const Moments m = moments(source, width, bias, epsilon);
    each_vector(width, [&](Index i, int n) {
      const Vec scaled = (load(source + i, n) - m.mean) * m.inverse * load(weight + i, n);
      store(normed + at + i, bias ? scaled + load(bias + i, n) : scaled, n);
    });
  });
}

// `d_total`, `d_copy`, `d_weight` and `d_bias` may be null. `d_copy` gets the same as `d_x`; the last two are added to.
EXPORT void add_norm_backward(Index rows, Index width, const float* total, const float* weight, Index centred, double epsilon,
                              const float* d_normed, const float* d_total, float* d_x, float* d_copy, float* d_weight,
                              float* d_bias) {
  constexpr Index BLOCK = 32;  // partial sums by block, not by thread, so that the thread count does not change the result
  const Index blocks = ceil_div(rows, BLOCK);
  std::vector<float> weight_sums(d_weight ? blocks * width : 0), bias_sums(d_bias ? blocks * width : 0);
  each_in_parallel(blocks, BLOCK * width, [&](Index block) {
    for (Index row = block * BLOCK; row < std::min(rows, (block + 1) * BLOCK); ++row) {
      const Index at = row * width;
      const Moments m = moments(total + at, width, centred, epsilon);
      const auto unit = [&](Index i, int n) { return (load(total + at + i, n) - m.mean) * m.inverse; };
      Vec along{}, sum{};
      each_vector(width, [&](Index i, int n) {
        const Vec g = load(d_normed + at + i, n) * load(weight + i, n);
        along += g * unit(i, n), sum += g;
      });
      const float shrink = sum_lanes(along) / width, shift = centred ? sum_lanes(sum) / width : 0;
      each_vector(width, [&](Index i, int n) {
        const Vec dy = load(d_normed + at + i, n), dx = (dy * load(weight + i, n) - shift - unit(i, n) * shrink) * m.inverse;
        const Vec whole = d_total ? dx + load(d_total + at + i, n) : dx;
        store(d_x + at + i, whole, n);
        if (d_copy) store(d_copy + at + i, whole, n);
        if (d_weight) add_to(&weight_sums[block * width + i], dy * unit(i, n), n);
        if (d_bias) add_to(&bias_sums[block * width + i], dy, n);
      });
    }
  });
  for (size_t i = 0; i < weight_sums.size(); i += width) add_row(d_weight, &weight_sums[i], width);
  for (size_t i = 0; i < bias_sums.size(); i += width) add_row(d_bias, &bias_sums[i], width);
}

// f(x); or with `gated`, where a row of x is a gate and then as many values, f(gate) values.
EXPORT void activate(Index rows, Index width, Index kind, Index gated, const float* x, float* out) {
  each_in_parallel(rows, 2 * width, [&](Index row) {
    const float* source = x + row * width * (gated ? 2 : 1);
    each_vector(width, [&](Index i, int n) {
      const Vec y = activated(load(source + i, n), kind).value;
      store(out + row * width + i, gated ? y * load(source + width + i, n) : y, n);
    });
  });
}

EXPORT void activate_backward(Index rows, Index width, Index kind, Index gated, const float* x, const float* d_out, float* d_x) {
  each_in_parallel(rows, 2 * width, [&](Index row) {
    const Index at = row * width * (gated ? 2 : 1);
    each_vector(width, [&](Index i, int n) {
      const Activated y = activated(load(x + at + i, n), kind);
      const Vec dy = load(d_out + row * width + i, n);
      store(d_x + at + i, gated ? dy * y.slope * load(x + at + width + i, n) : dy * y.slope, n);
      if (gated) store(d_x + at + width + i, dy * y.value, n);
    });
  });
}

// Turns the first `turned` heads of each row and copies the rest. The gradient is the same with `direction` -1.
EXPORT void rotary(Index rows, Index width, Index turned, Index half, const float* x, const float* cos, const float* sin,
                   double direction, float* out) {
  each_in_parallel(rows, width, [&](Index row) {
    for (Index head = 0; head < turned; ++head)
      each_vector(half, [&](Index i, int n) {
        const Index at = row * width + head * 2 * half + i;
        const Vec c = load(cos + row * half + i, n), s = load(sin + row * half + i, n) * float(direction);
        const Vec first = load(x + at, n), second = load(x + at + half, n);
        store(out + at, first * c - second * s, n);
        store(out + at + half, second * c + first * s, n);
      });
    const Index done = turned * 2 * half;
    copy(out + row * width + done, x + row * width + done, width - done);
  });
}

// Writes each row's objective, negative log-likelihood and argmax. With `with_gradient`, the logits become the
// gradient of `scale` x the summed objective; without, they are left undefined.
EXPORT void cross_entropy(Index rows, Index classes, float* logits, const Index* labels, double smoothing, double scale,
                          Index with_gradient, float* objective, float* nll, Index* best) {
  each_in_parallel(rows, classes, [&](Index row) {
    float* x = logits + row * classes;
    const float top = maximum(x, classes), target = x[labels[row]] - top;
    best[row] = (std::find(x, x + classes, top) - x) % classes;  // not found among NaNs
    Vec sum{};
    if (smoothing) each_vector(classes, [&](Index i, int n) { sum += keep(load(x + i, n) - top, n, 0); });
    double total = 0;
    for (Index i = 0; i < classes; i += 1024) total += exponentiate(x + i, std::min<Index>(1024, classes - i), top);
    nll[row] = std::log(total) - target;
    objective[row] = std::log(total) - (1 - smoothing) * target - smoothing * sum_lanes(sum) / classes;
    if (!with_gradient) return;
    const float factor = scale / total, floor = scale * smoothing / classes;
    each_vector(classes, [&](Index i, int n) { store(x + i, load(x + i, n) * factor - floor, n); });
    x[labels[row]] -= scale * (1 - smoothing);
  });
}

// table[ids[i]] += rows[i]
EXPORT void add_rows(Index count, Index width, const Index* ids, const float* rows, float* table) {
  for (Index row = 0; row < count; ++row) add_row(table + ids[row] * width, rows + row * width, width);
}

EXPORT void dropout(Index rows, Index width, const float* x, double rate, Index seed, float* out, Index add) {
  const Dropout drop(rate, seed);
  each_in_parallel(rows, width, [&](Index row) {
    each_vector(width, [&](Index i, int n) {
      const Index at = row * width + i;
      const Vec kept = drop(load(x + at, n), at);
      store(out + at, add ? kept + load(out + at, n) : kept, n);
    });
  });
}
