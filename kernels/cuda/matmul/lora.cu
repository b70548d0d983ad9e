// LoRA's two thin products. A block takes one row, so a row's bits do not depend on the others.
//
//     pool         packed adapters, in lines of 16 halves, as kernels/lora.py describes
//     uses         `Use` [sequences][MAX_ADAPTERS]
//     owners       int [rows of the batch], each row's sequence
//     output_rows  int [rows], the batch's row for each of the buffers' rows; or null if they are the same
//     low_rank     float [rows][3 targets][TOTAL_RANK], in which a row's adapters follow one another in whole strips
#include "runtime/common.cuh"

constexpr int STRIP = 16;
constexpr int MAX_ADAPTERS = 8;
constexpr int TOTAL_RANK = 512;
constexpr int LOW_RANK_WIDTH = 3 * TOTAL_RANK;
constexpr int THREADS = 256;

struct Use {
    int first_line;  // negative after a sequence's last adapter
    float scale;
};

struct Pair {
    int rank, a_line, b_line;
    float factor;
};

INLINE const Use *uses_of(const int *uses, const int *owners, const int *output_rows, int row) {
    return (const Use *)uses + owners[output_rows ? output_rows[row] : row] * MAX_ADAPTERS;
}

INLINE const u16 *line_of(const uint4 *pool, Use use, u64 line) {
    return (const u16 *)pool + (use.first_line + line) * STRIP;
}

INLINE int one_of(int index, int first, int second, int third) {
    return index == 0 ? first : index == 1 ? second : third;
}

// The product of a strip [columns][16] with x. Thread i below 16 gets element i. Every thread must call.
// Two neighbouring threads share a column, and each keeps the sums of half of its line.
INLINE float strip_product(const u16 *strip, const float *x, int columns) {
    constexpr int OWN = STRIP / 2;
    __shared__ float warp_sums[THREADS / WARP][STRIP];
    const int thread = threadIdx.x;
    float sums[OWN] = {};
    _Pragma("unroll 4") for (int index = thread; index < 2 * columns; index += THREADS) {
        const uint4 halves = ((const uint4 *)strip)[index];
        const float value = x[index / 2];
        UNROLL for (int i = 0; i < OWN; i++) sums[i] = fmaf(half_of(word_of(halves, i / 2), i % 2), value, sums[i]);
    }
    UNROLL for (int i = 0; i < OWN; i++) {
        UNROLL for (int step = 2; step < WARP; step *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
        if (thread % WARP < 2) warp_sums[thread / WARP][thread % 2 * OWN + i] = sums[i];
    }
    __syncthreads();
    float total = 0;
    UNROLL for (int warp = 0; warp < THREADS / WARP; warp++) total += warp_sums[warp][thread % STRIP];
    __syncthreads();
    return total;
}

// low_rank = factor · scale · A · x, where x is `columns` of a row of `x_width`. If `tokens` is not null, the column of
// A for the row's token stands for A · x. The grid is (rows, targets).
extern "C" __global__ void __launch_bounds__(256)
lora_shrink(float *low_rank, const int *row_count, const uint4 *pool, const int *uses, const int *owners,
            const int *output_rows, int first_target, int second_target, int third_target, const float *x,
            int x_width, int columns, const int *tokens, const int *sampled, float factor) {
    const int row = blockIdx.x;
    if (row >= *row_count) return;
    const int target = one_of(blockIdx.y, first_target, second_target, third_target);
    const Use *own_uses = uses_of(uses, owners, output_rows, row);
    const int token = tokens ? resolve_token(tokens[row], sampled) : 0;
    float *out = low_rank + (u64)row * LOW_RANK_WIDTH + blockIdx.y * TOTAL_RANK;
    for (int i = 0; i < MAX_ADAPTERS && own_uses[i].first_line >= 0; i++) {
        const Use use = own_uses[i];
        const Pair pair = ((const Pair *)line_of(pool, use, 0))[target];
        for (int index = 0; index * STRIP < pair.rank; index++, out += STRIP) {
            const u16 *strip = line_of(pool, use, pair.a_line + (u64)index * columns);
            const float product = tokens ? float_from_half(strip[token * STRIP + threadIdx.x % STRIP])
                                         : strip_product(strip, x + (u64)row * x_width, columns);
            if (threadIdx.x < STRIP) out[threadIdx.x] = product * (use.scale * pair.factor * factor);
        }
    }
}

// out = B · low_rank, plus `out` itself if `add`, or else plus `bias` if that is not null. The targets' products lie
// side by side. The grid is (rows, the sum of the heights / 256).
extern "C" __global__ void __launch_bounds__(256)
lora_expand(const float *low_rank, const int *row_count, const uint4 *pool, const int *uses, const int *owners,
            const int *output_rows, int first_target, int second_target, int third_target, int first_height,
            int second_height, int third_height, float *out, int out_width, const float *bias, int add) {
    const int row = blockIdx.x;
    const int column = blockIdx.y * THREADS + threadIdx.x;
    if (row >= *row_count || column >= first_height + second_height + third_height) return;
    const int which = column < first_height ? 0 : column < first_height + second_height ? 1 : 2;
    const int target = one_of(which, first_target, second_target, third_target);
    const int b_row = column - one_of(which, 0, first_height, first_height + second_height);
    const Use *own_uses = uses_of(uses, owners, output_rows, row);
    low_rank += (u64)row * LOW_RANK_WIDTH + which * TOTAL_RANK;
    out += (u64)row * out_width + column;
    float total = add ? *out : bias ? bias[column] : 0.0f;
    for (int i = 0; i < MAX_ADAPTERS && own_uses[i].first_line >= 0; i++) {
        const Pair pair = ((const Pair *)line_of(pool, own_uses[i], 0))[target];
        const u16 *b = line_of(pool, own_uses[i], pair.b_line + (u64)(b_row / STRIP) * pair.rank) + b_row % STRIP;
        float sum = 0;
        _Pragma("unroll 8") for (int k = 0; k < pair.rank; k++)
            sum = fmaf(float_from_half(b[k * STRIP]), low_rank[k], sum);
        total += sum;
        low_rank += divide_up(pair.rank, STRIP) * STRIP;
    }
    *out = total;
}
