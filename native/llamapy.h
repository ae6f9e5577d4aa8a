// What the shim adds to llama.cpp's C API. The mirror's generator reads this file, so each function
// reaches Python typed and behind an exception guard. None of it is public.
#pragma once

#include "llama.h"
#ifdef LLAMAPY_MTMD
#include "mtmd.h"
#endif

#ifdef __cplusplus
extern "C" {
#endif

// ---- Models

const char * llamapy_engine_version(void);

// Whether a sequence's saved state includes the cells that have left its sliding window.
bool llamapy_saves_stale_cells(void);

// Unless mapping `is_required`, the engine may read the file instead, where its devices do better that way.
void llamapy_set_load_mode(struct llama_model_params * params, bool mmap, bool is_required, bool mlock);

// Asks for the layers of multi-token prediction. Returns false if this engine cannot draft with them.
bool llamapy_load_mtp(struct llama_model_params * params);

// Returns false if this engine has no cache for experts.
bool llamapy_set_moe_cache(struct llama_context_params * params, size_t bytes);

// Lets engines that can do so reserve logits for only this many rows of a batch.
void llamapy_limit_outputs(struct llama_context_params * params, uint32_t n_outputs);

// The limit that was set, or 0 if any number of rows may have logits.
uint32_t llamapy_output_limit(const struct llama_context_params * params);

// Writes the ids of the tokens that have any of these attributes, or that end a generation if
// `attributes` is 0. `out` has room for the whole vocabulary. Returns their number.
int32_t llamapy_find_tokens(const struct llama_vocab * vocab, int32_t attributes, llama_token * out);

// llama_tokenize, on a stack of `stack_size` bytes unless that is 0.
int32_t llamapy_tokenize(const struct llama_vocab * vocab, const char * text, int32_t length, llama_token * out,
                         int32_t capacity, bool add_special, bool parse_special, size_t stack_size);

// llama_model_quantize, with a progress callback that can cancel it. On failure, `cause` is errno.
uint32_t llamapy_quantize(const char * source, const char * target, const llama_model_quantize_params * params,
                          llama_progress_callback progress, int32_t * cause);

struct llamapy_memory {
    ggml_backend_buffer_type_t buffer_type;
    size_t weights;
    size_t cache;
    size_t compute;
};

// What a context and its model allocate, or would without no_alloc. Returns the rows written.
int32_t llamapy_measure(const struct llama_context * context, struct llamapy_memory * out, int32_t capacity);

// The seconds that a device takes to multiply a large matrix by a vector, as a mean over about `seconds`.
double llamapy_time_product(ggml_backend_dev_t device, double seconds);

// ---- Sampling

struct llamapy_sampling {
    uint32_t seed;
    float temperature;
    int32_t top_k;
    float top_p;
    float min_p;
    float typical_p;
    float top_n_sigma;
    float xtc_probability;
    float xtc_threshold;
    float dynatemp_range;
    float dynatemp_exponent;
    int32_t repeat_last_n;
    float repeat_penalty;
    float frequency_penalty;
    float presence_penalty;
    float dry_multiplier;
    float dry_base;
    int32_t dry_allowed_length;
    int32_t dry_penalty_last_n;
    int32_t mirostat;
    float mirostat_tau;
    float mirostat_eta;
    float adaptive_target;
    float adaptive_decay;
    bool infill;
    const llama_logit_bias * biases;
    size_t n_biases;
    const char ** breakers;
    size_t n_breakers;
    const char ** stops;
    size_t n_stops;
    int32_t n_logprobs;  // of the likeliest tokens, or -1 for no log-probabilities at all
};

struct llamapy_sampler;

struct llamapy_sampler * llamapy_sampler_new(const struct llama_vocab * vocab, const struct llamapy_sampling * options);
void llamapy_sampler_free(struct llamapy_sampler * sampler);

// Shows the penalties tokens that were not sampled: a prompt, or what a constraint forced.
void llamapy_sampler_accept(struct llamapy_sampler * sampler, const llama_token * tokens, int32_t n_tokens);

// From now on, follow the reply's matches with earlier text, which begins with `prompt`.
void llamapy_sampler_start_lookup(struct llamapy_sampler * sampler, const llama_token * prompt, int32_t n_tokens);

// Writes how that text went on, and for each token the chance that the reply does so up to there. Returns their number.
int32_t llamapy_sampler_guess(const struct llamapy_sampler * sampler, int32_t most, llama_token * tokens, float * chances);

// Whether the tokens accepted since the last call have completed a stop string.
bool llamapy_sampler_take_stop(struct llamapy_sampler * sampler);

// For each token sampled since the last call, writes that token and then the n_logprobs likeliest, best first.
// Where too few tokens are possible, the rest are LLAMA_TOKEN_NULL. Returns the number written.
int32_t llamapy_sampler_take_logprobs(struct llamapy_sampler * sampler, llama_token * tokens, float * logprobs,
                                      int32_t capacity);

// Chooses and accepts a token, and changes `logits` on the way. `mask` is NULL, or has a bit set for each token
// allowed. Log-probabilities come from `raw`, if that is set.
// Returns LLAMA_TOKEN_NULL if a logit is NaN or no allowed one is finite.
llama_token llamapy_sample(struct llamapy_sampler * sampler, float * logits, const uint32_t * mask, const float * raw);

// What to subtract from logits to get log-probabilities, or NaN if they are not numbers.
float llamapy_log_total(const float * logits, int32_t n_logits);

// ---- Batches

// Consecutive tokens of one sequence.
struct llamapy_segment {
    llama_seq_id seq;
    llama_pos pos;
    int32_t n_tokens;
    int32_t n_outputs;                 // how many of the last tokens get logits
    struct llamapy_sampler * sampler;  // if set, a token is sampled from the first of those logits
    const char * mask;                 // as for llamapy_sample. Of this type, ctypes takes bytes with no cast.
};

// Steps in a row, each of which evaluates the tokens that the one before has sampled.
struct llamapy_burst {
    int32_t n_steps;  // the most, and afterwards the number done. Over 1, all segments need samplers and no masks.
    double seconds;   // it ends when another step would make it last longer
    bool goes_on;     // afterwards: no reply has ended, and nobody has asked for the burst to end
    bool has_nan;     // afterwards: its last step met a NaN, so nothing was sampled from that step
    // It also ends when a draft is worth checking: when, for some n, the chances of the samplers' n likeliest guesses
    // add up to more than `break_even[n - 1]`. Each sampler makes up to `longest_draft` guesses.
    const float * break_even;
    int32_t n_break_even;
    int32_t longest_draft;
};

// Lets a context's batch see its graphs. Any callback in `params` stays in effect, and must take no user data. Its
// devices then finish a batch before the launch returns, and a worker is sent the whole graph at each step.
void llamapy_intercept_graphs(struct llama_context_params * params);

struct llamapy_batch;

// Makes the batch, and points the context's abort callback at its cancel flag. `spins` is for a context that does much
// of its work on the CPU, whose threads then stay awake between steps. The other two need llamapy_intercept_graphs:
// `attends` computes the CPU's flash attention in the shim, and `watches_for_nan` reads hidden states, for a backend
// that hides a NaN from the logits.
struct llamapy_batch * llamapy_batch_new(struct llama_context * context, bool spins, bool attends, bool watches_for_nan);
void llamapy_batch_free(struct llamapy_batch * batch);

// Sets or clears the cancel flag. Any thread may call this during llamapy_batch_launch.
void llamapy_batch_cancel(struct llamapy_batch * batch, bool cancel);

// Ends the burst under way, or else the next, after its current step. Any thread may call this.
void llamapy_batch_end_burst(struct llamapy_batch * batch);

// Starts to evaluate `tokens`, or rows of `embeddings` if that is set. A GPU goes on after this returns, and a CPU
// has finished by then. A context of MTP layers needs a row of `hidden` for each token. With `abortable`, the cancel
// flag ends it early. Returns llama_decode's status.
int32_t llamapy_batch_launch(struct llamapy_batch * batch, const struct llamapy_segment * segments, int32_t n_segments,
                             const llama_token * tokens, const float * embeddings, const float * hidden, bool abortable);

// Waits for the segments that were launched, samples from them, and then goes on in a burst. For each step, it writes
// a token for each segment to `sampled`. Returns llama_decode's status.
int32_t llamapy_batch_sample(struct llamapy_batch * batch, const struct llamapy_segment * segments, int32_t n_segments,
                             llama_token * sampled, struct llamapy_burst * burst);

// Evaluates the embeddings of an image or a sound. `positions` has four for each row: time, y, x and z.
// The last row gets logits, as index 0, and `has_nan` is as for a burst. Returns llama_decode's status.
int32_t llamapy_batch_run_span(struct llamapy_batch * batch, llama_seq_id seq, const float * embeddings,
                               const llama_pos * positions, int32_t n_rows, bool causal, bool * has_nan);

// The logits of the last step's token `index`, or NULL if it has none. They last until the next step.
float * llamapy_batch_logits(const struct llamapy_batch * batch, int32_t index);

// Keeps the hidden state that MTP layers read, of each token or only of those with logits.
void llamapy_batch_keep_hidden(struct llamapy_batch * batch, bool of_outputs_only);

// Those rows, for the last launch and then for each step of its burst. They last until the next launch.
const float * llamapy_batch_hidden(const struct llamapy_batch * batch, size_t * n_floats);

// The CPU time of all the threads that have computed for any batch.
double llamapy_compute_seconds(void);

// ---- Projectors

#ifdef LLAMAPY_MTMD

// Returns false if this engine cannot choose a projector's device.
bool llamapy_set_projector_device(struct mtmd_context_params * params, ggml_backend_dev_t device);

// mtmd_tokenize, of one medium alone. The engine never sees users' text, and so cannot find a marker in it.
int32_t llamapy_tokenize_medium(mtmd_context * projector, mtmd_input_chunks * out, const mtmd_bitmap * medium);

// Lets llamapy_encode be cancelled.
void llamapy_watch_encodes(struct mtmd_context_params * params);

// The bytes of a projector's weights and working buffers, or 0 if this engine cannot tell without loading it.
// If its model must see a whole image at once, `image_batch` gets the most tokens of one.
size_t llamapy_measure_projector(const char * path, struct mtmd_context_params params, int32_t * image_batch);

// Writes four positions for each token of a chunk that starts at `start`.
void llamapy_chunk_positions(const mtmd_context * projector, const mtmd_input_chunk * chunk, llama_pos start,
                             llama_pos * out);

// mtmd_encode_chunk, with a copy of its output. If another thread sets `cancel`, it soon ends, with nonsense.
int32_t llamapy_encode(mtmd_context * projector, const mtmd_input_chunk * chunk, float * out, size_t n_floats,
                       const bool * cancel);

#endif

// ---- Workers

// These two need an engine with the RPC backend, and throw without one.
ggml_backend_reg_t llamapy_worker_connect(const char * endpoint);

// Returns only if it cannot listen.
void llamapy_worker_serve(const char * endpoint, size_t n_threads, ggml_backend_dev_t * devices, size_t n_devices);

#ifdef __cplusplus
}
#endif
