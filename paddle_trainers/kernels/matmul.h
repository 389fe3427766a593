// Matrix products that add into their result and write into a slice of it, which Paddle's own cannot.
#pragma once

#include "cells.h"

struct Term {
  Strided a;  // in cells
  Matrix b;
};

// c[m, n] (+)= the sum of the terms a b, in their order.
struct Product {
  Index m, n;
  float* c;
  Index ldc;
  bool add;
  std::vector<Term> terms;
};

// The products are independent, and share the threads.
void multiply(const std::vector<Product>& products, bool paired);

// One thread's share of the same, for products of a few rows.
void multiply_thin(const std::vector<Product>& products, bool paired, int thread, int threads);
