// The one place that samples. The distribution is that of llama.cpp's samplers in their usual order, but they
// are shown only the tokens that they can affect: handed a whole vocabulary, they take longer than a GPU's step.
#include "compat.h"
#include "lookup.h"
#include "row.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <random>
#include <unordered_map>

using namespace llamapy;

namespace {

constexpr int32_t mirostat_estimate = 100;  // the paper's number of tokens for estimating the exponent

class Chain {
public:
    Chain() {
        llama_sampler_chain_params params = llama_sampler_chain_default_params();
        params.no_perf = true;
        chain_.reset(llama_sampler_chain_init(params));
    }

    void add(llama_sampler * next) { llama_sampler_chain_add(chain_.get(), next); }
    void accept(llama_token token) { llama_sampler_accept(chain_.get(), token); }

    // Returns the token that was selected, if one was.
    llama_token apply(Candidates & candidates) {
        llama_token_data_array array = {candidates.data(), candidates.size(), -1, false};
        llama_sampler_apply(chain_.get(), &array);
        const bool selected = array.selected >= 0 && size_t(array.selected) < array.size;
        return selected && std::isfinite(array.data[array.selected].logit) ? array.data[array.selected].id : LLAMA_TOKEN_NULL;
    }

private:
    std::unique_ptr<llama_sampler, decltype(&llama_sampler_free)> chain_{nullptr, llama_sampler_free};
};

// The repetition penalties and DRY, which change only tokens that have come lately.
class Penalties {
public:
    Penalties(const llama_vocab * vocab, const llamapy_sampling & o) {
        if (o.repeat_penalty != 1 || o.frequency_penalty != 0 || o.presence_penalty != 0) {
            chain_.add(compat::penalties(llama_vocab_n_tokens(vocab), o.repeat_last_n, o.repeat_penalty,
                                         o.frequency_penalty, o.presence_penalty));
            window_ = o.repeat_last_n;
        }
        if (o.dry_multiplier != 0) {
            chain_.add(compat::dry(vocab, o.dry_multiplier, o.dry_base, o.dry_allowed_length, o.dry_penalty_last_n,
                                   o.breakers, o.n_breakers));
            window_ = std::max<size_t>(window_, o.dry_penalty_last_n);
        }
    }

    void accept(llama_token token) {
        if (window_ == 0) {
            return;
        }
        chain_.accept(token);
        recent_.push_back(token);
        ++counts_[token];
        if (recent_.size() > window_) {
            if (--counts_[recent_.front()] == 0) {
                counts_.erase(recent_.front());
            }
            recent_.pop_front();
        }
    }

    // The recent tokens, with what their logits become.
    void apply(const float * logits, Candidates & out) {
        out.clear();
        for (const auto & counted : counts_) {
            out.push_back({counted.first, logits[counted.first], 0});
        }
        if (!out.empty()) {
            chain_.apply(out);
        }
    }

private:
    Chain chain_;
    size_t window_ = 0;
    std::deque<llama_token> recent_;
    std::unordered_map<llama_token, int32_t> counts_;
};

// Notices a stop string in a reply's bytes, so that a burst does not run past it. Python finds the real end.
class StopWatch {
public:
    StopWatch(const llama_vocab * vocab, const llamapy_sampling & o) : vocab_(vocab), stops_(o.stops, o.stops + o.n_stops) {
        for (const std::string & stop : stops_) {
            longest_ = std::max(longest_, stop.size());
        }
    }

    bool completes_stop(llama_token token) {
        if (longest_ == 0) {
            return false;
        }
        char piece[256];
        const size_t n_old = tail_.size();
        tail_.append(piece, std::max(0, llama_token_to_piece(vocab_, token, piece, sizeof piece, 0, true)));
        const bool found = std::any_of(stops_.begin(), stops_.end(), [&](const std::string & stop) {
            return !stop.empty() && tail_.find(stop, n_old - std::min(n_old, stop.size() - 1)) != std::string::npos;
        });
        tail_.erase(0, tail_.size() - std::min(tail_.size(), longest_));
        // A control token is left out of the text, so what follows may complete a string that it stands in.
        if (llama_vocab_is_control(vocab_, token)) {
            n_doubtful_ = longest_;
        }
        const bool is_doubtful = n_doubtful_ > 0;
        n_doubtful_ -= is_doubtful;
        return found || is_doubtful;
    }

private:
    const llama_vocab * vocab_;
    size_t n_doubtful_ = 0;  // tokens
    std::vector<std::string> stops_;
    size_t longest_ = 0;
    std::string tail_;
};

// Working memory, which all the samplers on one thread share, as they do a Row.
struct Lists {
    Candidates candidates, originals;
};

}  // namespace

struct llamapy_sampler {
    llamapy_sampler(const llama_vocab * vocab, const llamapy_sampling & options);

    llama_token sample(float * logits, const uint32_t * mask, const float * raw);
    void accept(llama_token token);

    bool at_stop = false;
    std::vector<llama_token_data> logprobs;
    std::optional<Lookup> lookup;

private:
    void adjust(float * logits, const uint32_t * mask);
    llama_token choose(const float * logits);
    llama_token draw(const float * logits, float floor, double nucleus);
    llama_token draw_mirostat(const float * logits, float floor);
    float nucleus_floor(float floor, double nucleus) const;
    double uniform() { return double(random_() >> 11) * 0x1p-53; }

    const llamapy_sampling o_;  // its pointers are valid only in the constructor
    const int32_t n_vocab_;
    std::map<llama_token, float> biases_;
    Penalties penalties_;
    StopWatch watch_;
    Chain chain_;  // from top-k on
    int32_t top_k_;
    bool cuts_by_floor_;  // top-p and min-p come first, so each only sets a least logit
    bool draws_;          // and all that follows them is done here too
    std::mt19937_64 random_;
    float mu_;
};

llamapy_sampler::llamapy_sampler(const llama_vocab * vocab, const llamapy_sampling & o)
    : o_(o), n_vocab_(llama_vocab_n_tokens(vocab)), penalties_(vocab, o), watch_(vocab, o), random_(o.seed),
      mu_(2 * o.mirostat_tau) {
    std::for_each(o.biases, o.biases + o.n_biases, [&](llama_logit_bias given) { biases_[given.token] += given.bias; });
    for (const llama_token token : compat::suppressed_tokens(vocab)) {
        if (token >= 0 && token < n_vocab_) {
            biases_[token] = -INFINITY;
        }
    }

    const bool greedy = o.temperature == 0 && o.dynatemp_range == 0;
    const bool plain = o.xtc_probability == 0 && !o.infill;
    top_k_ = greedy && plain ? 1 : o.top_k < n_vocab_ ? o.top_k : 0;
    cuts_by_floor_ = top_k_ == 0 && o.typical_p >= 1;
    draws_ = cuts_by_floor_ && plain && o.dynatemp_range == 0 && o.adaptive_target < 0 &&
             (o.mirostat == 0 || (o.mirostat == 2 && o.top_p >= 1));

    if (top_k_ > 0) chain_.add(llama_sampler_init_top_k(top_k_));
    if (o.typical_p < 1) chain_.add(llama_sampler_init_typical(o.typical_p, 1));
    if (o.top_p < 1 && !cuts_by_floor_) chain_.add(llama_sampler_init_top_p(o.top_p, 1));
    if (o.min_p > 0 && !cuts_by_floor_) chain_.add(llama_sampler_init_min_p(o.min_p, 1));
    if (o.xtc_probability > 0) chain_.add(llama_sampler_init_xtc(o.xtc_probability, o.xtc_threshold, 1, o.seed));
    if (o.infill) chain_.add(llama_sampler_init_infill(vocab));
    if (greedy) {
        chain_.add(llama_sampler_init_greedy());
        return;
    }
    chain_.add(llama_sampler_init_temp_ext(o.temperature, o.dynatemp_range, o.dynatemp_exponent));
    if (o.mirostat == 1) {
        chain_.add(llama_sampler_init_mirostat(n_vocab_, o.seed, o.mirostat_tau, o.mirostat_eta, mirostat_estimate));
    } else if (o.mirostat == 2) {
        chain_.add(llama_sampler_init_mirostat_v2(o.seed, o.mirostat_tau, o.mirostat_eta));
    } else if (o.adaptive_target >= 0) {
        chain_.add(llama_sampler_init_adaptive_p(o.adaptive_target, o.adaptive_decay, o.seed));
    } else {
        chain_.add(llama_sampler_init_dist(o.seed));
    }
}

void llamapy_sampler::accept(llama_token token) {
    penalties_.accept(token);
    chain_.accept(token);
    at_stop |= watch_.completes_stop(token);
    if (lookup) {
        lookup->add(token);
    }
}

llama_token llamapy_sampler::sample(float * logits, const uint32_t * mask, const float * raw) {
    Row & row = per_thread<Row>();
    Candidates &candidates = per_thread<Lists>().candidates, &originals = per_thread<Lists>().originals;
    const size_t first = logprobs.size();
    float log_total = 0;
    if (o_.n_logprobs >= 0) {
        if (!row.scan(raw ? raw : logits, n_vocab_)) {
            return LLAMA_TOKEN_NULL;
        }
        log_total = row.top() + float(std::log(row.weigh(1, -INFINITY)));
        row.best(o_.n_logprobs, -INFINITY, candidates);
        std::sort(candidates.begin(), candidates.end(), better);
        logprobs.resize(first + 1 + o_.n_logprobs, {LLAMA_TOKEN_NULL, -INFINITY, 0});
        std::transform(candidates.begin(), candidates.end(), logprobs.begin() + first + 1,
                       [&](llama_token_data each) { return llama_token_data{each.id, each.logit - log_total, 0}; });
    }

    adjust(logits, mask);
    const llama_token token = row.scan(logits, n_vocab_) ? choose(logits) : LLAMA_TOKEN_NULL;
    if (token < 0 || token >= n_vocab_) {
        logprobs.resize(first);
        return LLAMA_TOKEN_NULL;
    }
    if (o_.n_logprobs >= 0) {
        const auto changed = std::find_if(originals.begin(), originals.end(), [&](auto each) { return each.id == token; });
        const float logit = raw ? raw[token] : changed == originals.end() ? logits[token] : changed->logit;
        logprobs[first] = {token, logit - log_total, 0};
    }
    accept(token);
    return token;
}

void llamapy_sampler::adjust(float * logits, const uint32_t * mask) {
    Candidates &candidates = per_thread<Lists>().candidates, &originals = per_thread<Lists>().originals;
    originals.clear();
    const auto set = [&](llama_token token, float logit) {
        originals.push_back({token, std::exchange(logits[token], logit), 0});
    };
    for (const auto & [token, bias] : biases_) {
        set(token, logits[token] + bias);
    }
    penalties_.apply(logits, candidates);
    for (const llama_token_data & each : candidates) {
        set(each.id, each.logit);
    }
    if (mask) {
        forbid(logits, n_vocab_, mask);
    }
}

llama_token llamapy_sampler::choose(const float * logits) {
    Row & row = per_thread<Row>();
    Candidates & candidates = per_thread<Lists>().candidates;
    float floor = o_.top_n_sigma > 0 ? row.top() - o_.top_n_sigma * row.deviation() : -INFINITY;
    if (cuts_by_floor_) {
        // A token is in the nucleus if those above it weigh less than this.
        const double nucleus = o_.top_p < 1 ? o_.top_p * row.weigh(1, floor) : INFINITY;
        if (o_.min_p > 0) {
            floor = std::max(floor, row.top() + std::log(o_.min_p));
        }
        if (draws_) {
            return o_.mirostat ? draw_mirostat(logits, floor) : draw(logits, floor, nucleus);
        }
        floor = nucleus_floor(floor, nucleus);
    }
    row.best(top_k_ > 0 ? top_k_ : n_vocab_, floor, candidates);
    return chain_.apply(candidates);
}

// Draws from all tokens until one is in the nucleus. One that is not rules out all below it too.
llama_token llamapy_sampler::draw(const float * logits, float floor, double nucleus) {
    Row & row = per_thread<Row>();
    while (true) {
        row.weigh(1 / o_.temperature, floor);
        const llama_token token = row.draw(uniform());
        if (nucleus == INFINITY || logits[token] == row.top() || row.mass_above(logits[token]) < nucleus) {
            return token;
        }
        floor = std::nextafter(logits[token], INFINITY);
    }
}

// Mirostat 2 drops the tokens whose surprise, in bits, is over mu.
llama_token llamapy_sampler::draw_mirostat(const float * logits, float floor) {
    Row & row = per_thread<Row>();
    const float scale = 1 / o_.temperature, bit = std::log(2.0f);
    const float least = row.top() + (float(std::log(row.weigh(scale, floor))) - mu_ * bit) / scale;
    const double total = row.weigh(scale, std::clamp(least, floor, row.top()));
    const llama_token token = row.draw(uniform());
    const float surprise = (float(std::log(total)) - (logits[token] - row.top()) * scale) / bit;
    mu_ -= o_.mirostat_eta * (surprise - o_.mirostat_tau);
    return token;
}

// By bisection, down to the precision of the logits.
float llamapy_sampler::nucleus_floor(float floor, double nucleus) const {
    Row & row = per_thread<Row>();
    float outside = std::max(floor, row.top() - 64), inside = row.top();
    if (nucleus == INFINITY || row.mass_above(outside) < nucleus) {
        return floor;
    }
    for (int32_t step = 0; step < 28; ++step) {
        const float middle = (outside + inside) / 2;
        (row.mass_above(middle) < nucleus ? inside : outside) = middle;
    }
    return std::min(std::nextafter(outside, INFINITY), row.top());
}

llamapy_sampler * llamapy_sampler_new(const llama_vocab * vocab, const llamapy_sampling * options) {
    return new llamapy_sampler(vocab, *options);
}

void llamapy_sampler_free(llamapy_sampler * sampler) {
    delete sampler;
}

void llamapy_sampler_accept(llamapy_sampler * sampler, const llama_token * tokens, int32_t n_tokens) {
    std::for_each(tokens, tokens + n_tokens, [&](llama_token token) { sampler->accept(token); });
}

void llamapy_sampler_start_lookup(llamapy_sampler * sampler, const llama_token * prompt, int32_t n_tokens) {
    sampler->lookup.emplace(prompt, n_tokens);
}

int32_t llamapy_sampler_guess(const llamapy_sampler * sampler, int32_t most, llama_token * tokens, float * chances) {
    return sampler->lookup ? sampler->lookup->guess(most, tokens, chances) : 0;
}

bool llamapy_sampler_take_stop(llamapy_sampler * sampler) {
    return std::exchange(sampler->at_stop, false);
}

int32_t llamapy_sampler_take_logprobs(llamapy_sampler * sampler, llama_token * tokens, float * logprobs, int32_t capacity) {
    const size_t count = std::min<size_t>(capacity, sampler->logprobs.size());
    for (size_t index = 0; index < count; ++index) {
        tokens[index] = sampler->logprobs[index].id;
        logprobs[index] = sampler->logprobs[index].logit;
    }
    sampler->logprobs.clear();
    return int32_t(count);
}

llama_token llamapy_sample(llamapy_sampler * sampler, float * logits, const uint32_t * mask, const float * raw) {
    return sampler->sample(logits, mask, raw);
}

float llamapy_log_total(const float * logits, int32_t n_logits) {
    Row & row = per_thread<Row>();
    return row.scan(logits, n_logits) ? row.top() + float(std::log(row.weigh(1, -INFINITY))) : NAN;
}
