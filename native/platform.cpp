// What differs between operating systems: finding loaded libraries, threads' stacks and clocks, and paths.
#include "internal.h"

#include <exception>
#include <stdexcept>
#include <vector>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <locale.h>
#include <process.h>
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>
#endif
#ifdef __APPLE__
#include <mach/mach.h>
#endif

namespace {

struct Job {
    const std::function<void()> & work;
    std::exception_ptr error;

    void run() noexcept {
        llamapy::asserts_throw = true;
        try {
            work();
        } catch (...) {
            error = std::current_exception();
        }
    }
};

#ifdef _WIN32

std::string path_of(HMODULE library) {
    wchar_t wide[32768];
    const int length = GetModuleFileNameW(library, wide, 32768);
    std::string path(3 * length, '\0');
    path.resize(WideCharToMultiByte(CP_UTF8, 0, wide, length, path.data(), 3 * length, nullptr, nullptr));
    return path;
}

HMODULE module_of(void * address) {
    HMODULE library = nullptr;
    const DWORD flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    return GetModuleHandleExW(flags, static_cast<LPCWSTR>(address), &library) ? library : nullptr;
}

std::string library_of(void * address) {
    const HMODULE library = module_of(address);
    return library ? path_of(library) : "";
}

// MinGW starts a library's name with "lib", and MSVC does not.
HMODULE module_named(const std::string & name) {
    const HMODULE library = GetModuleHandleA((name + ".dll").c_str());
    return library ? library : GetModuleHandleA(("lib" + name + ".dll").c_str());
}

std::string engine_path() {
    return path_of(module_named("llama"));
}

void * find_symbol(const char * name) {
    for (const char * each : {"llama", "ggml", "ggml-base", "mtmd"}) {
        const HMODULE library = module_named(each);
        if (const FARPROC address = library ? GetProcAddress(library, name) : nullptr) {
            return reinterpret_cast<void *>(address);
        }
    }
    return nullptr;
}

bool run_thread(size_t stack_size, Job * job) {
    struct Entry {
        static unsigned __stdcall run(void * job) { return static_cast<Job *>(job)->run(), 0; }
    };
    const auto thread = reinterpret_cast<HANDLE>(_beginthreadex(
        nullptr, static_cast<unsigned>(stack_size), Entry::run, job, STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr));
    if (thread) {
        WaitForSingleObject(thread, INFINITE);
        CloseHandle(thread);
    }
    return thread != nullptr;
}

#else

std::string library_of(void * address) {
    Dl_info info{};
    return dladdr(address, &info) ? info.dli_fname : "";
}

std::string engine_path() {
    return library_of(reinterpret_cast<void *>(&llama_backend_init));
}

void * find_symbol(const char * name) {
    // A search from libllama covers the ggml libraries that it depends on.
    static void * const engine = dlopen(engine_path().c_str(), RTLD_NOW | RTLD_NOLOAD);
    void * address = engine ? dlsym(engine, name) : nullptr;
#ifdef LLAMAPY_MTMD
    static void * const mtmd = dlopen(library_of(reinterpret_cast<void *>(&mtmd_free)).c_str(), RTLD_NOW | RTLD_NOLOAD);
    if (!address && mtmd) {
        address = dlsym(mtmd, name);
    }
#endif
    return address;
}

bool run_thread(size_t stack_size, Job * job) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_t thread;
    const auto entry = [](void * job) -> void * { return static_cast<Job *>(job)->run(), nullptr; };
    const bool started = pthread_attr_setstacksize(&attributes, stack_size) == 0 &&
                         pthread_create(&thread, &attributes, entry, job) == 0;
    pthread_attr_destroy(&attributes);
    if (started) {
        pthread_join(thread, nullptr);
    }
    return started;
}

#endif

}  // namespace

void * llamapy::engine_symbol(const char * name) {
    return find_symbol(name);
}

void * llamapy::symbol_beside(void * known, const char * name) {
#ifdef _WIN32
    return reinterpret_cast<void *>(GetProcAddress(module_of(known), name));
#else
    void * library = dlopen(library_of(known).c_str(), RTLD_NOW | RTLD_NOLOAD);
    return library ? dlsym(library, name) : nullptr;
#endif
}

std::function<double()> llamapy::this_thread_clock() {
#if defined(_WIN32)
    const std::shared_ptr<void> thread(OpenThread(THREAD_QUERY_LIMITED_INFORMATION, FALSE, GetCurrentThreadId()), CloseHandle);
    return [thread] {
        FILETIME created{}, ended{}, kernel{}, user{};
        GetThreadTimes(thread.get(), &created, &ended, &kernel, &user);
        const auto seconds = [](FILETIME time) { return (time.dwHighDateTime * 0x1p32 + time.dwLowDateTime) * 1e-7; };
        return seconds(kernel) + seconds(user);
    };
#elif defined(__APPLE__)
    return [thread = pthread_mach_thread_np(pthread_self())] {
        thread_basic_info_data_t info{};
        mach_msg_type_number_t count = THREAD_BASIC_INFO_COUNT;
        thread_info(thread, THREAD_BASIC_INFO, reinterpret_cast<thread_info_t>(&info), &count);
        const auto seconds = [](time_value_t time) { return time.seconds + time.microseconds * 1e-6; };
        return seconds(info.user_time) + seconds(info.system_time);
    };
#else
    clockid_t clock{};
    pthread_getcpuclockid(pthread_self(), &clock);
    return [clock] {
        timespec time{};
        clock_gettime(clock, &time);
        return double(time.tv_sec) + double(time.tv_nsec) * 1e-9;
    };
#endif
}

void llamapy::keep_until_thread_ends(std::shared_ptr<void> object) {
    using Kept = std::vector<std::shared_ptr<void>>;
#ifdef _WIN32
    struct Ending {
        static void WINAPI run(void * kept) { delete static_cast<Kept *>(kept); }
    };
    static const DWORD slot = FlsAlloc(Ending::run);
    auto * kept = static_cast<Kept *>(FlsGetValue(slot));
    if (!kept) {
        FlsSetValue(slot, kept = new Kept);
    }
    kept->push_back(std::move(object));
#else
    thread_local Kept kept;
    kept.push_back(std::move(object));
#endif
}

void llamapy::run_on_stack(size_t size, const std::function<void()> & work) {
    Job job{work, nullptr};
    if (!run_thread(size, &job)) {
        throw std::runtime_error("cannot start a thread with a stack of " + std::to_string(size >> 20) + " MiB");
    }
    if (job.error) {
        std::rethrow_exception(job.error);
    }
}

// Python gives paths in UTF-8. The quantizer opens its output with a C++ stream, which on Windows reads a path in
// the code page of the thread's locale.
void llamapy::with_utf8_paths(const std::function<void()> & work) {
#ifdef _WIN32
    struct Utf8Locale {
        const int mode = _configthreadlocale(_ENABLE_PER_THREAD_LOCALE);
        const std::string previous = setlocale(LC_CTYPE, nullptr);
        Utf8Locale() { setlocale(LC_CTYPE, ".UTF8"); }
        ~Utf8Locale() {
            setlocale(LC_CTYPE, previous.c_str());
            _configthreadlocale(mode);
        }
    } scope;
#endif
    work();
}

// The libllama that the shim's calls really reach.
LLAMAPY_EXPORT const char * llamapy_engine_path() {
    static const std::string path = engine_path();
    return path.c_str();
}

// The other libraries that came with it, one on each line. It runs none of their code.
LLAMAPY_EXPORT const char * llamapy_ggml_paths() {
    static const std::string paths = [] {
        std::vector<std::string> names = {"ggml_init", "ggml_backend_reg_count", "mtmd_free"};
        for (const char * backend : {"cpu", "blas", "cuda", "metal", "vk", "sycl", "opencl", "rpc"}) {
            names.push_back(std::string("ggml_backend_") + backend + "_reg");
        }
        std::string lines;
        for (const std::string & name : names) {
            if (void * address = find_symbol(name.c_str())) {
                lines += library_of(address) + "\n";
            }
        }
        return lines;
    }();
    return paths.c_str();
}
