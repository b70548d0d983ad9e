// Everything that depends on a format of weights. It is compiled once for each.
//
// An output is its panels' products, each worked out from zero, and added up from the first to the last. That order
// leaves a block's 8 warps free to share the work in any way. For few rows they all take panels of one strip, so that
// enough loads are in flight to fill the memory bus. For many, each takes a strip, and they share activations in L1.
#include "common.cuh"
#include "formats.cuh"
#if LOW_BITS <= 8
#include "quants.cuh"
#endif
#include "pack.cuh"
#include "prepare.cuh"
#include "panel.cuh"

constexpr int WARPS = 8;

enum Mode { WRITE, ADD, SILU, GELU };  // The last two multiply by that function of what the output holds.

INLINE void finish(float *out, float product, int mode, float cap) {
    product = capped(product, cap);
    const float held = mode == WRITE ? 0.0f : *out;
    // Both are x times a logistic function, since (1 + tanh y) / 2 = 1 / (1 + exp(-2 y)).
    const float opening = mode == GELU ? 1.5957691216f * fmaf(0.044715f * held * held, held, held) : held;
    *out = mode == WRITE ? product : mode == ADD ? held + product : __fdividef(held, 1 + expf(-opening)) * product;
}

// Spares each of a lane's many outputs a copy of the code.
__device__ __noinline__ void call_finish(float *out, float product, int mode, float cap) {
    finish(out, product, mode, cap);
}

// Up to three matrices, whose outputs lie side by side. The grid is (rows / (8 TILES), strips / (8 / SHARERS)).
// `work` holds the number of rows. Or, if `is_routed`, it is a list of `Run`s, a block takes one of them, and the first
// matrix is followed by those of the other experts. `codebook` is null for a format that has none.
template <int TILES, int SHARERS>
INLINE void matmul(float *out, int out_width, int mode, const float *bias, float cap, const uint4 *inputs,
                   const int *work, bool is_routed, int panels, const uint4 *const (&matrices)[3],
                   const int (&heights)[3], const u32 *codebook) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, share = warp % SHARERS;
    Run run = {0, (int)blockIdx.x * TILES * TILE_ROWS, *work};
    if ((is_routed ? (int)blockIdx.x : run.first) >= *work) return;
    if (is_routed) run = ((const Run *)work)[1 + blockIdx.x];
    const int first_row = run.first, rows = run.end;

    int strip = blockIdx.y * (WARPS / SHARERS) + warp / SHARERS, height = heights[0], offset = 0;
    const uint4 *weights = matrices[0];
    UNROLL for (int next = 1; next < 3; next++)
        if (strip * STRIP_ROWS >= height) {
            strip -= divide_up(height, STRIP_ROWS), offset += height;
            weights = matrices[next], height = heights[next];
        }
    // A warp beyond the last strip keeps the barriers.
    const int own_panels = strip * STRIP_ROWS < height ? panels : 0;
    const u64 first_panel = (u64)(run.expert * (height / STRIP_ROWS) + strip) * panels;

    // Two rounds' worth, so that one barrier a round is enough.
    __shared__ float4 products[2][SHARERS > 1 ? WARPS : 1][TILES][WARP];
    float totals[TILES][4] = {};
    Panel current = {}, next = {};
    if (share < own_panels) next.load(weights + (first_panel + share) * PANEL_VECTORS, lane);
    for (int first = 0; first < panels; first += SHARERS) {
        const int panel = first + share, side = first / SHARERS % 2;
        current = next;
        if (panel + SHARERS < own_panels) next.load(weights + (first_panel + panel + SHARERS) * PANEL_VECTORS, lane);
        float product[TILES][4] = {};
        if (panel < own_panels) {
            const Inputs *tile = (const Inputs *)inputs + (u64)(first_row / TILE_ROWS) * panels + panel;
            current.multiply(Tiles{tile, panels, rows - first_row, lane}, codebook, product);
        }
        if constexpr (SHARERS > 1) {
            UNROLL for (int t = 0; t < TILES; t++)
                products[side][warp][t][lane] = make_float4(product[t][0], product[t][1], product[t][2], product[t][3]);
            __syncthreads();
        }
        if (share) continue;
        UNROLL for (int t = 0; t < TILES; t++) {
            UNROLL for (int i = 0; i < 4; i++) totals[t][i] += product[t][i];
            UNROLL for (int other = 1; other < SHARERS; other++) {  // Past the last panel these are zeros.
                const float4 more = products[side][warp + other][t][lane];
                totals[t][0] += more.x, totals[t][1] += more.y, totals[t][2] += more.z, totals[t][3] += more.w;
            }
        }
    }
    if (share) return;

    UNROLL for (int t = 0; t < TILES; t++)
        UNROLL for (int i = 0; i < 4; i++) {
            const int row = first_row + t * TILE_ROWS + lane % 4 * 2 + i % 2;
            const int column = strip * STRIP_ROWS + lane / 4 + 8 * (i / 2);
            if (row >= rows || column >= height) continue;
            float *value = out + (u64)row * out_width + offset + column;
            const float product = bias ? totals[t][i] + bias[offset + column] : totals[t][i];
            if constexpr (TILES == 1) finish(value, product, mode, cap);
            else call_finish(value, product, mode, cap);
        }
}

// Unless it is told that two blocks at once are enough, the compiler spills registers to fit more.
extern "C" __global__ void __launch_bounds__(256, 2)
matmul_few(float *out, int out_width, int mode, const float *bias, float cap, const uint4 *inputs, const int *work,
           int is_routed, int panels, const uint4 *first, int first_height, const uint4 *second, int second_height,
           const uint4 *third, int third_height, const u32 *codebook) {
    matmul<1, 8>(out, out_width, mode, bias, cap, inputs, work, is_routed, panels, {first, second, third},
                 {first_height, second_height, third_height}, codebook);
}

extern "C" __global__ void __launch_bounds__(256)
matmul_some(float *out, int out_width, int mode, const float *bias, float cap, const uint4 *inputs, const int *work,
            int is_routed, int panels, const uint4 *first, int first_height, const uint4 *second, int second_height,
            const uint4 *third, int third_height, const u32 *codebook) {
    matmul<4, 4>(out, out_width, mode, bias, cap, inputs, work, is_routed, panels, {first, second, third},
                 {first_height, second_height, third_height}, codebook);
}

extern "C" __global__ void __launch_bounds__(256)
matmul_many(float *out, int out_width, int mode, const float *bias, float cap, const uint4 *inputs, const int *work,
            int is_routed, int panels, const uint4 *first, int first_height, const uint4 *second, int second_height,
            const uint4 *third, int third_height, const u32 *codebook) {
    matmul<8, 1>(out, out_width, mode, bias, cap, inputs, work, is_routed, panels, {first, second, third},
                 {first_height, second_height, third_height}, codebook);
}
