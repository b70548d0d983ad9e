// The forward pass's operations on rows of activations, and on runs of columns within them.
//
//     out, x     float [rows, their own width], each from its first run's first column. A run follows every `stride`
//     row_count  int [1], how many rows of `out` are in use
#include "runtime/common.cuh"
#include "rows/activations.cuh"

enum CombineMode { WRITE, ADD, MULTIPLY };

// out[i] = x[rows[i]]. The grid is (rows, width / 256).
extern "C" __global__ void __launch_bounds__(256)
gather(float *out, const int *row_count, int width, const float *x, const int *rows) {
    const int index = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (index >= *row_count || column >= width) return;
    out[(u64)index * width + column] = x[(u64)rows[index] * width + column];
}

// Writes or adds the norm of a run of `width` columns. It is a layer norm if there is a `bias`, and else an RMS norm.
// `weights` and `bias` are [width]. The grid is (rows, runs).
extern "C" __global__ void __launch_bounds__(256)
normalize(float *out, int out_width, int out_stride, const float *x, int x_width, int x_stride, const int *row_count,
          int width, const float *weights, const float *bias, float epsilon, int add) {
    if ((int)blockIdx.x >= *row_count) return;
    out += (u64)blockIdx.x * out_width + blockIdx.y * out_stride;
    x += (u64)blockIdx.x * x_width + blockIdx.y * x_stride;
    float mean = 0;
    if (bias) {
        for (int i = threadIdx.x; i < width; i += blockDim.x) mean += x[i];
        mean = block_reduce_sum(mean) / width;
    }
    float squares = 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x) squares = fmaf(x[i] - mean, x[i] - mean, squares);
    const float scale = 1 / sqrtf(block_reduce_sum(squares) / width + epsilon);
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        const float normed = (x[i] - mean) * scale * weights[i] + (bias ? bias[i] : 0.0f);
        out[i] = add ? out[i] + normed : normed;
    }
}

// Combines factor · activation(x) with `runs` runs of `width` columns. If `is_broadcast`, one column of x serves a
// whole run. The grid is (rows, runs · width / 256).
extern "C" __global__ void __launch_bounds__(256)
combine(float *out, int out_width, int out_stride, const float *x, int x_width, int x_stride, const int *row_count,
        int runs, int width, int is_broadcast, int mode, int activation, float factor) {
    const int run = (blockIdx.y * blockDim.x + threadIdx.x) / width;
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) % width;
    if ((int)blockIdx.x >= *row_count || run >= runs) return;
    out += (u64)blockIdx.x * out_width + run * out_stride + column;
    x += (u64)blockIdx.x * x_width + run * x_stride + (is_broadcast ? 0 : column);
    const float value = factor * activated(activation, *x);
    *out = mode == WRITE ? value : mode == ADD ? *out + value : *out * value;
}
