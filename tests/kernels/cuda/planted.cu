// Small kernels that are right when `bug` is 0, and each wrong in one way otherwise. A comment marks where each bug
// must be reported.

extern "C" __global__ void __launch_bounds__(64) reverse_twice(int *values, int bug) {
    __shared__ int shared[64];
    const int i = threadIdx.x;
    if (bug != 1 || i) shared[i] = values[i];
    __syncthreads();
    const int once = shared[63 - i];  // unwritten
    if (bug != 2) __syncthreads();
    shared[i] = once;
    if (bug != 3) __syncthreads();
    values[i] = shared[63 - i];
}

extern "C" __global__ void __launch_bounds__(64) count_threads(int *values, int bug) {
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    if (bug != 1) __syncthreads();
    if (bug == 2) count += 1;
    else atomicAdd(&count, 1);
    __syncthreads();
    values[threadIdx.x] = count;
}

extern "C" __global__ void __launch_bounds__(32) swap_in_warp(int *values, int bug) {
    __shared__ int shared[32];
    shared[threadIdx.x] = threadIdx.x;
    if (bug) __shfl_xor_sync(ALL_LANES, 0, 1);
    else __syncthreads();
    values[threadIdx.x] = shared[threadIdx.x ^ 1];
}

// Two blocks, over 64 values.
extern "C" __global__ void __launch_bounds__(32) increment(int *values, int bug) {
    const int i = (bug == 1 ? 0 : blockIdx.x * 32) + threadIdx.x;
    const int value = values[bug == 2 ? i + (i == 63) : i];  // read beyond
    values[bug == 3 ? i - (i == 0) : i] = value + 1;                               // write before
    ((u8 *)values)[4 * i + 3] = 0;
}

extern "C" __global__ void __launch_bounds__(32) load(int *values, int bug) {
    __shared__ int first[32], second[32];
    first[threadIdx.x + (bug == 1) * (threadIdx.x == 31)] = second[threadIdx.x] = 1;  // overrun
    const int word = *(const int *)((const u8 *)values + (bug == 2 ? 34 : 32));       // word
    const uint4 words = *(const uint4 *)(values + (bug == 3 ? 2 : 4));                // vector
    const int big = (word + 1) * (bug == 4 ? 1 << 30 : 1);                            // overflow
    prefetch_line(values + (bug == 5 ? 64 : 63));                                     // prefetch
    values[32 + threadIdx.x] = big + words.x + first[threadIdx.x] + second[threadIdx.x];
}

extern "C" __global__ void __launch_bounds__(64) diverge(int *values, int bug) {
    if (bug != 1 || threadIdx.x < 32) __syncthreads();                                       // some warps
    if (bug != 2 || threadIdx.x % 2) values[threadIdx.x] = __shfl_xor_sync(ALL_LANES, 1, 2);  // some lanes
    int c[4] = {};
    if (bug != 3 || threadIdx.x != 7) mma_bytes_16(c, 0, 0, 0);  // one lane
    if (bug == 4 && threadIdx.x >= 40) return;
    __syncthreads();  // returned
}

extern "C" __global__ void __launch_bounds__(64) record_order(int *values, int bug) {
    __shared__ int next;
    if (threadIdx.x == 0) next = 0;
    __syncthreads();
    values[threadIdx.x] = atomicAdd(&next, 1);
}

extern "C" __global__ void __launch_bounds__(32) scale(float *values, float factor) { values[threadIdx.x] *= factor; }
