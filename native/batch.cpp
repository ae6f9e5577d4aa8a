// The two halves of a step: launch a batch, and then sample from it.
#include "compat.h"
#include "intercept.h"
#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <optional>

using namespace llamapy;
using Clock = std::chrono::steady_clock;

struct llamapy_batch {
    llama_context * context;
    compat::Batch entries;
    std::atomic<bool> cancel{false}, end_burst{false};
    bool abortable = true;
    Clock::time_point launched;
    const bool spins;
    Attachment threads;
    std::vector<float *> logits;  // for each token of the last step, its row or NULL
    std::optional<bool> hidden_of_outputs_only;  // unset if no hidden states are kept
    std::vector<float> hidden;
    const std::unique_ptr<llamapy::attention::Attention> attention;
    const bool watches_for_nan;
    NanWatch watch;

    llamapy_batch(llama_context * context, bool spins, bool attends, bool watches_for_nan)
        : context(context), entries(context), spins(spins),
          attention(attends ? llamapy::attention::Attention::create(context) : nullptr), watches_for_nan(watches_for_nan),
          watch(context) {}

    Lease lease() const { return {llama_n_threads(context), spins, threads.pool()}; }
};

namespace {

using Segments = std::vector<llamapy_segment>;

constexpr size_t worth_sharing = 150'000;  // logits. Fewer are sampled before other threads have started.

void sample(llamapy_batch & batch, const Segments & segments, llama_token * sampled) {
    std::vector<float *> rows;
    size_t n_logits = 0;
    int32_t end = 0;
    for (const llamapy_segment & segment : segments) {
        end += segment.n_tokens;
        const bool samples = segment.sampler && segment.n_outputs > 0;
        rows.push_back(samples ? batch.logits[end - segment.n_outputs] : nullptr);
        n_logits += samples ? llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(batch.context))) : 0;
    }
    const auto work = [&](int32_t i) {
        const auto * mask = reinterpret_cast<const uint32_t *>(segments[i].mask);
        sampled[i] = rows[i] ? llamapy_sample(segments[i].sampler, rows[i], mask, nullptr) : LLAMA_TOKEN_NULL;
    };
    const int32_t count = int32_t(segments.size());
    if (count > 1 && llama_n_threads(batch.context) > 1 && n_logits >= worth_sharing) {
        batch.lease().run(count, work);
        return;
    }
    for (int32_t i = 0; i < count; ++i) {
        work(i);
    }
}

int32_t evaluate(llamapy_batch & batch, size_t n_tokens) {
    const Lease lease = batch.lease();
    batch.threads.attach(batch.context, lease);
    // Unwinding out of a parallel region would strand the other compute threads.
    const Scoped<bool> computing(asserts_throw, false);
    const bool is_watched = batch.watches_for_nan && n_tokens > 1;  // a lone token's logits tell
    const Scoped<Interceptors> intercepting(interceptors, {batch.attention.get(), is_watched ? &batch.watch : nullptr});
    batch.logits.clear();
    const bool encoder = llama_get_memory(batch.context) == nullptr;
    int32_t status = 0;
    try {
        status = batch.entries.evaluate(encoder);
    } catch (...) {
        batch.threads.settle(false);
        throw;
    }
    batch.threads.settle(status == 0);
    if (status != 0) {
        llama_synchronize(batch.context);  // nobody will wait for the micro-batches that did start
    }
    return status;
}

void wait(llamapy_batch & batch) {
    const Scoped<bool> computing(asserts_throw, false);
    llama_synchronize(batch.context);
}

// Asking the engine for a row also waits for its devices, so it must be done during the context's turn on them.
void find_logits(llamapy_batch & batch, const Segments & segments) {
    if (llama_pooling_type(batch.context) != LLAMA_POOLING_TYPE_NONE) {
        return;
    }
    for (const llamapy_segment & segment : segments) {
        batch.logits.resize(batch.logits.size() + segment.n_tokens - segment.n_outputs, nullptr);
        for (int32_t i = 0; i < segment.n_outputs; ++i) {
            batch.logits.push_back(llama_get_logits_ith(batch.context, int32_t(batch.logits.size())));
        }
    }
}

// A NaN in a token's hidden state reaches all of its logits, so the first tells.
bool met_nan(const llamapy_batch & batch) {
    const auto is_nan = [](const float * row) { return row && std::isnan(*row); };
    return batch.watch.found || std::any_of(batch.logits.begin(), batch.logits.end(), is_nan);
}

void collect_hidden(llamapy_batch & batch) {
    const size_t width = llama_model_n_embd_out(llama_get_model(batch.context));
    for (size_t index = 0; index < batch.logits.size(); ++index) {
        if (batch.logits[index] || !*batch.hidden_of_outputs_only) {
            const float * row = compat::hidden(batch.context, int32_t(index));
            if (!row) {
                throw std::runtime_error("this model gives no hidden states for MTP layers");
            }
            batch.hidden.insert(batch.hidden.end(), row, row + width);
        }
    }
}

bool is_draft_due(const Segments & segments, const llamapy_burst & burst) {
    std::vector<llama_token> tokens(burst.longest_draft);
    std::vector<float> chances(segments.size() * burst.longest_draft);
    int32_t count = 0;
    for (const llamapy_segment & segment : segments) {
        count += llamapy_sampler_guess(segment.sampler, burst.longest_draft, tokens.data(), chances.data() + count);
    }
    std::sort(chances.begin(), chances.begin() + count, std::greater<>());
    float total = 0;
    for (int32_t n = 0; n < std::min(count, burst.n_break_even); ++n) {
        if ((total += chances[n]) > burst.break_even[n]) {
            return true;
        }
    }
    return false;
}

int32_t launch(llamapy_batch & batch, const Segments & segments, const llama_token * tokens, const float * embeddings,
               const float * hidden, bool abortable) {
    const Scoped<bool> may_abort(batch.abortable, abortable);
    const size_t width = llama_model_n_embd_inp(llama_get_model(batch.context));
    const size_t hidden_width = llama_model_n_embd_out(llama_get_model(batch.context));
    size_t index = 0;
    batch.watch.found = false;
    batch.entries.clear();
    for (const llamapy_segment & segment : segments) {
        for (int32_t i = 0; i < segment.n_tokens; ++i, ++index) {
            const bool output = i >= segment.n_tokens - segment.n_outputs;
            const float * embedding = embeddings ? embeddings + index * width : nullptr;
            const llama_pos pos = segment.pos + i;
            batch.entries.add(segment.seq, {pos, pos, pos, 0}, output, tokens[index], embedding, width);
            if (hidden) {
                batch.entries.set_hidden(int32_t(index), hidden + index * hidden_width, hidden_width);
            }
        }
    }
    return evaluate(batch, index);
}

// Moves each segment on to the token that it has sampled, or returns false if one cannot go on.
bool follow(Segments & segments, const llama_vocab * vocab, const llama_token * sampled) {
    bool goes_on = true;
    for (llamapy_segment & segment : segments) {
        const llama_token token = *sampled++;
        if (segment.sampler) {
            const bool at_stop = llamapy_sampler_take_stop(segment.sampler);
            goes_on &= !at_stop && token != LLAMA_TOKEN_NULL && !llama_vocab_is_eog(vocab, token);
        }
        segment.pos += std::exchange(segment.n_tokens, 1);
        segment.n_outputs = 1;
    }
    return goes_on;
}

}  // namespace

llamapy_batch * llamapy_batch_new(llama_context * context, bool spins, bool attends, bool watches_for_nan) {
    auto * batch = new llamapy_batch(context, spins, attends, watches_for_nan);
    const auto cancelled = [](void * data) {
        auto & batch = *static_cast<llamapy_batch *>(data);
        batch.threads.resume_earlier();
        return batch.abortable && batch.cancel.load(std::memory_order_relaxed);
    };
    llama_set_abort_callback(context, cancelled, batch);
    return batch;
}

void llamapy_batch_free(llamapy_batch * batch) {
    llama_set_abort_callback(batch->context, nullptr, nullptr);
    delete batch;
}

void llamapy_batch_cancel(llamapy_batch * batch, bool cancel) {
    batch->cancel = cancel;
}

void llamapy_batch_end_burst(llamapy_batch * batch) {
    batch->end_burst = true;
}

int32_t llamapy_batch_launch(llamapy_batch * batch, const llamapy_segment * first, int32_t n_segments,
                             const llama_token * tokens, const float * embeddings, const float * hidden, bool abortable) {
    batch->launched = Clock::now();
    batch->hidden.clear();
    return launch(*batch, Segments(first, first + n_segments), tokens, embeddings, hidden, abortable);
}

int32_t llamapy_batch_sample(llamapy_batch * batch, const llamapy_segment * first, int32_t n_segments,
                             llama_token * sampled, llamapy_burst * burst) {
    const llama_vocab * vocab = llama_model_get_vocab(llama_get_model(batch->context));
    const int32_t most = std::exchange(burst->n_steps, 0);
    Segments segments(first, first + n_segments);
    while (true) {
        wait(*batch);
        find_logits(*batch, segments);
        if (batch->hidden_of_outputs_only.has_value()) {
            collect_hidden(*batch);
        }
        burst->has_nan = met_nan(*batch);
        if (burst->has_nan) {  // it may have reached the other rows too, and a sampler cannot take a token back
            std::fill_n(sampled, n_segments, LLAMA_TOKEN_NULL);
        } else {
            sample(*batch, segments, sampled);
        }
        const int32_t done = ++burst->n_steps;
        const double spent = std::chrono::duration<double>(Clock::now() - batch->launched).count();
        const bool wanted = batch->end_burst.exchange(false) || batch->cancel;
        burst->goes_on = follow(segments, vocab, sampled) && !wanted && !burst->has_nan;
        if (!burst->goes_on || done >= most || spent + spent / done > burst->seconds || is_draft_due(segments, *burst)) {
            return 0;
        }
        // The samplers have taken the earlier steps' tokens, so a later step must not be aborted.
        if (const int32_t status = launch(*batch, segments, sampled, nullptr, nullptr, false)) {
            return status;
        }
        sampled += n_segments;
    }
}

int32_t llamapy_batch_run_span(llamapy_batch * batch, llama_seq_id seq, const float * embeddings,
                               const llama_pos * positions, int32_t n_rows, bool causal, bool * has_nan) {
    struct Attention {
        llama_context * context;
        ~Attention() { llama_set_causal_attn(context, true); }
    } restored{batch->context};
    llama_set_causal_attn(batch->context, causal);

    const size_t width = llama_model_n_embd_inp(llama_get_model(batch->context));
    const int32_t n_batch = int32_t(llama_n_batch(batch->context));
    batch->watch.found = false;
    for (int32_t first = 0; first < n_rows; first += n_batch) {
        batch->entries.clear();
        for (int32_t row = first; row < std::min(n_rows, first + n_batch); ++row) {
            const llama_pos * at = positions + 4 * row;
            batch->entries.add(seq, {at[0], at[1], at[2], at[3]}, row == n_rows - 1, LLAMA_TOKEN_NULL,
                               embeddings + row * width, width);
        }
        if (const int32_t status = evaluate(*batch, n_rows)) {
            return status;
        }
        wait(*batch);
    }
    batch->logits = {llama_get_logits_ith(batch->context, -1)};
    *has_nan = met_nan(*batch);
    return 0;
}

float * llamapy_batch_logits(const llamapy_batch * batch, int32_t index) {
    return index >= 0 && size_t(index) < batch->logits.size() ? batch->logits[index] : nullptr;
}

void llamapy_batch_keep_hidden(llamapy_batch * batch, bool of_outputs_only) {
    compat::keep_hidden(batch->context, of_outputs_only);
    batch->hidden_of_outputs_only = of_outputs_only;
}

const float * llamapy_batch_hidden(const llamapy_batch * batch, size_t * n_floats) {
    *n_floats = batch->hidden.size();
    return batch->hidden.data();
}
