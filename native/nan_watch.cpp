#include "nan_watch.h"

#include <algorithm>
#include <cmath>

namespace llamapy {

thread_local NanWatch * nan_watch = nullptr;

// The last layer keeps only the tokens that have logits, and an encoder does not name its layers' outputs.
NanWatch::NanWatch(llama_context * context)
    : tensor((llama_get_memory(context) ? "l_out-" : "ffn_inp-") +
             std::to_string(std::max(0, llama_model_n_layer(llama_get_model(context)) - 2))) {}

namespace {

bool on_tensor(ggml_tensor * tensor, bool ask, void * user_data) {
    const auto hook = reinterpret_cast<ggml_backend_sched_eval_callback>(user_data);
    const bool is_hooked = hook && hook(tensor, true, nullptr);
    const bool is_watched = nan_watch && nan_watch->tensor == tensor->name && tensor->type == GGML_TYPE_F32 &&
                            ggml_is_contiguous(tensor);
    if (ask) {
        return is_hooked || is_watched;
    }
    if (is_watched) {
        std::vector<float> & values = nan_watch->values;
        values.resize(ggml_nelements(tensor));
        ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
        nan_watch->found |= !std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); });
    }
    return !is_hooked || hook(tensor, false, nullptr);
}

}  // namespace

}  // namespace llamapy

void llamapy_watch_for_nan(llama_context_params * params) {
    if (params->cb_eval != llamapy::on_tensor) {
        params->cb_eval_user_data = reinterpret_cast<void *>(std::exchange(params->cb_eval, llamapy::on_tensor));
    }
}
