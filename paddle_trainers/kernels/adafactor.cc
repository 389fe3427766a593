// Adafactor's update, with no temporary as large as a weight. adafactor.py has its definition.
#include <numeric>

#include "simd.h"

namespace {

constexpr float EPSILON = 1e-30f;
constexpr Index BLOCK = 64;  // sums are taken by blocks of rows, not by threads, so the thread count does not change them

struct Step {
  float share, rate, shrink, clip;

  float average(float before, float sample) const { return (1 - share) * before + share * (sample + EPSILON); }
  // The rate, lowered so that the update's root mean square is at most 1.
  float held_rate(double sum_of_squares, Index count) const { return rate / std::sqrt(std::max(sum_of_squares / count, 1.0)); }
};

void update_vector(Index n, float* weight, const float* gradient, float* moment, const Step& step) {
  double squares = 0;
  for (Index i = 0; i < n; ++i) {
    const float g = gradient[i] * step.clip;
    moment[i] = step.average(moment[i], g * g);
    squares += g * g / moment[i];
  }
  const float rate = step.held_rate(squares, n) * step.clip;
  for (Index i = 0; i < n; ++i) weight[i] = weight[i] * step.shrink - rate * gradient[i] / std::sqrt(moment[i]);
}

// Three passes over the gradient: for the moments, for the size of the update, and for the update.
void update_matrix(Index rows, Index columns, float* weight, const float* gradient, float* row_moment, float* column_moment,
                   const Step& step) {
  const Index blocks = ceil_div(rows, BLOCK);
  Scratch scratch;
  float* column_sums = scratch.get(blocks * columns);  // zeros
  each_in_parallel(blocks, BLOCK * columns, [&](Index block) {
    for (Index row = block * BLOCK; row < std::min(rows, (block + 1) * BLOCK); ++row) {
      Vec sum{};
      each_vector(columns, [&](Index j, int n) {
        const Vec g = load(gradient + row * columns + j, n) * step.clip;
        add_to(&column_sums[block * columns + j], g * g, n);
        sum += g * g;
      });
      row_moment[row] = step.average(row_moment[row], sum_lanes(sum) / columns);
    }
  });
  for (Index block = 1; block < blocks; ++block) add_row(column_sums, &column_sums[block * columns], columns);

  // U[row][j] = gradient[row][j] x row_factors[row] x column_factors[j]
  std::vector<float> row_factors(rows), column_factors(columns), row_squares(rows);
  for (Index j = 0; j < columns; ++j) {
    column_moment[j] = step.average(column_moment[j], column_sums[j] / rows);
    column_factors[j] = step.clip / std::sqrt(column_moment[j]);
  }
  const float root_mean = std::sqrt(std::accumulate(row_moment, row_moment + rows, 0.0) / rows);
  each_in_parallel(rows, columns, [&](Index row) {
    const float factor = row_factors[row] = root_mean / std::sqrt(row_moment[row]);
    Vec sum{};
    each_vector(columns, [&](Index j, int n) {
      const Vec u = load(gradient + row * columns + j, n) * factor * load(&column_factors[j], n);
      sum += u * u;
    });
    row_squares[row] = sum_lanes(sum);
  });

  const float rate = step.held_rate(std::accumulate(row_squares.begin(), row_squares.end(), 0.0), rows * columns);
  each_in_parallel(rows, columns, [&](Index row) {
    const float factor = row_factors[row] * rate;
    each_vector(columns, [&](Index j, int n) {
      const Index at = row * columns + j;
      store(weight + at, load(weight + at, n) * step.shrink - load(gradient + at, n) * factor * load(&column_factors[j], n), n);
    });
  });
}

}  // namespace

// A vector is one row, and has no `row_moment`. `clip` multiplies the gradient.
EXPORT void adafactor(Index rows, Index columns, float* weight, const float* gradient, float* row_moment, float* column_moment,
                      double share, double rate, double decay, double clip) {
  const Step step{float(share), float(rate), float(1 - rate * decay), float(clip)};
  if (row_moment)
    update_matrix(rows, columns, weight, gradient, row_moment, column_moment, step);
  else
    update_vector(columns, weight, gradient, column_moment, step);
}
