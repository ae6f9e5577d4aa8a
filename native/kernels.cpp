// Plain loops over a fixed number of lanes, which compilers turn into vector instructions.
#include "kernels.h"

#include <cmath>
#include <cstring>

#if defined(__GNUC__)
#define INLINE inline __attribute__((always_inline))
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define INLINE __forceinline
#define PREFETCH(address)
#endif
// Unrolled first, a short loop would no longer be seen as one vector.
#if defined(__GNUC__) && !defined(__clang__)
#define EACH_LANE(i, count) _Pragma("GCC unroll 1") for (int32_t i = 0; i < (count); ++i)
#else
#define EACH_LANE(i, count) for (int32_t i = 0; i < (count); ++i)
#endif

namespace llamapy {
namespace {

constexpr int32_t lanes = 32;
constexpr int32_t n_blocks = chunk_size / lanes;

INLINE float larger(float a, float b) {
    return a > b ? a : b;
}

INLINE float plus(float a, float b) {
    return a + b;
}

// Pairwise, since a compiler may not reorder a running total.
template <float (*join)(float, float), int32_t count> INLINE float fold(const float * values) {
    if constexpr (count == 1) {
        return values[0];
    } else {
        float half[count / 2];
        EACH_LANE(i, count / 2) half[i] = join(values[i], values[i + count / 2]);
        return fold<join, count / 2>(half);
    }
}

// 2 to the power of x, for x from -126 to 0, to within 2e-7 of its size.
INLINE float power_of_two(float x) {
    constexpr float rounder = 12582912;  // 1.5 * 2^23: added, it leaves the nearest integer in the low bits
    const float shifted = x + rounder;
    const float r = x - (shifted - rounder);
    // Taylor's series, whose coefficients are ln(2)^n / n!.
    float series = 1.5403530e-4f;
    series = series * r + 1.3333558e-3f;
    series = series * r + 9.6181291e-3f;
    series = series * r + 5.5504109e-2f;
    series = series * r + 2.4022651e-1f;
    series = series * r + 6.9314718e-1f;
    series = series * r + 1;
    uint32_t exponent, bits;
    std::memcpy(&exponent, &shifted, sizeof exponent);
    std::memcpy(&bits, &series, sizeof bits);
    bits += exponent << 23;
    std::memcpy(&series, &bits, sizeof bits);
    return series;
}

INLINE bool maxima(const float * logits, int32_t n_chunks, float * out) {
    constexpr int32_t ahead = 4;  // chunks. The CPU's own prefetching stops at the end of each page.
    uint32_t unfit[lanes] = {};
    for (int32_t chunk = 0; chunk < n_chunks; ++chunk, logits += chunk_size) {
        if (chunk + ahead < n_chunks) {
            for (int32_t line = 0; line < chunk_size; line += 16) {
                PREFETCH(logits + ahead * chunk_size + line);
            }
        }
        float best[lanes];
        EACH_LANE(i, lanes) {
            float top = -INFINITY;
            uint32_t bad = 0;
            for (int32_t block = 0; block < n_blocks; ++block) {
                const float logit = logits[block * lanes + i];
                top = larger(logit, top);
                bad |= logit < INFINITY ? 0 : UINT32_MAX;
            }
            best[i] = top;
            unfit[i] |= bad;
        }
        out[chunk] = fold<larger, lanes>(best);
    }
    uint32_t any = 0;
    EACH_LANE(i, lanes) any |= unfit[i];
    return !any;
}

INLINE float mass(const float * chunk, float top, float scale, float floor) {
    const float factor = scale * 1.44269504f;
    floor = larger(floor, top - 120 / factor);  // further down, the exponent's bits would run out
    float sums[lanes];
    EACH_LANE(i, lanes) {
        float sum = 0;
        for (int32_t block = 0; block < n_blocks; ++block) {
            const float logit = chunk[block * lanes + i];
            const float weight = power_of_two(larger((logit - top) * factor, -120));
            sum += logit >= floor ? weight : 0;
        }
        sums[i] = sum;
    }
    return fold<plus, lanes>(sums);
}

INLINE int32_t at_least(const float * chunk, float floor, int32_t * out) {
    int32_t count = 0;
    for (int32_t start = 0; start < chunk_size; start += lanes) {
        int32_t found = 0;
        EACH_LANE(i, lanes) found += chunk[start + i] >= floor;
        for (int32_t index = start; found && index < start + lanes; ++index) {
            out[count] = index;
            count += chunk[index] >= floor;
        }
    }
    return count;
}

INLINE void moments(const float * chunk, float top, double * sums) {
    float counts[lanes], firsts[lanes], seconds[lanes];
    EACH_LANE(i, lanes) {
        float count = 0, first = 0, second = 0;
        for (int32_t block = 0; block < n_blocks; ++block) {
            const float logit = chunk[block * lanes + i];
            const float distance = logit > -INFINITY ? logit - top : 0;
            count += logit > -INFINITY ? 1.0f : 0.0f;
            first += distance;
            second += distance * distance;
        }
        counts[i] = count, firsts[i] = first, seconds[i] = second;
    }
    sums[0] += fold<plus, lanes>(counts);
    sums[1] += fold<plus, lanes>(firsts);
    sums[2] += fold<plus, lanes>(seconds);
}

struct Bits {
    uint32_t of[lanes] = {};
    constexpr Bits() {
        for (int32_t i = 0; i < lanes; ++i) {
            of[i] = 1u << i;
        }
    }
};
constexpr Bits bits;

INLINE void forbid(float * chunk, const uint32_t * allowed) {
    for (int32_t block = 0; block < n_blocks; ++block, chunk += lanes) {
        if (const uint32_t word = allowed[block]; word != UINT32_MAX) {
            EACH_LANE(i, lanes) chunk[i] = word & bits.of[i] ? chunk[i] : -INFINITY;
        }
    }
}

#define KERNELS(name, attributes)                                                                                 \
    struct name {                                                                                                 \
        attributes static bool a(const float * x, int32_t n, float * out) { return maxima(x, n, out); }           \
        attributes static float b(const float * x, float t, float s, float f) { return mass(x, t, s, f); }        \
        attributes static int32_t c(const float * x, float f, int32_t * out) { return at_least(x, f, out); }      \
        attributes static void d(const float * x, float t, double * sums) { moments(x, t, sums); }                \
        attributes static void e(float * x, const uint32_t * allowed) { forbid(x, allowed); }                     \
        static constexpr Kernels all = {a, b, c, d, e};                                                           \
    }

KERNELS(Baseline, );

#if defined(__GNUC__) && defined(__x86_64__) && !defined(_MSC_VER)
KERNELS(Avx2, __attribute__((target("avx2,fma"))));
KERNELS(Avx512, __attribute__((target("avx512f,avx512dq,avx512vl,avx512bw,avx2,fma"))));

const Kernels & choose() {
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
    return avx2 && avx512 ? Avx512::all : avx2 ? Avx2::all : Baseline::all;
}
#else
const Kernels & choose() {
    return Baseline::all;  // on ARM, it has NEON
}
#endif

}  // namespace

const Kernels & kernels() {
    static const Kernels & chosen = choose();
    return chosen;
}

}  // namespace llamapy
