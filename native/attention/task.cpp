#include "task.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace llamapy::attention {

namespace {

constexpr size_t line = 16;  // floats in a cache line

size_t rounded(size_t n_floats) {
    return (n_floats + line - 1) / line * line;
}

template <typename T> void grow(std::vector<T> & values, size_t size) {
    values.resize(std::max(values.size(), size));
}

float * aligned(std::vector<float> & floats) {
    return floats.data() + (line - reinterpret_cast<uintptr_t>(floats.data()) / sizeof(float) % line);
}

// The sizes of a task's arrays, in floats.
struct Sizes {
    size_t per_query, vectors, results, cells, transposed, scores;

    explicit Sizes(const Node & node) {
        const size_t key = node.k->ne[0], value = node.v->ne[0];
        const size_t of_tile = std::min<size_t>(Plan::tile_tokens(node.per_token()), node.q->ne[1]) * node.per_token();
        per_query = rounded(std::max(of_tile, Plan::most_heads * std::min<size_t>(of_tile, few_queries)));
        vectors = per_query * key, results = per_query * (2 + value), scores = per_query * block_size;
        cells = block_size * std::max(key, value), transposed = block_size * key;
    }
};

void copy_floats(const void * from, float * to, int64_t count) {
    std::memcpy(to, from, count * sizeof(float));
}

Head head_of(const ggml_tensor * cache, int head, int slice) {
    const char * data = static_cast<const char *>(cache->data) + head * cache->nb[2] + slice % cache->ne[3] * cache->nb[3];
    const ggml_type type = cache->type;
    const auto to_float = type == GGML_TYPE_F16 ? nullptr : type == GGML_TYPE_F32 ? copy_floats : ggml_get_type_traits(type)->to_float;
    return {data, cache->nb[1], int(cache->ne[0]), to_float};
}

// Goes through the columns that a task sees, a block at a time.
class BlockReader {
public:
    struct Columns {
        Block block;
        int32_t columns[block_size];
        bool is_plain;
    };

    BlockReader(const Node & node, const Tile & tile, const Task & task)
        : tile_(tile), column_(64 * task.first_word), end_(64 * task.end_word) {
        if (const ggml_tensor * lists = node.cell_lists) {
            cells_ = reinterpret_cast<const int32_t *>(static_cast<const char *>(lists->data) + tile.slice * lists->nb[1]);
        }
    }

    void read(Columns & out) {
        int count = 0, column = column_;
        uint64_t is_plain = 1;
        while (count < block_size && column < end_) {
            const uint64_t seen = tile_.seen[column / 64] >> column % 64, plain = tile_.plain[column / 64] >> column % 64;
            if (count == 0 && plain == ~uint64_t(0)) {  // the usual case: a whole word
                std::iota(out.columns, out.columns + 64, column);
                count = 64, column += 64;
                continue;
            }
            if (seen & 1) {
                is_plain &= plain;
                out.columns[count++] = column;
            }
            column = seen ? column + 1 : column / 64 * 64 + 64;
        }
        std::transform(out.columns, out.columns + count, out.block.cells, [&](int32_t at) { return cells_ ? cells_[at] : at; });
        column_ = column;
        out.block.n_cells = count;
        out.is_plain = is_plain && count == block_size;
    }

private:
    const Tile & tile_;
    const int32_t * cells_ = nullptr;  // by column, if the columns are not the cache's own cells
    int column_, end_;
};

// A task's queries are numbered by the head that they read, then by token, and then as in the node.
class Worker {
public:
    Worker(const Node & node, const Task & task)
        : node_(node), task_(task), tile_(node.plan->tiles[task.tile]), sizes_(node), per_token_(node.per_token()),
          per_head_(tile_.n_tokens * per_token_), n_queries_(task.n_heads * per_head_), width_(int(node.v->ne[0])) {}

    void attend(const Kernel & kernel, float * results, float * memory, uint16_t * mask_memory) const {
        float * cells = memory + sizes_.vectors;
        const Scratch scratch = {cells, cells + sizes_.cells, cells + sizes_.cells + sizes_.transposed};
        const Queries all = queries_in(results, 0);
        std::fill_n(all.tops, n_queries_, no_score);
        std::fill_n(all.totals, n_queries_, 0.0f);
        std::fill_n(all.sums, n_queries_ * width_, 0.0f);
        scale_queries(memory);

        const Head keys = head_of(node_.k, task_.first_head, tile_.slice), values = head_of(node_.v, task_.first_head, tile_.slice);
        BlockReader reader(node_, tile_, task_);
        BlockReader::Columns both[2], *now = both, *next = both + 1;
        for (reader.read(*now); now->block.n_cells; std::swap(now, next)) {
            reader.read(*next);
            const uint16_t * mask = now->is_plain ? nullptr : mask_of(*now, mask_memory);
            for (int head = 0; head < task_.n_heads; ++head) {
                Queries queries = queries_in(results, head);
                queries.vectors = memory + head * per_head_ * keys.width;
                Head own_keys = keys, own_values = values;
                own_keys.data += head * node_.k->nb[2], own_values.data += head * node_.v->nb[2];
                kernel.attend(own_keys, own_values, now->block, mask, queries, scratch,
                              share_of(next->block, head, keys, node_.k), share_of(next->block, head, values, node_.v));
            }
        }
    }

    // Joins the softmaxes of the task's siblings, whose results follow each other, and writes the node's result.
    void finish(float * first) const {
        for (int row = 0; row < n_queries_; ++row) {
            const float sink = node_.sinks ? static_cast<const float *>(node_.sinks->data)[query_head(row)] * log2_e : no_score;
            float top = std::max(sink, no_score);
            for (int sibling = 0; sibling < task_.n_siblings; ++sibling) {
                top = std::max(top, queries_in(first + sibling * sizes_.results, 0).tops[row]);
            }
            float * out = row_of(node_.result, query_head(row), token(row));
            std::fill_n(out, width_, 0.0f);
            float total = node_.sinks ? std::exp2(sink - top) : 0;
            for (int sibling = 0; sibling < task_.n_siblings; ++sibling) {
                const Queries each = queries_in(first + sibling * sizes_.results, 0);
                const float factor = each.tops[row] == top ? 1 : std::exp2(each.tops[row] - top);
                const float * sums = each.sums + row * width_;
                total += factor * each.totals[row];
                std::transform(sums, sums + width_, out, out, [=](float sum, float so_far) { return so_far + factor * sum; });
            }
            const float inverse = total == 0 ? 0 : 1 / total;
            std::for_each(out, out + width_, [=](float & sum) { sum *= inverse; });
        }
    }

private:
    int token(int row) const { return tile_.first_token + row % per_head_ / per_token_; }
    int query_head(int row) const { return (task_.first_head + row / per_head_) * per_token_ + row % per_token_; }

    float * row_of(const ggml_tensor * tensor, int second, int third) const {
        const size_t offset = second * tensor->nb[1] + third * tensor->nb[2] + tile_.slice * tensor->nb[3];
        return reinterpret_cast<float *>(static_cast<char *>(tensor->data) + offset);
    }

    Queries queries_in(float * results, int head) const {
        const int first = head * per_head_;
        float *totals = results + sizes_.per_query, *sums = totals + sizes_.per_query;
        return {per_head_, per_token_, nullptr, results + first, totals + first, sums + first * width_};
    }

    void scale_queries(float * memory) const {
        const int64_t width = node_.q->ne[0];
        const float scale = node_.scale * log2_e;
        for (int row = 0; row < n_queries_; ++row) {
            const float * from = row_of(node_.q, token(row), query_head(row));
            std::transform(from, from + width, memory + row * width, [=](float x) { return x * scale; });
        }
    }

    // Each head's turn fetches its share of the next block's cells, for all of the task's heads.
    Ahead share_of(const Block & block, int head, const Head & first, const ggml_tensor * cache) const {
        const int start = block.n_cells * head / task_.n_heads, end = block.n_cells * (head + 1) / task_.n_heads;
        const size_t row = ggml_row_size(cache->type, cache->ne[0]);
        return {first.data, first.stride, cache->nb[2] == row ? task_.n_heads * row : row, block.cells + start, end - start};
    }

    const uint16_t * mask_of(const BlockReader::Columns & block, uint16_t * memory) const {
        for (int token = 0; token < tile_.n_tokens; ++token) {
            const uint16_t * row = node_.plan->mask_row(tile_.slice, tile_.first_token + token);
            uint16_t * to = memory + token * block_size;
            uint16_t * end = std::transform(block.columns, block.columns + block.block.n_cells, to, [&](int32_t at) { return row[at]; });
            std::fill(end, to + block_size, hidden_cell);
        }
        return memory;
    }

    const Node & node_;
    const Task & task_;
    const Tile & tile_;
    const Sizes sizes_;
    const int per_token_, per_head_, n_queries_, width_;
};

}  // namespace

void Workspace::reserve(const Node & node, int n_threads) {
    const Sizes sizes(node);
    grow(threads_, n_threads);
    for (Thread & thread : threads_) {
        grow(thread.floats, line + sizes.results + sizes.vectors + sizes.cells + sizes.transposed + sizes.scores);
        grow(thread.mask, Plan::tile_tokens(node.per_token()) * block_size);
    }
    grow(partial_, line + Plan::enough_tasks * sizes.results);
}

void Workspace::work(const Kernel & kernel, Node & node, int thread) {
    Plan & plan = *node.plan;
    plan.make();
    const size_t size = Sizes(node).results;
    float *own = aligned(threads_[thread].floats), *shared = aligned(partial_);
    for (int number; (number = node.next_task++) < int(plan.tasks.size());) {
        const Task & task = plan.tasks[number];
        const Worker worker(node, task);
        const bool is_alone = task.n_siblings == 1;
        worker.attend(kernel, is_alone ? own : shared + number * size, own + size, threads_[thread].mask.data());
        if (is_alone || ++node.n_siblings_done[task.first_sibling] == task.n_siblings) {
            worker.finish(is_alone ? own : shared + task.first_sibling * size);
        }
    }
}

}  // namespace llamapy::attention
