// The `linear` op: several projections of one input, with their biases and LoRA terms, forward and backward.
#pragma once

#include "matrix.h"

// The same fields as Linear in cpu/weight_ops.py. What a projection lacks or does not train is null.
struct Linear {
  Matrix weight;  // [in, out]
  const float *bias, *a, *b;
  Index rank, seed;
  double scale, dropout;
  float *d_weight, *d_bias, *d_a, *d_b;  // are added to
};

// The values from one row of a bfloat16 copy to the next: an odd number of cache lines, so that rows spread over the cache.
INLINE Index half_stride(Index columns) { return (ceil_div(columns, 32) | 1) * 32; }

// y has the projections of x side by side. With `bf16`, the factors are rounded to bfloat16 where the processor can
// multiply those. Two results are for the backward pass, and may be null: `low_rank` takes scale x dropout(x) a of one
// LoRA term after another, and `half_x` takes x in bfloat16, with rows `half_stride` apart.
EXPORT void linear(Index rows, const float* x, Index count, const Linear* projections, float* y, float* low_rank, Half* half_x,
                   Index bf16);

// `x` is the input, or with `bf16` the forward pass's `half_x`; only trained weights need it. `dx` may be null.
EXPORT void linear_backward(Index rows, const void* x, Index count, const Linear* projections, const float* low_rank,
                            const float* dy, float* dx, Index bf16);
