// Decodes the formats in which one byte, a code, stands for several weights. The result is four signed bytes, as it is
// for the formats with bit fields, so the rest of the matmul is the same for all. A step is the small integer k that
// gives a group of weights the scale 2 k + 1, and d is the block's float scale. layout.cuh defines units and planes.
//
// Throughout, a lane wants weights 4 quarter to 4 quarter + 3 of one `group` of 16 in a row, where quarter = lane % 4.
// `rest` is the words of the row's block that are not in the plane (`Scales` in quants.cuh). Only `group` chooses among
// those words. It is a constant in the matmul, so they stay in registers.
//
// In a codebook format, a code is the low byte of an index into the codebook. Byte w of a lane's plane is the code for
// its word w. An entry has 8 weights, or 4 in IQ3. The words of `rest` are:
//
//     IQ1_S             4 with 16 bits a unit: 3 high bits of each index, a step of 3 bits, the offset's sign. Then d
//     IQ1_M             4 with 4 bits an entry: 3 high bits of its index, and its offset's sign.
//                       Then 2 with 16 bits for every four groups: their steps of 3 bits, and 4 bits of d
//     IQ2_XXS, IQ3_XXS  8, one a unit: 7 signs for every 8 weights, and a step of 4 bits. Then d
//     IQ2_XS            8 with a byte an entry: a high bit of its index, and 7 signs. Then 2 of steps, and d
//     IQ2_S             8 of signs, 2 with 2 high bits of each index, 2 of steps, and d
//     IQ3_S             2 with a high bit of each index, 8 of signs, 1 of steps, and d
//
// In TQ1_0, a code is five digits in base 3, as a fraction of 256. A block's first 32 codes hold groups 0 to 9, and are
// in the plane. `rest` is 4 words of codes for groups 10 to 14, one for group 15, and d.

// Where a file's block keeps the code of one of its codebook entries.
INLINE int code_position(int entry) {
    if constexpr (FORMAT == IQ1_M) return entry;
    if constexpr (FORMAT == IQ2_XXS) return 2 + entry / 4 * 8 + entry % 4;
    if constexpr (FORMAT == IQ2_XS) return 2 + 2 * entry;
    return 2 + entry;
}

// Field `index` of group `group`, where `words` hold `count` fields of `bits` for each group, lowest bits first.
INLINE u32 group_field(const u32 *words, int group, int count, int bits, int index) {
    const int first_bit = group * count * bits;
    return words[first_bit / 32] >> (first_bit % 32 + index * bits) & ((1u << bits) - 1);
}

// The bits of a codebook index above its code.
INLINE u32 high_index_bits(const u32 *rest, int group, int quarter) {
    const int entry = quarter / ENTRY_LANES;  // within the group
    if constexpr (FORMAT == IQ1_S) return group_field(rest, group / 2, 1, 16, 0) >> (group % 2 * 6 + entry * 3) & 7;
    if constexpr (FORMAT == IQ1_M) return group_field(rest, group, 2, 4, entry) & 7;
    if constexpr (FORMAT == IQ2_XS) return group_field(rest, group, 2, 8, entry) & 1;
    if constexpr (FORMAT == IQ2_S) return group_field(rest + 8, group, 2, 2, entry);
    if constexpr (FORMAT == IQ3_S) return group_field(rest, group, 4, 1, entry);
    return 0;
}

// In IQ2 and IQ3: four bits, which are set for the negative weights.
INLINE u32 sign_bits(const u32 *rest, int group, int quarter) {
    if constexpr (FORMAT == IQ2_S) return group_field(rest, group, 4, 4, quarter);
    if constexpr (FORMAT == IQ3_S) return group_field(rest + 2, group, 4, 4, quarter);
    // The others store 7 signs of 8. The last is whichever makes the number of negative weights even.
    const u32 seven = FORMAT == IQ2_XS ? group_field(rest, group, 2, 8, quarter / 2) >> 1
                                       : rest[group / 2] >> (group % 2 * 14 + quarter / 2 * 7) & 127;
    const u32 eight = seven | (__popc(seven) & 1) << 7;
    return eight >> quarter % 2 * 4 & 15;
}

// Negates byte i if bit i of `signs` is set. No magnitude in a codebook is 0, so nothing carries into the next byte.
INLINE u32 with_signs(u32 magnitudes, u32 signs) {
    const u32 ones = signs * 0x00204081u & field_mask(1);  // moves bit i to bit 8 i
    return (magnitudes ^ ones * 255) + ones;
}

// In IQ1, a weight is a level of -1, 0 or 1, with an offset of plus or minus 1/8. This returns 8 times four weights,
// so that they are whole numbers.
INLINE u32 with_offset(u32 levels, const u32 *rest, int group, int quarter) {
    const bool is_negative = FORMAT == IQ1_S ? group_field(rest, group / 2, 1, 16, 0) >> 15
                                             : group_field(rest, group, 2, 4, quarter / 2) >> 3;
    const u32 biased = (levels & field_mask(5)) << 3 ^ 0x80808080u;  // 128 more, so that no byte borrows
    return (is_negative ? biased - field_mask(1) : biased + field_mask(1)) ^ 0x80808080u;
}

INLINE u32 codebook_quants(const u32 *codebook, u32 code, const u32 *rest, int group, int quarter) {
    const u32 index = code | high_index_bits(rest, group, quarter) << 8;
    const u32 levels = codebook[index * ENTRY_LANES + quarter % ENTRY_LANES];
    if constexpr (IS_IQ1) return with_offset(levels, rest, group, quarter);
    else return with_signs(levels, sign_bits(rest, group, quarter));
}

// The step k of a group in a codebook format, whose integer scale is 2 k + 1.
INLINE int codebook_step(const u32 *rest, int group) {
    if constexpr (FORMAT == IQ1_S) return group_field(rest, group / 2, 1, 16, 0) >> 12 & 7;
    if constexpr (FORMAT == IQ1_M) return group_field(rest + 4, group / 4, 1, 16, 0) >> group % 4 * 3 & 7;
    if constexpr (FORMAT == IQ2_XS) return group_field(rest + 8, group, 1, 4, 0);
    if constexpr (FORMAT == IQ2_S) return group_field(rest + 10, group, 1, 4, 0);
    if constexpr (FORMAT == IQ3_S) return group_field(rest + 10, group / 2, 1, 4, 0);
    return rest[group / 2] >> 28;
}

// The float scale of a block in a codebook format, divided by whatever made its steps and levels whole.
INLINE float codebook_scale(const u32 *rest) {
    constexpr float FRACTION = FORMAT == IQ3_S ? 1.0f : FORMAT == IQ3_XXS ? 0.25f : 0.125f;
    if constexpr (FORMAT != IQ1_M) return FRACTION * half_of(rest[SCALE_BYTES / 4], 0);
    u32 half = 0;
    UNROLL for (int i = 0; i < 4; i++) half |= group_field(rest + 4, i, 1, 16, 0) >> 12 << 4 * i;
    return FRACTION * half_of(half, 0);
}

// Digit `place` of each of four TQ1_0 codes. Multiplying by 3^place drops the earlier digits, and multiplying by 3 once
// more carries the wanted digit out of the byte. So the codes are taken two at a time, with a spare byte above each.
INLINE u32 ternary_digits(u32 codes, int place) {
    constexpr u32 EVEN_BYTES = 0x00ff00ffu;
    const u32 power = place == 4 ? 81 : (place & 1 ? 3 : 1) * (place & 2 ? 9 : 1);
    const u32 even = ((codes & EVEN_BYTES) * power & EVEN_BYTES) * 3;
    const u32 odd = ((codes >> 8 & EVEN_BYTES) * power & EVEN_BYTES) * 3;
    return __byte_perm(even, odd, 0x7351);
}

// The digits, from 0 to 2, of a lane's four weights in TQ1_0. `codes` is its word of the plane.
INLINE u32 ternary_quants(u32 codes, const u32 *rest, int group, int quarter) {
    if (group < 10) return ternary_digits(codes, group / 2);
    if (group == 15) return ternary_digits(rest[4], quarter);
    return ternary_digits(word_of(make_uint4(rest[0], rest[1], rest[2], rest[3]), quarter), group - 10);
}
