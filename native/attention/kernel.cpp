// This file uses no templates of the standard library: the linker might give its copies to code that any CPU runs.
#include "kernel.h"

#include "simd.h"

#if defined(__GNUC__)
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define UNROLLED
#endif

namespace llamapy::attention {
namespace {

using namespace simd;

// 2 to the power of x, for x up to 0. It is exactly 0 below -60, since tiny weights would make slow subnormal numbers.
inline Vec power_of_two(Vec x) {
    constexpr float lowest = -60, rounder = 12582912 - lowest;  // added, it leaves the nearest integer + 60 in the low bits
    constexpr float bias = 147573952589676412928.0f;            // 2^(127 - 60), which that exponent lacks
    x = larger(all(lowest), x);
    const Vec rounded = add(x, all(rounder)), rest = subtract(x, subtract(rounded, all(rounder)));
    // Taylor's series, whose coefficients are ln(2)^n / n!.
    Vec series = all(1.5403530e-4f * bias);
    series = multiply_add(series, rest, all(1.3333558e-3f * bias));
    series = multiply_add(series, rest, all(9.6181291e-3f * bias));
    series = multiply_add(series, rest, all(5.5504109e-2f * bias));
    series = multiply_add(series, rest, all(2.4022651e-1f * bias));
    series = multiply_add(series, rest, all(6.9314718e-1f * bias));
    series = multiply_add(series, rest, all(bias));
    return multiply(series, exponent_of(rounded));
}

// Asks for memory in order, in `block_size` equal steps.
class Prefetcher {
public:
    explicit Prefetcher(const Ahead & ahead)
        : ahead_(ahead), n_lines_(int((ahead.size + 63) / 64 * ahead.n_cells + block_size - 1) / block_size) {}

    void step() {
        for (int line = 0; line < n_lines_ && cell_ < ahead_.n_cells; ++line) {
            prefetch(ahead_.data + ahead_.cells[cell_] * ahead_.stride + offset_);
            if ((offset_ += 64) >= ahead_.size) {
                offset_ = 0, ++cell_;
            }
        }
    }

private:
    const Ahead ahead_;
    const int n_lines_;
    int cell_ = 0;
    size_t offset_ = 0;
};

// Copies a block's cells as floats, one after another.
void gather(const Head head, const Block & block, float * to, Prefetcher ahead) {
    const int width = head.width;
    for (int index = 0; index < block.n_cells; ++index, to += width) {
        const char * from = head.data + block.cells[index] * head.stride;
        ahead.step();
        if (head.to_float) {
            head.to_float(from, to, width);
            continue;
        }
        for (int at = 0; at < width; at += lanes) {
            store(to + at, load(reinterpret_cast<const uint16_t *>(from) + at));
        }
    }
}

// c = a * b, or c += a * b. The rows of each matrix are `stride` apart.
struct Product {
    const float * a;
    int a_stride;
    const float * b;
    float * c;
    int stride, depth;  // of b and c
    bool adds;
};

// Computes the part of a product that fits in the registers.
template <int n_rows, int n_vectors> void multiply_part(const Product & product, int row, int column) {
    const int a_stride = product.a_stride, stride = product.stride;
    const float *a = product.a + row * a_stride, *b = product.b + column;
    float * c = product.c + row * stride + column;
    Vec sums[n_rows][n_vectors];
    UNROLLED for (int i = 0; i < n_rows; ++i) {
        UNROLLED for (int j = 0; j < n_vectors; ++j) {
            sums[i][j] = product.adds ? load(c + i * stride + j * lanes) : all(0);
        }
    }
    for (const float * end = a + product.depth; a < end; ++a, b += stride) {
        UNROLLED for (int i = 0; i < n_rows; ++i) {
            const Vec factor = all(a[i * a_stride]);
            UNROLLED for (int j = 0; j < n_vectors; ++j) {
                sums[i][j] = multiply_add(factor, load(b + j * lanes), sums[i][j]);
            }
        }
    }
    UNROLLED for (int i = 0; i < n_rows; ++i) {
        UNROLLED for (int j = 0; j < n_vectors; ++j) {
            store(c + i * stride + j * lanes, sums[i][j]);
        }
    }
}

template <int n_rows, int n_vectors> void multiply_rows(const Product & product, int row, int column) {
    for (; column + n_vectors * lanes <= product.stride; column += n_vectors * lanes) {
        multiply_part<n_rows, n_vectors>(product, row, column);
    }
    if constexpr (n_vectors > 1) {
        multiply_rows<n_rows, n_vectors / 2>(product, row, column);
    }
}

template <int n_rows = 6> void multiply_all(const Product & product, int row, int end) {
    constexpr int for_sums = n_registers * 3 / 4;
    constexpr int n_vectors = for_sums / n_rows >= 8 ? 8 : for_sums / n_rows >= 4 ? 4 : 2;
    for (; row + n_rows <= end; row += n_rows) {
        multiply_rows<n_rows, n_vectors>(product, row, 0);
    }
    if constexpr (n_rows > 1) {
        multiply_all<n_rows - 1>(product, row, end);
    }
}

// Scores queries from `row` on against a block of keys, four keys at a time.
template <int n_rows = 3> void score_few(const Queries & queries, int row, const float * keys, int width, float * scores) {
    for (; row + n_rows <= queries.count; row += n_rows) {
        const float * vectors = queries.vectors + row * width;
        for (int cell = 0; cell < block_size; cell += 4) {
            Vec sums[n_rows][4] = {};
            for (int at = 0; at < width; at += lanes) {
                UNROLLED for (int j = 0; j < 4; ++j) {
                    const Vec key = load(keys + (cell + j) * width + at);
                    UNROLLED for (int i = 0; i < n_rows; ++i) {
                        sums[i][j] = multiply_add(key, load(vectors + i * width + at), sums[i][j]);
                    }
                }
            }
            UNROLLED for (int i = 0; i < n_rows; ++i) {
                store_sums(scores + (row + i) * block_size + cell, sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
            }
        }
    }
    if constexpr (n_rows > 1) {
        score_few<n_rows - 1>(queries, row, keys, width, scores);
    }
}

void score_many(const Queries & queries, int width, const Scratch & scratch) {
    for (int cell = 0; cell < block_size; cell += 4) {
        for (int at = 0; at < width; at += 4) {
            transpose_square(scratch.cells + cell * width + at, width, scratch.transposed + at * block_size + cell, block_size);
        }
    }
    multiply_all({queries.vectors, width, scratch.transposed, scratch.scores, block_size, width, false}, 0, queries.count);
}

// Turns a query's scores into weights, and scales down what it has summed so far if one of them is its new top.
void weigh(const Queries & queries, int row, float * scores, const uint16_t * mask, int value_width) {
    Vec tops = all(queries.tops[row]);
    for (int at = 0; at < block_size; at += lanes) {
        if (mask) {
            store(scores + at, multiply_add(load(mask + at), all(log2_e), load(scores + at)));
        }
        tops = larger(load(scores + at), tops);
    }
    if (const float top = largest(tops); top > queries.tops[row]) {
        const Vec factor = power_of_two(all(queries.tops[row] - top));
        float * sums = queries.sums + row * value_width;
        for (int at = 0; at < value_width; at += lanes) {
            store(sums + at, multiply(load(sums + at), factor));
        }
        queries.totals[row] *= largest(factor);
        queries.tops[row] = top;
    }
    const Vec top = all(queries.tops[row]);
    Vec total = all(0);
    for (int at = 0; at < block_size; at += lanes) {
        const Vec weights = power_of_two(subtract(load(scores + at), top));
        store(scores + at, weights);
        total = add(total, weights);
    }
    queries.totals[row] += sum(total);
}

void attend(const Head & keys, const Head & values, const Block & block, const uint16_t * mask, const Queries & queries,
            const Scratch & scratch, const Ahead & next_keys, const Ahead & next_values) {
    gather(keys, block, scratch.cells, Prefetcher(next_keys));
    for (int at = block.n_cells * keys.width; at < block_size * keys.width; at += lanes) {
        store(scratch.cells + at, all(0));
    }
    if (queries.count < few_queries) {
        score_few(queries, 0, scratch.cells, keys.width, scratch.scores);
    } else {
        score_many(queries, keys.width, scratch);
    }
    for (int row = 0; row < queries.count; ++row) {
        const uint16_t * own_mask = mask ? mask + row / queries.per_token * block_size : nullptr;
        weigh(queries, row, scratch.scores + row * block_size, own_mask, values.width);
    }
    gather(values, block, scratch.cells, Prefetcher(next_values));
    multiply_all({scratch.scores, block_size, scratch.cells, queries.sums, values.width, block.n_cells, true}, 0, queries.count);
}

}  // namespace

const Kernel INSTRUCTION_SET = {lanes, attend};

}  // namespace llamapy::attention
