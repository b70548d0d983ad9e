// How weights lie in memory for matmul. FORMAT, LOW_BITS, HIGH_BITS, BLOCK_COLUMNS and
// BLOCK_BYTES come from `WEIGHT_LAYOUTS` in layouts.py. A quant is the integer that is stored for one weight. A plane
// is an array that holds the same bits, low or high, of every quant in a panel. A half is a float16.
//
// A matrix is [strip of 16 rows][panel of 256 columns], filled out with zeros. A panel is its scales, and then planes
// of [uint4][lane], in which each lane has the very registers that it gives the tensor cores as A (see ptx.cuh). So
// weights go from memory to the multiplier in whole 512-byte lines, and never through shared memory.
//
// In a quantised panel, a lane has 32 words: a[i] of each unit of 32 columns is word 4 unit + i. They are stored as a
// plane of their bytes' low bits and a plane of their high bits. With n bits, word w is field w % (8 / n) of stored
// word w / (8 / n). A row's scales are the rest of its blocks' bytes, so a panel is as large as in the file. See
// quants.cuh.
//
// The codebook formats and TQ1_0 have no bit fields. Their one plane holds bytes that each stand for several weights,
// and LOW_BITS says only how large it is. See codes.cuh.
//
// Floats are stored as halves, with a power-of-two scale for each row of a panel. An F16 or BF16 weight is then exact
// if it is at least 2^-28 times the largest in that row, on sm_75 too. F32 adds a second plane, with what the first
// plane rounded off.

enum Format {
    F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS,
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0
};

constexpr int STRIP_ROWS = 16;
constexpr int PANEL_COLUMNS = 256;
constexpr int UNITS = 8;  // in a panel. A unit is 32 columns, which are the smallest block of any format.
constexpr int BITS = LOW_BITS + HIGH_BITS;
constexpr bool IS_FLOAT = BLOCK_COLUMNS == 1;
constexpr bool HAS_UNIT_BLOCKS = BLOCK_COLUMNS == 32;

// The bytes of scales that one row has in a panel, and then sizes in vectors of 16 bytes.
constexpr int SCALE_BYTES = IS_FLOAT ? 4 : PANEL_COLUMNS / BLOCK_COLUMNS * BLOCK_BYTES - PANEL_COLUMNS * BITS / 8;
constexpr int SCALE_VECTORS = STRIP_ROWS * SCALE_BYTES / 16;
constexpr int PANEL_VECTORS = SCALE_VECTORS + BITS * WARP;

constexpr bool IS_IQ1 = FORMAT == IQ1_S || FORMAT == IQ1_M;
constexpr bool IS_IQ3 = FORMAT == IQ3_XXS || FORMAT == IQ3_S;
constexpr bool IS_IQ2 = FORMAT == IQ2_XXS || FORMAT == IQ2_XS || FORMAT == IQ2_S;
constexpr bool HAS_CODEBOOK = IS_IQ1 || IS_IQ2 || IS_IQ3;
constexpr bool HAS_CODES = HAS_CODEBOOK || FORMAT == TQ1_0;

// A codebook's entry of 8 weights spans two neighbouring lanes. They read the same vectors, which are stored once.
constexpr int ENTRY_LANES = IS_IQ1 || IS_IQ2 ? 2 : 1;
constexpr int LANE_VECTORS = BITS * ENTRY_LANES;

// A mask of the lowest `bits` of each of four bytes.
INLINE u32 field_mask(int bits) { return ((1u << bits) - 1) * 0x01010101u; }

// Where vector `index` of a lane lies in a plane.
INLINE int plane_vector(int index, int lane) { return index * (WARP / ENTRY_LANES) + lane / ENTRY_LANES; }

// Where byte `index` of a row's scales lies. The scales are cut into pieces whose sizes are falling powers of two, and
// each piece is stored [row][its bytes], so that one aligned load fetches a row's piece.
INLINE int scale_offset(int row, int index) {
    int size = 32;
    UNROLL for (int step = 0; step < 4; step++)
        if (index / size == SCALE_BYTES / size) size /= 2;
    return index / size * size * STRIP_ROWS + row * size + index % size;
}

// The power of two by which a panel with this largest magnitude is divided to become halves.
INLINE float half_scale(u32 largest) {
    return __uint_as_float((u32)(min(max((int)(largest >> 23), 30), 250) - 14) << 23);
}
