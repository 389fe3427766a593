// The optimizer's step in two passes over memory: the gradient's norm, then clipping, the update and clearing.
#include "simd.h"

namespace {

constexpr Index PIECE = 16384;

// Cuts tensors of the given sizes into pieces, as (tensor, offset).
std::vector<std::pair<Index, Index>> pieces(Index tensors, const Index* sizes) {
  std::vector<std::pair<Index, Index>> all;
  for (Index t = 0; t < tensors; ++t)
    for (Index offset = 0; offset < sizes[t]; offset += PIECE) all.emplace_back(t, offset);
  return all;
}

}  // namespace

EXPORT void sum_of_squares(Index tensors, const Index* sizes, const float* const* data, double* result) {
  const auto all = pieces(tensors, sizes);
  std::vector<double> sums(all.size());
  each_in_parallel(all.size(), PIECE / 16, [&](Index piece) {
    const auto [t, offset] = all[piece];
    const float* x = data[t] + offset;
    sums[piece] = dot(x, x, std::min(PIECE, sizes[t] - offset));
  });
  *result = 0;
  for (double sum : sums) *result += sum;
}

// For tensor t, data[6t ...] are its parameter, gradient, two moments, and the powers of the two betas.
EXPORT void adamw(Index tensors, const Index* sizes, float* const* data, const double* rates, const double* decays,
                  double beta1, double beta2, double epsilon, double clip) {
  const auto all = pieces(tensors, sizes);
  const float b1 = beta1, b2 = beta2, factor = clip;
  each_in_parallel(all.size(), PIECE / 16, [&](Index piece) {
    const Index t = all[piece].first, offset = all[piece].second;
    float* const* own = data + 6 * t;
    float *weight = own[0] + offset, *gradient = own[1] + offset, *first = own[2] + offset, *second = own[3] + offset;
    const float correction = std::sqrt(1 - *own[5]), step = rates[t] * correction / (1 - *own[4]);
    const float floor = epsilon * correction, shrink = 1 - rates[t] * decays[t];
    each_vector(std::min(PIECE, sizes[t] - offset), [&](Index i, int n) {
      const Vec g = load(gradient + i, n) * factor;
      const Vec m = b1 * load(first + i, n) + (1 - b1) * g, v = b2 * load(second + i, n) + (1 - b2) * g * g;
      store(weight + i, load(weight + i, n) * shrink - step * m / (square_root(v) + floor), n);
      store(first + i, m, n);
      store(second + i, v, n);
      store(gradient + i, Vec{}, n);
    });
  });
  for (Index t = 0; t < tensors; ++t) *data[6 * t + 4] *= b1, *data[6 * t + 5] *= b2;
}
