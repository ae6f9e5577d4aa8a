// The loops that read every logit. Each is compiled for several instruction sets, and chosen at run time.
#pragma once

#include <cstdint>

namespace llamapy {

constexpr int32_t chunk_size = 256;  // logits. Every kernel reads whole chunks.

struct Kernels {
    // Writes each chunk's largest logit, and returns false if any logit is NaN or +infinity.
    bool (*maxima)(const float * logits, int32_t n_chunks, float * out);
    // The sum of exp((logit - top) * scale), over the logits that are at least `floor`.
    float (*mass)(const float * chunk, float top, float scale, float floor);
    // Writes the indices of the logits that are at least `floor`, and returns their number.
    int32_t (*at_least)(const float * chunk, float floor, int32_t * out);
    // Adds to `sums` the number of finite logits, and the sums of (logit - top) and of its square.
    void (*moments)(const float * chunk, float top, double * sums);
    // Sets the logits whose bits are clear to -infinity.
    void (*forbid)(float * chunk, const uint32_t * allowed);
};

const Kernels & kernels();

}  // namespace llamapy
