// A whole sampler chain and its draw, a block for each row: biases, penalties, top-k, and stages on the candidates.
//
//     logits   float [any, width]
//     inputs   with n blocks: int rows [n], float uniforms [n], int offsets [2n + 1], and what the offsets point to, in
//              bytes from the start: each block's `Chain` followed by its biases, and then each block's window
//     sampled  int [any], the tokens of the steps in flight. In a window, -1 - i stands for sampled[i]
//     tokens   int [any], the result for each row of `logits`: a token, or -1 if no logit is finite
//
// The stages follow kernels/cpu/sampling/candidates.c, with the same doubles summed in the same order. So a request
// draws the same token here as on the host, unless the last bit of an exp or a log decides it.
#include "runtime/common.cuh"
#include "sampling/edit.cuh"
#include "sampling/ranking.cuh"
#include "sampling/top_k.cuh"

constexpr int MAX_STAGES = 8;     // as in kernels/device_sampling.py
constexpr int MAX_WINDOW = 2048;  // likewise

enum Stage { PENALTIES, TOP_P, MIN_P, TEMPERATURE, GREEDY };

struct Chain {
    double top_p;
    double min_p_depth;  // how far below the best logit min-p cuts
    double temperature;
    float repeat_penalty, older_repeat_penalty, frequency_penalty, presence_penalty;
    int top_k, min_keep, penalises_first, bias_count, stage_count;
    int stages[MAX_STAGES];
};

struct TokenBias {
    int token;
    float bias;
};

// How a token occurs in the penalties' window.
struct Uses {
    int count, last_index;
};

// One row's candidates, best first, in shared memory. Thread i looks after candidate i. Between stages all threads
// have the same `count`, and have passed a barrier since the last write.
struct Candidates {
    u64 *keys;  // [TOP_K_KEYS] scratch
    int *tokens;
    float *logits;
    double *weights;  // what `compute_weights` last wrote
    int count;
};

INLINE Uses find_uses(const int *window, int length, int token) {
    Uses uses = {0, -1};
    for (int i = 0; i < length; i++)
        if (window[i] == token) uses = {uses.count + 1, i};
    return uses;
}

INLINE float penalised_logit(float logit, const Chain &chain, Uses uses, int length) {
    const bool is_recent = uses.last_index >= length - length / 2;
    const float divisor = is_recent ? chain.repeat_penalty : chain.older_repeat_penalty;
    return edited_logit(logit, divisor, -(uses.count * chain.frequency_penalty + chain.presence_penalty));
}

// Penalises the full vocabulary. Each token is left to the thread that has its last use.
INLINE void penalise_row(float *row, const Chain &chain, const int *window, int length) {
    for (int i = threadIdx.x; i < length; i += THREADS) {
        const Uses uses = find_uses(window, length, window[i]);
        if (uses.last_index == i) row[window[i]] = penalised_logit(row[window[i]], chain, uses, length);
    }
    __syncthreads();
}

// Makes the first `count` sorted keys the candidates, less those whose logit is -inf or NaN.
INLINE void unpack_keys(Candidates &row, int count) {
    const int i = threadIdx.x;
    const bool is_candidate = i < count && row.keys[i] != 0;
    if (is_candidate) {
        row.tokens[i] = index_of_key(row.keys[i]);
        row.logits[i] = score_of_key(row.keys[i]);
    }
    row.count = block_reduce_sum((int)is_candidate);
}

INLINE void penalise_candidates(Candidates &row, const Chain &chain, const int *window, int length) {
    const int i = threadIdx.x;
    const int padded = next_power_of_two(row.count);
    if (i < row.count) {
        const Uses uses = find_uses(window, length, row.tokens[i]);
        const float logit = uses.count ? penalised_logit(row.logits[i], chain, uses, length) : row.logits[i];
        row.keys[i] = ranking_key(logit, row.tokens[i]);
    } else if (i < padded) {
        row.keys[i] = 0;
    }
    sort_keys(row.keys, padded);
    unpack_keys(row, row.count);
}

INLINE double relative_logit(const Candidates &row, int i) { return (double)row.logits[i] - row.logits[0]; }

// Writes each candidate's weight, e^(logit - best). Only thread 0 gets their sum.
INLINE double compute_weights(const Candidates &row) {
    if ((int)threadIdx.x < row.count) row.weights[threadIdx.x] = exp(relative_logit(row, threadIdx.x));
    __syncthreads();
    double total = 0;
    if (threadIdx.x == 0)
        for (int i = 0; i < row.count; i++) total += row.weights[i];
    return total;
}

// Keeps as many candidates as the threads' `votes` add up to, but at least `min_keep` and at least one.
INLINE void keep_first(Candidates &row, int votes, int min_keep) {
    row.count = min(max(max(block_reduce_sum(votes), min_keep), 1), row.count);
}

INLINE void top_p(Candidates &row, const Chain &chain) {
    const double wanted = chain.top_p * compute_weights(row);
    int count = 0;
    if (threadIdx.x == 0)
        for (double mass = 0; count < row.count && mass < wanted; count++) mass += row.weights[count];
    keep_first(row, count, chain.min_keep);
}

INLINE void min_p(Candidates &row, const Chain &chain) {
    const bool is_kept = (int)threadIdx.x < row.count && relative_logit(row, threadIdx.x) >= -chain.min_p_depth;
    keep_first(row, is_kept, chain.min_keep);
}

INLINE void apply_temperature(Candidates &row, const Chain &chain) {
    if ((int)threadIdx.x < row.count) {
        const double logit = row.logits[threadIdx.x] / chain.temperature;
        row.logits[threadIdx.x] = logit > MAX_LOGIT ? MAX_LOGIT : logit < -MAX_LOGIT ? -MAX_LOGIT : (float)logit;
    }
    __syncthreads();
}

// As in kernels/cpu/sampling/candidates.c.
INLINE double exponential_noise(double uniform, int token) {
    u64 bits = ((u64)(uniform * 0x1p32) << 32 | (u32)token) * 0x9e3779b97f4a7c15ull + 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return -log(((double)((bits ^ bits >> 31) >> 12) + 0.5) * 0x1p-52);
}

// Gumbel-max sampling: writes the token with the largest weight / noise.
INLINE void draw_candidate(const Candidates &row, float uniform, int *token) {
    const int own = threadIdx.x;
    if (own < row.count) row.weights[own] = exp(relative_logit(row, own)) / exponential_noise(uniform, row.tokens[own]);
    __syncthreads();
    if (own != 0) return;
    int best = 0;
    for (int i = 1; i < row.count; i++)
        if (row.weights[i] > row.weights[best]) best = i;
    *token = row.tokens[best];
}

extern "C" __global__ void __launch_bounds__(1024, 1)
sample_rows(float *logits, int width, const int *inputs, const int *sampled, int *tokens) {
    __shared__ u64 keys[TOP_K_KEYS];
    __shared__ int window[MAX_WINDOW];
    __shared__ int candidate_tokens[MAX_CANDIDATES];
    __shared__ float candidate_logits[MAX_CANDIDATES];
    __shared__ double weights[MAX_CANDIDATES];

    const int blocks = gridDim.x;
    const int *own_inputs = inputs + blockIdx.x;
    float *row = logits + (u64)own_inputs[0] * width;
    int *token = tokens + own_inputs[0];
    const Chain &chain = *(const Chain *)(inputs + own_inputs[2 * blocks] / 4);
    const int *recent = inputs + own_inputs[3 * blocks] / 4;
    const int length = (own_inputs[3 * blocks + 1] - own_inputs[3 * blocks]) / 4;

    const TokenBias *biases = (const TokenBias *)(&chain + 1);
    for (int i = threadIdx.x; i < chain.bias_count; i += THREADS)
        row[biases[i].token] = edited_logit(row[biases[i].token], 1, biases[i].bias);
    for (int i = threadIdx.x; i < length; i += THREADS) window[i] = resolve_token(recent[i], sampled);
    __syncthreads();
    if (chain.penalises_first) penalise_row(row, chain, window, length);

    Candidates candidates = {keys, candidate_tokens, candidate_logits, weights, 0};
    unpack_keys(candidates, select_top_k(keys, row, width, chain.top_k));
    const bool has_best = candidates.count && is_finite(score_of_key(keys[0]));
    __syncthreads();
    if (!has_best) {
        if (threadIdx.x == 0) *token = -1;
        return;
    }
    for (int i = 0; i < chain.stage_count; i++) {
        if (chain.stages[i] == PENALTIES) penalise_candidates(candidates, chain, window, length);
        if (chain.stages[i] == TOP_P) top_p(candidates, chain);
        if (chain.stages[i] == MIN_P) min_p(candidates, chain);
        if (chain.stages[i] == TEMPERATURE) apply_temperature(candidates, chain);
        if (chain.stages[i] == GREEDY) candidates.count = 1;
    }
    draw_candidate(candidates, __int_as_float(own_inputs[blocks]), token);
}
