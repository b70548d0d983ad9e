// One warp's product of a panel of weights with TILES tiles of 8 rows, on the tensor cores, starting from zero.
// A lone row takes this path too, so its result has the same bits as it would in a batch.

// The activations that a warp multiplies: one panel of each of its tiles, which lie `stride` apart.
struct InputTiles {
    const Inputs *first;
    int stride, rows, lane;

    INLINE bool has_tile(int tile) const { return tile * TILE_ROWS < rows; }

    // The lane's B operands for two products. A missing row is not fetched: a lone row would otherwise read as many
    // bytes as the weights have.
    INLINE uint4 fragments(int tile, int index) const {
        return tile * TILE_ROWS + lane / 4 < rows ? first[tile * stride].fragments[index][lane]
                                                  : make_uint4(0, 0, 0, 0);
    }

    // The scale of the row that c[i] belongs to.
    INLINE float scale(int tile, int unit, int i) const {
        return first[tile * stride].scales[unit][lane % 4 * 2 + i % 2];
    }
};

#if LOW_BITS > 8

// A panel of float weights. It is too large for registers, so it is read as it is multiplied.
struct Panel {
    const uint4 *data;

    INLINE void load(const uint4 *panel, int) { data = panel; }

    template <int TILES> INLINE void multiply(const InputTiles &x, const u32 *, float (&out)[TILES][4]) const {
        const uint4 *planes = data + SCALE_VECTORS + x.lane;
        _Pragma("unroll 4") for (int pair = 0; pair < 8; pair++)
            UNROLL for (int plane = 0; plane < (HIGH_BITS ? 2 : 1); plane++) {
                const uint4 first = planes[(16 * plane + 2 * pair) * WARP];
                const uint4 second = planes[(16 * plane + 2 * pair + 1) * WARP];
                UNROLL for (int tile = 0; tile < TILES; tile++) {
                    if (!x.has_tile(tile)) continue;
                    const uint4 b = x.fragments(tile, pair);
                    mma_halves(out[tile], first, b.x, b.y);
                    mma_halves(out[tile], second, b.z, b.w);
                }
            }
        UNROLL for (int tile = 0; tile < TILES; tile++)
            UNROLL for (int i = 0; i < 4; i++)
                if (x.has_tile(tile))
                    out[tile][i] = out[tile][i] * ((const float *)data)[x.lane / 4 + 8 * (i / 2)] * x.scale(tile, 0, i);
    }
};

#else

// A lane's share of a quantised panel, in registers, so that the next panel can load while this one is multiplied.
struct Panel {
    uint4 planes[LANE_VECTORS];
    Scales scales[2];  // of rows g and g + 8
    const uint4 *data;

    // In these formats, two panels' scales would not fit in registers. So they are only prefetched, and loaded on use.
    static constexpr bool DEFERS_SCALES = HAS_OFFSETS || IS_IQ2 || IS_IQ3 || FORMAT == IQ1_M;

    INLINE void load(const uint4 *panel, int lane) {
        data = panel;
        UNROLL for (int i = 0; i < LANE_VECTORS; i++) planes[i] = panel[SCALE_VECTORS + plane_vector(i, lane)];
        if constexpr (DEFERS_SCALES) prefetch_line(panel + lane * SCALE_VECTORS / WARP);
        else load_scales(lane);
    }

    INLINE void load_scales(int lane) {
        UNROLL for (int half = 0; half < 2; half++) scales[half].load(data, lane / 4 + 8 * half);
    }

    // Word `index` of the lane's planes.
    INLINE u32 plane_word_at(int index) const { return word_of(planes[index / 4], index % 4); }

    // The four quants of the lane's word. Q2_K's s · q fits a byte, so it is multiplied once here, and not for each
    // tile.
    INLINE u32 quants(int word, int lane, const u32 *codebook) const {
        const u32 high = HIGH_BITS ? plane_word_at(4 * LOW_BITS + word * HIGH_BITS / 8) : 0;
        const u32 value =
            quants_of(plane_word_at(low_plane_word_of(word)), high, word, lane, scales[word % 2], codebook);
        return FORMAT == Q2_K ? value * scales[word % 2].s(word / 2) : value;
    }

    // An integer product, as floats. A sum that starts from the bits of the float 1.5 · 2^23 ends as the bits of that
    // float plus the sum, which spares a slow conversion from int to float.
    static INLINE void multiply_to_floats(float (&products)[4], const u32 (&a)[4], u32 b0, u32 b1) {
        constexpr int START = 0x4b400000;
        int c[4] = {START, START, START, START};
        mma_bytes_32(c, a, b0, b1);
        UNROLL for (int i = 0; i < 4; i++) products[i] = __int_as_float(c[i]) - __int_as_float(START);
    }

    // Multiplies one unit of 32 columns. With HAS_UNIT_BLOCKS it adds the result to `out`. Otherwise it adds s · q · x
    // to `sums`, and for Q2_K, m · x to `mins`. formats/quants.cuh defines the letters.
    INLINE void multiply_unit(const InputTiles &x, int tile, int unit, const u32 (&a)[4], u32 b0, u32 b1,
                              int (&sums)[4], int (&mins)[4], float (&out)[4]) const {
        constexpr u32 ONES = 0x01010101u;
        if constexpr (HAS_UNIT_BLOCKS) {
            float products[4], totals[4];
            multiply_to_floats(products, a, b0, b1);
            if constexpr (HAS_OFFSETS) multiply_to_floats(totals, {ONES, ONES, ONES, ONES}, b0, b1);
            UNROLL for (int i = 0; i < 4; i++) {
                const float scale = x.scale(tile, unit, i);
                const float d = scales[i / 2].d(unit);
                if constexpr (HAS_OFFSETS)
                    out[i] = fmaf(fmaf(products[i], d, totals[i % 2] * scales[i / 2].e(unit)), scale, out[i]);
                else out[i] = fmaf(products[i], d * scale, out[i]);
            }
        } else if constexpr (FORMAT == Q2_K) {
            u32 m[4];
            UNROLL for (int i = 0; i < 4; i++) m[i] = ONES * scales[i % 2].m(2 * unit + i / 2);
            mma_bytes_32(sums, a, b0, b1);
            mma_bytes_32(mins, m, b0, b1);
        } else if constexpr (IS_TERNARY) {
            mma_bytes_32(sums, a, b0, b1);
        } else if constexpr (HAS_UNIT_STEPS) {
            int c[4] = {};
            mma_bytes_32(c, a, b0, b1);
            UNROLL for (int i = 0; i < 4; i++) sums[i] += c[i] * scales[i / 2].s(2 * unit);
        } else {
            UNROLL for (int half = 0; half < 2; half++) {
                int c[4] = {};
                mma_bytes_16(c, a[2 * half], a[2 * half + 1], half ? b1 : b0);
                UNROLL for (int i = 0; i < 4; i++) sums[i] += c[i] * scales[i / 2].s(2 * unit + half);
            }
        }
    }

    // Adds up each unit's min times its sum of activations. Those sums do not fit a byte, so they come in two parts.
    INLINE void multiply_mins(const InputTiles &x, int tile, int (&c)[4]) const {
        const u32 sums = ((const u32 *)x.first[tile * x.stride].sums)[x.lane];
        u32 mins[2];
        UNROLL for (int half = 0; half < 2; half++)
            mins[half] = x.lane % 2 ? scales[half].six_bits(3) : scales[half].six_bits(2);
        const bool is_high = x.lane % 4 < 2;
        mma_bytes_16(c, mins[0], mins[1], is_high ? sums : 0);
        UNROLL for (int i = 0; i < 4; i++) c[i] *= 32;
        mma_bytes_16(c, mins[0], mins[1], is_high ? 0 : sums);
    }

    // out[tile] = the panel · that tile of x, as each lane's c[0] to c[3].
    template <int TILES> INLINE void multiply(const InputTiles &x, const u32 *codebook, float (&out)[TILES][4]) {
        if constexpr (DEFERS_SCALES) load_scales(x.lane);
        u32 a[UNITS][4];
        UNROLL for (int word = 0; word < 4 * UNITS; word++) a[word / 4][word % 4] = quants(word, x.lane, codebook);
        if (HAS_CODEBOOK && TILES == 1) hold_back_loads();  // The lookups in flight leave no registers for activations.
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            if (!x.has_tile(tile)) continue;
            int sums[4] = {};
            int mins[4] = {};
            UNROLL for (int unit = 0; unit < UNITS; unit += 2) {
                if (HAS_OFFSETS && TILES == 1) hold_back_loads();
                const uint4 b = x.fragments(tile, unit / 2);
                multiply_unit(x, tile, unit, a[unit], b.x, b.y, sums, mins, out[tile]);
                multiply_unit(x, tile, unit + 1, a[unit + 1], b.z, b.w, sums, mins, out[tile]);
            }
            if (HAS_UNIT_BLOCKS) continue;
            if (HAS_SIX_BIT_MINS) multiply_mins(x, tile, mins);
            UNROLL for (int i = 0; i < 4; i++) {
                float value = (float)sums[i] * scales[i / 2].d(0);
                if (HAS_MINS) value = fmaf((float)mins[i], scales[i / 2].e(0), value);
                out[tile][i] = value * x.scale(tile, 0, i);
            }
        }
    }
};

#endif
