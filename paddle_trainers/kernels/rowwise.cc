// Operations that treat each token's row by itself. twins.py has their definitions.
#include "simd.h"

namespace {

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exponential(-x)); }

}  // namespace

// `update` may be null, and then `total` is not written.
EXPORT void add_rms_norm(Index rows, Index width, const float* x, const float* update, const float* weight, double epsilon,
                         float* total, float* normed) {
  each_in_parallel(rows, width, [&](Index row) {
    const Index at = row * width;
    const float* source = x + at;
    if (update) {
      each_vector(width, [&](Index i, int n) { store(total + at + i, load(source + i, n) + load(update + at + i, n), n); });
      source = total + at;
    }
    const float inverse = 1 / std::sqrt(dot(source, source, width) / width + float(epsilon));
    each_vector(width, [&](Index i, int n) { store(normed + at + i, load(source + i, n) * inverse * load(weight + i, n), n); });
  });
}

// `d_total` and `d_weight` may be null. `d_weight` is added to.
EXPORT void add_rms_norm_backward(Index rows, Index width, const float* total, const float* weight, double epsilon,
                                  const float* d_normed, const float* d_total, float* d_x, float* d_weight) {
  constexpr Index BLOCK = 32;  // partial sums by block, not by thread, so that the thread count does not change the result
  const Index blocks = ceil_div(rows, BLOCK);
  std::vector<float> partial(d_weight ? blocks * width : 0);
  each_in_parallel(blocks, BLOCK * width, [&](Index block) {
    for (Index row = block * BLOCK; row < std::min(rows, (block + 1) * BLOCK); ++row) {
      const Index at = row * width;
      const float *x = total + at, *dy = d_normed + at;
      const float inverse = 1 / std::sqrt(dot(x, x, width) / width + float(epsilon));
      Vec along{};
      each_vector(width, [&](Index i, int n) { along += load(dy + i, n) * load(weight + i, n) * load(x + i, n); });
      const float shrink = sum_lanes(along) * inverse * inverse / width;
      each_vector(width, [&](Index i, int n) {
        const Vec gradient = (load(dy + i, n) * load(weight + i, n) - load(x + i, n) * shrink) * inverse;
        store(d_x + at + i, d_total ? gradient + load(d_total + at + i, n) : gradient, n);
        if (!d_weight) return;
        float* sum = partial.data() + block * width + i;
        store(sum, load(sum, n) + load(dy + i, n) * load(x + i, n) * inverse, n);
      });
    }
  });
  for (Index block = 0; d_weight && block < blocks; ++block)
    for (Index i = 0; i < width; ++i) d_weight[i] += partial[block * width + i];
}

EXPORT void swiglu(Index rows, Index width, const float* gate_up, float* out) {
  each_in_parallel(rows, 2 * width, [&](Index row) {
    const float* gate = gate_up + row * 2 * width;
    each_vector(width, [&](Index i, int n) {
      const Vec g = load(gate + i, n);
      store(out + row * width + i, g * sigmoid(g) * load(gate + width + i, n), n);
    });
  });
}

EXPORT void swiglu_backward(Index rows, Index width, const float* gate_up, const float* d_out, float* d_gate_up) {
  each_in_parallel(rows, 2 * width, [&](Index row) {
    const Index at = row * 2 * width;
    each_vector(width, [&](Index i, int n) {
      const Vec g = load(gate_up + at + i, n), s = sigmoid(g), dy = load(d_out + row * width + i, n);
      store(d_gate_up + at + i, dy * load(gate_up + at + width + i, n) * s * (1.f + g * (1.f - s)), n);
      store(d_gate_up + at + width + i, dy * g * s, n);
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
  for (Index row = 0; row < count; ++row) {
    float* sum = table + ids[row] * width;
    each_vector(width, [&](Index i, int n) { store(sum + i, load(sum + i, n) + load(rows + row * width + i, n), n); });
  }
}

// out (+)= x / (1 - rate) where a hash of (seed, position) keeps it, and 0 elsewhere.
EXPORT void dropout(Index rows, Index width, const float* x, double rate, Index seed, float* out, Index add) {
  typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));
  const uint32_t threshold = uint32_t(rate * 4294967296.0);
  const float scale = 1 / (1 - rate);
  each_in_parallel(rows, width, [&](Index row) {
    each_vector(width, [&](Index i, int n) {
      const Index at = row * width + i;
      Bits h = (Bits)lane_numbers() + uint32_t(at);
      for (uint32_t salt : {0u, uint32_t(seed), 0u}) h = (h ^ h >> 16 ^ salt) * 0x45d9f3bu;
      const Vec kept = (h ^ h >> 16) >= threshold ? load(x + at, n) * scale : Vec{};
      store(out + at, add ? kept + load(out + at, n) : kept, n);
    });
  });
}
