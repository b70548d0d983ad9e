// Sampling's operations in which each logit is handled alone, by a thread of its own.
//
//     logits  float [any, width]
//     rows    int [n], the rows of `logits` to work on. Every other array has an entry for each of these
#include "runtime/common.cuh"
#include "sampling/edit.cuh"

// out[rows] = logits[rows]. The grid is (n, width / 256).
extern "C" __global__ void __launch_bounds__(256)
copy_rows(float *out, const float *logits, int width, const int *rows) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    const u64 index = (u64)rows[blockIdx.x] * width + column;
    if (column < width) out[index] = logits[index];
}

// Sets to -inf each logit whose bit in `allowed` [n, width / 32] is 0. The grid is (n, width / 256).
// NVRTC 13.0 crashes on a kernel named `mask` in a file that also shuffles.
extern "C" __global__ void __launch_bounds__(256)
mask_tokens(float *logits, int width, const int *rows, const int *allowed) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column < width && !(allowed[(u64)blockIdx.x * divide_up(width, 32) + column / 32] >> column % 32 & 1))
        logits[(u64)rows[blockIdx.x] * width + column] = minus_infinity();
}

// Divides each row's finite logits by its divisor. The grid is (n, width / 256).
extern "C" __global__ void __launch_bounds__(256)
divide(float *logits, int width, const int *rows, const float *divisors) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    float &logit = logits[(u64)rows[blockIdx.x] * width + column];
    if (is_finite(logit)) logit = clamp_magnitude(logit / divisors[blockIdx.x], MAX_LOGIT);
}

// Applies `count` edits, each to one logit: a penalty, which divides it (or multiplies, if it is negative), and then a
// bias. The grid is (count / 256).
extern "C" __global__ void __launch_bounds__(256)
edit(float *logits, int width, int count, const int *rows,
     const int *tokens, const float *divisors, const float *biases) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    float &logit = logits[(u64)rows[i] * width + tokens[i]];
    logit = edited_logit(logit, divisors[i], biases[i]);
}

// out[i] = logits[rows[i], tokens[i]]. The grid is (count / 256).
extern "C" __global__ void __launch_bounds__(256)
pick(const float *logits, int width, int count, const int *rows, const int *tokens, float *out) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = logits[(u64)rows[i] * width + tokens[i]];
}
