// One step of the generation loop: fill a batch, evaluate it, sample.
#include "compat.h"

#include <atomic>

using namespace llamapy;

struct llamapy_batch {
    llama_context * context;
    compat::Batch entries;
    std::atomic<bool> cancel{false};

    explicit llamapy_batch(llama_context * context) : context(context), entries(context) {}
};

llamapy_batch * llamapy_batch_new(llama_context * context) {
    auto * batch = new llamapy_batch(context);
    const auto cancelled = [](void * data) {
        return static_cast<llamapy_batch *>(data)->cancel.load(std::memory_order_relaxed);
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

int32_t llamapy_batch_run(llamapy_batch * batch, llamapy_run * runs, int32_t n_runs, const llama_token * tokens,
                          const float * embeddings) {
    const size_t width = llama_model_n_embd_inp(llama_get_model(batch->context));
    size_t index = 0;
    batch->entries.clear();
    for (const llamapy_run * run = runs; run != runs + n_runs; ++run) {
        for (int32_t i = 0; i < run->n_tokens; ++i, ++index) {
            const bool output = i >= run->n_tokens - run->n_outputs;
            const float * embedding = embeddings ? embeddings + index * width : nullptr;
            batch->entries.add(run->seq, run->pos + i, output, tokens[index], embedding, width);
        }
    }

    {
        // Unwinding out of a parallel region would strand the other compute threads.
        const Scoped<bool> computing(asserts_throw, false);
        const bool encoder = llama_get_memory(batch->context) == nullptr;
        if (const int32_t status = batch->entries.evaluate(encoder)) {
            return status;
        }
        llama_synchronize(batch->context);
    }

    int32_t last = -1;
    for (llamapy_run * run = runs; run != runs + n_runs; ++run) {
        last += run->n_tokens;
        if (run->sampler) {
            const float * logits = llama_get_logits_ith(batch->context, last);
            run->token = logits ? llamapy_sample(run->sampler, logits, run->mask) : LLAMA_TOKEN_NULL;
        }
    }
    return 0;
}
