// The steps of the generation loop: fill a batch, evaluate it, sample.
#include "compat.h"

#include <atomic>
#include <chrono>

using namespace llamapy;

struct llamapy_batch {
    llama_context * context;
    compat::Batch entries;
    std::atomic<bool> cancel{false}, end_burst{false};
    bool abortable = true;

    explicit llamapy_batch(llama_context * context) : context(context), entries(context) {}
};

namespace {

using Segments = std::vector<llamapy_segment>;

int32_t step(llamapy_batch & batch, const Segments & segments, const llama_token * tokens, const float * embeddings,
             llama_token * sampled) {
    const size_t width = llama_model_n_embd_inp(llama_get_model(batch.context));
    size_t index = 0;
    batch.entries.clear();
    for (const llamapy_segment & segment : segments) {
        for (int32_t i = 0; i < segment.n_tokens; ++i, ++index) {
            const bool output = i >= segment.n_tokens - segment.n_outputs;
            const float * embedding = embeddings ? embeddings + index * width : nullptr;
            batch.entries.add(segment.seq, segment.pos + i, output, tokens[index], embedding, width);
        }
    }

    {
        // Unwinding out of a parallel region would strand the other compute threads.
        const Scoped<bool> computing(asserts_throw, false);
        const bool encoder = llama_get_memory(batch.context) == nullptr;
        if (const int32_t status = batch.entries.evaluate(encoder)) {
            return status;
        }
        llama_synchronize(batch.context);
    }

    int32_t last = -1;
    for (const llamapy_segment & segment : segments) {
        last += segment.n_tokens;
        const float * logits = segment.sampler ? llama_get_logits_ith(batch.context, last) : nullptr;
        *sampled++ = logits ? llamapy_sample(segment.sampler, logits, segment.mask) : LLAMA_TOKEN_NULL;
    }
    return 0;
}

// Moves each segment on to the token that it has sampled, or returns false if one cannot go on.
bool follow(Segments & segments, const llama_vocab * vocab, const llama_token * sampled) {
    for (llamapy_segment & segment : segments) {
        const llama_token token = *sampled++;
        if (segment.mask || token == LLAMA_TOKEN_NULL || llama_vocab_is_eog(vocab, token)) {
            return false;
        }
        segment.pos += std::exchange(segment.n_tokens, 1);
        segment.n_outputs = 1;
    }
    return true;
}

}  // namespace

llamapy_batch * llamapy_batch_new(llama_context * context) {
    auto * batch = new llamapy_batch(context);
    const auto cancelled = [](void * data) {
        const auto & batch = *static_cast<llamapy_batch *>(data);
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

int32_t llamapy_batch_run(llamapy_batch * batch, const llamapy_segment * first, int32_t n_segments,
                          const llama_token * tokens, const float * embeddings, llama_token * sampled,
                          int32_t * n_steps, double seconds) {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point start = Clock::now();
    const llama_vocab * vocab = llama_model_get_vocab(llama_get_model(batch->context));
    const int32_t most = std::exchange(*n_steps, 0);
    Segments segments(first, first + n_segments);
    while (true) {
        // The samplers have taken the earlier steps' tokens, so a later step must not be undone.
        const Scoped<bool> abortable(batch->abortable, *n_steps == 0);
        if (const int32_t status = step(*batch, segments, tokens, embeddings, sampled)) {
            return status;
        }
        const int32_t done = ++*n_steps;
        const double spent = std::chrono::duration<double>(Clock::now() - start).count();
        const bool wanted = batch->end_burst.exchange(false) || batch->cancel;
        if (wanted || done >= most || spent + spent / done > seconds || !follow(segments, vocab, sampled)) {
            return 0;
        }
        tokens = std::exchange(sampled, sampled + n_segments);
        embeddings = nullptr;
    }
}
