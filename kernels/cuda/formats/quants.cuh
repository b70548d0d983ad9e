// All that differs between the quantised formats: where a file's block keeps its quants, and what they and the scales
// mean. With u for a weight's unit of 32 columns within its panel, and i for its group of 16,
//
//     weight = d(u) · s(i) · q + e(u) · m(i)
//
// where d and e are floats, and s, m and q are small integers. In formats whose block is a unit, s and m are 1. In
// formats whose block is a panel, d and e are the same throughout the panel.
#include "formats/codes.cuh"

constexpr bool HAS_OFFSETS = FORMAT == Q4_1 || FORMAT == Q5_1;
constexpr bool HAS_SIX_BIT_MINS = FORMAT == Q4_K || FORMAT == Q5_K;
constexpr bool HAS_MINS = HAS_OFFSETS || HAS_SIX_BIT_MINS || FORMAT == Q2_K;  // Otherwise e is 0.
constexpr bool IS_TERNARY = FORMAT == TQ1_0 || FORMAT == TQ2_0;               // There, s is 1.
// Whether a unit's two groups share one s.
constexpr bool HAS_UNIT_STEPS = HAS_SIX_BIT_MINS || IS_IQ3 || FORMAT == IQ4_XS || FORMAT == IQ1_S || FORMAT == IQ2_XXS;
// Whether a quant is an index into a table of 16 levels.
constexpr bool HAS_LEVELS = FORMAT == IQ4_NL || FORMAT == IQ4_XS || FORMAT == MXFP4;
// Whether a quant is stored with ZERO added to it.
constexpr bool IS_CENTRED = FORMAT == Q4_0 || FORMAT == Q5_0 || FORMAT == Q3_K || FORMAT == Q6_K;
constexpr int ZERO = IS_TERNARY ? 1 : IS_CENTRED ? 1 << (BITS - 1) : 0;

constexpr int BLOCK_SCALE_BYTES = HAS_UNIT_BLOCKS ? SCALE_BYTES / UNITS : SCALE_BYTES;

// Where a file's block keeps byte `index` of its scales. Scales that reach the block's end wrap round to its start.
INLINE int scale_position(int index) {
    // In these two formats, the first 32 bytes of scales are interleaved with the codes.
    if (FORMAT == IQ2_XXS && index < 32) return code_position(index) + 4;
    if (FORMAT == IQ2_XS && index < 32) return code_position(index) + 1;
    int start = FORMAT == Q2_K ? 80 : FORMAT == Q3_K ? 96 : FORMAT == Q6_K ? 192 : 0;
    if constexpr (HAS_CODEBOOK) start = (FORMAT == IQ1_M ? 0 : 2) + PANEL_COLUMNS * BITS / 8;
    if constexpr (IS_TERNARY) start = PANEL_COLUMNS * BITS / 8;
    return (start + index) % BLOCK_BYTES;
}

// Value i of those that `bytes` hold in fields of `bits`. Each `run` of bytes has its first values in its lowest bits.
INLINE u32 field(const u8 *bytes, int run, int bits, int i) {
    const int values = run * 8 / bits;
    return bytes[i / values * run + i % run] >> i % values / run * bits & ((1 << bits) - 1);
}

// The bits of weight i of a block in a file.
INLINE u32 stored_quant(const u8 *block, int i) {
    const u8 *rest = block + BLOCK_SCALE_BYTES;
    if constexpr (FORMAT == Q5_0 || FORMAT == Q5_1) return field(rest + 4, 16, 4, i) | field(rest, 1, 1, i) << 4;
    if constexpr (FORMAT == Q2_K) return field(block + 16, 32, 2, i);
    if constexpr (FORMAT == Q3_K) return field(block + 32, 32, 2, i) | field(block, 32, 1, i) << 2;
    if constexpr (FORMAT == Q4_K) return field(rest, 32, 4, i);
    if constexpr (FORMAT == Q5_K) return field(rest + 32, 32, 4, i) | field(rest, 32, 1, i) << 4;
    if constexpr (FORMAT == Q6_K) return field(block, 64, 4, i) | field(block + 128, 32, 2, i) << 4;
    if constexpr (FORMAT == TQ2_0) return field(block, 32, 2, i);
    return field(rest, 16, BITS, i);
}

// Subtracts `zero` from each of four bytes. Adding 128 - zero cannot carry into the next byte, and flipping the top bit
// takes the 128 off.
INLINE u32 centred(u32 bytes, int zero) { return zero ? (bytes + (128 - zero) * 0x01010101u) ^ 0x80808080u : bytes; }

// Four signed bytes as a word.
INLINE u32 four_bytes(int a, int b, int c, int d) { return (u8)a | (u8)b << 8 | (u8)c << 16 | (u32)(u8)d << 24; }

// The levels that the four lowest nibbles stand for. __byte_perm picks among only 8 bytes, so 16 levels take three.
INLINE u32 levels(u32 nibbles) {
    constexpr bool IS_FP4 = FORMAT == MXFP4;  // whose levels are doubled, to make them whole
    const u32 low = __byte_perm(IS_FP4 ? four_bytes(0, 1, 2, 3) : four_bytes(-127, -104, -83, -65),
                                IS_FP4 ? four_bytes(4, 6, 8, 12) : four_bytes(-49, -35, -22, -10), nibbles & 0x7777);
    const u32 high = __byte_perm(IS_FP4 ? four_bytes(0, -1, -2, -3) : four_bytes(1, 13, 25, 38),
                                 IS_FP4 ? four_bytes(-4, -6, -8, -12) : four_bytes(53, 69, 89, 113), nibbles & 0x7777);
    return __byte_perm(low, high, 0x3210 | (nibbles >> 1 & 0x4444));
}

// The scales of one row of a panel, in registers. d, e, s and m are those of the formula above.
struct Scales {
    u32 words[(SCALE_BYTES + 3) / 4];

    INLINE void load(const uint4 *panel, int row) {
        constexpr int VECTORS = SCALE_BYTES / 16;
        constexpr int END = SCALE_BYTES / 4;
        const u8 *bytes = (const u8 *)panel;
        UNROLL for (int i = 0; i != VECTORS; i++) {
            const uint4 four = *(const uint4 *)(bytes + scale_offset(row, 16 * i));
            words[4 * i] = four.x;
            words[4 * i + 1] = four.y;
            words[4 * i + 2] = four.z;
            words[4 * i + 3] = four.w;
        }
        if constexpr ((SCALE_BYTES & 8) > 0) {
            const uint2 two = *(const uint2 *)(bytes + scale_offset(row, 16 * VECTORS));
            words[4 * VECTORS] = two.x;
            words[4 * VECTORS + 1] = two.y;
        }
        if constexpr ((SCALE_BYTES & 4) > 0) words[END - 1] = *(const u32 *)(bytes + scale_offset(row, 4 * END - 4));
        if constexpr ((SCALE_BYTES & 2) > 0) words[END] = *(const u16 *)(bytes + scale_offset(row, 4 * END));
    }

    INLINE float d(int u) const {
        // A byte x stands for 2^(x - 128). For x of 0 or 1 that is below a float's normal range, and counts as 0.
        if constexpr (FORMAT == MXFP4) return __int_as_float(max((u8)byte_of(words[u / 4], u % 4) - 1, 0) << 23);
        if constexpr (HAS_OFFSETS) return half_of(words[u], 0);
        if constexpr (HAS_UNIT_BLOCKS) return half_of(words[u / 2], u % 2);
        if constexpr (HAS_CODEBOOK) return codebook_scale(words);
        return half_of(words[FORMAT == Q3_K || FORMAT == Q6_K || IS_TERNARY ? SCALE_BYTES / 4 : 0], 0);
    }

    INLINE float e(int u) const { return HAS_OFFSETS ? half_of(words[u], 1) : -half_of(words[0], 1); }

    INLINE int s(int i) const {
        if constexpr (FORMAT == Q2_K) return words[1 + i / 4] >> i % 4 * 8 & 15;
        if constexpr (FORMAT == Q3_K) {
            const u32 low = words[i / 4 % 2] >> i / 8 * 4 & field_mask(4);
            const u32 high = words[2] >> i / 4 * 2 & field_mask(2);
            return byte_of(centred(low | high << 4, 32), i % 4);
        }
        if constexpr (HAS_SIX_BIT_MINS) return __byte_perm(six_bits(i / 8), 0, 0x4440 + i / 2 % 4);
        if constexpr (FORMAT == Q6_K) return byte_of(words[i / 4], i % 4);
        if constexpr (FORMAT == IQ4_XS)
            return (int)((words[1] >> i / 2 * 4 & 15) | (words[0] >> (16 + i / 2 * 2) & 3) << 4) - 32;
        if constexpr (HAS_CODEBOOK) return 2 * codebook_step(words, i) + 1;
        return 1;
    }

    INLINE int m(int i) const {
        if constexpr (FORMAT == Q2_K) return words[1 + i / 4] >> (i % 4 * 8 + 4) & 15;
        return HAS_SIX_BIT_MINS ? byte_of(six_bits(2 + i / 8), i / 2 % 4) : 1;
    }

    // Unpacks four 6-bit numbers from the 12 bytes after d and e. For j of 0 and 1 they are the s of units 0 to 3 and
    // 4 to 7. For j of 2 and 3 they are the m of the same units.
    INLINE u32 six_bits(int j) const {
        const u32 first = words[1 + j / 2];
        const u32 later = words[HAS_SIX_BIT_MINS ? 3 : 0] >> j / 2 * 4;
        return j % 2 ? (later & field_mask(4)) | (first >> 6 & field_mask(2)) << 4 : first & field_mask(6);
    }
};

// Which of a lane's words in the low plane holds the bits, or the codes, of its word `word`.
INLINE int low_plane_word_of(int word) {
    return HAS_CODEBOOK ? word / 4 : FORMAT == TQ1_0 ? word % 4 : word * LOW_BITS / 8;
}

// The bit fields of a lane's word as four bytes, from the words of the two planes that hold them.
INLINE u32 stored_quants(u32 low, u32 high, int word) {
    const int shift = LOW_BITS - word * HIGH_BITS % 8;  // that brings the high bits to their place
    high = (shift >= 0 ? high << shift : high >> -shift) & field_mask(HIGH_BITS) << LOW_BITS;
    return (low >> word * LOW_BITS % 8 & field_mask(LOW_BITS)) | high;
}

// The four q of a lane's word, as signed bytes, from the words of the two planes that hold them.
INLINE u32 quants_of(u32 low, u32 high, int word, int lane, const Scales &scales, const u32 *codebook) {
    const int group = word / 2;
    const int quarter = lane % 4;
    if constexpr (HAS_CODEBOOK)
        return codebook_quants(codebook, (u8)byte_of(low, word % 4), scales.words, group, quarter);
    if constexpr (FORMAT == TQ1_0) return centred(ternary_quants(low, scales.words, group, quarter), ZERO);
    if constexpr (HAS_LEVELS) return __byte_perm(levels(low), levels(low >> 16), word % 2 ? 0x7531 : 0x6420);
    return centred(stored_quants(low, high, word), ZERO);
}
