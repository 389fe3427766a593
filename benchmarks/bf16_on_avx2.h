// The bf16 instructions on eight lanes of AVX2, quick enough to train a real model with the bf16 kernels.
#pragma once

#include <immintrin.h>

#include <cstdint>

typedef float Floats8 __attribute__((vector_size(32)));
typedef uint32_t Words8 __attribute__((vector_size(32)));
typedef uint16_t Halves8 __attribute__((vector_size(16)));
typedef uint16_t Halves16 __attribute__((vector_size(32)));

#define EMULATED inline __attribute__((always_inline))

// To the nearest, and from half way to the even one.
EMULATED Halves8 rounded(Floats8 x) {
  const Words8 bits = (Words8)x;
  return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves8);
}

EMULATED Halves16 rounded_both(Floats8 upper, Floats8 lower) { return (Halves16)_mm256_set_m128i((__m128i)rounded(upper), (__m128i)rounded(lower)); }

EMULATED Floats8 add_pairs(Floats8 sum, Words8 a, Words8 b) {
  sum = _mm256_fmadd_ps((Floats8)(a & 0xffff0000), (Floats8)(b & 0xffff0000), sum);
  return _mm256_fmadd_ps((Floats8)(a << 16), (Floats8)(b << 16), sum);
}

#define __AVX512BF16__
#define __m512bh Words8
#define __m512i Halves16
#define _mm512_cvtneps_pbh rounded
#define _mm512_cvtne2ps_pbh rounded_both
#define _mm512_dpbf16_ps add_pairs
#define _mm512_permutexvar_epi16(order, values) __builtin_shuffle(values, order)
