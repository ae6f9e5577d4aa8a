// The one place that samples: llama.cpp's samplers, in its usual order, over the allowed tokens.
#include "compat.h"

#include <algorithm>
#include <cmath>
#include <map>

using namespace llamapy;

struct llamapy_sampler {
    std::unique_ptr<llama_sampler, decltype(&llama_sampler_free)> chain{nullptr, llama_sampler_free};
    std::map<llama_token, float> biases;
    std::vector<uint32_t> unbiased;  // a mask of the other tokens
    int32_t n_vocab = 0;
    size_t keep = 0;  // only this many of the best tokens can affect the choice
};

namespace {

constexpr int32_t mirostat_estimate = 100;  // the paper's number of tokens for estimating the exponent
constexpr int32_t block = 32;               // tokens per word of a mask

bool better(const llama_token_data & a, const llama_token_data & b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

// Of a fixed length, so that it compiles to a few vector instructions. A NaN is never at most `floor`.
bool all_at_most(const float * logits, float floor) {
    int32_t count = 0;
    for (int32_t i = 0; i < block; ++i) {
        count += logits[i] <= floor;
    }
    return count == block;
}

// Gathers at least the `keep` best allowed tokens, and returns false on a NaN. Handing the engine the
// whole vocabulary costs over 1% of a small model's step; this skips nearly all of it, a block at a time.
bool gather(const llamapy_sampler & sampler, const float * logits, const uint32_t * mask,
            std::vector<llama_token_data> & best) {
    const size_t keep = sampler.keep;
    float floor = -INFINITY;
    best.clear();
    for (int32_t start = 0; start < sampler.n_vocab; start += block) {
        const uint32_t allowed = sampler.unbiased[start / block] & (mask ? mask[start / block] : UINT32_MAX);
        const int32_t size = std::min(block, sampler.n_vocab - start);
        if (!allowed || (size == block && all_at_most(logits + start, floor))) {
            continue;
        }
        for (int32_t i = 0; i < size; ++i) {
            const float logit = logits[start + i];
            if (logit <= floor) {
                continue;
            }
            if (!std::isfinite(logit)) {
                return false;
            }
            if (allowed >> i & 1) {
                best.push_back({start + i, logit, 0});
            }
        }
        if (best.size() > 2 * keep) {
            std::nth_element(best.begin(), best.begin() + (keep - 1), best.end(), better);
            best.resize(keep);
            floor = best.back().logit;
        }
    }
    for (const auto & [token, bias] : sampler.biases) {
        const float logit = logits[token] + bias;
        if (logit <= floor) {
            continue;
        }
        if (!std::isfinite(logit)) {
            return false;
        }
        if (!mask || mask[token / block] >> token % block & 1) {
            best.push_back({token, logit, 0});
        }
    }
    return true;
}

}  // namespace

llamapy_sampler * llamapy_sampler_new(const llama_vocab * vocab, const llamapy_sampling * options) {
    const llamapy_sampling & o = *options;
    auto sampler = std::make_unique<llamapy_sampler>();
    const int32_t n_vocab = sampler->n_vocab = llama_vocab_n_tokens(vocab);
    sampler->unbiased.assign((n_vocab + block - 1) / block, UINT32_MAX);
    const auto bias = [&](llama_token token, float amount) {
        if (token >= 0 && token < n_vocab) {
            sampler->biases[token] += amount;
            sampler->unbiased[token / block] &= ~(1u << token % block);
        }
    };
    std::for_each(o.biases, o.biases + o.n_biases, [&](llama_logit_bias given) { bias(given.token, given.bias); });
    for (const llama_token token : compat::suppressed_tokens(vocab)) {
        bias(token, -INFINITY);
    }

    llama_sampler_chain_params params = llama_sampler_chain_default_params();
    params.no_perf = true;
    sampler->chain.reset(llama_sampler_chain_init(params));
    const auto add = [&](llama_sampler * next) { llama_sampler_chain_add(sampler->chain.get(), next); };

    if (o.repeat_penalty != 1 || o.frequency_penalty != 0 || o.presence_penalty != 0) {
        add(compat::penalties(n_vocab, o.repeat_last_n, o.repeat_penalty, o.frequency_penalty, o.presence_penalty));
    }
    if (o.dry_multiplier != 0) {
        add(compat::dry(vocab, o.dry_multiplier, o.dry_base, o.dry_allowed_length, o.dry_penalty_last_n, o.breakers,
                        o.n_breakers));
    }
    if (o.top_n_sigma > 0) add(llama_sampler_init_top_n_sigma(o.top_n_sigma));

    // The samplers above look at every token. Without them, top-k comes first.
    const bool greedy = o.temperature == 0 && o.dynatemp_range == 0;
    const int32_t top_k = greedy && o.xtc_probability == 0 && !o.infill ? 1 : o.top_k;
    const bool top_k_first = top_k > 0 && llama_sampler_chain_n(sampler->chain.get()) == 0;
    sampler->keep = top_k_first ? std::min(top_k, n_vocab) : n_vocab;

    if (top_k > 0) add(llama_sampler_init_top_k(top_k));
    if (o.typical_p < 1) add(llama_sampler_init_typical(o.typical_p, 1));
    if (o.top_p < 1) add(llama_sampler_init_top_p(o.top_p, 1));
    if (o.min_p > 0) add(llama_sampler_init_min_p(o.min_p, 1));
    if (o.xtc_probability > 0) add(llama_sampler_init_xtc(o.xtc_probability, o.xtc_threshold, 1, o.seed));
    if (o.infill) add(llama_sampler_init_infill(vocab));
    if (greedy) {
        add(llama_sampler_init_greedy());
        return sampler.release();
    }
    add(llama_sampler_init_temp_ext(o.temperature, o.dynatemp_range, o.dynatemp_exponent));
    if (o.mirostat == 1) {
        add(llama_sampler_init_mirostat(n_vocab, o.seed, o.mirostat_tau, o.mirostat_eta, mirostat_estimate));
    } else if (o.mirostat == 2) {
        add(llama_sampler_init_mirostat_v2(o.seed, o.mirostat_tau, o.mirostat_eta));
    } else if (o.adaptive_target >= 0) {
        add(llama_sampler_init_adaptive_p(o.adaptive_target, o.adaptive_decay, o.seed));
    } else {
        add(llama_sampler_init_dist(o.seed));
    }
    return sampler.release();
}

void llamapy_sampler_free(llamapy_sampler * sampler) {
    delete sampler;
}

void llamapy_sampler_accept(llamapy_sampler * sampler, const llama_token * tokens, int32_t n_tokens) {
    std::for_each(tokens, tokens + n_tokens, [&](llama_token token) { llama_sampler_accept(sampler->chain.get(), token); });
}

llama_token llamapy_sample(llamapy_sampler * sampler, const float * logits, const uint32_t * mask) {
    thread_local std::vector<llama_token_data> best;
    if (!gather(*sampler, logits, mask, best) || best.empty()) {
        return LLAMA_TOKEN_NULL;
    }

    llama_token_data_array candidates = {best.data(), best.size(), -1, false};
    llama_sampler_apply(sampler->chain.get(), &candidates);
    if (candidates.selected < 0 || size_t(candidates.selected) >= candidates.size) {
        return LLAMA_TOKEN_NULL;
    }
    const llama_token_data chosen = candidates.data[candidates.selected];
    if (!std::isfinite(chosen.logit) || chosen.id < 0 || chosen.id >= sampler->n_vocab) {
        return LLAMA_TOKEN_NULL;
    }
    llama_sampler_accept(sampler->chain.get(), chosen.id);
    return chosen.id;
}
