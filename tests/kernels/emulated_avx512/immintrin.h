// The AVX-512 instructions that the kernels use, in plain C++, so that any processor can test the code that uses them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint16_t __m256bh __attribute__((vector_size(32)));
typedef int8_t __m128i __attribute__((vector_size(16)));

#define EMULATED static __attribute__((noinline, unused))

inline unsigned _mm_getcsr() { return __builtin_ia32_stmxcsr(); }
inline void _mm_setcsr(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }

template <class Vector, class Element>
EMULATED Vector masked_load(uint16_t mask, const void* from) {
  Vector v{};
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) v[i] = static_cast<const Element*>(from)[i];
  return v;
}

#define _mm512_maskz_loadu_ps masked_load<__m512, float>
#define _mm256_maskz_loadu_epi16 masked_load<__m256i, uint16_t>
#define _mm_maskz_loadu_epi8 masked_load<__m128i, int8_t>

EMULATED void _mm512_mask_storeu_ps(float* to, uint16_t mask, __m512 v) {
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) to[i] = v[i];
}

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 sum) {
  for (int i = 0; i < 16; ++i) sum[i] = std::fma(a[i], b[i], sum[i]);
  return sum;
}

EMULATED __m512i _mm512_cvtepu16_epi32(__m256i v) { return __builtin_convertvector(v, __m512i); }
EMULATED __m512i _mm512_cvtepi8_epi32(__m128i v) { return __builtin_convertvector(v, __m512i); }

EMULATED __m512 _mm512_permutexvar_ps(__m512i order, __m512 v) {
  __m512 result;
  for (int i = 0; i < 16; ++i) result[i] = v[order[i] & 15];
  return result;
}

EMULATED __m512i _mm512_permutexvar_epi16(__m512i order, __m512i v) {
  __m512bh result;
  for (int i = 0; i < 32; ++i) result[i] = ((__m512bh)v)[((__m512bh)order)[i] & 31];
  return (__m512i)result;
}

// To the nearest, and from half way to the even one. A subnormal number counts as zero, and a NaN is made quiet.
inline uint16_t to_bfloat16(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  if (std::isnan(x)) return bits >> 16 | 0x40;
  if (!(bits & 0x7f800000)) return bits >> 16 & 0x8000;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

EMULATED __m256bh _mm512_cvtneps_pbh(__m512 v) {
  __m256bh result;
  for (int i = 0; i < 16; ++i) result[i] = to_bfloat16(v[i]);
  return result;
}

EMULATED __m512bh _mm512_cvtne2ps_pbh(__m512 upper, __m512 lower) {
  __m512bh result;
  for (int i = 0; i < 16; ++i) result[i] = to_bfloat16(lower[i]), result[16 + i] = to_bfloat16(upper[i]);
  return result;
}

// The product of each lane's upper halves is added first. Both products are exact in float32.
EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  sum += (__m512)((__m512i)a & ~0xffff) * (__m512)((__m512i)b & ~0xffff);
  return sum + (__m512)((__m512i)a << 16) * (__m512)((__m512i)b << 16);
}
