// The few vector operations that attention needs, in the instruction set that this file is compiled for.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

// `larger` returns its second argument if that is NaN. `exponent_of` moves the low bits of each lane into a float's exponent.
namespace llamapy::simd {
namespace {

#if defined(__AVX512F__)

using Vec = __m512;
constexpr int lanes = 16, n_registers = 32;

inline Vec all(float x) { return _mm512_set1_ps(x); }
inline Vec load(const float * from) { return _mm512_loadu_ps(from); }
inline Vec load(const uint16_t * from) { return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i *>(from))); }
inline void store(float * to, Vec x) { _mm512_storeu_ps(to, x); }
inline Vec add(Vec a, Vec b) { return _mm512_add_ps(a, b); }
inline Vec subtract(Vec a, Vec b) { return _mm512_sub_ps(a, b); }
inline Vec multiply(Vec a, Vec b) { return _mm512_mul_ps(a, b); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec exponent_of(Vec x) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23)); }
inline float largest(Vec x) { return _mm512_reduce_max_ps(x); }
inline float sum(Vec x) { return _mm512_reduce_add_ps(x); }
inline __m256 halved(Vec x) {
    return _mm256_add_ps(_mm512_castps512_ps256(x), _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(x), 1)));
}

#elif defined(__AVX2__)

using Vec = __m256;
constexpr int lanes = 8, n_registers = 16;

inline Vec all(float x) { return _mm256_set1_ps(x); }
inline Vec load(const float * from) { return _mm256_loadu_ps(from); }
inline Vec load(const uint16_t * from) { return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(from))); }
inline void store(float * to, Vec x) { _mm256_storeu_ps(to, x); }
inline Vec add(Vec a, Vec b) { return _mm256_add_ps(a, b); }
inline Vec subtract(Vec a, Vec b) { return _mm256_sub_ps(a, b); }
inline Vec multiply(Vec a, Vec b) { return _mm256_mul_ps(a, b); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec exponent_of(Vec x) { return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23)); }
inline float largest(Vec x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}
inline float sum(Vec x) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}
inline __m256 halved(Vec x) { return x; }

#else

using Vec = float32x4_t;
constexpr int lanes = 4, n_registers = 32;

inline Vec all(float x) { return vdupq_n_f32(x); }
inline Vec load(const float * from) { return vld1q_f32(from); }
inline Vec load(const uint16_t * from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
inline void store(float * to, Vec x) { vst1q_f32(to, x); }
inline Vec add(Vec a, Vec b) { return vaddq_f32(a, b); }
inline Vec subtract(Vec a, Vec b) { return vsubq_f32(a, b); }
inline Vec multiply(Vec a, Vec b) { return vmulq_f32(a, b); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec larger(Vec a, Vec b) { return vmaxq_f32(a, b); }
inline Vec exponent_of(Vec x) { return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23)); }
inline float largest(Vec x) { return vmaxvq_f32(x); }
inline float sum(Vec x) { return vaddvq_f32(x); }

#endif

// Writes the sums of four vectors.
inline void store_sums(float * to, Vec a, Vec b, Vec c, Vec d) {
#if defined(__AVX2__)
    const __m256 sums = _mm256_hadd_ps(_mm256_hadd_ps(halved(a), halved(b)), _mm256_hadd_ps(halved(c), halved(d)));
    _mm_storeu_ps(to, _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps(sums, 1)));
#else
    vst1q_f32(to, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
#endif
}

// Copies a square of 4 by 4 floats, with its rows as columns.
inline void transpose_square(const float * from, int from_stride, float * to, int to_stride) {
#if defined(__AVX2__)
    __m128 a = _mm_loadu_ps(from), b = _mm_loadu_ps(from + from_stride);
    __m128 c = _mm_loadu_ps(from + 2 * from_stride), d = _mm_loadu_ps(from + 3 * from_stride);
    _MM_TRANSPOSE4_PS(a, b, c, d);
    _mm_storeu_ps(to, a), _mm_storeu_ps(to + to_stride, b);
    _mm_storeu_ps(to + 2 * to_stride, c), _mm_storeu_ps(to + 3 * to_stride, d);
#else
    const Vec a = load(from), b = load(from + from_stride), c = load(from + 2 * from_stride), d = load(from + 3 * from_stride);
    const Vec ac_low = vzip1q_f32(a, c), ac_high = vzip2q_f32(a, c), bd_low = vzip1q_f32(b, d), bd_high = vzip2q_f32(b, d);
    store(to, vzip1q_f32(ac_low, bd_low)), store(to + to_stride, vzip2q_f32(ac_low, bd_low));
    store(to + 2 * to_stride, vzip1q_f32(ac_high, bd_high)), store(to + 3 * to_stride, vzip2q_f32(ac_high, bd_high));
#endif
}

inline void prefetch([[maybe_unused]] const char * address) {
#if defined(__AVX2__)
    _mm_prefetch(address, _MM_HINT_T1);
#elif defined(__GNUC__)
    __builtin_prefetch(address, 0, 2);
#endif
}

}  // namespace
}  // namespace llamapy::simd
