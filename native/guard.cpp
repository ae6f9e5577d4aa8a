// Puts every mirrored function behind a try block: an exception that reached ctypes would end the process.
#include "internal.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <exception>
#include <mutex>
#include <stdexcept>

namespace llamapy {

thread_local bool in_call = false;
thread_local bool asserts_throw = false;

namespace {

std::atomic<int> calls_in_flight{0};
std::atomic<bool> awaited{false};
// Never freed: a daemon thread's call may end after C's destructors have run.
std::mutex & idle_mutex = *new std::mutex;
std::condition_variable & idle = *new std::condition_variable;
thread_local bool failed = false;
thread_local char failure[1024];  // fixed, so that reporting std::bad_alloc allocates nothing

void leave() {
    if (--calls_in_flight == 0 && awaited) {
        const std::lock_guard lock(idle_mutex);
        idle.notify_all();
    }
}

struct Call {
    Scoped<bool> inside{in_call, true};
    Scoped<bool> throwing{asserts_throw, true};
    // A thread's record of exceptions is allocated at first use, and if that is a throw for lack of memory, glibc aborts.
    volatile int n_unwinding = std::uncaught_exceptions();
    Call() { ++calls_in_flight; }
    ~Call() { leave(); }
};

void fail(const char * reason) {
    failed = true;
    std::snprintf(failure, sizeof failure, "%s", reason);
}

// ggml calls this just before abort(). Unwinding instead may leak what the call had allocated, but
// turns an assertion about a damaged file or an unreachable worker into an ordinary error.
void on_assertion(const char * message) {
    if (asserts_throw) {
        throw std::runtime_error(message);
    }
    std::fprintf(stderr, "%s\n", message);
}

template <int Id, typename Function> struct Guard;

template <int Id, typename Result, typename... Args> struct Guard<Id, Result (*)(Args...)> {
    static inline Result (*target)(Args...) = nullptr;

    static Result call(Args... args) noexcept {
        const Call scope;
        try {
            return target(args...);
        } catch (const std::exception & error) {
            fail(error.what());
        } catch (...) {
            fail("unknown C++ exception");
        }
        return Result();
    }

    static void * bind(void * address) {
        target = reinterpret_cast<Result (*)(Args...)>(address);
        return address ? reinterpret_cast<void *>(&call) : nullptr;
    }
};

}  // namespace

void never_wait_for_this_call(const std::function<void()> & call) {
    struct Uncounted {
        Uncounted() { leave(); }
        ~Uncounted() { ++calls_in_flight; }
    } scope;
    call();
}

}  // namespace llamapy

using namespace llamapy;

// The guarded twin of a function, or NULL. The engine's are looked up by name, so that one which is
// declared but not exported fails only its own callers.
LLAMAPY_EXPORT void * llamapy_guarded(const char * wanted) {
#define GUARD(name, address) \
    if (std::strcmp(wanted, #name) == 0) return Guard<__LINE__, decltype(&name)>::bind(address);
#define ENGINE_FUNCTION(name) GUARD(name, engine_symbol(#name))
#define SHIM_FUNCTION(name) GUARD(name, reinterpret_cast<void *>(&name))
#include "mirror.inc"
    return nullptr;
}

LLAMAPY_EXPORT void llamapy_install_handlers() {
    collect_log();
    ggml_set_abort_callback(on_assertion);
}

// Whether this thread's last call left an exception or log lines to collect.
LLAMAPY_EXPORT bool llamapy_pending() {
    return failed || log_pending();
}

LLAMAPY_EXPORT const char * llamapy_take_failure() {
    return std::exchange(failed, false) ? failure : nullptr;
}

LLAMAPY_EXPORT void llamapy_wait_for_calls(double seconds) {
    std::unique_lock lock(idle_mutex);
    awaited = true;
    idle.wait_for(lock, std::chrono::duration<double>(seconds), [] { return calls_in_flight == 0; });
}
