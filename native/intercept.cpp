#include "intercept.h"

namespace llamapy {

thread_local Interceptors interceptors;

namespace {

// With `ask`, the answer says whether to call again once the tensor is computed. Without, it says whether to go on.
bool on_tensor(ggml_tensor * tensor, bool ask, void * user_data) {
    const auto hook = reinterpret_cast<ggml_backend_sched_eval_callback>(user_data);
    const auto [attention, nan_watch] = interceptors;
    const bool is_hooked = hook && hook(tensor, true, nullptr);
    const bool is_watched = nan_watch && nan_watch->wants(*tensor);
    if (ask) {
        if (attention) {
            attention->offer(tensor);
        }
        return is_hooked || is_watched;
    }
    if (is_watched) {
        nan_watch->read(*tensor);
    }
    return !is_hooked || hook(tensor, false, nullptr);
}

}  // namespace

}  // namespace llamapy

void llamapy_intercept_graphs(llama_context_params * params) {
    if (params->cb_eval != llamapy::on_tensor) {
        params->cb_eval_user_data = reinterpret_cast<void *>(std::exchange(params->cb_eval, llamapy::on_tensor));
    }
}
