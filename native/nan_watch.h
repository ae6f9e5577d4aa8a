// Finds a NaN that the logits would not show.
//
// Vulkan's half-precision products and its flash attention clamp their results, which turns a NaN into a number.
// Attention has spread it to every token of the cache by then, so all of them get garbage that looks sound. The NaN
// stays only in the hidden state of the token that brought it, so that is read, near the last layer.
#pragma once

#include "internal.h"

#include <vector>

namespace llamapy {

struct NanWatch {
    std::string tensor;  // the name of those hidden states
    bool found = false;
    std::vector<float> values;

    explicit NanWatch(llama_context * context);
};

// The watch of the evaluation under way on this thread, if any. It sees nothing without llamapy_watch_for_nan.
extern thread_local NanWatch * nan_watch;

}  // namespace llamapy
