// Computes one flash-attention node, as tasks that the threads take in turn.
#pragma once

#include "kernel.h"
#include "plan.h"

#include <array>

namespace llamapy::attention {

// The inputs of a flash-attention node, in the layout that ggml.h gives.
struct Node {
    const ggml_tensor *q, *k, *v, *mask, *sinks, *cell_lists;
    ggml_tensor * result;
    float scale;
    Plan * plan = nullptr;
    std::atomic<int> next_task{0};
    std::array<std::atomic<int>, Plan::enough_tasks> n_siblings_done{};  // by the first of them

    int n_heads() const { return int(k->ne[2]); }
    int per_token() const { return int(q->ne[2] / k->ne[2]); }  // queries that read one head
};

// Memory for the threads. It is taken beforehand, since an exception cannot leave a compute thread.
class Workspace {
public:
    void reserve(const Node & node, int n_threads);

    // Takes tasks until none is left.
    void work(const Kernel & kernel, Node & node, int thread);

private:
    struct Thread {
        std::vector<float> floats;
        std::vector<uint16_t> mask;
    };

    std::vector<Thread> threads_;
    std::vector<float> partial_;  // the results of each task that has siblings
};

}  // namespace llamapy::attention
