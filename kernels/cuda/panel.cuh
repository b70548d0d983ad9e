// One warp's product of a panel of weights with TILES tiles of 8 rows, on the tensor cores, starting from zero.
// A lone row takes this path too, so its bits cannot differ from those that it has in a batch.

// The activations that a warp multiplies.
struct Tiles {
    const Inputs *first;
    int stride, rows, lane;

    INLINE bool has(int tile) const { return tile * TILE_ROWS < rows; }

    // A missing row is not fetched: a lone row would otherwise read as many bytes as the weights have.
    INLINE uint4 fragments(int tile, int index) const {
        return tile * TILE_ROWS + lane / 4 < rows ? first[tile * stride].fragments[index][lane]
                                                  : make_uint4(0, 0, 0, 0);
    }

    // Of the row that c[i] belongs to.
    INLINE float scale(int tile, int unit, int i) const {
        return first[tile * stride].scales[unit][lane % 4 * 2 + i % 2];
    }
};

#if LOW_BITS > 8

struct Panel {
    const uint4 *data;

    INLINE void load(const uint4 *panel, int) { data = panel; }

    template <int TILES> INLINE void multiply(const Tiles &x, float (&out)[TILES][4]) const {
        const uint4 *planes = data + SCALE_VECTORS + x.lane;
        _Pragma("unroll 4") for (int pair = 0; pair < 8; pair++)
            UNROLL for (int plane = 0; plane < (HIGH_BITS ? 2 : 1); plane++) {
                const uint4 first = planes[(16 * plane + 2 * pair) * WARP];
                const uint4 second = planes[(16 * plane + 2 * pair + 1) * WARP];
                UNROLL for (int tile = 0; tile < TILES; tile++) {
                    if (!x.has(tile)) continue;
                    const uint4 b = x.fragments(tile, pair);
                    mma_halves(out[tile], first, b.x, b.y);
                    mma_halves(out[tile], second, b.z, b.w);
                }
            }
        UNROLL for (int tile = 0; tile < TILES; tile++)
            UNROLL for (int i = 0; i < 4; i++)
                if (x.has(tile))
                    out[tile][i] = out[tile][i] * ((const float *)data)[x.lane / 4 + 8 * (i / 2)] * x.scale(tile, 0, i);
    }
};

#else

// A lane's share of a panel, in registers, so that the next can be on its way while this one is multiplied.
struct Panel {
    uint4 planes[LOW_BITS + HIGH_BITS], scales[2];  // the scales of rows g and g + 8
    u16 d[2];

    INLINE void load(const uint4 *panel, int lane) {
        UNROLL for (int i = 0; i < LOW_BITS + HIGH_BITS; i++) planes[i] = panel[SCALE_VECTORS + i * WARP + lane];
        UNROLL for (int half = 0; half < 2; half++) {
            scales[half] = panel[lane / 4 + 8 * half];
            d[half] =
                SCALES == SCALES_BYTE ? ((const u16 *)(panel + STRIP_ROWS))[lane / 4 + 8 * half] : (u16)scales[half].x;
        }
    }

    INLINE u32 fields(int first, int bits, int word) const {
        return word_of(planes[first + word * bits / 32], word * bits / 8 % 4) >> word * bits % 8 & field_mask(bits);
    }

    // Four signed bytes. Adding 128 - ZERO cannot carry from one into the next, and flipping the top bit takes 128 off.
    INLINE u32 quants(int word) const {
        u32 value = fields(0, LOW_BITS, word);
        if constexpr (HIGH_BITS > 0) value |= fields(LOW_BITS, HIGH_BITS, word) << LOW_BITS;
        return ZERO ? (value + (128 - ZERO) * 0x01010101u) ^ 0x80808080u : value;
    }

    INLINE void multiply_unit(const Tiles &x, int tile, int unit, const u32 (&a)[4], u32 b0, u32 b1, int (&sums)[4],
                              float (&out)[4]) const {
        if constexpr (SCALES == SCALES_PLAIN) {
            // A sum begun at the bits of 1.5 · 2^23 ends as that float plus the sum, which spares a slow conversion.
            constexpr int START = 0x4b400000;
            int c[4] = {START, START, START, START};
            mma_bytes_32(c, a, b0, b1);
            UNROLL for (int i = 0; i < 4; i++) {
                const float factor = half_of(word_of(scales[i / 2], unit / 2), unit % 2) * x.scale(tile, unit, i);
                out[i] = fmaf(__int_as_float(c[i]) - __int_as_float(START), factor, out[i]);
            }
        } else if constexpr (SCALES == SCALES_SIX_BIT) {
            int c[4] = {};
            mma_bytes_32(c, a, b0, b1);
            UNROLL for (int i = 0; i < 4; i++)
                sums[i] += c[i] * byte_of(six_bit_word(scales[i / 2], unit / 4), unit % 4);
        } else {
            UNROLL for (int half = 0; half < 2; half++) {
                int c[4] = {};
                mma_bytes_16(c, a[2 * half], a[2 * half + 1], half ? b1 : b0);
                UNROLL for (int i = 0; i < 4; i++)
                    sums[i] += c[i] * byte_of(word_of(scales[i / 2], unit / 2), unit % 2 * 2 + half);
            }
        }
    }

    // Each unit's min times its sum of activations. Those sums do not fit a byte, so they come in two parts.
    INLINE void multiply_mins(const Tiles &x, int tile, int (&c)[4]) const {
        const u32 sums = ((const u32 *)x.first[tile * x.stride].sums)[x.lane];
        u32 mins[2];
        UNROLL for (int half = 0; half < 2; half++)
            mins[half] = x.lane % 2 ? six_bit_word(scales[half], 3) : six_bit_word(scales[half], 2);
        const bool is_high = x.lane % 4 < 2;
        mma_bytes_16(c, mins[0], mins[1], is_high ? sums : 0);
        UNROLL for (int i = 0; i < 4; i++) c[i] *= 32;
        mma_bytes_16(c, mins[0], mins[1], is_high ? 0 : sums);
    }

    template <int TILES> INLINE void multiply(const Tiles &x, float (&out)[TILES][4]) const {
        u32 a[UNITS][4];
        UNROLL for (int word = 0; word < 4 * UNITS; word++) a[word / 4][word % 4] = quants(word);
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            if (!x.has(tile)) continue;
            int sums[4] = {}, mins[4] = {};
            UNROLL for (int unit = 0; unit < UNITS; unit += 2) {
                const uint4 b = x.fragments(tile, unit / 2);
                multiply_unit(x, tile, unit, a[unit], b.x, b.y, sums, out[tile]);
                multiply_unit(x, tile, unit + 1, a[unit + 1], b.z, b.w, sums, out[tile]);
            }
            if (SCALES == SCALES_PLAIN) continue;
            if (SCALES == SCALES_SIX_BIT) multiply_mins(x, tile, mins);
            UNROLL for (int i = 0; i < 4; i++) {
                float value = (float)sums[i] * float_from_half(d[i / 2]);
                if (SCALES == SCALES_SIX_BIT) value = fmaf((float)mins[i], -half_of(scales[i / 2].x, 1), value);
                out[tile][i] = value * x.scale(tile, 0, i);
            }
        }
    }
};

#endif
