// Attention on the CPU, as a custom operation of ggml that takes the place of its flash attention.
//
// ggml reads the cache once for each query head and one cell at a time, unless a batch has 64 tokens. Then it computes
// whole tiles of the cache, whoever their cells belong to. This reads only the cells that a token sees, once for all the
// heads and tokens that see them. So a deep reply is as fast as memory allows, and conversations in one cache do not slow
// each other.
#pragma once

#include "task.h"

#include <map>
#include <tuple>
#include <unordered_map>

namespace llamapy::attention {

class Attention {
public:
    // Returns NULL if there is no kernel for this CPU.
    static std::unique_ptr<Attention> create(llama_context * context);

    // Takes over a node that is about to be computed, if it is attention of a kind that the kernel knows, on the CPU.
    void offer(ggml_tensor * tensor);

private:
    struct Taken {
        ggml_tensor original;
        Node node;
    };

    Attention(llama_context * context, const Kernel & kernel);
    bool can_compute(const ggml_tensor & node) const;
    void take(ggml_tensor * tensor);
    static void compute(ggml_tensor * tensor, int thread, int n_threads, void * self);

    llama_context * context_;
    const Kernel & kernel_;
    ggml_tensor custom_;  // a node whose operation is `compute`
    std::unordered_map<const ggml_tensor *, Taken> taken_;  // the engine builds each graph in the same memory
    std::map<std::tuple<const ggml_tensor *, int, int>, Plan> plans_;  // layers with the same mask and heads share one
    Workspace workspace_;
};

}  // namespace llamapy::attention
