// Collects the engine's log for Python to fetch after each call. A Python callback would swallow Ctrl-C.
#include "internal.h"

#include <atomic>
#include <deque>
#include <mutex>

namespace llamapy {

thread_local const LogWatcher * log_watcher = nullptr;

namespace {

constexpr size_t max_lines = 1 << 16;  // a worker's one call never returns to have them fetched

// The engine logs a line in several pieces, and may break one off to report an error.
class Lines {
public:
    void add(ggml_log_level level, const char * text) {
        if (level != GGML_LOG_LEVEL_CONT) {
            level_ = level;
        }
        if (lines_.empty() || lines_.back().second.back() == '\n' || lines_.back().first != level_) {
            if (lines_.size() == max_lines) {
                lines_.pop_front();
            }
            lines_.emplace_back(level_, text);
        } else {
            lines_.back().second += text;
        }
    }

    bool take(int * level, std::string * text) {
        if (lines_.empty()) {
            return false;
        }
        *level = lines_.front().first;
        *text = std::move(lines_.front().second);
        lines_.pop_front();
        return true;
    }

    bool empty() const { return lines_.empty(); }

private:
    std::deque<std::pair<ggml_log_level, std::string>> lines_;
    ggml_log_level level_ = GGML_LOG_LEVEL_INFO;
};

// A call's lines stay with its thread, so that its exception gets its own reason.
struct OwnLog {
    Lines lines;
    std::string last_taken;
};

// Lines from the engine's own threads go to whoever asks next. Never freed: those threads may outlive us.
std::mutex & stray_mutex = *new std::mutex;
Lines & stray = *new Lines;
std::atomic<bool> any_stray{false};

void on_log(ggml_log_level level, const char * text, void *) {
    if (*text == '\0') {
        return;
    }
    if (in_call) {
        per_thread<OwnLog>().lines.add(level, text);
        if (log_watcher) {
            (*log_watcher)(text);
        }
    } else {
        const std::lock_guard lock(stray_mutex);
        stray.add(level, text);
        any_stray = true;
    }
}

}  // namespace

void collect_log() {
    llama_log_set(on_log, nullptr);
#ifdef LLAMAPY_MTMD
    mtmd_log_set(on_log, nullptr);
#endif
}

bool log_pending() {
    return !per_thread<OwnLog>().lines.empty() || any_stray;
}

}  // namespace llamapy

// The next line and its ggml_log_level, or NULL. The text is valid until this thread asks again.
LLAMAPY_EXPORT const char * llamapy_take_log(int * level) {
    using namespace llamapy;
    auto & [own, line] = per_thread<OwnLog>();
    if (own.take(level, &line)) {
        return line.c_str();
    }
    if (!any_stray) {
        return nullptr;
    }
    const std::lock_guard lock(stray_mutex);
    const bool found = stray.take(level, &line);
    any_stray = !stray.empty();
    return found ? line.c_str() : nullptr;
}
