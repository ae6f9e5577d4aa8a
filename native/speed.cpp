// Times a device at what a reply's step mostly does: multiplying a large matrix by one vector.
#include "internal.h"

#include "ggml-alloc.h"
#include "ggml-cpp.h"

#include <chrono>
#include <stdexcept>

namespace {

constexpr int64_t columns = 4096, rows = 8192;  // 64 MiB, which is more than most devices cache
constexpr int most_products = 16;               // in one graph, so that starting it costs little beside them
constexpr double long_graph = 0.002;            // seconds

// Computes the graph for at least `seconds`, and returns its mean time.
double mean_time(ggml_backend_t backend, ggml_cgraph * graph, double seconds) {
    const llamapy::Scoped<bool> computing(llamapy::asserts_throw, false);
    const auto start = std::chrono::steady_clock::now();
    for (int count = 1;; ++count) {
        if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) {
            throw std::runtime_error("the product failed");
        }
        float value;  // a worker computes in the background until it is asked for a result
        ggml_backend_tensor_get(ggml_graph_node(graph, -1), &value, 0, sizeof value);
        const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        if (taken.count() >= seconds) {
            return taken.count() / count;
        }
    }
}

}  // namespace

double llamapy_time_product(ggml_backend_dev_t device, double seconds) {
    const size_t size = (2 + most_products) * ggml_tensor_overhead() + 2 * ggml_graph_overhead();
    const ggml_context_ptr context(ggml_init({size, nullptr, true}));
    ggml_tensor * matrix = ggml_new_tensor_2d(context.get(), GGML_TYPE_F16, columns, rows);
    ggml_tensor * vector = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, columns);
    ggml_cgraph * one = ggml_new_graph(context.get());
    ggml_cgraph * many = ggml_new_graph(context.get());
    for (int index = 0; index < most_products; ++index) {
        ggml_build_forward_expand(many, ggml_mul_mat(context.get(), matrix, vector));
    }
    ggml_build_forward_expand(one, ggml_graph_node(many, 0));

    const ggml_backend_ptr backend(ggml_backend_dev_init(device, nullptr));
    const ggml_backend_buffer_ptr buffer(backend ? ggml_backend_alloc_ctx_tensors(context.get(), backend.get()) : nullptr);
    if (!buffer) {
        throw std::runtime_error("failed to allocate the matrix");
    }
    ggml_backend_buffer_clear(buffer.get(), 0x3c);  // as halves and as floats, these are ordinary numbers
    mean_time(backend.get(), one, 0);               // the first run may compile a kernel
    if (mean_time(backend.get(), one, 0) > long_graph) {
        return mean_time(backend.get(), one, seconds);
    }
    return mean_time(backend.get(), many, seconds) / most_products;
}
