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

// Reverses the order of 16 vectors twice, through asynchronous copies.
extern "C" __global__ void __launch_bounds__(32) copy_twice(int *values, int bug) {
    __shared__ uint4 shared[16];
    uint4 *vectors = (uint4 *)values;
    const int i = threadIdx.x;
    for (int round = 0; round < 2; round++) {
        if (i < 16) copy_async(shared + i, (const uint4 *)(values + 4 * i + (bug == 4)));  // copy
        if (bug == 2) __syncthreads();
        if (bug != 1) wait_for_copies();
        if (bug != 2) __syncthreads();
        if (i < 16) vectors[i] = shared[15 - i];  // arrived
        if (bug == 3 && i < 16) copy_async(shared + i, vectors + i);
        __syncthreads();
    }
}

// Two blocks each write 16 values, and the later one adds them up. The last value, 63 at first, is the counter.
extern "C" __global__ void __launch_bounds__(32) sum_when_last(int *values, int bug) {
    float *floats = (float *)values;
    if (bug != 1 && threadIdx.x < 16) floats[16 * blockIdx.x + threadIdx.x] = 1;
    const bool is_last = is_last_to_arrive(values + 63, bug == 2 ? 64 : 65);
    if (bug == 1 && threadIdx.x < 16) floats[16 * blockIdx.x + threadIdx.x] = 1;
    __syncthreads();
    if (!is_last) return;
    const float value = bug == 3 ? floats[threadIdx.x] : load_published(floats + threadIdx.x);
    const float sum = warp_reduce_sum(value);
    if (threadIdx.x == 0) values[32] = (int)sum;
}

extern "C" __global__ void __launch_bounds__(64) record_order(int *values, int bug) {
    __shared__ int next;
    if (threadIdx.x == 0) next = 0;
    __syncthreads();
    values[threadIdx.x] = atomicAdd(&next, 1);
}

extern "C" __global__ void __launch_bounds__(32) scale(float *values, float factor) { values[threadIdx.x] *= factor; }
