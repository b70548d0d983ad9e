// Finds a row's best tokens, with a block of THREADS. logits.cu returns them, and chains.cu samples from them.

constexpr int THREADS = 1024;
constexpr int MAX_CANDIDATES = 1024;
constexpr int TOP_K_KEYS = 2 * MAX_CANDIDATES;
static_assert(THREADS >= MAX_CANDIDATES, "a thread has one group's maximum, and one candidate");

// A bitonic sort of `count` keys, largest first. `count` is a power of two. It begins and ends with a barrier.
INLINE void sort_keys(u64 *keys, int count) {
    for (int run = 2; run <= count; run *= 2)
        for (int gap = run / 2; gap; gap /= 2) {
            __syncthreads();
            const int low = threadIdx.x / gap * 2 * gap + threadIdx.x % gap;
            if (low >= count) continue;
            const u64 a = keys[low];
            const u64 b = keys[low + gap];
            // Runs are sorted downwards and upwards by turns.
            if ((a < b) == !(low & run)) {
                keys[low] = b;
                keys[low + gap] = a;
            }
        }
    __syncthreads();
}

// The smallest power of two that is at least `count`.
INLINE int next_power_of_two(int count) { return count <= 1 ? 1 : 1 << (32 - __clz(count - 1)); }

// Puts the ranking keys of a row's best k tokens in order at the start of `keys` [TOP_K_KEYS], which is shared memory.
// Returns their number, which is less if the row has fewer finite logits. Every thread must call.
//
// It sorts only the logits that reach a threshold. The row is dealt into groups, and the first threshold is the k-th
// best of the groups' maxima. At least k logits reach that, and seldom many more. If more reach it than fit in `keys`,
// the k-th best of the keys that did fit is a higher threshold to try again with.
INLINE int select_top_k(u64 *keys, const float *row, int width, int k) {
    __shared__ int found;
    const int groups = min(max(next_power_of_two(2 * k), WARP), THREADS);
    const int lanes = THREADS / groups;

    u64 best = 0;
    for (int i = threadIdx.x; i < width; i += THREADS) best = max(best, ranking_key(row[i], i));
    best = warp_reduce_max(best, lanes);
    if (threadIdx.x % lanes == 0) keys[threadIdx.x / lanes] = best;
    sort_keys(keys, groups);

    int count;
    do {
        const u64 threshold = max(keys[k - 1], 1ull);
        if (threadIdx.x == 0) found = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < width; i += THREADS) {
            const u64 key = ranking_key(row[i], i);
            if (key < threshold) continue;
            const int slot = atomicAdd(&found, 1);
            if (slot < TOP_K_KEYS) keys[slot] = key;
        }
        __syncthreads();
        count = found;
        const int padded = next_power_of_two(min(count, TOP_K_KEYS));
        for (int i = count + threadIdx.x; i < padded; i += THREADS) keys[i] = 0;
        sort_keys(keys, padded);
    } while (count > TOP_K_KEYS);
    return min(count, k);
}
