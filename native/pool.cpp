#include "pool.h"

#include <algorithm>
#include <exception>
#include <list>
#include <mutex>
#include <stdexcept>

namespace llamapy {

namespace {

// The CPU backend may be a library that is loaded at run time, so it cannot be linked against.
struct CpuBackend {
    ggml_threadpool_t (*new_pool)(ggml_threadpool_params *);
    void (*free_pool)(ggml_threadpool_t);
    void (*resume_pool)(ggml_threadpool_t);
    void (*set_pool)(ggml_backend_t, ggml_threadpool_t);
    ggml_backend_set_n_threads_t set_threads;

    CpuBackend() {
        ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
        void * known = ggml_backend_reg_get_proc_address(registry, "ggml_threadpool_new");
        bind(new_pool, known);
        bind(free_pool, ggml_backend_reg_get_proc_address(registry, "ggml_threadpool_free"));
        bind(set_pool, ggml_backend_reg_get_proc_address(registry, "ggml_backend_cpu_set_threadpool"));
        bind(set_threads, ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads"));
        bind(resume_pool, symbol_beside(known, "ggml_threadpool_resume"));
    }

    template <typename Function> static void bind(Function & function, void * address) {
        if (!address) {
            throw std::runtime_error("this engine's CPU backend has no thread pools");
        }
        function = reinterpret_cast<Function>(address);
    }
};

const CpuBackend & cpu() {
    static const CpuBackend backend;
    return backend;
}

// Never freed: a thread may end after C's destructors have run.
struct Registry {
    std::mutex mutex;
    std::vector<std::weak_ptr<Pool>> pools;
    std::list<std::function<double()>> clocks;  // of the living threads that have computed
    double ended_seconds = 0;                   // of the others
} & registry = *new Registry;

// Has a thread's CPU time counted by llamapy_compute_seconds.
class Enrolment {
public:
    Enrolment() {
        const std::lock_guard lock(registry.mutex);
        clock_ = registry.clocks.insert(registry.clocks.end(), this_thread_clock());
    }

    ~Enrolment() {
        const std::lock_guard lock(registry.mutex);
        registry.ended_seconds += (*clock_)();
        registry.clocks.erase(clock_);
    }

private:
    std::list<std::function<double()>>::iterator clock_;
};

}  // namespace

// Our own work gets onto its threads as a graph whose one node is a custom operation.
class Pool {
public:
    Pool(int32_t n_threads, bool spins) : n_threads(n_threads), spins(spins) {
        ggml_threadpool_params params = ggml_threadpool_params_default(n_threads);
        params.poll = spins ? 1 : 0;
        threads.reset(cpu().new_pool(&params));
        backend_.reset(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
        tensors_.reset(ggml_init({ggml_graph_overhead_custom(2, false) + 2 * ggml_tensor_overhead() + 256, nullptr, false}));
        if (!threads || !backend_ || !tensors_) {
            throw std::runtime_error("the CPU's threads cannot be started");
        }
        cpu().set_pool(backend_.get(), threads.get());
        cpu().set_threads(backend_.get(), n_threads);
        ggml_tensor * unused = ggml_new_tensor_1d(tensors_.get(), GGML_TYPE_F32, 1);
        graph_ = ggml_new_graph_custom(tensors_.get(), 2, false);
        ggml_build_forward_expand(graph_, ggml_map_custom1(tensors_.get(), unused, serve, GGML_N_TASKS_MAX, this));
    }

    void run(int32_t count, const std::function<void(int32_t)> & work) {
        work_ = &work;
        count_ = count;
        next_ = 0;
        const Scoped<bool> computing(asserts_throw, false);
        if (ggml_backend_graph_compute(backend_.get(), graph_) != GGML_STATUS_SUCCESS) {
            throw std::runtime_error("the CPU backend could not sample");
        }
        if (failure_) {
            std::rethrow_exception(std::exchange(failure_, nullptr));
        }
    }

    const int32_t n_threads;
    const bool spins;
    std::atomic<bool> is_leased{true};
    std::unique_ptr<ggml_threadpool, void (*)(ggml_threadpool_t)> threads{nullptr, cpu().free_pool};

private:
    static void serve(ggml_tensor *, const ggml_tensor *, int, int, void * data) {
        per_thread<Enrolment>();
        Pool & pool = *static_cast<Pool *>(data);
        const Scoped<bool> caught(asserts_throw, true);
        try {
            for (int32_t index; (index = pool.next_++) < pool.count_;) {
                (*pool.work_)(index);
            }
        } catch (...) {
            const std::lock_guard lock(pool.failing_);
            pool.failure_ = std::current_exception();
        }
    }

    std::unique_ptr<ggml_backend, decltype(&ggml_backend_free)> backend_{nullptr, ggml_backend_free};
    std::unique_ptr<ggml_context, decltype(&ggml_free)> tensors_{nullptr, ggml_free};
    ggml_cgraph * graph_ = nullptr;
    const std::function<void(int32_t)> * work_ = nullptr;
    int32_t count_ = 0;
    std::atomic<int32_t> next_{0};
    std::mutex failing_;
    std::exception_ptr failure_;
};

namespace {

bool try_lease(const std::shared_ptr<Pool> & pool, int32_t n_threads, bool spins) {
    return pool && pool->n_threads == n_threads && pool->spins == spins && !pool->is_leased.exchange(true);
}

std::vector<std::shared_ptr<Pool>> living_pools() {
    std::vector<std::shared_ptr<Pool>> found;
    const std::lock_guard lock(registry.mutex);
    for (const std::weak_ptr<Pool> & each : registry.pools) {
        if (auto pool = each.lock()) {
            found.push_back(std::move(pool));
        }
    }
    registry.pools.assign(found.begin(), found.end());
    return found;
}

}  // namespace

Lease::Lease(int32_t n_threads, bool spins, const std::shared_ptr<Pool> & preferred) {
    // Under OpenMP a pool has no threads of its own: each calling thread has a team, which follows its last size.
    thread_local int32_t n_enrolled = 0;
    if (try_lease(preferred, n_threads, spins)) {
        pool = preferred;
    } else {
        const auto living = living_pools();
        const auto free = std::find_if(living.begin(), living.end(), [&](auto & each) { return try_lease(each, n_threads, spins); });
        pool = free == living.end() ? nullptr : *free;
    }
    if (!pool) {
        pool = std::make_shared<Pool>(n_threads, spins);
        n_enrolled = 0;
        const std::lock_guard lock(registry.mutex);
        registry.pools.push_back(pool);
    }
    if (std::exchange(n_enrolled, n_threads) != n_threads) {
        pool->run(0, nullptr);
    }
}

Lease::~Lease() {
    pool->is_leased = false;
}

void Lease::run(int32_t count, const std::function<void(int32_t)> & work) {
    pool->run(count, work);
}

void Attachment::attach(llama_context * context, const Lease & lease) {
    if (lease.pool != current_) {
        if (current_) {
            earlier_.push_back(current_);
        }
        current_ = lease.pool;
        llama_attach_threadpool(context, current_->threads.get(), nullptr);
    }
    owes_resume_ = !earlier_.empty();
}

void Attachment::resume_earlier() {
    if (owes_resume_.load(std::memory_order_relaxed) && owes_resume_.exchange(false)) {
        for (const std::shared_ptr<Pool> & pool : earlier_) {
            cpu().resume_pool(pool->threads.get());
        }
    }
}

void Attachment::settle(bool has_computed) {
    resume_earlier();
    if (has_computed) {
        earlier_.clear();
    }
}

}  // namespace llamapy

double llamapy_compute_seconds() {
    using llamapy::registry;
    const std::lock_guard lock(registry.mutex);
    double seconds = registry.ended_seconds;
    for (const auto & clock : registry.clocks) {
        seconds += clock();
    }
    return seconds;
}
