// What choosing the best tokens and choosing the best experts share.

constexpr int TOKEN_BITS = 23;

// The better candidate has the larger key, and no two have the same. -inf and NaN have none, which is 0.
INLINE u64 key_of(float logit, int token) {
    const u32 bits = __float_as_uint(logit + 0.0f), rank = bits >> 31 ? ~bits : bits | 0x80000000u;
    return logit >= -FLOAT_MAX ? (u64)rank << TOKEN_BITS | (~token & ((1 << TOKEN_BITS) - 1)) : 0;
}

INLINE int token_of(u64 key) { return ~(u32)key & ((1 << TOKEN_BITS) - 1); }

// The sum of `value` over the threads before this one.
INLINE u64 sum_before(u64 value) {
    __shared__ u64 warp_sums[WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    u64 sum = value;
    UNROLL for (int step = 1; step < WARP; step *= 2) {
        const u64 earlier = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane >= step) sum += earlier;
    }
    if (lane == WARP - 1) warp_sums[warp] = sum;
    __syncthreads();
    sum += sum_of_lanes(lane < warp ? warp_sums[lane] : 0ull);
    __syncthreads();
    return sum - value;
}
