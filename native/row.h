// One row of logits. It knows each chunk's largest, so most questions skip most of the vocabulary.
#pragma once

#include "kernels.h"
#include "llama.h"

#include <cmath>
#include <vector>

namespace llamapy {

using Candidates = std::vector<llama_token_data>;

class Row {
public:
    // Returns false if a logit is NaN or +infinity, or if none is finite.
    bool scan(const float * logits, int32_t size);

    float top() const { return top_; }

    // The `count` best tokens that are at least `floor`, in no order. Among equals, a lower id is better.
    void best(size_t count, float floor, Candidates & out);

    // The sum of exp((logit - top) * scale) over the logits that are at least `floor`.
    double weigh(float scale, float floor);

    // The token at `share` of the way through the weights of the last `weigh`.
    llama_token draw(double share) const;

    // Like `weigh` with a scale of 1, over the logits above this one. It leaves `draw` as it was.
    double mass_above(float logit) const;

    // The standard deviation of the finite logits.
    float deviation() const;

private:
    const float * chunk(size_t index) const { return index < n_whole_ ? logits_ + index * chunk_size : last_; }

    const float * logits_ = nullptr;
    size_t n_whole_ = 0;
    float last_[chunk_size];  // the logits after the whole chunks, and then -infinity
    float top_ = -INFINITY;
    std::vector<float> maxima_, groups_, weights_;
    float scale_ = 1, floor_ = 0;  // of `weights_`
    double total_ = 0;
};

inline bool better(const llama_token_data & a, const llama_token_data & b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

// Sets the logits whose bits are clear to -infinity.
void forbid(float * logits, int32_t size, const uint32_t * allowed);

}  // namespace llamapy
