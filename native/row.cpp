#include "row.h"

#include <algorithm>
#include <cfloat>
#include <functional>

namespace llamapy {
namespace {

// A million tokens this far below the best, in nats, add less to a sum than a float's rounding does.
constexpr float negligible = 31;

}  // namespace

bool Row::scan(const float * logits, int32_t size) {
    logits_ = logits;
    n_whole_ = size / chunk_size;
    std::fill(std::copy(logits + n_whole_ * chunk_size, logits + size, last_), last_ + chunk_size, -INFINITY);
    maxima_.resize(n_whole_ + 1);
    const bool fit = kernels().maxima(logits, n_whole_, maxima_.data()) && kernels().maxima(last_, 1, &maxima_.back());
    top_ = *std::max_element(maxima_.begin(), maxima_.end());
    return fit && top_ > -INFINITY;
}

void Row::best(size_t count, float floor, Candidates & out) {
    out.clear();
    if (count == 0) {
        return;
    }
    floor = std::max(floor, count == 1 ? top_ : -FLT_MAX);
    if (count > 1 && count <= maxima_.size()) {
        // If `count` groups of chunks each have a logit of some size, the best are all at least that.
        const size_t n_groups = std::min(3 * count, maxima_.size());
        groups_.assign(n_groups, -INFINITY);
        for (size_t start = 0; start < maxima_.size(); start += n_groups) {
            for (size_t i = 0; i < std::min(n_groups, maxima_.size() - start); ++i) {
                groups_[i] = std::max(groups_[i], maxima_[start + i]);
            }
        }
        std::nth_element(groups_.begin(), groups_.begin() + (count - 1), groups_.end(), std::greater<>());
        floor = std::max(floor, groups_[count - 1]);
    }
    const auto keep_best = [&] {
        std::nth_element(out.begin(), out.begin() + (count - 1), out.end(), better);
        out.resize(count);
        floor = std::nextafter(out.back().logit, INFINITY);  // later equals have higher ids
    };
    int32_t indices[chunk_size];
    for (size_t index = 0; index < maxima_.size(); ++index) {
        if (maxima_[index] < floor) {
            continue;
        }
        const float * logits = chunk(index);
        for (int32_t i = 0, n = kernels().at_least(logits, floor, indices); i < n; ++i) {
            out.push_back({llama_token(index * chunk_size + indices[i]), logits[indices[i]], 0});
        }
        if (out.size() > 2 * count) {
            keep_best();
        }
    }
    if (out.size() > count) {
        keep_best();
    }
}

double Row::weigh(float scale, float floor) {
    scale_ = scale;
    floor_ = std::max(floor, top_ - negligible / scale);
    total_ = 0;
    weights_.resize(maxima_.size());
    for (size_t index = 0; index < maxima_.size(); ++index) {
        weights_[index] = maxima_[index] < floor_ ? 0 : kernels().mass(chunk(index), top_, scale, floor_);
        total_ += weights_[index];
    }
    return total_;
}

llama_token Row::draw(double share) const {
    // Where rounding leaves something over, the last chunk or token that has any weight takes it.
    double left = share * total_;
    size_t chosen = 0;
    for (size_t index = 0; index < weights_.size() && left >= 0; ++index) {
        if (weights_[index] > 0) {
            chosen = index;
            left -= weights_[index];
        }
    }
    left += weights_[chosen];
    const float * logits = chunk(chosen);
    int32_t offset = 0;
    for (int32_t i = 0; i < chunk_size && left >= 0; ++i) {
        if (logits[i] >= floor_) {
            offset = i;
            left -= std::exp((logits[i] - top_) * scale_);
        }
    }
    return llama_token(chosen * chunk_size + offset);
}

double Row::mass_above(float logit) const {
    const float floor = std::nextafter(logit, INFINITY);
    double sum = 0;
    for (size_t index = 0; index < maxima_.size(); ++index) {
        sum += maxima_[index] < floor ? 0 : kernels().mass(chunk(index), top_, 1, floor);
    }
    return sum;
}

float Row::deviation() const {
    double sums[3] = {};
    for (size_t index = 0; index < maxima_.size(); ++index) {
        kernels().moments(chunk(index), top_, sums);
    }
    const double mean = sums[1] / sums[0];
    return float(std::sqrt(std::max(0.0, sums[2] / sums[0] - mean * mean)));
}

void forbid(float * logits, int32_t size, const uint32_t * allowed) {
    int32_t token = 0;
    for (; token + chunk_size <= size; token += chunk_size) {
        kernels().forbid(logits + token, allowed + token / 32);
    }
    for (; token < size; ++token) {
        logits[token] = allowed[token / 32] >> token % 32 & 1 ? logits[token] : -INFINITY;
    }
}

}  // namespace llamapy
