// Finds a NaN that the logits would not show.
//
// Vulkan's half-precision products and its flash attention clamp their results, which turns a NaN into a number.
// Attention has spread it to every token of the cache by then, so all of them get garbage that looks sound. The NaN
// stays only in the hidden state of the token that brought it, so that is read, near the last layer.
#pragma once

#include "internal.h"

#include <vector>

namespace llamapy {

class NanWatch {
public:
    explicit NanWatch(llama_context * context);
    bool wants(const ggml_tensor & tensor) const;
    void read(const ggml_tensor & tensor);

    bool found = false;

private:
    std::string name_;  // of those hidden states
    std::vector<float> values_;
};

}  // namespace llamapy
