// Vectors of floats as wide as the machine has, and the threads that work on them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>
#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define ALWAYS __attribute__((always_inline))  // the same for a lambda
#define EXPORT extern "C" __attribute__((visibility("default")))

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float Vec __attribute__((vector_size(LANES * 4)));
typedef int32_t IntVec __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));

using Half = uint16_t;  // a bfloat16: the upper half of a float
typedef Half HalfVec __attribute__((vector_size(LANES * 2)));

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define WIDE_MASKS  // loads and stores of some of a vector's bytes
#endif

INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
INLINE Vec splat(float x) { return x - Vec{}; }

INLINE IntVec lane_numbers() {
  IntVec numbers;
  for (int i = 0; i < LANES; ++i) numbers[i] = i;
  return numbers;
}

// The first `count` floats at `p`, then zeros. Memory past them is not touched.
INLINE Vec load(const float* p, int count = LANES) {
  Vec v{};
  if (count == LANES) {
    std::memcpy(&v, p, sizeof v);
    return v;
  }
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, p);
#elif defined(__AVX__)
  return _mm256_maskload_ps(p, (__m256i)(lane_numbers() < count));
#else
  std::memcpy(&v, p, count * sizeof(float));
  return v;
#endif
}

INLINE void store(float* p, Vec v, int count = LANES) {
  if (count == LANES) {
    std::memcpy(p, &v, sizeof v);
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(p, (1u << count) - 1, v);
#elif defined(__AVX__)
  _mm256_maskstore_ps(p, (__m256i)(lane_numbers() < count), v);
#else
  std::memcpy(p, &v, count * sizeof(float));
#endif
}

INLINE Vec load(const Half* p, int count = LANES) {
#ifdef WIDE_MASKS
  return (Vec)((Bits)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1u << count) - 1, p)) << 16);
#else
  HalfVec halves{};
  if (count == LANES) std::memcpy(&halves, p, sizeof halves);
  else std::memcpy(&halves, p, count * sizeof(Half));
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
#endif
#endif
}

// To the nearest, and from half way to the even one.
INLINE HalfVec to_halves(Vec v) {
#ifdef __AVX512BF16__
  return (HalfVec)_mm512_cvtneps_pbh(v);
#else
  const Bits bits = (Bits)v, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v == v ? nearest : 0x7fc0 + Bits{}, HalfVec);
#endif
}

INLINE void store(Half* p, Vec v, int count = LANES) {
  const HalfVec halves = to_halves(v);
  if (count == LANES) std::memcpy(p, &halves, sizeof halves);
  else std::memcpy(p, &halves, count * sizeof(Half));
}

// `v` in the first `count` lanes, and `rest` in the others.
INLINE Vec keep(Vec v, int count, float rest) { return count == LANES ? v : lane_numbers() < count ? v : splat(rest); }

// `v` in the lanes from `first` up to `end`, and zero in the others.
INLINE Vec keep_between(Vec v, int first, int end) { return keep(first ? lane_numbers() < first ? Vec{} : v : v, end, 0); }

// Calls body(offset, count) over [0, n): whole vectors, then the remainder.
template <class Body>
INLINE void each_vector(Index n, Body body) {
  Index i = 0;
  for (; i + LANES <= n; i += LANES) body(i, LANES);
  if (i < n) body(i, int(n - i));
}

INLINE void copy(float* to, const float* from, Index n) {
  each_vector(n, [&](Index i, int count) { store(to + i, load(from + i, count), count); });
}

INLINE void add_to(float* p, Vec v, int count = LANES) { store(p, load(p, count) + v, count); }

INLINE void add_row(float* to, const float* from, Index n) {
  each_vector(n, [&](Index i, int count) { add_to(to + i, load(from + i, count), count); });
}

// Lanes a[0], b[0], a[1], b[1], ... from the lower (Half = 0) or upper (Half = 1) halves.
template <int Half, int... I>
INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Half * LANES / 2 + I / 2 + I % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, IntVec{(Half * LANES / 2 + I / 2 + I % 2 * LANES)...});
#endif
}
template <int Half>
INLINE Vec interleave(Vec a, Vec b) {
  return interleave<Half>(a, b, std::make_integer_sequence<int, LANES>{});
}

INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

INLINE float sum_lanes(Vec v) {
  for (int n = LANES; n > 1; n /= 2) v = interleave<0>(v, v) + interleave<1>(v, v);
  return v[0];
}

INLINE float max_lanes(Vec v) {
  for (int n = LANES; n > 1; n /= 2) v = larger(interleave<0>(v, v), interleave<1>(v, v));
  return v[0];
}

INLINE float dot(const float* a, const float* b, Index n) {
  Vec sum{};
  each_vector(n, [&](Index i, int count) { sum += load(a + i, count) * load(b + i, count); });
  return sum_lanes(sum);
}

INLINE float maximum(const float* x, Index n) {
  Vec top = splat(-INFINITY);
  each_vector(n, [&](Index i, int count) { top = larger(top, keep(load(x + i, count), count, -INFINITY)); });
  return max_lanes(top);
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its series to r^7. Gives 0 below -87, and NaN for NaN.
INLINE Vec exponential(Vec x) {
  const Vec bounded = x > 88.f ? splat(88.f) : x;
  const Vec shifted = bounded * 1.44269504f + 12582912.f;  // adding 1.5 x 2^23 leaves n in the low bits
  const Vec n = shifted - 12582912.f;
  const Vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = r * (1.f / 5040) + 1.f / 720;
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  const Vec power = (Vec)((((IntVec)shifted + 127) & 255) << 23);
  return x < -87.f ? Vec{} : series * power;
}

// By its series near 0, where the other form would lose digits.
INLINE Vec hyperbolic_tangent(Vec x) {
  const Vec square = x * x;
  const Vec series = x * (1.f + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835)))));
  return square < 0.0625f ? series : 1.f - 2.f / (exponential(2.f * x) + 1.f);
}

// A soft cap: cap x tanh(x / cap). Its slope can be told from the capped value.
INLINE Vec capped(Vec x, float cap) { return cap * hyperbolic_tangent(x * (1 / cap)); }
INLINE Vec slope_of_cap(Vec capped_value, float cap) { return 1.f - capped_value * capped_value * (1 / (cap * cap)); }

INLINE void cap_row(float* x, Index n, float cap) {
  each_vector(n, [&](Index i, int count) { store(x + i, capped(load(x + i, count), cap), count); });
}

INLINE Vec square_root(Vec v) {
  for (int i = 0; i < LANES; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

// Replaces x by e^(x - top), and returns the sum.
INLINE float exponentiate(float* x, Index n, float top) {
  Vec sum{};
  each_vector(n, [&](Index i, int count) {
    const Vec e = keep(exponential(load(x + i, count) - top), count, 0);
    store(x + i, e, count);
    sum += e;
  });
  return sum_lanes(sum);
}

// A dropout mask that is a hash of (seed, counter), so that a backward pass can make it again.
struct Dropout {
  uint32_t threshold, seed;
  float scale;
  Dropout(double rate, Index seed) : threshold(uint32_t(rate * 4294967296.0)), seed(uint32_t(seed)), scale(1 / (1 - rate)) {}

  // `x`, whose first lane has this counter, with the dropped lanes zero and the others scaled up.
  INLINE Vec operator()(Vec x, Index counter) const {
    if (!threshold) return x;
    Bits h = (Bits)lane_numbers() + uint32_t(counter);
    for (uint32_t salt : {0u, seed, 0u}) h = (h ^ h >> 16 ^ salt) * 0x45d9f3bu;
    return (h ^ h >> 16) >= threshold ? x * scale : Vec{};
  }
};

// Floats that start on a cache line, and are not set.
class Buffer {
  std::unique_ptr<float[]> storage;

 public:
  Buffer() = default;
  explicit Buffer(Index n) : storage(new (std::nothrow) float[n + 16]) {
    if (storage) return;
    std::fputs("error: Out of memory. Use a smaller batch, or quantized weights.\n", stderr);  // an exception could not reach Python
    std::_Exit(2);
  }
  float* data() const { return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(storage.get()) + 63) & ~uintptr_t(63)); }
};

// A buffer that starts on a cache line, and only grows.
class Scratch {
  Buffer buffer;
  Index size = -1;

 public:
  float* get(Index n) {
    if (size < n) {
      buffer = Buffer(n);
      size = n;
      std::fill_n(buffer.data(), n, 0.0f);
    }
    return buffer.data();
  }
};

inline int thread_limit = 1;

// Runs body(thread, threads) on every thread, or on this one alone when `work` (in floats touched) is small.
// Subnormal numbers count as zero meanwhile: some processors take a hundred times longer over them.
template <class Body>
void on_threads(Index work, Body body) {
#pragma omp parallel num_threads(thread_limit) if (work > 16384)
  {
#ifdef __SSE2__
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
#endif
#ifdef _OPENMP
    body(omp_get_thread_num(), omp_get_num_threads());
#else
    body(0, 1);
#endif
#ifdef __SSE2__
    _mm_setcsr(mode);
#endif
  }
}

// Gives each thread a run of [0, n) to take in order. One that is done helps with the others' runs, so a core that is
// slow or shared does not hold the rest up.
class Shares {
  struct alignas(64) Cursor {
    Index next;
  };
  Index n;
  std::vector<Cursor> cursors;

 public:
  explicit Shares(Index n) : n(n), cursors(thread_limit) {
    for (int thread = 0; thread < thread_limit; ++thread) cursors[thread].next = begin(thread);
  }
  Index begin(int thread) const { return n * thread / Index(cursors.size()); }
  Index end(int thread) const { return begin(thread + 1); }

  bool take(int thread, Index& item) {
    for (size_t step = 0; step < cursors.size(); ++step) {
      const int owner = (thread + step) % cursors.size();
      if (__atomic_load_n(&cursors[owner].next, __ATOMIC_RELAXED) >= end(owner)) continue;
      if ((item = __atomic_fetch_add(&cursors[owner].next, 1, __ATOMIC_RELAXED)) < end(owner)) return true;
    }
    return false;
  }
};

// Runs body(i) for i in [0, n), each thread taking one run of them.
template <class Body>
void each_in_parallel(Index n, Index work_per_item, Body body) {
  on_threads(n * work_per_item, [&](int thread, int threads) {
    for (Index i = n * thread / threads; i < n * (thread + 1) / threads; ++i) body(i);
  });
}

// The same for items of unequal cost: a thread takes the next one when it is free.
template <class Body>
void each_when_free(Index n, Index work, Body body) {
  Index next = 0;
  on_threads(work, [&](int, int) {
    for (Index i; (i = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < n;) body(i);
  });
}
