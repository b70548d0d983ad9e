// Matmul, and everything else that depends on a format of weights. It is compiled once for each format.
//
//     matrices  each [height, 256 · panels], packed as formats/layout.cuh describes
//     inputs    `Inputs` [tile of 8 rows][head][panel], from inputs.cuh
//     out       float [rows, out_width], in which the matrices' products lie side by side
//     bias      float [out_width], or null. Experts have one each. With a `bias_stride`, each row has its own
//
// strip.cuh works out a block's products. Here they are normed, biased, capped and stored, and then prepared as the
// inputs of the next matmul, if that takes `out` as it stands.
#include "runtime/common.cuh"
#include "formats/layout.cuh"
#if LOW_BITS <= 8
#include "formats/quants.cuh"
#endif
#include "formats/pack.cuh"
#include "rows/activations.cuh"
#include "matmul/inputs.cuh"
#include "matmul/panel.cuh"
#include "matmul/strip.cuh"

// What is done to the output with a product. With a gating, the gate's is written and up's multiplies it.
enum Epilogue { WRITE, ADD, MULTIPLY };
enum Gating { PLAIN, SILU_GATE, GELU_GATE, CLAMPED_GATE };  // PLAIN serves for the identity, and for no gating

// `columns` is the inputs' width. If `is_normed`, the products are divided by their root mean square.
// `work` holds the number of rows. If `is_routed`, it is instead a list of `ExpertRun`s, of which each block takes one,
// and each matrix holds all the experts' matrices, end to end.
// `gate`, if not null, is a matrix like `first`, whose product is written to `out` beforehand, with `gate_bias`.
// The grid's last dimension is for heads, each with its own inputs, its own part of `first`, and its own columns of
// `out`, `head_stride` apart.
// `codebook` is null for a format that has none.
// `next_inputs`, if not null, gets `out` prepared by `next_kind` and `next_norm`. `arrivals` [row blocks][panels of
// out] counts the blocks that have written each panel. It is zeros between launches.
#define MATMUL_PARAMETERS                                                                                              \
    float *out, int out_width, int head_stride, int epilogue, int gating, const float *bias, float cap,                \
    const uint4 *inputs, int columns, int is_normed, float epsilon, const int *work, int is_routed,                    \
    const uint4 *gate, const float *gate_bias, const uint4 *first, int first_height, const uint4 *second,              \
    int second_height, const uint4 *third, int third_height, const u32 *codebook, uint4 *next_inputs, int next_kind,   \
    const float *next_norm, int *arrivals, int bias_stride
#define MATMUL_ARGUMENTS                                                                                               \
    out, out_width, head_stride, epilogue, gating, bias, cap, inputs, columns, is_normed, epsilon, work, is_routed,    \
    gate, gate_bias, first, first_height, second, second_height, third, third_height, codebook, next_inputs,           \
    next_kind, next_norm, arrivals, bias_stride

// The factor that the gate's product, or else up's, gives to a gated output. kernels/tensors.py defines them.
INLINE float gated_factor(float product, int gating, bool is_gate) {
    if (gating == CLAMPED_GATE)
        return is_gate ? activated(QUICK_GELU, product > 7 ? 7 : product) : clamp_magnitude(product, 7) + 1;
    if (gating == PLAIN || !is_gate) return product;
    return gating == SILU_GATE ? activated(SILU, product) : activated(GELU, product);
}

// Stores `count` of a thread's values, which lie `stride` apart, to outputs that lie `out_stride` apart. It loads
// several outputs before it stores any, or each would wait for memory by itself.
template <int MOST>
INLINE void store_values(float *out, u64 out_stride, const float *values, int stride, int count, int epilogue) {
    constexpr int AT_ONCE = MOST < 8 ? MOST : 8;
    for (int first = 0; first < count; first += AT_ONCE) {
        float previous[AT_ONCE] = {};
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            if (first + i < count && epilogue != WRITE) previous[i] = out[(first + i) * out_stride];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (first + i >= count) break;
            const float value = values[(first + i) * stride];
            out[(first + i) * out_stride] = epilogue == MULTIPLY ? previous[i] * value : previous[i] + value;
        }
    }
}

// One of the strips of up to three matrices, which are numbered through all three.
struct StripPlace {
    const uint4 *matrix;
    int height;
    int index;         // within the matrix
    int first_column;  // of the matrix's product in `out`

    INLINE bool has_row(int row) const { return index * STRIP_ROWS + row < height; }

    INLINE void move_on_if_beyond(const uint4 *next_matrix, int next_height) {
        if (has_row(0)) return;
        *this = {next_matrix, next_height, index - divide_up(height, STRIP_ROWS), first_column + height};
    }
};

// What an RMS norm multiplies a row by. `inputs` is the first panel of the row's tile.
INLINE float inverse_rms_of(const Inputs *inputs, int row_in_tile, int columns, float epsilon) {
    float squares = 0;
    _Pragma("unroll 8") for (int panel = 0; panel * PANEL_COLUMNS < columns; panel++)
        squares += inputs[panel].squares[row_in_tile];
    return 1 / sqrtf(squares / columns + epsilon);
}

// The grid is (rows / ROWS, strips / STRIPS, heads), by the block's shape.
template <typename Shape> INLINE void matmul(MATMUL_PARAMETERS) {
    __shared__ typename Shape::Shared shared;
    __shared__ float row_factors[Shape::ROWS];
    const int thread = threadIdx.x;
    const int panels = divide_up(columns, PANEL_COLUMNS);
    ExpertRun run = {0, (int)blockIdx.x * Shape::ROWS, *work};
    if ((is_routed ? (int)blockIdx.x : run.first) >= *work) return;
    if (is_routed) run = ((const ExpertRun *)work)[1 + blockIdx.x];
    const int rows = min(run.end - run.first, Shape::ROWS);
    const int tile_stride = gridDim.z * panels;
    const Inputs *tiles = (const Inputs *)inputs + (u64)(run.first / TILE_ROWS) * tile_stride + blockIdx.z * panels;
    out += (u64)run.first * out_width + blockIdx.z * head_stride;
    if (thread < rows) {
        const Inputs *tile = tiles + thread / TILE_ROWS * tile_stride;
        row_factors[thread] = is_normed ? inverse_rms_of(tile, thread % TILE_ROWS, columns, epsilon) : 1.0f;
    }

    for (int is_gate = gate != nullptr; is_gate >= 0; is_gate--) {
        const auto place_of = [&](int strip_in_block) {
            StripPlace place = {is_gate ? gate : first, first_height, (int)blockIdx.y * Shape::STRIPS + strip_in_block};
            place.move_on_if_beyond(second, second_height);
            place.move_on_if_beyond(third, third_height);
            return place;
        };
        const StripPlace multiplied = place_of(thread / WARP * Shape::STRIPS / WARPS);
        // A launch has experts or heads and never both, so one of these two indices is 0.
        const u64 strip = (run.expert + blockIdx.z) * (first_height / STRIP_ROWS) + multiplied.index;
        // A warp beyond the last strip multiplies the first, and nothing of that is stored.
        const uint4 *weights = multiplied.has_row(0) ? multiplied.matrix + strip * panels * PANEL_VECTORS : first;
        Shape::multiply(shared, weights, tiles, tile_stride, rows, panels, codebook);

        // A thread stores one column of every few rows, so that a warp's stores are neighbours.
        const int own_column = thread % Shape::COLUMNS;
        const StripPlace stored = place_of(own_column / STRIP_ROWS);
        const int column = stored.first_column + stored.index * STRIP_ROWS + own_column % STRIP_ROWS;
        const int stored_rows = stored.has_row(own_column % STRIP_ROWS) ? rows : 0;
        const float *biases = is_gate ? gate_bias : bias;
        const float own_bias = biases && stored_rows ? biases[run.expert * first_height + column] : 0.0f;
        const int own_epilogue = is_gate ? WRITE : epilogue;
        constexpr int ROW_STEP = WARPS * WARP / Shape::COLUMNS;
        const int first_row = thread / Shape::COLUMNS;
        int count = 0;
        for (int row = first_row; row < stored_rows; row += ROW_STEP, count++) {
            float &product = shared.products[row][own_column];
            const float row_bias = bias_stride ? biases[(u64)(run.first + row) * bias_stride + column] : own_bias;
            product = soft_cap(fmaf(product, row_factors[row], row_bias), cap);
            product = gated_factor(product, gating, own_epilogue == WRITE);
        }
        if (count > 0)
            store_values<(Shape::ROWS + ROW_STEP - 1) / ROW_STEP>(
                out + (u64)first_row * out_width + column, (u64)ROW_STEP * out_width,
                &shared.products[first_row][own_column], ROW_STEP * Shape::PRODUCTS_WIDTH, count, own_epilogue);
        if (is_gate) __syncthreads();
    }
    if (!next_inputs) return;

    // The last block to finish its part of a panel of `out` prepares that panel.
    constexpr int PANEL_BLOCKS = PANEL_COLUMNS / Shape::COLUMNS;
    const int panel = blockIdx.y / PANEL_BLOCKS;
    const int blocks = min((int)gridDim.y - panel * PANEL_BLOCKS, PANEL_BLOCKS);
    if (!is_last_to_arrive(arrivals + blockIdx.x * divide_up(out_width, PANEL_COLUMNS) + panel, blocks)) return;
    const int warp = thread / WARP;
    if (warp >= rows) return;
    const LaneValues weights = load_norm(next_norm, panel, out_width);
    LaneValues next = load_values(out + (u64)warp * out_width, panel, out_width);
    for (int row = warp; row < rows; row += WARPS) {
        const LaneValues values = next;
        if (row + WARPS < rows) next = load_values(out + (u64)(row + WARPS) * out_width, panel, out_width);
        prepare_panel(next_inputs, next_kind, run.first + row, panel, out_width, values, weights);
    }
}

// The three shapes of block, among which multiply.py chooses.
// Unless it is told how many blocks at once are enough, the compiler spills registers to fit more. But told that one is
// enough for these formats, it starts so many products or lookups early that it spills too. 0 gives no hint.
constexpr int MIN_RESIDENT_BLOCKS = HAS_UNIT_BLOCKS || HAS_CODEBOOK ? 0 : 1;

extern "C" __global__ void __launch_bounds__(256, 2) matmul_few(MATMUL_PARAMETERS) {
    matmul<BlockShape<1, 8>>(MATMUL_ARGUMENTS);
}

extern "C" __global__ void __launch_bounds__(256, 1) matmul_some(MATMUL_PARAMETERS) {
    matmul<BlockShape<4, 2>>(MATMUL_ARGUMENTS);
}

extern "C" __global__ void __launch_bounds__(256, MIN_RESIDENT_BLOCKS) matmul_many(MATMUL_PARAMETERS) {
    matmul<BlockShape<8, 1>>(MATMUL_ARGUMENTS);
}
