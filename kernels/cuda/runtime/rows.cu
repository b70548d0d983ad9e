// Moving whole rows, and touching single values.
#include "common.cuh"

// The grid is (rows, width / 256).
extern "C" __global__ void __launch_bounds__(256)
gather(float *out, const int *count, int width, const float *x, const int *rows) {
    const int index = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (index < *count && column < width) out[(u64)index * width + column] = x[(u64)rows[index] * width + column];
}

// A block for each row.
extern "C" __global__ void __launch_bounds__(256)
add_normed(float *out, const int *count, int width, const float *x, const float *norm, float epsilon) {
    if ((int)blockIdx.x >= *count) return;
    out += (u64)blockIdx.x * width, x += (u64)blockIdx.x * width;
    const float scale = norm_scale(x, width, epsilon);
    for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] += x[i] * scale * norm[i];
}

extern "C" __global__ void __launch_bounds__(256)
copy_rows(float *out, const float *logits, int width, const int *rows) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    const u64 index = (u64)rows[blockIdx.x] * width + column;
    if (column < width) out[index] = logits[index];
}

// NVRTC 13.0 crashes on a kernel named `mask` in a file that also shuffles.
extern "C" __global__ void __launch_bounds__(256)
mask_tokens(float *logits, int width, const int *rows, const int *allowed) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column < width && !(allowed[(u64)blockIdx.x * divide_up(width, 32) + column / 32] >> column % 32 & 1))
        logits[(u64)rows[blockIdx.x] * width + column] = minus_infinity();
}

extern "C" __global__ void __launch_bounds__(256)
divide(float *logits, int width, const int *rows, const float *divisors) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    float &logit = logits[(u64)rows[blockIdx.x] * width + column];
    if (is_finite(logit)) logit = clamp_size(logit / divisors[blockIdx.x], MAX_LOGIT);
}

// A thread for each value.
extern "C" __global__ void __launch_bounds__(256)
edit(float *logits, int width, int count, const int *rows,
     const int *tokens, const float *divisors, const float *biases) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    float &logit = logits[(u64)rows[i] * width + tokens[i]];
    logit = (is_finite(logit) ? clamp_size(logit > 0 ? logit / divisors[i] : logit * divisors[i], MAX_LOGIT) : logit) +
            biases[i];
}

extern "C" __global__ void __launch_bounds__(256)
pick(const float *logits, int width, int count, const int *rows, const int *tokens, float *out) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = logits[(u64)rows[i] * width + tokens[i]];
}
