// Runs work on the engine's own compute threads. They are awake just after a step, and spinning, so threads of
// ours would have to fight them for the cores. The way in is a graph whose one node is a custom operation.
#include "internal.h"

#include <atomic>
#include <exception>
#include <mutex>
#include <stdexcept>

namespace llamapy {

struct Team::State {
    ggml_backend_t backend = nullptr;
    ggml_backend_set_n_threads_t set_threads = nullptr;
    ggml_context * context = nullptr;
    ggml_cgraph * graph = nullptr;

    const std::function<void(int32_t)> * work = nullptr;
    int32_t count = 0;
    std::atomic<int32_t> next{0};
    std::mutex failing;
    std::exception_ptr failure;

    ~State() {
        ggml_free(context);
        ggml_backend_free(backend);
    }

    static void serve(ggml_tensor *, const ggml_tensor *, int, int, void * data) {
        State & state = *static_cast<State *>(data);
        const Scoped<bool> caught(asserts_throw, true);
        try {
            for (int32_t index; (index = state.next++) < state.count;) {
                (*state.work)(index);
            }
        } catch (...) {
            const std::lock_guard lock(state.failing);
            state.failure = std::current_exception();
        }
    }
};

Team::Team() = default;
Team::~Team() = default;

void Team::run(int32_t count, int32_t n_threads, const std::function<void(int32_t)> & work) {
    if (!state_) {
        auto state = std::make_unique<State>();
        state->backend = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
        state->context = ggml_init({ggml_graph_overhead_custom(2, false) + 2 * ggml_tensor_overhead() + 256, nullptr, false});
        if (!state->backend || !state->context) {
            throw std::runtime_error("the CPU backend cannot be started");
        }
        ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(state->backend));
        state->set_threads = reinterpret_cast<ggml_backend_set_n_threads_t>(
            ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads"));
        ggml_tensor * unused = ggml_new_tensor_1d(state->context, GGML_TYPE_F32, 1);
        state->graph = ggml_new_graph_custom(state->context, 2, false);
        ggml_build_forward_expand(state->graph, ggml_map_custom1(state->context, unused, State::serve, GGML_N_TASKS_MAX, state.get()));
        state_ = std::move(state);
    }
    state_->work = &work;
    state_->count = count;
    state_->next = 0;
    if (state_->set_threads) {
        state_->set_threads(state_->backend, n_threads);
    }
    const Scoped<bool> computing(asserts_throw, false);
    if (ggml_backend_graph_compute(state_->backend, state_->graph) != GGML_STATUS_SUCCESS) {
        throw std::runtime_error("the CPU backend could not sample");
    }
    if (state_->failure) {
        std::rethrow_exception(std::exchange(state_->failure, nullptr));
    }
}

}  // namespace llamapy
