// Helpers for loading, measuring, tokenizing and quantizing.
#include "compat.h"

#include <cerrno>
#include <cstdio>

using namespace llamapy;

const char * llamapy_engine_version() {
    static const std::string version = compat::version();
    return version.c_str();
}

bool llamapy_saves_stale_cells() {
    return compat::saves_stale_cells;
}

void llamapy_set_load_mode(llama_model_params * params, bool mmap, bool is_required, bool mlock) {
    compat::set_load_mode(*params, mmap, is_required, mlock);
}

bool llamapy_load_mtp(llama_model_params * params) {
    return compat::load_mtp(*params);
}

bool llamapy_set_moe_cache(llama_context_params * params, size_t bytes) {
    return compat::set_moe_cache(*params, bytes);
}

void llamapy_limit_outputs(llama_context_params * params, uint32_t n_outputs) {
    compat::limit_outputs(*params, n_outputs);
}

uint32_t llamapy_output_limit(const llama_context_params * params) {
    return compat::output_limit(*params);
}

int32_t llamapy_find_tokens(const llama_vocab * vocab, int32_t attributes, llama_token * out) {
    int32_t found = 0;
    for (llama_token token = 0, end = llama_vocab_n_tokens(vocab); token < end; ++token) {
        if (attributes ? (llama_vocab_get_attr(vocab, token) & attributes) != 0 : llama_vocab_is_eog(vocab, token)) {
            out[found++] = token;
        }
    }
    return found;
}

int32_t llamapy_tokenize(const llama_vocab * vocab, const char * text, int32_t length, llama_token * out,
                         int32_t capacity, bool add_special, bool parse_special, size_t stack_size) {
    int32_t count = 0;
    const auto tokenize = [&] { count = llama_tokenize(vocab, text, length, out, capacity, add_special, parse_special); };
    stack_size ? run_on_stack(stack_size, tokenize) : tokenize();
    return count;
}

uint32_t llamapy_quantize(const char * source, const char * target, const llama_model_quantize_params * params,
                          llama_progress_callback progress, int32_t * cause) {
    // The quantizer has no callback, but logs "[ 12/272] name" between tensors, when none of its threads
    // is running. It catches an exception thrown from there, and reports failure.
    const LogWatcher watcher = [&](const char * line) {
        const Scoped<int> keeping(errno, errno);
        int tensor = 0, total = 0;
        if (std::sscanf(line, "[%d/%d]", &tensor, &total) == 2 && !progress(float(tensor - 1) / total, nullptr)) {
            throw std::runtime_error("cancelled");
        }
    };
    const Scoped<const LogWatcher *> watching(log_watcher, &watcher);
    // Its output stream throws "iostream error" whatever went wrong. Only errno has the reason.
    uint32_t status = 0;
    with_utf8_paths([&] {
        errno = 0;
        status = llama_model_quantize(source, target, params);
        *cause = errno;
    });
    return status;
}

int32_t llamapy_measure(const llama_context * context, llamapy_memory * out, int32_t capacity) {
    int32_t rows = 0;
    for (const auto & [buffer_type, bytes] : llama_get_memory_breakdown(context)) {
        if (rows == capacity) {
            throw std::length_error("too many buffer types");
        }
        out[rows++] = {buffer_type, bytes.model, bytes.context, bytes.compute};
    }
    return rows;
}
