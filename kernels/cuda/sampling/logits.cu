// Sampling from rows of logits, a block for each row, so that only candidates or a token leave the device.
//
// Weights are summed as integers, in units of 2^-40 of the best token's, so no order of additions can change a result.
#include "common.cuh"
#include "ranking.cuh"

constexpr int THREADS = 1024, MAX_CANDIDATES = 1024, DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS;
constexpr float WHOLE_WEIGHT = 1099511627776.0f;
static_assert(THREADS >= MAX_CANDIDATES && DIGITS == 2 * THREADS, "a thread has one maximum and two digits");

INLINE u64 weight_of(float logit, float best) {
    return logit >= -FLOAT_MAX ? __float2ull_rz(expf(logit - best) * WHOLE_WEIGHT) : 0;
}

INLINE float best_of(const float *row, int width) {
    float best = minus_infinity();
    for (int i = threadIdx.x; i < width; i += THREADS) best = row[i] > best ? row[i] : best;
    return max_of_block(best);
}

// A bitonic sort, largest first, of a power of two of keys, between barriers of its own.
INLINE void sort_keys(u64 *keys, int count) {
    for (int run = 2; run <= count; run *= 2)
        for (int gap = run / 2; gap; gap /= 2) {
            __syncthreads();
            const int low = threadIdx.x / gap * 2 * gap + threadIdx.x % gap;
            if (low >= count) continue;
            const u64 a = keys[low], b = keys[low + gap];
            if ((a < b) == !(low & run)) keys[low] = b, keys[low + gap] = a;
        }
    __syncthreads();
}

INLINE int power_of_two_from(int count) { return count <= 1 ? 1 : 1 << (32 - __clz(count - 1)); }

// At least k logits reach the k-th best of some groups' maxima, and seldom many more. If too many do, the k-th best of
// those that fit is a higher floor to try again with.
extern "C" __global__ void __launch_bounds__(1024)
top_k(const float *logits, int width, const int *rows, int k, int *tokens, float *values) {
    constexpr int ROOM = 2 * MAX_CANDIDATES;
    __shared__ u64 keys[ROOM];
    __shared__ int found;
    const float *row = logits + (u64)rows[blockIdx.x] * width;
    const int groups = min(max(power_of_two_from(2 * k), WARP), THREADS), lanes = THREADS / groups;

    u64 best = 0;
    for (int i = threadIdx.x; i < width; i += THREADS) best = max(best, key_of(row[i], i));
    best = max_of_lanes(best, lanes);
    if (threadIdx.x % lanes == 0) keys[threadIdx.x / lanes] = best;
    sort_keys(keys, groups);

    int count;
    do {
        const u64 floor = max(keys[k - 1], 1ull);
        if (threadIdx.x == 0) found = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < width; i += THREADS) {
            const u64 key = key_of(row[i], i);
            if (key < floor) continue;
            const int place = atomicAdd(&found, 1);
            if (place < ROOM) keys[place] = key;
        }
        __syncthreads();
        count = found;
        const int padded = power_of_two_from(min(count, ROOM));
        for (int i = count + threadIdx.x; i < padded; i += THREADS) keys[i] = 0;
        sort_keys(keys, padded);
    } while (count > ROOM);

    const int i = threadIdx.x;
    if (i >= k) return;
    tokens[(u64)blockIdx.x * k + i] = i < count ? token_of(keys[i]) : 0;
    values[(u64)blockIdx.x * k + i] = i < count ? row[token_of(keys[i])] : minus_infinity();
}

INLINE float log_sum_exp_of(const float *row, int width) {
    const float best = best_of(row, width);
    u64 sum = 0;
    for (int i = threadIdx.x; i < width; i += THREADS) sum += weight_of(row[i], best);
    sum = sum_of_block(sum);
    return is_finite(best) ? best + logf((float)sum / WHOLE_WEIGHT) : best;
}

extern "C" __global__ void __launch_bounds__(1024)
log_sum_exp(const float *logits, int width, const int *rows, float *out) {
    const float total = log_sum_exp_of(logits + (u64)rows[blockIdx.x] * width, width);
    if (threadIdx.x == 0) out[blockIdx.x] = total;
}

extern "C" __global__ void __launch_bounds__(1024)
guide(float *logits, int width, const int *rows, const int *negative_rows, const float *scales) {
    float *row = logits + (u64)rows[blockIdx.x] * width;
    const float *other = logits + (u64)negative_rows[blockIdx.x] * width;
    const float total = log_sum_exp_of(row, width), other_total = log_sum_exp_of(other, width);
    for (int i = threadIdx.x; i < width; i += THREADS) {
        const float negative = other[i] - other_total;
        row[i] = negative + scales[blockIdx.x] * (row[i] - total - negative);
    }
}

extern "C" __global__ void __launch_bounds__(1024)
deviation(const float *logits, int width, const int *rows, float *out) {
    const float *row = logits + (u64)rows[blockIdx.x] * width;
    int count = 0;
    double sum = 0, squares = 0;
    for (int i = threadIdx.x; i < width; i += THREADS)
        if (is_finite(row[i])) count++, sum += row[i];
    count = max(sum_of_block(count), 1);
    const double mean = sum_of_block(sum) / count;
    for (int i = threadIdx.x; i < width; i += THREADS)
        if (is_finite(row[i])) squares += (row[i] - mean) * (row[i] - mean);
    squares = sum_of_block(squares);
    if (threadIdx.x == 0) out[blockIdx.x] = (float)sqrt(squares / count);
}

// The last key of the shortest run of best logits whose weights reach `wanted`, or `floor` if those from there on do
// not. A weight is 1 unless `by_mass`. The key is found a digit at a time, from the weight that each digit holds.
INLINE u64 find_last_key(const float *row, int width, u64 floor, float best, bool by_mass, u64 wanted) {
    __shared__ u64 digits[DIGITS], found[2];
    u64 low = floor, high = key_of(best, 0);
    while (low < high) {
        const int shift = max(0, 64 - __clzll(high - low) - DIGIT_BITS);
        digits[2 * threadIdx.x] = digits[2 * threadIdx.x + 1] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < width; i += THREADS) {
            const u64 key = key_of(row[i], i);
            if (key >= low && key <= high)
                atomicAdd(&digits[(key - low) >> shift], by_mass ? weight_of(row[i], best) : 1ull);
        }
        if (threadIdx.x == 0) found[0] = DIGITS;
        __syncthreads();
        const int upper = DIGITS - 1 - 2 * threadIdx.x;
        u64 above = sum_before(digits[upper] + digits[upper - 1]);
        for (int digit = upper; digit >= upper - 1; above += digits[digit--])
            if (above < wanted && wanted <= above + digits[digit]) found[0] = digit, found[1] = wanted - above;
        __syncthreads();
        if (found[0] == DIGITS) break;
        low += found[0] << shift, wanted = found[1];
        high = min(high, low + ((1ull << shift) - 1));
    }
    __syncthreads();
    return low;
}

extern "C" __global__ void __launch_bounds__(1024)
cut(float *logits, int width, const int *rows, const int *top_ks,
    const float *top_ps, const float *depths, const int *min_keeps) {
    float *row = logits + (u64)rows[blockIdx.x] * width;
    const float best = best_of(row, width), top_p = top_ps[blockIdx.x];
    if (!is_finite(best)) return;
    const int k = top_ks[blockIdx.x];
    const u64 after_top_k = k > 0 && k < width ? find_last_key(row, width, 1, best, false, k) : 1;
    u64 floor = max(after_top_k, key_of(best - depths[blockIdx.x], -1));
    if (top_p < 1) {
        u64 all = 0, kept = 0;
        for (int i = threadIdx.x; i < width; i += THREADS) {
            const u64 key = key_of(row[i], i), weight = weight_of(row[i], best);
            all += key >= after_top_k ? weight : 0;
            kept += key >= floor ? weight : 0;
        }
        const u64 wanted = max((u64)ceil((double)top_p * sum_of_block(all)), 1ull);
        if (sum_of_block(kept) >= wanted) floor = find_last_key(row, width, floor, best, true, wanted);
    }
    if (min_keeps[blockIdx.x] > 1)
        floor = min(floor, find_last_key(row, width, after_top_k, best, false, min_keeps[blockIdx.x]));
    for (int i = threadIdx.x; i < width; i += THREADS)
        if (key_of(row[i], i) < floor) row[i] = minus_infinity();
}

// Each thread weighs a run of neighbouring tokens, and the one whose run holds the target walks it again.
extern "C" __global__ void __launch_bounds__(1024)
draw(const float *logits, int width, const int *rows, const float *uniforms, int *tokens) {
    const float *row = logits + (u64)rows[blockIdx.x] * width;
    const float best = best_of(row, width);
    if (!is_finite(best)) {
        if (threadIdx.x == 0) tokens[blockIdx.x] = -1;
        return;
    }
    const int first = threadIdx.x * divide_up(width, THREADS), end = min(width, first + divide_up(width, THREADS));
    u64 own = 0;
    for (int i = first; i < end; i++) own += weight_of(row[i], best);
    const u64 target = (u64)((double)uniforms[blockIdx.x] * sum_of_block(own));
    u64 sum = sum_before(own);
    if (target < sum || target >= sum + own) return;
    int token = first;
    while ((sum += weight_of(row[token], best)) <= target) token++;
    tokens[blockIdx.x] = token;
}
