// The part of CUDA C++ that our kernels use, for g++. It is included ahead of their unchanged text.
#include "runtime.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ static __attribute__((noinline))
#define __launch_bounds__(...)
#define __shared__                                                                                                     \
    static  // Blocks run one at a time. Nothing else in a module is static, so its .bss is shared memory.

#define threadIdx (emulator::Dimensions{emulator::thread_index(), 0, 0})
#define blockDim (emulator::Dimensions{emulator::block_threads(), 1, 1})
#define blockIdx (emulator::block_index())
#define gridDim (emulator::grid_blocks())

#define TWIN static __forceinline__
#define CALLERS_LINE int line = __builtin_LINE()

// clang-format off
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
// clang-format on

TWIN uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
TWIN uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
TWIN float2 make_float2(float x, float y) { return {x, y}; }
TWIN float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

// Arithmetic.

#define ceil __builtin_ceil
#define exp __builtin_exp
#define log __builtin_log
#define erff __builtin_erff
#define exp2f __builtin_exp2f
#define expf __builtin_expf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define log1pf __builtin_log1pf
#define logf __builtin_logf
#define sqrt __builtin_sqrt
#define sqrtf __builtin_sqrtf
#define tanhf __builtin_tanhf

template <typename T> TWIN T min(T a, T b) { return a < b ? a : b; }
template <typename T> TWIN T max(T a, T b) { return a > b ? a : b; }
TWIN float __fdividef(float x, float y) { return x * (1 / y); }
TWIN int __clz(int x) { return x ? __builtin_clz(x) : 32; }
TWIN int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
TWIN int __popc(unsigned x) { return __builtin_popcount(x); }
TWIN float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
TWIN float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
TWIN unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

TWIN unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) picked |= (unsigned)(bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return picked;
}

// PTX defines these for every input, and C++ does not.
TWIN int __float2int_rn(float x) {
    return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : (int)__builtin_rintf(x);
}

TWIN unsigned long long __float2ull_rz(float x) {
    return x != x ? 1ull << 63 : x >= 0x1p64f ? ~0ull : x <= 0 ? 0 : (unsigned long long)x;
}

// Threads working together.

TWIN void __syncwarp() {}  // It orders no memory here, so a kernel that relied on that would be reported.
TWIN void __threadfence() { emulator::fence(); }
TWIN void __syncthreads(CALLERS_LINE) { emulator::barrier(line); }

template <typename T> TWIN T shuffle(unsigned mask, T value, int source_lane, int line) {
    if constexpr (sizeof(T) == 8) {
        const auto bits = __builtin_bit_cast(unsigned long long, value);
        return __builtin_bit_cast(T, emulator::shuffle(mask, bits, source_lane, line));
    } else {
        const auto bits = __builtin_bit_cast(unsigned, value);
        return __builtin_bit_cast(T, (unsigned)emulator::shuffle(mask, bits, source_lane, line));
    }
}

template <typename T> TWIN T __shfl_xor_sync(unsigned mask, T value, int bits, CALLERS_LINE) {
    return shuffle(mask, value, threadIdx.x % 32 ^ bits, line);
}

template <typename T> TWIN T __shfl_up_sync(unsigned mask, T value, int distance, CALLERS_LINE) {
    const int lane = threadIdx.x % 32;
    return shuffle(mask, value, lane >= distance ? lane - distance : lane, line);
}

template <typename T> [[gnu::noinline, gnu::no_sanitize("thread")]] static T add_unwatched(T *address, T value) {
    const T old = *address;
    *address = old + value;
    return old;
}

template <typename T> TWIN T atomicAdd(T *address, T value) {
    emulator::check_atomic(address, sizeof(T));
    return add_unwatched(address, value);
}

// The emulator's versions of the functions in ptx.cuh.

TWIN float float_from_half(unsigned short half) { return __builtin_bit_cast(_Float16, half); }
TWIN unsigned short half_from_float(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }
TWIN void prefetch_line(const void *address) { emulator::check_prefetch(address); }
TWIN void copy_async(uint4 *to_shared, const uint4 *from_global) { emulator::start_copy(to_shared, from_global); }
TWIN void wait_for_copies() { emulator::finish_copies(); }

template <typename T> TWIN T load_published(const T *address) {
    T value;
    emulator::load_published(&value, address, sizeof(T));
    return value;
}

template <typename T>
TWIN void add_product(T (&c)[4], emulator::Product product, emulator::Words a, unsigned b0, unsigned b1, int line) {
    const emulator::Words before = {{__builtin_bit_cast(unsigned, c[0]), __builtin_bit_cast(unsigned, c[1]),
                                     __builtin_bit_cast(unsigned, c[2]), __builtin_bit_cast(unsigned, c[3])}};
    const emulator::Words after = emulator::multiply(product, a, b0, b1, before, line);
    c[0] = __builtin_bit_cast(T, after.word[0]), c[1] = __builtin_bit_cast(T, after.word[1]);
    c[2] = __builtin_bit_cast(T, after.word[2]), c[3] = __builtin_bit_cast(T, after.word[3]);
}

TWIN void mma_bytes_16(int (&c)[4], unsigned a0, unsigned a1, unsigned b, CALLERS_LINE) {
    add_product(c, emulator::BYTES_16, {{a0, a1}}, b, 0, line);
}

TWIN void mma_bytes_32(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, CALLERS_LINE) {
    add_product(c, emulator::BYTES_32, {{a[0], a[1], a[2], a[3]}}, b0, b1, line);
}

TWIN void mma_halves(float (&c)[4], const uint4 &a, unsigned b0, unsigned b1, CALLERS_LINE) {
    add_product(c, emulator::HALVES, {{a.x, a.y, a.z, a.w}}, b0, b1, line);
}

// What Python finds in a module. As on a GPU, a kernel takes the bytes of each argument for whatever type it declares.

template <typename... Parameters>
[[gnu::no_sanitize("thread")]] static void call(void (*kernel)(Parameters...), const unsigned long long *arguments) {
    struct InOrder {  // Unlike a call's, the arguments within braces are evaluated from left to right.
        [[gnu::no_sanitize("thread")]] InOrder(void (*kernel)(Parameters...), Parameters... args) { kernel(args...); }
    };
    InOrder{kernel, *(const Parameters *)arguments++...};
}

#define EXPORTED extern "C" [[gnu::visibility("default")]]
#define EXPORT_KERNEL(name) \
    EXPORTED void run_##name(const unsigned long long *arguments) { call(name, arguments); }

extern "C" char __ehdr_start[], __bss_start[], _end[];  // from the linker
EXPORTED char *const module_bounds[] = {__ehdr_start, __bss_start, _end};
