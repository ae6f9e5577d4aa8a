#include "plan.h"

#include "kernel.h"

#include <algorithm>
#include <bitset>

namespace llamapy::attention {

namespace {

constexpr int least_part = 256;    // cells
constexpr int tile_queries = 192;  // enough to pay for reading a block, and few enough to stay in the CPU's cache

int n_bits(uint64_t word) {
    return word ? int(std::bitset<64>(word).count()) : 0;
}

void read_word(const uint16_t * mask, int count, uint64_t & seen, uint64_t & plain) {
    uint16_t differences = 0;
    for (int i = 0; i < count; ++i) {
        differences |= mask[i] ^ mask[0];
    }
    seen = plain = 0;
    const uint64_t step = differences ? 1 : ~uint64_t(0) >> (64 - count);  // most words are all of one value
    for (int i = 0; i < (differences ? count : 1); ++i) {
        seen |= (mask[i] != hidden_cell ? step : 0) << i;
        plain |= (mask[i] == 0 ? step : 0) << i;
    }
}

}  // namespace

int Plan::tile_tokens(int per_token) {
    return std::max(1, tile_queries / per_token);
}

void Plan::reset(const ggml_tensor * mask, int n_tokens, int n_slices, int n_heads, int per_token) {
    mask_ = mask, n_tokens_ = n_tokens, n_slices_ = n_slices, n_heads_ = n_heads, per_token_ = per_token;
    n_words_ = int((mask->ne[0] + 63) / 64);
    const size_t most_tiles = size_t(n_tokens) * n_slices;
    sets_.resize(std::max(sets_.size(), 2 * most_tiles * n_words_));
    tiles.clear(), tiles.reserve(most_tiles);
    tasks.clear(), tasks.reserve(most_tiles * n_heads + enough_tasks);
    is_made_ = false;
}

const uint16_t * Plan::mask_row(int slice, int token) const {
    const char * row = static_cast<const char *>(mask_->data) + token * mask_->nb[1] + slice % mask_->ne[3] * mask_->nb[3];
    return reinterpret_cast<const uint16_t *>(row);
}

void Plan::make() {
    if (is_made_) {
        return;
    }
    const std::lock_guard lock(making_);
    if (is_made_) {
        return;
    }
    for (int slice = 0; slice < n_slices_; ++slice) {
        for (int token = 0; token < n_tokens_; ++token) {
            add_token(slice, token);
        }
    }
    int n_undivided = 0;
    for (const Tile & tile : tiles) {
        n_undivided += (n_heads_ - 1) / heads_together(tile) + 1;
    }
    // The last tokens of a prompt see the most cells, and the longest tasks should start first.
    for (int tile = int(tiles.size()) - 1; tile >= 0; --tile) {
        for (int head = 0; head < n_heads_; head += heads_together(tiles[tile])) {
            add_tasks(tile, head, std::max(1, enough_tasks / n_undivided));
        }
    }
    is_made_ = true;
}

// A token joins the last tile, unless some token would then compute many cells that it does not see.
void Plan::add_token(int slice, int token) {
    uint64_t *seen = sets_.data() + 2 * tiles.size() * n_words_, *plain = seen + n_words_;
    Tile * last = token && tiles.back().n_tokens < tile_tokens(per_token_) ? &tiles.back() : nullptr;
    const uint16_t * row = mask_row(slice, token);
    int n_seen = 0, n_together = 0;
    for (int word = 0; word < n_words_; ++word) {
        read_word(row + 64 * word, int(std::min<int64_t>(64, mask_->ne[0] - 64 * word)), seen[word], plain[word]);
        n_seen += n_bits(seen[word]);
        n_together += last ? n_bits(seen[word] | last->seen[word]) : 0;
    }
    const int fewest = std::min(fewest_seen_, n_seen);
    if (!last || n_together > fewest + fewest / 2 + 64) {
        tiles.push_back({slice, token, 1, seen, plain});
        fewest_seen_ = n_seen;
        return;
    }
    for (int word = 0; word < n_words_; ++word) {
        last->seen[word] |= seen[word];
        last->plain[word] &= plain[word];
    }
    last->n_tokens += 1;
    fewest_seen_ = fewest;
}

int Plan::heads_together(const Tile & tile) const {
    return tile.n_tokens * per_token_ < few_queries ? most_heads : 1;
}

// The division does not depend on the number of threads, and so neither does the rounding.
void Plan::add_tasks(int tile, int first_head, int most_siblings) {
    const uint64_t * seen = tiles[tile].seen;
    int n_left = 0;
    std::for_each(seen, seen + n_words_, [&](uint64_t word) { n_left += n_bits(word); });
    const int size = std::max(least_part, (n_left + most_siblings - 1) / most_siblings), first = int(tasks.size());
    const int n_heads = std::min(heads_together(tiles[tile]), n_heads_ - first_head);
    int word = 0;
    do {
        const int first_word = word;
        for (int n_cells = 0; n_left > 0 && n_cells < size; ++word) {
            n_cells += n_bits(seen[word]);
            n_left -= n_bits(seen[word]);
        }
        tasks.push_back({tile, first_head, n_heads, first_word, word, first, 0});
    } while (n_left > 0);
    std::for_each(tasks.begin() + first, tasks.end(), [&](Task & task) { task.n_siblings = int(tasks.size()) - first; });
}

}  // namespace llamapy::attention
