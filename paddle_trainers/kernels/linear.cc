#include "linear.h"

#include "matmul.h"

namespace {

constexpr Index BAND = 1536;  // rows of a transposed gradient that are turned round at a time

// Makes the left factors of one call's products, and keeps their memory.
class Factors {
  std::vector<Buffer> buffers;

 public:
  const bool paired;

  explicit Factors(bool bf16) : paired(bf16 && HAS_PAIRS) {}

  float* floats_for(Index count) { return buffers.emplace_back(count).data(); }

  // `a` in cells: itself, or a copy.
  Strided left(const Matrix& a) {
    if (!a.transposed && a.format == (paired ? BFLOAT16 : FLOAT32))
      return {static_cast<const float*>(a.data), paired ? a.stride / 2 : a.stride, 1};
    return copied(a);
  }

  Strided copied(const Matrix& a) {
    const Index ld = half_stride(paired ? a.width() : 2 * a.width()) / 2, block = a.transposed ? 128 : 8;
    float* cells = floats_for(a.height() * ld);
    each_in_parallel(ceil_div(a.height(), block), block * a.width(), [&](Index number) {
      const Index i = number * block;
      expand_left(a, paired, i, std::min(block, a.height() - i), cells + i * ld, ld);
    });
    return {cells, ld, 1};
  }

  // `x` in the precision of the products, so that it is rounded once however often it is a factor.
  Matrix rounded(const Matrix& x) {
    if (!paired) return x;
    const Strided cells = left(x);
    return {BFLOAT16, x.rows, x.columns, 2 * cells.row, false, cells.data};
  }

  // A bias is one more term, with a column of ones.
  Strided ones() const {
    static const float one = 1;
    alignas(float) static const Half pair[] = {0x3f80, 0x3f80};
    return {paired ? reinterpret_cast<const float*>(pair) : &one, 0, 0};
  }

  Matrix lora_input(const Matrix& x, const Linear& projection) {
    if (!projection.dropout) return x;
    const Dropout drop(projection.dropout, projection.seed);
    float* kept = floats_for(x.rows * x.columns);
    each_in_parallel(x.rows, x.columns, [&](Index row) {
      each_vector(x.columns, [&](Index i, int n) {
        const Vec values = x.format == FLOAT32 ? read_values<FLOAT32>(x, row, i, n) : read_values<BFLOAT16>(x, row, i, n);
        store(kept + row * x.columns + i, drop(values, row * x.columns + i), n);
      });
    });
    return floats(kept, x.rows, x.columns);
  }
};

Matrix half_copy(const float* x, Index rows, Index columns, Half* to) {
  const Index ld = half_stride(columns);
  each_in_parallel(rows, columns, [&](Index row) {
    each_vector(columns, [&](Index i, int n) { store(to + row * ld + i, load(x + row * columns + i, n)); });
  });
  return {BFLOAT16, rows, columns, ld, false, to};
}

Index total_width(const Linear* projections, Index count) {
  Index width = 0;
  for (Index i = 0; i < count; ++i) width += projections[i].weight.width();
  return width;
}

// What the backward pass knows of one projection.
struct Part {
  const Linear& projection;
  Matrix dy, low_rank;
  float* d_low_rank;
};

void input_gradient(const std::vector<Part>& parts, Index rows, Index in, float* dx, Factors& factors) {
  Product sum{rows, in, dx, in, false};
  for (const auto& [projection, dy, low_rank, d_low_rank] : parts) {
    sum.terms.push_back({factors.left(dy), projection.weight.transpose()});
    if (!projection.a) continue;
    const Term lora{factors.left(floats(d_low_rank, rows, projection.rank)), floats(projection.a, in, projection.rank).transpose()};
    if (!projection.dropout) {
      sum.terms.push_back(lora);
      continue;
    }
    const Buffer d_dropped(rows * in);
    multiply({sum, {rows, in, d_dropped.data(), in, false, {lora}}}, factors.paired);
    const Dropout drop(projection.dropout, projection.seed);
    each_in_parallel(rows, in, [&](Index row) {
      each_vector(in, [&](Index i, int n) { add_to(dx + row * in + i, drop(load(d_dropped.data() + row * in + i, n), row * in + i), n); });
    });
    sum.terms.clear(), sum.add = true;
  }
  multiply({sum}, factors.paired);
}

void weight_gradients(const std::vector<Part>& parts, const Matrix& x, Factors& factors) {
  const Index in = x.columns;
  std::vector<Product> products;
  Strided x_turned{};
  for (const Part& part : parts) {
    float* gradient = part.projection.d_weight;
    const Index out = part.dy.columns;
    if (gradient && part.projection.weight.transposed) {
      for (Index i = 0; i < out; i += BAND) {
        Factors band(factors.paired);
        const Matrix dy = part.dy.stored_columns(i, std::min(BAND, out - i));
        multiply({{dy.columns, in, gradient + i * in, in, true, {{band.left(dy.transpose()), x}}}}, factors.paired);
      }
    } else if (gradient) {
      if (!x_turned.data) x_turned = factors.left(x.transpose());
      // Two projections may share a weight, and then must not add to its gradient at once.
      const auto same = [&](const Product& other) { return other.c == gradient; };
      if (std::any_of(products.begin(), products.end(), same)) multiply(std::exchange(products, {}), factors.paired);
      products.push_back({in, out, gradient, out, true, {{x_turned, part.dy}}});
    }
  }
  multiply(products, factors.paired);
}

// Of the bias and LoRA: products of a few rows. The gradient of a, [in, rank], is turned round to be one too.
void thin_gradients(const Part& part, const Matrix& x, Factors& factors) {
  const Linear& projection = part.projection;
  const Index in = x.columns, out = part.dy.columns, rank = projection.rank;
  std::vector<Product> products;
  if (projection.d_bias) products.push_back({1, out, projection.d_bias, out, true, {{factors.ones(), part.dy}}});
  if (projection.d_b) products.push_back({rank, out, projection.d_b, out, true, {{factors.left(part.low_rank.transpose()), part.dy}}});
  if (!projection.d_a) return multiply(products, factors.paired);

  const Index ld = round_up(in, LANES);
  float* turned = factors.floats_for(rank * ld);
  pack_transposed(in, rank, projection.d_a, rank, turned, ld, 1);
  const Strided d_low_rank = factors.left(floats(part.d_low_rank, x.rows, rank).transpose());
  products.push_back({rank, in, turned, ld, true, {{d_low_rank, factors.lora_input(x, projection)}}});
  multiply(products, factors.paired);
  const Index padded = round_up(rank, LANES);
  float* back = factors.floats_for(in * padded);
  pack_transposed(rank, in, turned, ld, back, padded, 1);
  for (Index i = 0; i < in; ++i) copy(projection.d_a + i * rank, back + i * padded, rank);
}

}  // namespace

EXPORT void has_bf16_products(Index* answer) { *answer = HAS_PAIRS; }

EXPORT void linear(Index rows, const float* x, Index count, const Linear* projections, float* y, float* low_rank, Half* half_x,
                   Index bf16) {
  const Index in = projections->weight.height(), width = total_width(projections, count);
  Factors factors(bf16);
  const Matrix exact = floats(x, rows, in), half = half_x ? half_copy(x, rows, in, half_x) : exact;
  const Strided left = factors.left(factors.paired ? half : exact);

  std::vector<Product> states, products;
  for (const Linear* projection = projections; projection < projections + count; ++projection) {
    if (!projection->a) continue;
    const Index rank = projection->rank;
    const Strided input = projection->dropout ? factors.left(factors.lora_input(exact, *projection)) : left;
    const Matrix a = floats(projection->a, in, rank).times(projection->scale);
    states.push_back({rows, rank, low_rank ? low_rank : factors.floats_for(rows * rank), rank, false, {{input, a}}});
    if (low_rank) low_rank += rows * rank;
  }
  multiply(states, factors.paired);

  const Product* state = states.data();
  for (const Linear* projection = projections; projection < projections + count; ++projection) {
    const Index out = projection->weight.width(), rank = projection->rank;
    Product& product = products.emplace_back(Product{rows, out, y, width, false, {{left, projection->weight}}});
    if (projection->bias) product.terms.push_back({factors.ones(), floats(projection->bias, 1, out)});
    if (projection->a) product.terms.push_back({factors.left(floats(state++->c, rows, rank)), floats(projection->b, rank, out)});
    y += out;
  }
  multiply(products, factors.paired);
}

EXPORT void linear_backward(Index rows, const void* x, Index count, const Linear* projections, const float* low_rank,
                            const float* dy, float* dx, Index bf16) {
  const Index in = projections->weight.height();
  const Matrix input{bf16 ? BFLOAT16 : FLOAT32, rows, in, bf16 ? half_stride(in) : in, false, x};
  const Matrix all_dy = floats(dy, rows, total_width(projections, count));
  Factors factors(bf16);

  std::vector<Part> parts;
  std::vector<Product> d_states;
  Index first = 0;
  for (const Linear* projection = projections; projection < projections + count; ++projection) {
    const Index out = projection->weight.width(), rank = projection->rank;
    const Matrix own_dy = factors.rounded(all_dy.stored_columns(first, out));
    float* d_low_rank = projection->a ? factors.floats_for(rows * rank) : nullptr;
    parts.push_back({*projection, own_dy, floats(low_rank, rows, rank), d_low_rank});
    first += out;
    if (!projection->a) continue;
    const Matrix b = floats(projection->b, rank, out).times(projection->scale).transpose();
    d_states.push_back({rows, rank, d_low_rank, rank, false, {{factors.left(own_dy), b}}});
    low_rank += rows * rank;
  }
  multiply(d_states, factors.paired);

  if (dx) input_gradient(parts, rows, in, dx, factors);
  weight_gradients(parts, input, factors);
  for (const Part& part : parts) thin_gradients(part, input, factors);
}
