// Norms a row of activations, and writes it as `Inputs`: int8 in blocks as long as the weights' own, or halves.
//
//     x       float [rows, width]
//     norm    float [width], or null
//     inputs  `Inputs` [tile of 8 rows][panel]
//
// A lane takes 8 columns and a warp a panel. The grid is (rows, panels / 8). For experts (see experts.cu) it is
// (assignments, panels / 8), and each assignment is written to its sorted row. With `is_sorted`, x is sorted already.

// Word `word` of the B operands of lane (row, t). See runtime/ptx.cuh.
INLINE u32 *fragment_word(Inputs &out, int row, int t, int word) {
    return (u32 *)&out.fragments[word / 4][row * 4 + t] + word % 4;
}

// Writes a lane's 8 values as halves, scaled by a power of two for the panel. `largest` is their largest magnitude.
INLINE void write_halves(Inputs &out, int row, int lane, const float (&x)[8], u32 largest) {
    const float scale = half_scale(warp_reduce_max(largest));
    const float inverse = 1 / scale;
    if (lane == 0) out.scales[0][row] = scale;
    UNROLL for (int t = 0; t < 4; t++)
        *fragment_word(out, row, t, lane) = pack_halves(x[2 * t] * inverse, x[2 * t + 1] * inverse);
}

// Writes a lane's 8 values as int8, with a scale for each block.
INLINE void write_quants(Inputs &out, int row, int lane, const float (&x)[8], u32 largest) {
    constexpr int BLOCK_LANES = HAS_UNIT_BLOCKS ? 4 : WARP;
    const float magnitude = __uint_as_float(warp_reduce_max(largest, BLOCK_LANES));
    const float inverse = magnitude > 1e-30f ? 127 / magnitude : 0.0f;
    if (lane % BLOCK_LANES == 0) out.scales[lane / 4][row] = magnitude * (1.0f / 127);  // Infinity and NaN carry on.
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
    if (FORMAT != Q4_K && FORMAT != Q5_K) return;  // Only these two formats' mins need the sums.
    sum = warp_reduce_sum(sum, 4);
    if (lane % 4 < 2) out.sums[row][lane % 4 * UNITS + lane / 4] = (u8)(lane % 4 ? sum & 31 : sum >> 5);
}

extern "C" __global__ void __launch_bounds__(256)
prepare(uint4 *inputs, const float *x, const int *row_count, int width, const float *norm, float epsilon,
        int experts_per_row, const int *sorted_rows, int is_sorted) {
    const int assignment = blockIdx.x;
    const int lane = threadIdx.x % WARP;
    const int panels = divide_up(width, PANEL_COLUMNS);
    if (assignment >= *row_count * experts_per_row) return;
    const int row = sorted_rows ? sorted_rows[assignment] : assignment;
    x += (u64)(is_sorted ? row : assignment / experts_per_row) * width;
    const float scale = norm ? inverse_rms(x, width, epsilon) : 1.0f;
    const int panel = blockIdx.y * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (panel >= panels) return;

    float values[8];
    u32 largest = 0;
    UNROLL for (int i = 0; i < 8; i++) {
        const int column = panel * PANEL_COLUMNS + 8 * lane + i;
        values[i] = column >= width ? 0.0f : norm ? x[column] * scale * norm[column] : x[column];
        largest = max(largest, magnitude_bits(values[i]));
    }
    Inputs &out = ((Inputs *)inputs)[(u64)(row / TILE_ROWS) * panels + panel];
    if constexpr (IS_FLOAT) write_halves(out, row % TILE_ROWS, lane, values, largest);
    else write_quants(out, row % TILE_ROWS, lane, values, largest);
}
