// One warp's product of a panel of weights with TILES tiles of 8 rows, on the tensor cores, starting from zero.
// A lone row takes this path too, so its result has the same bits as it would in a batch.

#if LOW_BITS > 8
typedef HalfInputs Inputs;
#else
typedef QuantInputs Inputs;
#endif

// The activations that a warp multiplies: one panel of each of its tiles, which lie `stride` apart.
// Where ARE_ALL_READ, rows beyond `rows` hold anything at all, which affects only their own products.
template <bool ARE_ALL_READ> struct InputTiles {
    const Inputs *first;
    int stride, rows, lane;

    INLINE bool has_tile(int tile) const { return ARE_ALL_READ || tile * TILE_ROWS < rows; }
    INLINE const Inputs &operator[](int tile) const { return first[tile * stride]; }

    // The lane's B operands for two products. A missing row is not fetched from global memory: a lone row would
    // otherwise read as many bytes as the weights have.
    INLINE uint4 fragments(int tile, int index) const {
        const bool is_read = ARE_ALL_READ || tile * TILE_ROWS + lane / 4 < rows;
        return is_read ? (*this)[tile].fragments[index][lane] : make_uint4(0, 0, 0, 0);
    }

    // The panel's scales of the two rows that c[0] and c[1] belong to, as do c[2] and c[3].
    INLINE float2 scales(int tile) const { return ((const float2 *)(*this)[tile].scales)[lane % 4]; }
};

#if LOW_BITS > 8

// A warp's panel of float weights. It is too large for registers, so it is read as it is multiplied.
template <int STEP> struct Panel {
    const uint4 *data;

    INLINE Panel(const uint4 *first, bool, int) : data(first) {}
    INLINE void begin(bool, int) {}

    template <int TILES, typename Tiles> INLINE void multiply(const Tiles &x, const u32 *, float (&out)[TILES][4]) {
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
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            if (!x.has_tile(tile)) continue;
            const float2 scales = x.scales(tile);
            UNROLL for (int i = 0; i < 4; i++)
                out[tile][i] =
                    out[tile][i] * ((const float *)data)[x.lane / 4 + 8 * (i / 2)] * (i % 2 ? scales.y : scales.x);
        }
        data += STEP * PANEL_VECTORS;
    }
};

#else

// An integer sum that starts from the bits of the float 1.5 · 2^23 ends as the bits of that float plus the sum. This
// spares a slow conversion from int to float.
constexpr int FLOAT_START_BITS = 0x4b400000;
constexpr float FLOAT_START = 12582912.0f;

// A lane's share of a quantised panel, in registers. The warp's next panel is STEP further on. As soon as a register
// has been multiplied, the next panel's bits are loaded into it. formats/quants.cuh defines the letters.
template <int STEP> struct Panel {
    static constexpr bool IS_MEMORY_BOUND = STEP > 2;  // as it is with few rows
    // Where registers are too few to refill them early, each panel is loaded from L2 as it begins.
    static constexpr bool REFILLS = !(IS_TURING && HAS_UNIT_BLOCKS);
    uint4 planes[LANE_VECTORS] = {};
    Scales scales[2];  // of rows g and g + 8
    const uint4 *lane_data;   // the panel's start, moved on by the lane's place in a plane
    const uint4 *prefetched;  // likewise, by the lane's share of the panel
    bool has_next;

    INLINE Panel(const uint4 *first, bool exists, int lane)
        : lane_data(first + plane_vector(0, lane)), prefetched(first + lane * PANEL_VECTORS / WARP) {
        if (REFILLS && exists) load_planes();
    }

    INLINE void load_planes() {
        UNROLL for (int i = 0; i < LANE_VECTORS; i++) planes[i] = lane_data[SCALE_VECTORS + plane_vector(i, 0)];
    }

    // Loads this panel's scales, and starts the next panel on its way to L2. Where instructions are the limit and not
    // memory, the last panel is its own next, which spares each load a condition.
    INLINE void begin(bool has_next_panel, int lane) {
        const uint4 *data = lane_data - plane_vector(0, lane);
        UNROLL for (int half = 0; half < 2; half++) scales[half].load(data, lane / 4 + 8 * half);
        if (!REFILLS) load_planes();
        has_next = has_next_panel || !IS_MEMORY_BOUND;
        const int step = has_next_panel ? STEP * PANEL_VECTORS : 0;
        lane_data += step;
        prefetched += step;
        if (has_next) prefetch_line(prefetched);
    }

    // Loads the next panel's vectors in place of those whose last use was in this pair of units.
    INLINE void refill(int pair) {
        constexpr int LOW_VECTORS = LOW_BITS * ENTRY_LANES;
        UNROLL for (int i = 0; i < LANE_VECTORS; i++) {
            const int end_word = i < LOW_VECTORS ? (i + 1) * 32 / LOW_VECTORS
                                                 : (i + 1 - LOW_VECTORS) * 32 / (HIGH_BITS ? HIGH_BITS : 1);
            if ((end_word - 1) / 8 == pair && has_next) planes[i] = lane_data[SCALE_VECTORS + plane_vector(i, 0)];
        }
    }

    // Word `index` of the lane's planes.
    INLINE u32 plane_word_at(int index) const { return word_of(planes[index / 4], index % 4); }
    INLINE u32 low_word(int word) const { return plane_word_at(low_plane_word_of(word)); }
    INLINE u32 high_word(int word) const { return HIGH_BITS ? plane_word_at(4 * LOW_BITS + word * HIGH_BITS / 8) : 0; }

    // The A operand of a unit: its q.
    INLINE void load_quants(u32 (&a)[4], int unit, int lane, const u32 *codebook) const {
        UNROLL for (int i = 0; i < 4; i++) {
            const int word = 4 * unit + i;
            a[i] = quants_of(low_word(word), high_word(word), word, lane, scales[i % 2], codebook);
        }
    }

    // Two A operands of a unit, whose products are summed apart. In Q2_K they are s · q, which fits a byte, and m.
    // In Q6_K they are the signed bytes for which s · q = first + 256 · second.
    INLINE void load_folded(u32 (&first)[4], u32 (&second)[4], int unit, int lane) const {
        UNROLL for (int i = 0; i < 4; i++) {
            const int word = 4 * unit + i;
            const u32 quants = stored_quants(low_word(word), high_word(word), word);
            const u32 s = scales[i % 2].s(word / 2);
            if constexpr (FORMAT == Q2_K) {
                first[i] = quants * s;
                second[i] = field_mask(1) * scales[i % 2].m(word / 2);
            } else {
                // Two products at a time, in 16 bits each. Adding 128 to both of a product's bytes keeps it positive.
                const u32 offset = 0x80808080u - s * (ZERO * 0x00010001u);
                const u32 even = (quants & 0x00ff00ffu) * s + offset;
                const u32 odd = __byte_perm(quants, 0, 0x4341) * s + offset;
                first[i] = __byte_perm(even, odd, 0x6240) ^ 0x80808080u;
                second[i] = __byte_perm(even, odd, 0x7351) ^ 0x80808080u;
            }
        }
    }

    // Adds one unit's product to `out`, in a format whose blocks are units. `x_scales` are of c[0]'s and c[1]'s rows.
    INLINE void add_unit(float (&out)[4], int unit, const u32 (&a)[4], u32 b0, u32 b1, float2 x_scales) const {
        constexpr u32 ONES = 0x01010101u;
        int c[4] = {FLOAT_START_BITS, FLOAT_START_BITS, FLOAT_START_BITS, FLOAT_START_BITS};
        int x_sums[4] = {FLOAT_START_BITS, FLOAT_START_BITS, FLOAT_START_BITS, FLOAT_START_BITS};
        mma_bytes_32(c, a, b0, b1);
        if constexpr (HAS_OFFSETS) mma_bytes_32(x_sums, {ONES, ONES, ONES, ONES}, b0, b1);
        UNROLL for (int i = 0; i < 4; i++) {
            const float d = scales[i / 2].d(unit);
            const float x_scale = i % 2 ? x_scales.y : x_scales.x;
            if constexpr (FORMAT == MXFP4) {  // Its d may be so large that FLOAT_START · d would overflow.
                out[i] = fmaf(__int_as_float(c[i]) - FLOAT_START, d * x_scale, out[i]);
                continue;
            }
            float value = fmaf(__int_as_float(c[i]), d, -FLOAT_START * d);  // d is a half, so FLOAT_START · d is exact.
            if constexpr (HAS_OFFSETS)
                value = fmaf(__int_as_float(x_sums[i % 2]) - FLOAT_START, scales[i / 2].e(unit), value);
            out[i] = fmaf(value, x_scale, out[i]);
        }
    }

    // Adds one unit's s · q · x to `sums`, in a format whose blocks are panels. `s` is [group of 16][row g, g + 8].
    static INLINE void add_unit(int (&sums)[4], const int (&s)[2][2], const u32 (&a)[4], u32 b0, u32 b1) {
        if constexpr (IS_TERNARY) {
            mma_bytes_32(sums, a, b0, b1);
        } else if constexpr (HAS_UNIT_STEPS) {
            int c[4] = {};
            mma_bytes_32(c, a, b0, b1);
            UNROLL for (int i = 0; i < 4; i++) sums[i] += c[i] * s[0][i / 2];
        } else {
            UNROLL for (int half = 0; half < 2; half++) {
                int c[4] = {};
                mma_bytes_16(c, a[2 * half], a[2 * half + 1], half ? b1 : b0);
                UNROLL for (int i = 0; i < 4; i++) sums[i] += c[i] * s[half][i / 2];
            }
        }
    }

    // The A operand that multiplies `unit_sums`: each unit's m as a half, twice over. That product is exact.
    INLINE uint4 six_bit_mins(int lane) const {
        u32 mins[2];
        UNROLL for (int half = 0; half < 2; half++) {
            const u32 bytes = (lane % 4 < 2 ? scales[half].six_bits(2) : scales[half].six_bits(3)) >> lane % 2 * 16;
            mins[half] = pack_halves((float)(u8)bytes, (float)(u8)(bytes >> 8));
        }
        return make_uint4(mins[0], mins[1], mins[0], mins[1]);
    }

    // out[tile] = the panel · that tile of x, as each lane's c[0] to c[3].
    template <int TILES, typename Tiles>
    INLINE void multiply(const Tiles &x, const u32 *codebook, float (&out)[TILES][4]) {
        // Folding s into the weights costs once what multiplying by s costs for each tile. The sums are the same.
        constexpr bool FOLDS = FORMAT == Q2_K || (FORMAT == Q6_K && TILES > 1);
        int sums[TILES][4] = {};
        int second_sums[TILES][4] = {};
        UNROLL for (int pair = 0; pair < UNITS / 2; pair++) {
            u32 a[2][4], second[2][4];
            int s[2][2][2];
            UNROLL for (int j = 0; j < 2; j++) {
                UNROLL for (int i = 0; i < 4; i++) s[j][i / 2][i % 2] = scales[i % 2].s(4 * pair + 2 * j + i / 2);
                if constexpr (FOLDS) load_folded(a[j], second[j], 2 * pair + j, x.lane);
                else load_quants(a[j], 2 * pair + j, x.lane, codebook);
            }
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                const uint4 b = x.fragments(tile, pair);
                if constexpr (HAS_UNIT_BLOCKS) {
                    const float4 x_scales = x[tile].unit_scales[pair][x.lane % 4];
                    add_unit(out[tile], 2 * pair, a[0], b.x, b.y, make_float2(x_scales.x, x_scales.y));
                    add_unit(out[tile], 2 * pair + 1, a[1], b.z, b.w, make_float2(x_scales.z, x_scales.w));
                } else if constexpr (FOLDS) {
                    mma_bytes_32(sums[tile], a[0], b.x, b.y);
                    mma_bytes_32(second_sums[tile], second[0], b.x, b.y);
                    mma_bytes_32(sums[tile], a[1], b.z, b.w);
                    mma_bytes_32(second_sums[tile], second[1], b.z, b.w);
                } else {
                    add_unit(sums[tile], s[0], a[0], b.x, b.y);
                    add_unit(sums[tile], s[1], a[1], b.z, b.w);
                }
            }
            if (REFILLS) refill(pair);
            if (HAS_CODEBOOK && TILES == 1)
                hold_back_loads();  // All the lookups at once would need too many registers.
        }
        if constexpr (HAS_UNIT_BLOCKS) return;

        const uint4 min_operand = HAS_SIX_BIT_MINS ? six_bit_mins(x.lane) : uint4{};
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            float mins[4] = {};
            if constexpr (HAS_SIX_BIT_MINS) {
                const uint2 unit_sums = x[tile].unit_sums[x.lane];
                mma_halves(mins, min_operand, unit_sums.x, unit_sums.y);
            }
            const float2 x_scales = x.scales(tile);
            UNROLL for (int i = 0; i < 4; i++) {
                if constexpr (FORMAT == Q2_K) mins[i] = (float)second_sums[tile][i];
                else if constexpr (FOLDS) sums[tile][i] += 256 * second_sums[tile][i];
                float value = (float)sums[tile][i] * scales[i / 2].d(0);
                if constexpr (HAS_MINS) value = fmaf(mins[i], scales[i / 2].e(0), value);
                out[tile][i] = value * (i % 2 ? x_scales.y : x_scales.x);
            }
        }
    }
};

#endif
