// Moves weights from a GGUF file's order into that of formats/layout.cuh, and reads single rows back out.

// Some rows as they are in the file.
struct FileRows {
    const u8 *bytes;
    int rows, columns;

    // The block that holds a weight. It is null beyond the edges, where every byte counts as 0.
    INLINE const u8 *block(int row, int column) const {
        if (row >= rows || column >= columns) return nullptr;
        return bytes + ((u64)row * columns + column) / BLOCK_COLUMNS * BLOCK_BYTES;
    }
};

// Where word `index` of a lane lies in a plane.
INLINE int plane_word(int index, int lane) { return plane_vector(index / 4, lane) * 4 + index % 4; }

#if LOW_BITS > 8

// One weight of a float format, as the file has it.
INLINE float stored_weight(const FileRows &file, int row, int column) {
    const u8 *block = file.block(row, column);
    const u32 bits = !block ? 0 : FORMAT == F32 ? *(const u32 *)block : *(const u16 *)block;
    return FORMAT == F16 ? float_from_half((u16)bits) : __uint_as_float(FORMAT == BF16 ? bits << 16 : bits);
}

// Fills a lane's share of a panel of float weights.
INLINE void pack_panel(const FileRows &file, int first_row, int first_column, u32 *panel, int lane) {
    u32 *planes = panel + 4 * SCALE_VECTORS;
    for (int half = 0; half < 2; half++) {
        const int row = first_row + lane / 4 + 8 * half;
        u32 largest = 0;
        for (int i = lane % 4; i < PANEL_COLUMNS; i += 4)
            largest = max(largest, magnitude_bits(stored_weight(file, row, first_column + i)));
        const float scale = half_scale(warp_reduce_max(largest, 4));
        if (lane % 4 == 0) panel[row - first_row] = __float_as_uint(scale);
        for (int word = half; word < 64; word += 2) {
            const int column = first_column + word / 2 * 8 + lane % 4 * 2;
            const float x = stored_weight(file, row, column) / scale;
            const float y = stored_weight(file, row, column + 1) / scale;
            const u32 rounded = pack_halves(x, y);
            planes[plane_word(word, lane)] = rounded;
            if (HIGH_BITS)
                planes[plane_word(64 + word, lane)] = pack_halves(x - half_of(rounded, 0), y - half_of(rounded, 1));
        }
    }
}

// Reads one weight back out of a packed panel.
INLINE float weight_in_panel(const uint4 *panel, int row, int column, const u32 *) {
    const u32 *planes = (const u32 *)(panel + SCALE_VECTORS);
    const int word = column / 8 * 2 + row / 8;
    const int lane = row % 8 * 4 + column % 8 / 2;
    const float rest = HIGH_BITS ? half_of(planes[plane_word(64 + word, lane)], column % 2) : 0.0f;
    return (half_of(planes[plane_word(word, lane)], column % 2) + rest) * ((const float *)panel)[row];
}

#else

// Fills a lane's share of the plane of a format that has codes. See codes.cuh.
INLINE void pack_codes(const FileRows &file, int first_row, int first_column, u32 *plane, int lane) {
    if (lane % ENTRY_LANES) return;
    for (int index = 0; index < 4 * LANE_VECTORS; index++) {
        u32 codes = 0;
        for (int i = 0; i < 4; i++) {
            const int word = HAS_CODEBOOK ? 4 * index + i : index;  // the first word that has weights from this code
            const int column = word / 2 * 16 + lane % 4 * 4;
            const int position = HAS_CODEBOOK ? code_position(column / (4 * ENTRY_LANES)) : column + i;
            const u8 *block = file.block(first_row + lane / 4 + 8 * (word % 2), first_column);
            if (block) codes |= (u32)block[position] << 8 * i;
        }
        plane[plane_word(index, lane)] = codes;
    }
}

// Fills a lane's share of the planes of a format that has bit fields.
INLINE void pack_fields(const FileRows &file, int first_row, int first_column, u32 *low_plane, int lane) {
    u32 *high_plane = low_plane + 4 * LOW_BITS * WARP;
    u32 low = 0;
    u32 high = 0;
    for (int word = 0; word < 32; word++) {
        const int column = first_column + word / 2 * 16 + lane % 4 * 4;
        const u8 *block = file.block(first_row + lane / 4 + 8 * (word % 2), column);
        u32 quants = 0;
        for (int i = 0; block && i < 4; i++) quants |= stored_quant(block, column % BLOCK_COLUMNS + i) << 8 * i;
        low |= (quants & field_mask(LOW_BITS)) << word * LOW_BITS % 8;
        high |= (quants >> LOW_BITS & field_mask(HIGH_BITS)) << word * HIGH_BITS % 8;
        if ((word + 1) * LOW_BITS % 8 == 0) {
            low_plane[plane_word(word * LOW_BITS / 8, lane)] = low;
            low = 0;
        }
        if (HIGH_BITS && (word + 1) * HIGH_BITS % 8 == 0) {
            high_plane[plane_word(word * HIGH_BITS / 8, lane)] = high;
            high = 0;
        }
    }
}

// Fills a lane's share of a panel of quantised weights.
INLINE void pack_panel(const FileRows &file, int first_row, int first_column, u32 *panel, int lane) {
    for (int index = 0; index < SCALE_BYTES && lane < STRIP_ROWS; index++) {
        const u8 *block = file.block(first_row + lane, first_column + index / BLOCK_SCALE_BYTES * BLOCK_COLUMNS);
        ((u8 *)panel)[scale_offset(lane, index)] = block ? block[scale_position(index % BLOCK_SCALE_BYTES)] : 0;
    }
    if constexpr (HAS_CODES) pack_codes(file, first_row, first_column, panel + 4 * SCALE_VECTORS, lane);
    else pack_fields(file, first_row, first_column, panel + 4 * SCALE_VECTORS, lane);
}

// Reads one weight back out of a packed panel.
INLINE float weight_in_panel(const uint4 *panel, int row, int column, const u32 *codebook) {
    const u32 *low_plane = (const u32 *)(panel + SCALE_VECTORS);
    const u32 *high_plane = low_plane + 4 * LOW_BITS * WARP;
    const int word = column / 16 * 2 + row / 8;
    const int lane = row % 8 * 4 + column % 16 / 4;
    const u32 low = low_plane[plane_word(low_plane_word_of(word), lane)];
    const u32 high = HIGH_BITS ? high_plane[plane_word(word * HIGH_BITS / 8, lane)] : 0;
    Scales scales;
    scales.load(panel, row);
    const u32 quants = quants_of(low, high, word, lane, scales, codebook);
    const float weight = scales.d(column / 32) * scales.s(column / 16) * byte_of(quants, column % 4);
    return HAS_MINS ? weight + scales.e(column / 32) * scales.m(column / 16) : weight;
}

#endif

// Packs `rows` rows of a file's blocks into `out`. A warp takes a panel: the grid is (strips, panels).
extern "C" __global__ void __launch_bounds__(32) pack(uint4 *out, const u8 *blocks, int rows, int columns) {
    u32 *panel = (u32 *)(out + ((u64)blockIdx.x * gridDim.y + blockIdx.y) * PANEL_VECTORS);
    pack_panel({blocks, rows, columns}, blockIdx.x * STRIP_ROWS, blockIdx.y * PANEL_COLUMNS, panel, threadIdx.x);
}

// out[row] = scale · table[tokens[row]]. A thread takes a value: the grid is (rows, panels).
extern "C" __global__ void __launch_bounds__(256)
embed(float *out, const int *row_count, int width, const uint4 *table, const u32 *codebook, const int *tokens,
      const int *sampled, float scale) {
    const int row = blockIdx.x;
    const int column = blockIdx.y * PANEL_COLUMNS + threadIdx.x;
    if (row >= *row_count || column >= width) return;
    const int token = resolve_token(tokens[row], sampled);
    const uint4 *panel = table + ((u64)(token / STRIP_ROWS) * gridDim.y + blockIdx.y) * PANEL_VECTORS;
    out[(u64)row * width + column] = scale * weight_in_panel(panel, token % STRIP_ROWS, threadIdx.x, codebook);
}
