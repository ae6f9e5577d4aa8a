// Shared between the shim's files.
#pragma once

#include "llamapy.h"

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>

// The few entry points that llamapy/_util/library.py calls directly, to reach all the others.
#ifdef _WIN32
#define LLAMAPY_EXPORT extern "C" __declspec(dllexport)
#else
#define LLAMAPY_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace llamapy {

// Gives a variable another value until the end of the scope.
template <typename T> class Scoped {
public:
    Scoped(T & variable, T value) : variable_(variable), saved_(std::exchange(variable, std::move(value))) {}
    ~Scoped() { variable_ = std::move(saved_); }
    Scoped(const Scoped &) = delete;
    Scoped & operator=(const Scoped &) = delete;

private:
    T & variable_;
    T saved_;
};

// guard.cpp
extern thread_local bool in_call;        // this thread is inside a call from Python
extern thread_local bool asserts_throw;  // a failed engine assertion may unwind instead of aborting
void never_wait_for_this_call(const std::function<void()> & call);

// log.cpp
using LogWatcher = std::function<void(const char *)>;
extern thread_local const LogWatcher * log_watcher;
void collect_log();
bool log_pending();

// platform.cpp
void * engine_symbol(const char * name);
void * symbol_beside(void * known, const char * name);  // in the same library
std::function<double()> this_thread_clock();            // its CPU seconds, for any thread to read while it lives
void run_on_stack(size_t size, const std::function<void()> & work);
void with_utf8_paths(const std::function<void()> & work);
void keep_until_thread_ends(std::shared_ptr<void> object);

// This thread's own object of a type. No thread_local may have a destructor: MinGW runs that on freed memory, as
// scripts/windows/thread_local.cpp shows.
template <typename T> T & per_thread() {
    thread_local T * object = nullptr;
    if (!object) {
        const auto made = std::make_shared<T>();
        keep_until_thread_ends(made);
        object = made.get();
    }
    return *object;
}

}  // namespace llamapy
