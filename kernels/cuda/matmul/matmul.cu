// Matmul, and everything else that depends on a format of weights. It is compiled once for each format.
//
//     matrices  each [height, 256 · panels], packed as formats/layout.cuh describes
//     inputs    `Inputs` [tile of 8 rows][panel], from prepare.cuh
//     out       float [rows, out_width], in which the matrices' products lie side by side
//     bias      float [out_width], or null
//
// An output is the sum of its panels' products, each worked out from zero, and added from the first to the last. That
// fixed order leaves a block's 8 warps free to share the work in any way. With few rows, all the warps take panels of
// one strip, so that enough loads are in flight to fill the memory bus. With many rows, each warp takes a strip of its
// own, and they share the activations in L1.
#include "runtime/common.cuh"
#include "formats/layout.cuh"
#if LOW_BITS <= 8
#include "formats/quants.cuh"
#endif
#include "formats/pack.cuh"
#include "matmul/prepare.cuh"
#include "matmul/panel.cuh"

constexpr int WARPS = 8;

// What is done with a product. With SILU or GELU, the output becomes that function of its old value, times the product.
enum Epilogue { WRITE, ADD, SILU, GELU };

// Caps a product, and stores it as `epilogue` says.
INLINE void store_product(float *out, float product, int epilogue, float cap) {
    product = soft_cap(product, cap);
    const float previous = epilogue == WRITE ? 0.0f : *out;
    // SiLU and GELU are both x times a logistic function, since (1 + tanh y) / 2 = 1 / (1 + exp(-2 y)).
    const float exponent =
        epilogue == GELU ? 1.5957691216f * fmaf(0.044715f * previous * previous, previous, previous) : previous;
    *out = epilogue == WRITE ? product
           : epilogue == ADD ? previous + product
                             : __fdividef(previous, 1 + expf(-exponent)) * product;
}

// `store_product`, not inlined, which spares each of a lane's many outputs a copy of the code.
__device__ __noinline__ void call_store_product(float *out, float product, int epilogue, float cap) {
    store_product(out, product, epilogue, cap);
}

// Multiplies TILES tiles of rows by strips of up to three matrices. WARPS_PER_STRIP warps share the panels of a strip
// (split-K), so the grid is (rows / (8 TILES), strips / (8 / WARPS_PER_STRIP)).
//
// `work` holds the number of rows. If `is_routed`, it is instead a list of `ExpertRun`s, of which each block takes one,
// and matrices[0] holds all the experts' matrices, end to end. `codebook` is null for a format that has none.
template <int TILES, int WARPS_PER_STRIP>
INLINE void matmul(float *out, int out_width, int epilogue, const float *bias, float cap, const uint4 *inputs,
                   const int *work, bool is_routed, int panels, const uint4 *const (&matrices)[3],
                   const int (&heights)[3], const u32 *codebook) {
    const int lane = threadIdx.x % WARP;
    const int warp = threadIdx.x / WARP;
    const int warp_in_strip = warp % WARPS_PER_STRIP;
    ExpertRun run = {0, (int)blockIdx.x * TILES * TILE_ROWS, *work};
    if ((is_routed ? (int)blockIdx.x : run.first) >= *work) return;
    if (is_routed) run = ((const ExpertRun *)work)[1 + blockIdx.x];
    const int first_row = run.first;
    const int end_row = run.end;

    // Find the matrix that this warp's strip is in.
    int strip = blockIdx.y * (WARPS / WARPS_PER_STRIP) + warp / WARPS_PER_STRIP;
    int height = heights[0];
    int first_column = 0;
    const uint4 *weights = matrices[0];
    UNROLL for (int next = 1; next < 3; next++)
        if (strip * STRIP_ROWS >= height) {
            strip -= divide_up(height, STRIP_ROWS);
            first_column += height;
            weights = matrices[next];
            height = heights[next];
        }
    // A warp beyond the last strip has no panels, but must still reach the barriers.
    const int own_panels = strip * STRIP_ROWS < height ? panels : 0;
    const u64 first_panel = (u64)(run.expert * (height / STRIP_ROWS) + strip) * panels;

    // In each round, each warp of a strip multiplies one panel, and the strip's first warp adds the products in order.
    // `products` holds two rounds' worth, so that one barrier a round is enough.
    __shared__ float4 products[2][WARPS_PER_STRIP > 1 ? WARPS : 1][TILES][WARP];
    float totals[TILES][4] = {};
    Panel current = {};
    Panel next = {};
    if (warp_in_strip < own_panels) next.load(weights + (first_panel + warp_in_strip) * PANEL_VECTORS, lane);
    for (int first = 0; first < panels; first += WARPS_PER_STRIP) {
        const int panel = first + warp_in_strip;
        const int parity = first / WARPS_PER_STRIP % 2;
        current = next;
        if (panel + WARPS_PER_STRIP < own_panels)
            next.load(weights + (first_panel + panel + WARPS_PER_STRIP) * PANEL_VECTORS, lane);
        float product[TILES][4] = {};
        if (panel < own_panels) {
            const Inputs *tile = (const Inputs *)inputs + (u64)(first_row / TILE_ROWS) * panels + panel;
            current.multiply(InputTiles{tile, panels, end_row - first_row, lane}, codebook, product);
        }
        if constexpr (WARPS_PER_STRIP > 1) {
            UNROLL for (int t = 0; t < TILES; t++)
                products[parity][warp][t][lane] =
                    make_float4(product[t][0], product[t][1], product[t][2], product[t][3]);
            __syncthreads();
        }
        if (warp_in_strip != 0) continue;
        UNROLL for (int t = 0; t < TILES; t++) {
            UNROLL for (int i = 0; i < 4; i++) totals[t][i] += product[t][i];
            UNROLL for (int other = 1; other < WARPS_PER_STRIP; other++) {  // Past the last panel these are zeros.
                const float4 other_product = products[parity][warp + other][t][lane];
                totals[t][0] += other_product.x;
                totals[t][1] += other_product.y;
                totals[t][2] += other_product.z;
                totals[t][3] += other_product.w;
            }
        }
    }
    if (warp_in_strip != 0) return;

    UNROLL for (int t = 0; t < TILES; t++)
        UNROLL for (int i = 0; i < 4; i++) {
            const int row = first_row + t * TILE_ROWS + lane % 4 * 2 + i % 2;
            const int column = strip * STRIP_ROWS + lane / 4 + 8 * (i / 2);
            if (row >= end_row || column >= height) continue;
            float *value = out + (u64)row * out_width + first_column + column;
            const float product = bias ? totals[t][i] + bias[first_column + column] : totals[t][i];
            if constexpr (TILES == 1) store_product(value, product, epilogue, cap);
            else call_store_product(value, product, epilogue, cap);
        }
}

// The three shapes of block, among which multiply.py chooses by the number of rows.
// Unless it is told that two blocks at once are enough, the compiler spills registers to fit more of `matmul_few`'s.
extern "C" __global__ void __launch_bounds__(256, 2)
matmul_few(float *out, int out_width, int epilogue, const float *bias, float cap, const uint4 *inputs, const int *work,
           int is_routed, int panels, const uint4 *first, int first_height, const uint4 *second, int second_height,
           const uint4 *third, int third_height, const u32 *codebook) {
    matmul<1, 8>(out, out_width, epilogue, bias, cap, inputs, work, is_routed, panels, {first, second, third},
                 {first_height, second_height, third_height}, codebook);
}

extern "C" __global__ void __launch_bounds__(256)
matmul_some(float *out, int out_width, int epilogue, const float *bias, float cap, const uint4 *inputs, const int *work,
            int is_routed, int panels, const uint4 *first, int first_height, const uint4 *second, int second_height,
            const uint4 *third, int third_height, const u32 *codebook) {
    matmul<4, 4>(out, out_width, epilogue, bias, cap, inputs, work, is_routed, panels, {first, second, third},
                 {first_height, second_height, third_height}, codebook);
}

extern "C" __global__ void __launch_bounds__(256)
matmul_many(float *out, int out_width, int epilogue, const float *bias, float cap, const uint4 *inputs, const int *work,
            int is_routed, int panels, const uint4 *first, int first_height, const uint4 *second, int second_height,
            const uint4 *third, int third_height, const u32 *codebook) {
    matmul<8, 1>(out, out_width, epilogue, bias, cap, inputs, work, is_routed, panels, {first, second, third},
                 {first_height, second_height, third_height}, codebook);
}
