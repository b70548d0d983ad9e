// Sampling from rows of logits, a block for each row, so that only candidates or a token leave the device.
//
//     logits  float [any, width]
//     rows    int [blocks], the row that each block takes. Every other array has an entry for each block
//
// A token's weight is e^(logit - best logit). Weights are summed as integers, in units of 2^-40, so the order of the
// additions cannot change a result.
#include "runtime/common.cuh"
#include "sampling/ranking.cuh"
#include "sampling/top_k.cuh"

constexpr int DIGIT_BITS = 11;
constexpr int RADIX = 1 << DIGIT_BITS;
constexpr float FIXED_POINT_ONE = 1099511627776.0f;  // 2^40
static_assert(RADIX == 2 * THREADS, "a thread has two histogram bins");

// A token's softmax weight, relative to the best token's, in fixed point. -inf and NaN weigh nothing.
INLINE u64 fixed_point_weight(float logit, float best) {
    return logit >= -FLOAT_MAX ? __float2ull_rz(expf(logit - best) * FIXED_POINT_ONE) : 0;
}

// A row's largest logit. Every thread must call.
INLINE float row_max(const float *row, int width) {
    float best = minus_infinity();
    for (int i = threadIdx.x; i < width; i += THREADS) best = row[i] > best ? row[i] : best;
    return block_reduce_max(best);
}

// Writes each row's best k tokens in order, and their logits, to `tokens` and `values` [blocks, k].
extern "C" __global__ void __launch_bounds__(1024)
top_k(const float *logits, int width, const int *rows, int k, int *tokens, float *values) {
    __shared__ u64 keys[TOP_K_KEYS];
    const float *row = logits + (u64)rows[blockIdx.x] * width;
    const int count = select_top_k(keys, row, width, k);
    const int i = threadIdx.x;
    if (i >= k) return;
    tokens[(u64)blockIdx.x * k + i] = i < count ? index_of_key(keys[i]) : 0;
    values[(u64)blockIdx.x * k + i] = i < count ? row[index_of_key(keys[i])] : minus_infinity();
}

INLINE float log_sum_exp_of(const float *row, int width) {
    const float best = row_max(row, width);
    u64 sum = 0;
    for (int i = threadIdx.x; i < width; i += THREADS) sum += fixed_point_weight(row[i], best);
    sum = block_reduce_sum(sum);
    return is_finite(best) ? best + logf((float)sum / FIXED_POINT_ONE) : best;
}

extern "C" __global__ void __launch_bounds__(1024)
log_sum_exp(const float *logits, int width, const int *rows, float *out) {
    const float total = log_sum_exp_of(logits + (u64)rows[blockIdx.x] * width, width);
    if (threadIdx.x == 0) out[blockIdx.x] = total;
}

// Classifier-free guidance. With both rows through log-softmax, row = negative + scale · (row - negative).
extern "C" __global__ void __launch_bounds__(1024)
guide(float *logits, int width, const int *rows, const int *negative_rows, const float *scales) {
    float *row = logits + (u64)rows[blockIdx.x] * width;
    const float *negative_row = logits + (u64)negative_rows[blockIdx.x] * width;
    const float total = log_sum_exp_of(row, width);
    const float negative_total = log_sum_exp_of(negative_row, width);
    for (int i = threadIdx.x; i < width; i += THREADS) {
        const float negative = negative_row[i] - negative_total;
        row[i] = negative + scales[blockIdx.x] * (row[i] - total - negative);
    }
}

// The standard deviation of each row's finite logits, for top-n-sigma.
extern "C" __global__ void __launch_bounds__(1024)
deviation(const float *logits, int width, const int *rows, float *out) {
    const float *row = logits + (u64)rows[blockIdx.x] * width;
    int count = 0;
    double sum = 0;
    double squares = 0;
    for (int i = threadIdx.x; i < width; i += THREADS)
        if (is_finite(row[i])) {
            count++;
            sum += row[i];
        }
    count = max(block_reduce_sum(count), 1);
    const double mean = block_reduce_sum(sum) / count;
    for (int i = threadIdx.x; i < width; i += THREADS)
        if (is_finite(row[i])) squares += (row[i] - mean) * (row[i] - mean);
    squares = block_reduce_sum(squares);
    if (threadIdx.x == 0) out[blockIdx.x] = (float)sqrt(squares / count);
}

// A radix select. Of the keys at or above `threshold`, it takes the fewest of the best whose weights add up to
// `wanted`, and returns the last of them. If all together fall short, it returns `threshold`. A weight is 1 unless
// `by_mass`. The key is found a digit at a time, from a histogram of the weight under each value of the digit.
INLINE u64 find_last_key(const float *row, int width, u64 threshold, float best, bool by_mass, u64 wanted) {
    __shared__ u64 histogram[RADIX];  // the weight of the keys that have each value of the next digit
    __shared__ u64 found[2];        // the digit at which `wanted` is reached, and how much of it is wanted from there
    u64 low = threshold;
    u64 high = ranking_key(best, 0);
    while (low < high) {
        const int shift = max(0, 64 - __clzll(high - low) - DIGIT_BITS);
        histogram[2 * threadIdx.x] = histogram[2 * threadIdx.x + 1] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < width; i += THREADS) {
            const u64 key = ranking_key(row[i], i);
            if (key >= low && key <= high)
                atomicAdd(&histogram[(key - low) >> shift], by_mass ? fixed_point_weight(row[i], best) : 1ull);
        }
        if (threadIdx.x == 0) found[0] = RADIX;
        __syncthreads();
        const int upper = RADIX - 1 - 2 * threadIdx.x;
        u64 above = block_exclusive_sum(histogram[upper] + histogram[upper - 1]);
        for (int digit = upper; digit >= upper - 1; above += histogram[digit--])
            if (above < wanted && wanted <= above + histogram[digit]) {
                found[0] = digit;
                found[1] = wanted - above;
            }
        __syncthreads();
        if (found[0] == RADIX) break;
        low += found[0] << shift;
        wanted = found[1];
        high = min(high, low + ((1ull << shift) - 1));
    }
    __syncthreads();
    return low;
}

// Sets to -inf what top-k drops, and then what top-p drops or what lies more than a depth below the best logit (min-p).
// Top-p and the depth both spare the best `min_keep`.
extern "C" __global__ void __launch_bounds__(1024)
cut(float *logits, int width, const int *rows, const int *top_ks,
    const float *top_ps, const float *depths, const int *min_keeps) {
    float *row = logits + (u64)rows[blockIdx.x] * width;
    const float best = row_max(row, width);
    const float top_p = top_ps[blockIdx.x];
    if (!is_finite(best)) return;
    const int k = top_ks[blockIdx.x];
    const u64 after_top_k = k > 0 && k < width ? find_last_key(row, width, 1, best, false, k) : 1;
    u64 threshold = max(after_top_k, ranking_key(best - depths[blockIdx.x], -1));
    if (top_p < 1) {
        u64 total_weight = 0;
        u64 kept_weight = 0;
        for (int i = threadIdx.x; i < width; i += THREADS) {
            const u64 key = ranking_key(row[i], i);
            const u64 weight = fixed_point_weight(row[i], best);
            total_weight += key >= after_top_k ? weight : 0;
            kept_weight += key >= threshold ? weight : 0;
        }
        const u64 wanted = max((u64)ceil((double)top_p * block_reduce_sum(total_weight)), 1ull);
        if (block_reduce_sum(kept_weight) >= wanted)
            threshold = find_last_key(row, width, threshold, best, true, wanted);
    }
    if (min_keeps[blockIdx.x] > 1)
        threshold = min(threshold, find_last_key(row, width, after_top_k, best, false, min_keeps[blockIdx.x]));
    for (int i = threadIdx.x; i < width; i += THREADS)
        if (ranking_key(row[i], i) < threshold) row[i] = minus_infinity();
}

// Draws the token at which the softmax's running sum passes the row's uniform, or -1 if no logit is finite. Each thread
// sums the weights of a run of neighbouring tokens, and the thread whose run holds the target walks that run again.
extern "C" __global__ void __launch_bounds__(1024)
draw(const float *logits, int width, const int *rows, const float *uniforms, int *tokens) {
    const float *row = logits + (u64)rows[blockIdx.x] * width;
    const float best = row_max(row, width);
    if (!is_finite(best)) {
        if (threadIdx.x == 0) tokens[blockIdx.x] = -1;
        return;
    }
    const int first = threadIdx.x * divide_up(width, THREADS);
    const int end = min(width, first + divide_up(width, THREADS));
    u64 run_weight = 0;
    for (int i = first; i < end; i++) run_weight += fixed_point_weight(row[i], best);
    const u64 target = (u64)((double)uniforms[blockIdx.x] * block_reduce_sum(run_weight));
    u64 sum = block_exclusive_sum(run_weight);
    if (target < sum || target >= sum + run_weight) return;
    int token = first;
    for (;; token++) {
        sum += fixed_point_weight(row[token], best);
        if (sum > target) break;
    }
    tokens[blockIdx.x] = token;
}
