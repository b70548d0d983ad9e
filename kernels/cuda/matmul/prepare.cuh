// Norms a row of activations, and writes it as `Inputs`: int8 in blocks as long as the weights' own, or halves.
// A lane takes 8 columns and a warp a panel. The grid is (rows, panels / 8).
// For experts (see experts.cu) the grid has choices for rows, and each is written to its place.

INLINE u32 *fragment_word(Inputs &out, int row, int t, int word) {
    return (u32 *)&out.fragments[word / 4][row * 4 + t] + word % 4;
}

INLINE void write_halves(Inputs &out, int row, int lane, const float (&x)[8], u32 largest) {
    const float scale = half_scale(max_of_lanes(largest)), inverse = 1 / scale;
    if (lane == 0) out.scales[0][row] = scale;
    UNROLL for (int t = 0; t < 4; t++)
        *fragment_word(out, row, t, lane) = pack_halves(x[2 * t] * inverse, x[2 * t + 1] * inverse);
}

INLINE void write_quants(Inputs &out, int row, int lane, const float (&x)[8], u32 largest) {
    constexpr int BLOCK_LANES = HAS_UNIT_BLOCKS ? 4 : WARP;
    const float size = __uint_as_float(max_of_lanes(largest, BLOCK_LANES)), inverse = size > 1e-30f ? 127 / size : 0.0f;
    if (lane % BLOCK_LANES == 0) out.scales[lane / 4][row] = size * (1.0f / 127);  // Infinity and NaN carry on.
    int sum = 0;
    UNROLL for (int half = 0; half < 2; half++) {
        u32 quants = 0;
        UNROLL for (int i = 0; i < 4; i++) {
            const int quant = __float2int_rn(x[4 * half + i] * inverse);
            quants |= (u32)(quant & 0xff) << 8 * i;
            sum += quant;
        }
        *fragment_word(out, row, lane % 2 * 2 + half, lane / 2) = quants;
    }
    if (FORMAT != Q4_K && FORMAT != Q5_K) return;
    sum = sum_of_lanes(sum, 4);
    if (lane % 4 < 2) out.sums[row][lane % 4 * UNITS + lane / 4] = (u8)(lane % 4 ? sum & 31 : sum >> 5);
}

extern "C" __global__ void __launch_bounds__(256)
prepare(uint4 *inputs, const float *x, const int *rows, int width, const float *norm, float epsilon, int used,
        const int *places, int is_placed) {
    const int choice = blockIdx.x, lane = threadIdx.x % WARP, panels = divide_up(width, PANEL_COLUMNS);
    if (choice >= *rows * used) return;
    const int row = places ? places[choice] : choice;
    x += (u64)(is_placed ? row : choice / used) * width;
    const float scale = norm ? norm_scale(x, width, epsilon) : 1.0f;
    const int panel = blockIdx.y * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (panel >= panels) return;

    float values[8];
    u32 largest = 0;
    UNROLL for (int i = 0; i < 8; i++) {
        const int column = panel * PANEL_COLUMNS + 8 * lane + i;
        values[i] = column >= width ? 0.0f : norm ? x[column] * scale * norm[column] : x[column];
        largest = max(largest, size_bits(values[i]));
    }
    Inputs &out = ((Inputs *)inputs)[(u64)(row / TILE_ROWS) * panels + panel];
    if constexpr (IS_FLOAT) write_halves(out, row % TILE_ROWS, lane, values, largest);
    else write_quants(out, row % TILE_ROWS, lane, values, largest);
}
