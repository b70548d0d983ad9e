// The forward pass's operations on whole rows of activations.
//
//     out, x     float [rows, width]
//     row_count  int [1], how many rows of `out` are in use
#include "runtime/common.cuh"

// out[i] = x[rows[i]]. The grid is (rows, width / 256).
extern "C" __global__ void __launch_bounds__(256)
gather(float *out, const int *row_count, int width, const float *x, const int *rows) {
    const int index = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (index >= *row_count || column >= width) return;
    out[(u64)index * width + column] = x[(u64)rows[index] * width + column];
}

// Writes or adds to `out` the RMS norm of x, whose weights are `norm` [width]. A block takes a row.
extern "C" __global__ void __launch_bounds__(256)
normalize(float *out, const int *row_count, int width, const float *x, const float *norm, float epsilon, int add) {
    if ((int)blockIdx.x >= *row_count) return;
    out += (u64)blockIdx.x * width;
    x += (u64)blockIdx.x * width;
    const float scale = inverse_rms(x, width, epsilon);
    for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] = (add ? out[i] : 0.0f) + x[i] * scale * norm[i];
}
