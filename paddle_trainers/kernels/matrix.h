// A matrix in any stored format, and how its values are read.
#pragma once

#include "simd.h"

enum Format : Index { FLOAT32, BFLOAT16, INT8, NF4 };

// The same fields as Matrix in native.py. `rows`, `columns` and `stride` count values as they are stored; a matrix that
// is `transposed` stands for their transpose.
struct Matrix {
  Index format, rows, columns, stride, transposed;
  const void* data;
  const float* scales = nullptr;  // of each row in INT8, and of each block in NF4
  const float* levels = nullptr;  // what NF4's codes stand for
  Index block_bits = 0;           // a block has 2 ^ this many values
  // With `scale_codes`, block i has the scale scale_levels[scale_codes[i]] x scales[i >> nested_bits] + offset.
  const uint8_t* scale_codes = nullptr;
  const float* scale_levels = nullptr;
  Index nested_bits = 0;
  double offset = 0;
  double factor = 1;  // multiplies the values of FLOAT32
  Index trained = 0;  // whether FLOAT32 is `dithered` where it becomes bfloat16

  Index height() const { return transposed ? columns : rows; }
  Index width() const { return transposed ? rows : columns; }
  Index bits() const { return 32 >> format; }
  const char* at(Index row, Index column) const { return static_cast<const char*>(data) + (row * stride + column) * bits() / 8; }

  Matrix transpose() const {
    Matrix other = *this;
    other.transposed = !transposed;
    return other;
  }

  Matrix times(double number) const {
    Matrix other = *this;
    other.factor = number;
    return other;
  }

  // Of FLOAT32 or BFLOAT16.
  Matrix stored_columns(Index first, Index count) const { return {format, rows, count, stride, transposed, at(0, first)}; }

  INLINE float block_scale(Index value) const {
    const Index block = value >> block_bits;
    if (!scale_codes) return scales[block];
    volatile float product = scale_levels[scale_codes[block]] * scales[block >> nested_bits];  // rounded before the sum
    return product + float(offset);
  }
};

INLINE Matrix floats(const float* data, Index rows, Index columns) { return {FLOAT32, rows, columns, columns, false, data}; }

// Calls body(format) with the format as a constant of compile time.
template <class Body>
INLINE void with_format(Index format, Body body) {
  if (format == FLOAT32) body(std::integral_constant<Format, FLOAT32>{});
  if (format == BFLOAT16) body(std::integral_constant<Format, BFLOAT16>{});
  if (format == INT8) body(std::integral_constant<Format, INT8>{});
  if (format == NF4) body(std::integral_constant<Format, NF4>{});
}

INLINE Vec to_floats(IntVec whole) { return __builtin_convertvector(whole, Vec); }

INLINE Vec load(const int8_t* p, int count = LANES) {
#ifdef WIDE_MASKS
  return to_floats((IntVec)_mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8((1u << count) - 1, p)));
#else
  typedef int8_t Bytes __attribute__((vector_size(LANES)));
  Bytes bytes{};
  std::memcpy(&bytes, p, count);
#if defined(__AVX2__) && !defined(__AVX512F__)
  return to_floats((IntVec)_mm256_cvtepi8_epi32(_mm_set_epi64x(0, (int64_t)bytes)));
#else
  return to_floats(__builtin_convertvector(bytes, IntVec));
#endif
#endif
}

// The level that each lane's lowest four bits name.
INLINE Vec nf4_levels(const float* levels, Bits codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)codes, load(levels));
#elif defined(__AVX2__)
  const Vec lower = _mm256_permutevar8x32_ps(load(levels), (__m256i)codes);
  const Vec upper = _mm256_permutevar8x32_ps(load(levels + 8), (__m256i)codes);
  return _mm256_blendv_ps(lower, upper, (Vec)(codes << 28));
#else
  Vec found;
  for (int i = 0; i < LANES; ++i) found[i] = levels[codes[i] & 15];
  return found;
#endif
}

// `count` values of a stored row, then zeros.
template <Format F>
INLINE Vec read_values(const Matrix& x, Index row, Index column, int count) {
  const Index first = row * x.stride + column;
  if constexpr (F == FLOAT32) return load(static_cast<const float*>(x.data) + first, count) * float(x.factor);
  if constexpr (F == BFLOAT16) return load(static_cast<const Half*>(x.data) + first, count);
  if constexpr (F == INT8) return load(static_cast<const int8_t*>(x.data) + first, count) * x.scales[row];
  const uint8_t* bytes = static_cast<const uint8_t*>(x.data);
  if (count == LANES && first % LANES == 0) {
    uint32_t words[2] = {};
    std::memcpy(words, bytes + size_t(first) / 2, LANES / 2);
    const Bits lane = (Bits)lane_numbers(), word = lane < 8 ? words[0] + Bits{} : words[1] + Bits{};
    return nf4_levels(x.levels, word >> ((lane & 7) ^ 1) * 4) * x.block_scale(first);
  }
  Vec values{};
  for (Index i = first; i < first + count; ++i) values[i - first] = x.levels[bytes[i / 2] >> (i % 2 ? 0 : 4) & 15] * x.block_scale(i);
  return values;
}

// Value `number` of each lane's 32 stored bits.
template <Format F>
INLINE Vec value_in_word(const float* levels, Bits word, int number, Vec scale) {
  if constexpr (F == FLOAT32) return (Vec)word;
  if constexpr (F == BFLOAT16) return (Vec)(number ? word & 0xffff0000u : word << 16);
  if constexpr (F == INT8) return to_floats((IntVec)(word << (24 - 8 * number)) >> 24) * scale;
  return nf4_levels(levels, word >> (number ^ 1) * 4) * scale;
}
