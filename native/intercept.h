// Lets the shim see each node of a graph just before the engine computes it, and some just after.
#pragma once

#include "attention/attention.h"
#include "nan_watch.h"

namespace llamapy {

struct Interceptors {
    attention::Attention * attention = nullptr;
    NanWatch * nan_watch = nullptr;
};

// Those of the evaluation under way on this thread. They see nothing without llamapy_intercept_graphs.
extern thread_local Interceptors interceptors;

}  // namespace llamapy
