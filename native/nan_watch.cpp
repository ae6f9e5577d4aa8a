#include "nan_watch.h"

#include <algorithm>
#include <cmath>

namespace llamapy {

// The last layer keeps only the tokens that have logits, and an encoder does not name its layers' outputs.
NanWatch::NanWatch(llama_context * context)
    : name_((llama_get_memory(context) ? "l_out-" : "ffn_inp-") +
            std::to_string(std::max(0, llama_model_n_layer(llama_get_model(context)) - 2))) {}

bool NanWatch::wants(const ggml_tensor & tensor) const {
    return name_ == tensor.name && tensor.type == GGML_TYPE_F32 && ggml_is_contiguous(&tensor);
}

void NanWatch::read(const ggml_tensor & tensor) {
    values_.resize(ggml_nelements(&tensor));
    ggml_backend_tensor_get(&tensor, values_.data(), 0, ggml_nbytes(&tensor));
    found |= !std::all_of(values_.begin(), values_.end(), [](float x) { return std::isfinite(x); });
}

}  // namespace llamapy
