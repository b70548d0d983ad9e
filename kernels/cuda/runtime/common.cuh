// What every kernel shares. No system header is used, so NVRTC is all that compiling takes.
//
// Kernels read how many rows are in use from device memory, and their grids cover at least that many. So one
// captured graph serves every batch up to its size.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int WARP = 32;
constexpr int TILE_ROWS = 8;  // the rows of activations that a tensor core takes at once
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float HALF_MAX = 65504.0f;
constexpr float FLOAT_MAX = 3.402823466e38f;
constexpr float MAX_LOGIT = 1e37f;  // as in kernels/sampling.py

// On sm_75, products come in smaller steps and copies pass through registers, so kernels need more of those.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
[[maybe_unused]] constexpr bool IS_TURING = true;
#else
[[maybe_unused]] constexpr bool IS_TURING = false;
#endif

#include "runtime/ptx.cuh"

// The sorted rows that one block of a matmul multiplies by one expert: from `first`, and no further than `end`. See
// matmul/experts.cu.
struct ExpertRun {
    int expert, first, end;
};

INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }

// A token, given itself or a reference to what a step in flight sampled: see kernels/device_sampling.py. Where that
// step could draw no token, its request is about to end, and token 0 stands in.
INLINE int resolve_token(int token, const int *sampled) { return token >= 0 ? token : max(sampled[-1 - token], 0); }

// A word holds two halves (float16) or four signed bytes, the first in its lowest bits.
INLINE u32 pack_halves(float low, float high) { return half_from_float(low) | (u32)half_from_float(high) << 16; }
INLINE float half_of(u32 word, int index) { return float_from_half((u16)(word >> 16 * index)); }
INLINE int byte_of(u32 word, int index) { return (signed char)(word >> 8 * index); }
INLINE u32 word_of(const uint4 &words, int i) {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// A barrier for the compiler, which moves no load above it. Without one, the compiler issues loads as early as it can,
// and may then run out of registers.
INLINE void hold_back_loads() { __syncwarp(); }

// Clamps x to between -limit and limit. NaN stays NaN.
INLINE float clamp_magnitude(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }

// Soft-caps x to cap · tanh(x / cap), where a `cap` of 0 is off. The division is approximate, since an exact division
// would cost a function call for every attention score.
INLINE float soft_cap(float x, float cap) { return cap > 0 ? cap * tanhf(__fdividef(x, cap)) : x; }

// The bits of |x|. They order as the magnitude does, with NaN above infinity.
INLINE u32 magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffffu; }

INLINE bool is_finite(float x) { return magnitude_bits(x) < 0x7f800000u; }

// Warp reductions, over each group of `lanes` neighbouring lanes. All the lanes of a group get the same bits.
template <typename T> INLINE T warp_reduce_sum(T value, int lanes = WARP) {
    UNROLL for (int step = 1; step < lanes; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

template <typename T> INLINE T warp_reduce_max(T value, int lanes = WARP) {
    UNROLL for (int step = 1; step < lanes; step *= 2) {
        const T other = __shfl_xor_sync(ALL_LANES, value, step);
        value = other > value ? other : value;
    }
    return value;
}

// Block reductions, in one fixed order. Every thread must call, and gets the result.
template <typename T> INLINE T block_reduce_sum(T value) {
    __shared__ T sums[WARP];
    value = warp_reduce_sum(value);
    if (threadIdx.x % WARP == 0) sums[threadIdx.x / WARP] = value;
    __syncthreads();
    value = warp_reduce_sum(threadIdx.x % WARP < blockDim.x / WARP ? sums[threadIdx.x % WARP] : T(0));
    __syncthreads();
    return value;
}

template <typename T> INLINE T block_reduce_max(T value) {
    __shared__ T maxima[WARP];
    value = warp_reduce_max(value);
    if (threadIdx.x % WARP == 0) maxima[threadIdx.x / WARP] = value;
    __syncthreads();
    value = warp_reduce_max(maxima[threadIdx.x % WARP % (blockDim.x / WARP)]);
    __syncthreads();
    return value;
}

// Publishes the block's writes, and returns whether it is the last of `blocks` to call with this counter. That block
// may read the others' writes with `load_published`. The counter starts and ends at 0. Every thread must call.
INLINE bool is_last_to_arrive(int *counter, int blocks) {
    __shared__ bool is_last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last = atomicAdd(counter, 1) == blocks - 1;
        if (is_last) atomicAdd(counter, -blocks);
        __threadfence();
    }
    __syncthreads();
    return is_last;
}
