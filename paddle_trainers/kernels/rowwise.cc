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

// A layer norm if `centred`, and else an RMS norm, which multiplies by `weight` + `offset`.
struct Norm {
  Index width;
  const float* weight;
  float offset;
  bool centred;
  double epsilon;

  INLINE Vec gain(Index i, int n) const { return load(weight + i, n) + offset; }

  // `bias` may be null.
  INLINE void forward(const float* x, const float* bias, float* out) const {
    const Moments m = moments(x, width, centred, epsilon);
    each_vector(width, [&](Index i, int n) {
      const Vec scaled = (load(x + i, n) - m.mean) * m.inverse * gain(i, n);
      store(out + i, bias ? scaled + load(bias + i, n) : scaled, n);
    });
  }

  // Calls take(i, n, a vector of x's gradient) along the row. `d_weight` and `d_bias` are added to, and may be null.
  template <class Take>
  INLINE void backward(const float* x, const float* d_out, float* d_weight, float* d_bias, Take take) const {
    const Moments m = moments(x, width, centred, epsilon);
    const auto unit = [&](Index i, int n) { return (load(x + i, n) - m.mean) * m.inverse; };
    Vec along{}, sum{};
    each_vector(width, [&](Index i, int n) {
      const Vec g = load(d_out + i, n) * gain(i, n);
      along += g * unit(i, n), sum += g;
    });
    const float shrink = sum_lanes(along) / width, shift = centred ? sum_lanes(sum) / width : 0;
    each_vector(width, [&](Index i, int n) {
      const Vec dy = load(d_out + i, n);
      take(i, n, (dy * gain(i, n) - shift - unit(i, n) * shrink) * m.inverse);
      if (d_weight) add_to(d_weight + i, dy * unit(i, n), n);
      if (d_bias) add_to(d_bias + i, dy, n);
    });
  }
};

// A parameter's gradient is summed by blocks of rows, not by threads, so that the thread count does not change it.
constexpr Index BLOCK = 32;

class BlockSums {
  float* gradient;  // null for a frozen parameter
  Index width;
  std::vector<float> sums;

 public:
  BlockSums(float* gradient, Index rows, Index width) : gradient(gradient), width(width), sums(gradient ? ceil_div(rows, BLOCK) * width : 0) {}
  float* of_row(Index row) { return gradient ? &sums[row / BLOCK * width] : nullptr; }
  void add_up() const {
    for (size_t i = 0; i < sums.size(); i += width) add_row(gradient, &sums[i], width);
  }
};

template <class Body>
void each_row_by_blocks(Index rows, Index width, Body body) {
  each_in_parallel(ceil_div(rows, BLOCK), BLOCK * width, [&](Index block) {
    for (Index row = block * BLOCK; row < std::min(rows, (block + 1) * BLOCK); ++row) body(row);
  });
}

}  // namespace

// A layer norm, or without `bias` an RMS norm. `update` may be null, and then `total` is not written.
EXPORT void add_norm(Index rows, Index width, const float* x, const float* update, const float* weight, double offset,
                     const float* bias, double epsilon, float* total, float* normed) {
  const Norm norm{width, weight, float(offset), bias != nullptr, epsilon};
  each_in_parallel(rows, width, [&](Index row) {
    const Index at = row * width;
    if (update) each_vector(width, [&](Index i, int n) { store(total + at + i, load(x + at + i, n) + load(update + at + i, n), n); });
    norm.forward((update ? total : x) + at, bias, normed + at);
  });
}

// `d_total`, `d_copy`, `d_weight` and `d_bias` may be null. `d_copy` gets the same as `d_x`; the last two are added to.
EXPORT void add_norm_backward(Index rows, Index width, const float* total, const float* weight, double offset, Index centred,
                              double epsilon, const float* d_normed, const float* d_total, float* d_x, float* d_copy,
                              float* d_weight, float* d_bias) {
  const Norm norm{width, weight, float(offset), centred != 0, epsilon};
  BlockSums weight_sums(d_weight, rows, width), bias_sums(d_bias, rows, width);
  each_row_by_blocks(rows, width, [&](Index row) {
    const Index at = row * width;
    norm.backward(total + at, d_normed + at, weight_sums.of_row(row), bias_sums.of_row(row), [&](Index i, int n, Vec dx) {
      const Vec whole = d_total ? dx + load(d_total + at + i, n) : dx;
      store(d_x + at + i, whole, n);
      if (d_copy) store(d_copy + at + i, whole, n);
    });
  });
  weight_sums.add_up();
  bias_sums.add_up();
}

// An RMS norm of each run of `size` floats in the `count` columns that `x` and `out` point at. Rows are `ld` apart.
EXPORT void norm_runs(Index rows, Index ld, Index count, Index size, const float* x, const float* weight, double offset,
                      double epsilon, float* out) {
  const Norm norm{size, weight, float(offset), false, epsilon};
  each_in_parallel(rows, count, [&](Index row) {
    for (Index at = row * ld; at < row * ld + count; at += size) norm.forward(x + at, nullptr, out + at);
  });
}

EXPORT void norm_runs_backward(Index rows, Index ld, Index count, Index size, const float* x, const float* weight, double offset,
                               double epsilon, const float* d_out, float* d_x, float* d_weight) {
  const Norm norm{size, weight, float(offset), false, epsilon};
  BlockSums weight_sums(d_weight, rows, size);
  each_row_by_blocks(rows, count, [&](Index row) {
    for (Index at = row * ld; at < row * ld + count; at += size)
      norm.backward(x + at, d_out + at, weight_sums.of_row(row), nullptr, [&](Index i, int n, Vec dx) { store(d_x + at + i, dx, n); });
  });
  weight_sums.add_up();
}

// x factor + addend, which may be null.
EXPORT void scaled_sum(Index rows, Index width, const float* x, double factor, const float* addend, float* out) {
  each_in_parallel(rows, width, [&](Index row) {
    each_vector(width, [&](Index i, int n) {
      const Index at = row * width + i;
      const Vec scaled = load(x + at, n) * float(factor);
      store(out + at, addend ? scaled + load(addend + at, n) : scaled, n);
    });
  });
}

// f(x); or with `gated`, where a row of x is a gate and then as many values, f(gate) values. `half_x` takes a copy of x,
// and may be null.
EXPORT void activate(Index rows, Index width, Index kind, Index gated, const float* x, float* out, Half* half_x) {
  each_in_parallel(rows, 2 * width, [=](Index row) {
    const Index at = row * width * (gated ? 2 : 1);
    each_vector(width, [=](Index i, int n) ALWAYS {
      const Vec first = load(x + at + i, n), second = gated ? load(x + at + width + i, n) : splat(1);
      store(out + row * width + i, activated(first, kind).value * second, n);
      if (half_x) store(half_x + at + i, first, n);
      if (half_x && gated) store(half_x + at + width + i, second, n);
    });
  });
}

// `x` is the input, or with `bf16` the forward pass's `half_x`.
EXPORT void activate_backward(Index rows, Index width, Index kind, Index gated, const void* x, Index bf16, const float* d_out,
                              float* d_x) {
  const auto input = [=](Index i, int n) ALWAYS {
    return bf16 ? load(static_cast<const Half*>(x) + i, n) : load(static_cast<const float*>(x) + i, n);
  };
  each_in_parallel(rows, 2 * width, [=](Index row) {
    const Index at = row * width * (gated ? 2 : 1);
    each_vector(width, [=](Index i, int n) ALWAYS {
      const Activated y = activated(input(at + i, n), kind);
      const Vec dy = load(d_out + row * width + i, n);
      store(d_x + at + i, gated ? dy * y.slope * input(at + width + i, n) : dy * y.slope, n);
      if (gated) store(d_x + at + width + i, dy * y.value, n);
    });
  });
}

// Turns `half` pairs in each of a row's first `turned` heads, and copies the rest. A pair is (i, i + half), or (2i, 2i + 1)
// if `interleaved`. The gradient is the same with `direction` -1.
EXPORT void rotary(Index rows, Index width, Index turned, Index size, Index half, Index interleaved, const float* x,
                   const float* cos, const float* sin, double direction, float* out) {
  const float sign = direction;
  each_in_parallel(rows, width, [&](Index row) {
    const float *c = cos + row * half, *s = sin + row * half;
    for (Index head = 0; head < turned; ++head) {
      const float* __restrict from = x + row * width + head * size;
      float* __restrict to = out + row * width + head * size;
      if (interleaved) {
        for (Index i = 0; i < half; ++i) {
          to[2 * i] = from[2 * i] * c[i] - from[2 * i + 1] * s[i] * sign;
          to[2 * i + 1] = from[2 * i + 1] * c[i] + from[2 * i] * s[i] * sign;
        }
      } else {
        each_vector(half, [&](Index i, int n) {
          const Vec cosine = load(c + i, n), sine = load(s + i, n) * sign;
          const Vec first = load(from + i, n), second = load(from + half + i, n);
          store(to + i, first * cosine - second * sine, n);
          store(to + half + i, second * cosine + first * sine, n);
        });
      }
      copy(to + 2 * half, from + 2 * half, size - 2 * half);
    }
    const Index done = turned * size;
    copy(out + row * width + done, x + row * width + done, width - done);
  });
}

// Writes each row's objective, negative log-likelihood and argmax, after a soft `cap` of the logits unless that is 0. With
// `with_gradient`, the logits become the gradient of `scale` x the summed objective; without, they are left undefined.
EXPORT void cross_entropy(Index rows, Index classes, float* logits, const Index* labels, double smoothing, double scale,
                          double cap, Index with_gradient, float* objective, float* nll, Index* best) {
  each_in_parallel(rows, classes, [&](Index row) {
    float* x = logits + row * classes;
    static thread_local Scratch scratch;
    float* slopes = cap && with_gradient ? scratch.get(classes) : nullptr;
    if (cap) cap_row(x, classes, cap);
    if (slopes) each_vector(classes, [&](Index i, int n) { store(slopes + i, slope_of_cap(load(x + i, n), cap), n); });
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
    if (slopes) each_vector(classes, [&](Index i, int n) { store(x + i, load(x + i, n) * load(slopes + i, n), n); });
  });
}

// table[ids[i]] += rows[i]
EXPORT void add_rows(Index count, Index width, const Index* ids, const float* rows, float* table) {
  for (Index row = 0; row < count; ++row) add_row(table + ids[row] * width, rows + row * width, width);
}

EXPORT void dropout(Index rows, Index width, const float* x, double rate, Index seed, float* out) {
  const Dropout drop(rate, seed);
  each_in_parallel(rows, width, [&](Index row) {
    each_vector(width, [&](Index i, int n) {
      const Index at = row * width + i;
      store(out + at, drop(load(x + at, n), at), n);
    });
  });
}
