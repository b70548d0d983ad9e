// Sort keys and a prefix sum, which choosing the best tokens and choosing the best experts both use.

constexpr int INDEX_BITS = 23;

// Packs a score and its index into one integer, so that the better candidate has the larger key and no two have the
// same. The lower index wins a tie. -inf and NaN get 0.
INLINE u64 ranking_key(float score, int index) {
    const u32 bits = __float_as_uint(score + 0.0f);  // The addition turns -0 into 0.
    const u32 rank = bits >> 31 ? ~bits : bits | 0x80000000u;
    return score >= -FLOAT_MAX ? (u64)rank << INDEX_BITS | (~index & ((1 << INDEX_BITS) - 1)) : 0;
}

INLINE int index_of_key(u64 key) { return ~(u32)key & ((1 << INDEX_BITS) - 1); }

INLINE float score_of_key(u64 key) {
    const u32 rank = (u32)(key >> INDEX_BITS);
    return __uint_as_float(rank >> 31 ? rank & 0x7fffffffu : ~rank);
}

// The sum of `value` over the threads of the block that come before this one. Every thread must call.
INLINE u64 block_exclusive_sum(u64 value) {
    __shared__ u64 warp_sums[WARP];
    const int lane = threadIdx.x % WARP;
    const int warp = threadIdx.x / WARP;
    u64 sum = value;
    UNROLL for (int step = 1; step < WARP; step *= 2) {
        const u64 earlier = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane >= step) sum += earlier;
    }
    if (lane == WARP - 1) warp_sums[warp] = sum;
    __syncthreads();
    sum += warp_reduce_sum(lane < warp ? warp_sums[lane] : 0ull);
    __syncthreads();
    return sum - value;
}
