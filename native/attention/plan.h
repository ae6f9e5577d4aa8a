// Reads an attention mask, and groups the tokens that look at nearly the same cells.
#pragma once

#include "../internal.h"

#include <atomic>
#include <mutex>
#include <vector>

namespace llamapy::attention {

constexpr uint16_t hidden_cell = 0xFC00;  // minus infinity, in half precision

// Neighbouring tokens of one slice of the mask. Each set has a bit for each column.
struct Tile {
    int slice, first_token, n_tokens;
    uint64_t * seen;   // by any of the tokens
    uint64_t * plain;  // seen by all of them, with nothing added to the score
};

// One thread's piece of work: some heads of a tile, for the columns from one word of its sets up to another.
// A tile's columns are divided when threads would lack work. Those tasks are siblings, and come in a row.
struct Task {
    int tile, first_head, n_heads, first_word, end_word;
    int first_sibling, n_siblings;
};

class Plan {
public:
    static constexpr int enough_tasks = 64;  // only up to so many are columns divided
    static constexpr int most_heads = 4;     // of a task with few queries. It reads them together, as they lie in memory.

    // The most tokens of a tile, if so many queries of each read one head.
    static int tile_tokens(int per_token);

    // Takes all the memory that `make` will need, and forgets the last plan.
    void reset(const ggml_tensor * mask, int n_tokens, int n_slices, int n_heads, int per_token);

    // Makes the plan, or waits for the thread that is making it.
    void make();

    const uint16_t * mask_row(int slice, int token) const;

    std::vector<Tile> tiles;
    std::vector<Task> tasks;

private:
    void add_token(int slice, int token);
    int heads_together(const Tile & tile) const;
    void add_tasks(int tile, int first_head, int most_siblings);

    const ggml_tensor * mask_ = nullptr;
    int n_tokens_ = 0, n_slices_ = 0, n_heads_ = 0, per_token_ = 0, n_words_ = 0;
    int fewest_seen_ = 0;  // by one token of the last tile
    std::vector<uint64_t> sets_;
    std::mutex making_;
    std::atomic<bool> is_made_{false};
};

}  // namespace llamapy::attention
