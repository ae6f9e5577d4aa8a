// The arithmetic of attention. kernel.cpp is compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace llamapy::attention {

constexpr int block_size = 64;  // cells
constexpr float log2_e = 1.44269504f;
constexpr float no_score = -1e30f;  // the top score of a query that has seen no cell

constexpr int few_queries = 12;  // for fewer, the time goes to reading memory

// The keys, or the values, of one head of the cache.
struct Head {
    const char * data;
    size_t stride;  // bytes, from one cell to the next
    int width;
    void (*to_float)(const void * from, float * to, int64_t width);  // NULL for half precision
};

// Up to `block_size` cells of the cache, wherever they lie.
struct Block {
    int32_t cells[block_size];
    int n_cells = 0;
};

// Memory to ask for during the arithmetic, since it is read next: `size` bytes of each of these cells.
struct Ahead {
    const char * data;
    size_t stride, size;
    const int32_t * cells;
    int n_cells;
};

// Queries that read the same head, with a softmax that runs over the blocks so far. Scores are powers of two.
struct Queries {
    int count, per_token;
    const float * vectors;  // count x the keys' width, already scaled
    float * tops;           // the largest score of each
    float * totals;         // the sum of its weights, relative to that score
    float * sums;           // count x the values' width: the values, times those weights
};

struct Scratch {
    float * cells;       // block_size x the greater width
    float * transposed;  // block_size x the keys' width
    float * scores;      // block_size for each query
};

struct Kernel {
    int lanes;  // both widths must be multiples of this
    // Adds a block to the queries. `mask` is NULL, or has `block_size` halves for each token to add to its scores.
    void (*attend)(const Head & keys, const Head & values, const Block & block, const uint16_t * mask,
                   const Queries & queries, const Scratch & scratch, const Ahead & next_keys, const Ahead & next_values);
};

extern const Kernel avx2, avx512, neon;

}  // namespace llamapy::attention
