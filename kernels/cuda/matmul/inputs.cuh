// The activations that a matmul multiplies, and how they are prepared from floats.
//
//     x       float [rows, x_width], with a head of `width` columns every `head_stride`
//     norm    float [width], or null
//     inputs  `HalfInputs` or `QuantInputs` [tile of 8 rows][head][panel of 256 columns]. Most have one head
//
// An RMS norm is applied in two parts. Its weights are applied here. Its division by the row's root mean square waits
// until the matmul has its product, and only each panel's sum of squares is noted here. So a panel can be prepared
// without the rest of its row, as soon as the matmul before has written it.

// How activations are stored, as in layouts.py: as halves, or as int8 with a scale for each unit or for each panel.
enum InputKind { HALVES, UNIT_QUANTS, PANEL_QUANTS };

struct HalfInputs {
    uint4 fragments[8][WARP];  // each lane's b[0] and b[1], for one product after another
    float scales[TILE_ROWS];
    float squares[TILE_ROWS];  // summed, before the norm's weights
};

struct QuantInputs {
    uint4 fragments[4][WARP];
    union {
        float4 unit_scales[UNITS / 2][4];  // UNIT_QUANTS: [pair of units][t], of rows 2 t and 2 t + 1 in each unit
        uint2 unit_sums[WARP];             // PANEL_QUANTS: B operands that hold each unit's sum of quants as two halves
    };
    float scales[TILE_ROWS];  // PANEL_QUANTS
    float squares[TILE_ROWS];
};

// Word `word` of the B operands of lane (row, t). See runtime/ptx.cuh.
INLINE u32 *fragment_word(uint4 (*fragments)[WARP], int row, int t, int word) {
    return (u32 *)&fragments[word / 4][row * 4 + t] + word % 4;
}

// Writes a lane's 8 values as halves, scaled by a power of two for the panel. `largest` is their largest magnitude.
INLINE void write_halves(HalfInputs &out, int row, int lane, const float (&x)[8], u32 largest) {
    const float scale = half_scale(warp_reduce_max(largest));
    const float inverse = 1 / scale;
    if (lane == 0) out.scales[row] = scale;
    UNROLL for (int t = 0; t < 4; t++)
        *fragment_word(out.fragments, row, t, lane) = pack_halves(x[2 * t] * inverse, x[2 * t + 1] * inverse);
}

// Writes a lane's 8 values as int8.
INLINE void write_quants(QuantInputs &out, int kind, int row, int lane, const float (&x)[8], u32 largest) {
    const int unit = lane / 4;
    const float magnitude =
        __uint_as_float(kind == UNIT_QUANTS ? warp_reduce_max(largest, 4) : warp_reduce_max(largest));
    const float inverse = magnitude > 1e-30f ? 127 / magnitude : 0.0f;
    const float scale = magnitude * (1.0f / 127);  // Infinity and NaN carry on.
    int sum = 0;
    UNROLL for (int half = 0; half < 2; half++) {
        u32 quants = 0;
        UNROLL for (int i = 0; i < 4; i++) {
            const int quant = __float2int_rn(x[4 * half + i] * inverse);
            quants |= (u32)(quant & 0xff) << 8 * i;
            sum += quant;
        }
        *fragment_word(out.fragments, row, lane % 2 * 2 + half, lane / 2) = quants;
    }
    if (kind == UNIT_QUANTS) {
        if (lane % 4 == 0) ((float *)&out.unit_scales[unit / 2][row / 2])[unit % 2 * 2 + row % 2] = scale;
        return;
    }
    if (lane == 0) out.scales[row] = scale;
    sum = warp_reduce_sum(sum, 4);  // It has 13 bits, and a half holds 11: so b[1] has its lowest 5, and b[0] the rest.
    if (lane % 4 < 2)
        ((u16 *)&out.unit_sums[4 * row + unit / 2])[lane % 4 * 2 + unit % 2] =
            half_from_float((float)(lane % 4 ? sum & 31 : sum & ~31));
}

// A lane's 8 columns of a panel.
struct LaneValues {
    float values[8];
};

// Loads from a row `x` of `width` columns, with zeros beyond it. Other blocks of this launch may have written x.
INLINE LaneValues load_values(const float *x, int panel, int width) {
    const int first_column = panel * PANEL_COLUMNS + 8 * (threadIdx.x % WARP);
    x += first_column;
    if (first_column + 8 <= width && (u64)x % 16 == 0) {
        const float4 low = load_published((const float4 *)x);
        const float4 high = load_published((const float4 *)x + 1);
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    LaneValues ragged;
    UNROLL for (int i = 0; i < 8; i++) ragged.values[i] = first_column + i < width ? load_published(x + i) : 0.0f;
    return ragged;
}

// A norm's weights, or ones if there is none.
INLINE LaneValues load_norm(const float *norm, int panel, int width) {
    return norm ? load_values(norm, panel, width) : LaneValues{{1, 1, 1, 1, 1, 1, 1, 1}};
}

// A warp prepares one panel of a row of `width` columns, as row `row` of `inputs`.
INLINE void prepare_panel(uint4 *inputs, int kind, int row, int panel, int width, const LaneValues &x,
                          const LaneValues &weights) {
    const int lane = threadIdx.x % WARP;
    float values[8];
    float squares = 0;
    u32 largest = 0;
    UNROLL for (int i = 0; i < 8; i++) {
        squares = fmaf(x.values[i], x.values[i], squares);
        values[i] = x.values[i] * weights.values[i];
        largest = max(largest, magnitude_bits(values[i]));
    }
    squares = warp_reduce_sum(squares);

    const u64 index = ((u64)(row / TILE_ROWS) * gridDim.z + blockIdx.z) * divide_up(width, PANEL_COLUMNS) + panel;
    HalfInputs &halves = ((HalfInputs *)inputs)[index];
    QuantInputs &quants = ((QuantInputs *)inputs)[index];
    if (kind == HALVES) write_halves(halves, row % TILE_ROWS, lane, values, largest);
    else write_quants(quants, kind, row % TILE_ROWS, lane, values, largest);
    float *tile_squares = kind == HALVES ? &halves.squares[0] : &quants.squares[0];
    if (lane == 0) tile_squares[row % TILE_ROWS] = squares;
}

// Prepares whole rows. The grid is (rows, panels / 8, heads). For experts (see experts.cu) it has assignments for rows,
// and each assignment is written to its sorted row. With `is_sorted`, x is sorted already.
extern "C" __global__ void __launch_bounds__(256)
prepare(uint4 *inputs, int kind, const float *x, int x_width, int head_stride, const int *row_count, int width,
        const float *norm, int experts_per_row, const int *sorted_rows, int is_sorted) {
    const int assignment = blockIdx.x;
    const int panel = blockIdx.y * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (assignment >= *row_count * experts_per_row || panel * PANEL_COLUMNS >= width) return;
    const int row = sorted_rows ? sorted_rows[assignment] : assignment;
    x += (u64)(is_sorted ? row : assignment / experts_per_row) * x_width + blockIdx.z * head_stride;
    prepare_panel(inputs, kind, row, panel, width, load_values(x, panel, width), load_norm(norm, panel, width));
}
