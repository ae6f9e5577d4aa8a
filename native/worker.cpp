// Reaches the RPC backend through the registry, which works whether it is linked or loaded at run time.
#include "internal.h"

#include "ggml-rpc.h"

#include <stdexcept>

namespace {

void * rpc_function(const char * name) {
    const ggml_backend_reg_t backend = ggml_backend_reg_by_name("RPC");
    void * address = backend ? ggml_backend_reg_get_proc_address(backend, name) : nullptr;
    if (!address) {
        throw std::runtime_error("this engine has no RPC backend");
    }
    return address;
}

}  // namespace

#define RPC(name) reinterpret_cast<decltype(&name)>(rpc_function(#name))

ggml_backend_reg_t llamapy_worker_connect(const char * endpoint) {
    return RPC(ggml_backend_rpc_add_server)(endpoint);
}

void llamapy_worker_serve(const char * endpoint, size_t n_threads, ggml_backend_dev_t * devices, size_t n_devices) {
    const auto serve = RPC(ggml_backend_rpc_start_server);
    const llamapy::Scoped<bool> computing(llamapy::asserts_throw, false);
    const llamapy::Scoped<bool> shared_log(llamapy::in_call, false);  // another thread fetches the lines
    llamapy::never_wait_for_this_call([&] { serve(endpoint, nullptr, n_threads, n_devices, devices); });
}
