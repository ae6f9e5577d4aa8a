#include "attention.h"

#include <algorithm>
#include <cstring>

namespace llamapy::attention {

namespace {

// Where ggml keeps a flash-attention node's settings. A node that has any others is left to the engine.
enum Source { queries, keys, values, mask, sinks, cell_lists, n_sources };
enum Parameter { scale, alibi, softcap, precision, most_cells, n_parameters };

// For a compiler that has no simple way to ask the CPU itself.
[[maybe_unused]] bool engine_uses(const char * instructions) {
    ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    const auto list = reinterpret_cast<ggml_backend_get_features_t>(ggml_backend_reg_get_proc_address(cpu, "ggml_backend_get_features"));
    for (const ggml_backend_feature * feature = list ? list(cpu) : nullptr; feature && feature->name; ++feature) {
        if (std::strcmp(feature->name, instructions) == 0) {
            return true;
        }
    }
    return false;
}

const Kernel * best_kernel() {
    // Every CPU that has AVX2 also converts half precision.
#if defined(LLAMAPY_AVX) && defined(_MSC_VER)
    return engine_uses("AVX512") ? &avx512 : engine_uses("AVX2") ? &avx2 : nullptr;
#elif defined(LLAMAPY_AVX)
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    return !has_avx2 ? nullptr : __builtin_cpu_supports("avx512f") ? &avx512 : &avx2;
#elif defined(LLAMAPY_NEON)
    return &neon;
#else
    return nullptr;
#endif
}

void set_operation(ggml_tensor * tensor, const ggml_tensor & from) {
    tensor->op = from.op;
    std::memcpy(tensor->op_params, from.op_params, sizeof from.op_params);
}

}  // namespace

std::unique_ptr<Attention> Attention::create(llama_context * context) {
    const Kernel * kernel = best_kernel();
    return std::unique_ptr<Attention>(kernel ? new Attention(context, *kernel) : nullptr);
}

Attention::Attention(llama_context * context, const Kernel & kernel) : context_(context), kernel_(kernel) {
    const std::unique_ptr<ggml_context, decltype(&ggml_free)> tensors(ggml_init({ggml_tensor_overhead(), nullptr, true}), ggml_free);
    custom_ = *ggml_custom_4d(tensors.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, compute, GGML_N_TASKS_MAX, this);
}

void Attention::offer(ggml_tensor * tensor) {
    if (tensor->op == GGML_OP_CUSTOM && std::memcmp(tensor->op_params, custom_.op_params, sizeof custom_.op_params) == 0) {
        set_operation(tensor, taken_.at(tensor).original);  // the engine is using a graph again
    }
    if (tensor->op == GGML_OP_FLASH_ATTN_EXT && can_compute(*tensor)) {
        try {
            take(tensor);
        } catch (const std::bad_alloc &) {  // the engine has the memory for its own way
        }
    }
}

bool Attention::can_compute(const ggml_tensor & node) const {
    const auto is_unset = [](auto value) { return !value; };
    const ggml_tensor *q = node.src[queries], *k = node.src[keys], *v = node.src[values], *m = node.src[mask];
    const auto is_readable = [&](const ggml_tensor * cache) {
        const bool converts = cache->type == GGML_TYPE_F32 || ggml_get_type_traits(cache->type)->to_float;
        const bool has_slices = cache->ne[3] == 1 || cache->ne[3] == q->ne[3];
        return converts && has_slices && cache->ne[0] % kernel_.lanes == 0 && cache->nb[0] == ggml_type_size(cache->type);
    };
    const bool is_on_cpu = node.buffer && ggml_backend_buffer_is_host(node.buffer) && k->buffer &&
                           ggml_backend_buffer_get_type(k->buffer) == ggml_backend_cpu_buffer_type();
    const bool is_plain = !node.op_params[alibi] && !node.op_params[softcap] &&
                          std::all_of(node.op_params + n_parameters, std::end(node.op_params), is_unset) &&
                          std::all_of(node.src + n_sources, std::end(node.src), is_unset);
    return is_on_cpu && is_plain && !ggml_is_empty(&node) && q->type == GGML_TYPE_F32 && q->nb[0] == sizeof(float) && m &&
           m->type == GGML_TYPE_F16 && m->ne[2] == 1 && k->ne[2] == v->ne[2] && is_readable(k) && is_readable(v);
}

void Attention::take(ggml_tensor * tensor) {
    Taken & taken = taken_[tensor];
    Node & node = taken.node;
    taken.original = *tensor;
    node.q = tensor->src[queries], node.k = tensor->src[keys], node.v = tensor->src[values];
    node.mask = tensor->src[mask], node.sinks = tensor->src[sinks], node.cell_lists = tensor->src[cell_lists];
    node.result = tensor;
    std::memcpy(&node.scale, tensor->op_params + scale, sizeof node.scale);
    node.next_task = 0;
    std::fill(node.n_siblings_done.begin(), node.n_siblings_done.end(), 0);

    node.plan = &plans_[{node.mask, node.n_heads(), node.per_token()}];
    node.plan->reset(node.mask, int(node.q->ne[1]), int(node.q->ne[3]), node.n_heads(), node.per_token());
    workspace_.reserve(node, llama_n_threads(context_));
    set_operation(tensor, custom_);
}

void Attention::compute(ggml_tensor * tensor, int thread, int, void * self) {
    Attention & attention = *static_cast<Attention *>(self);
    attention.workspace_.work(attention.kernel_, attention.taken_.find(tensor)->second.node, thread);
}

}  // namespace llamapy::attention
