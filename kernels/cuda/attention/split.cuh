// A block's attention over one split: 128 positions of one KV head, for up to MAX_TILES tiles of 16 queries.
//
// For Q · K each warp takes two pages, and for P · V a quarter of the dimensions. So each key and value goes from
// global memory to the registers of one warp, is decoded once, and serves all of the block's queries there. What the
// warps share through shared memory is Q, and the softmax's weights P, which are fewer bytes than K and V would be.
//
// Lane (g, t) is lane 4 g + t of a warp: runtime/ptx.cuh says which parts of a matrix it holds. It has queries g and
// g + 8 of each tile, and tokens 4 t to 4 t + 3 of a page.

constexpr int WARPS = 4;
constexpr int SPLIT_TOKENS = 128;
constexpr int SPLIT_PAGES = SPLIT_TOKENS / PAGE_TOKENS;
constexpr int TILE_QUERIES = 16;
constexpr int MAX_QUERIES = MAX_TILES * TILE_QUERIES;
constexpr int WARP_DIMS = DIM >= 128 ? DIM / WARPS : DIM == 96 ? 32 : 16;  // In a small head, some warps have none.
constexpr int WARP_PRODUCTS = WARP_DIMS / 8;  // of P · V, for a tile and a page
constexpr int LANE_VALUES = WARP_DIMS / 4;    // of each query's output

typedef Partial<LANE_VALUES> LanePartial;

// Whether outputs take half of the registers. Otherwise loops are unrolled further, to have more loads in flight.
template <int TILES> constexpr bool IS_SHORT_OF_REGISTERS = TILES * LANE_VALUES >= 32;

// What the block's warps share.
struct BlockQueries {
    uint4 queries[MAX_TILES][2 * CHUNKS][WARP];   // A operands, as halves
    uint4 weights[MAX_TILES][SPLIT_PAGES][WARP];  // likewise
    float4 maxima[2][MAX_QUERIES];                // of each warp's scores, by split % 2
    float scales[MAX_QUERIES];                    // by which Q · K becomes a score
    int first_visible[MAX_QUERIES], last_visible[MAX_QUERIES];
};

// One KV head of one sequence, from position `begin` up to `end`. The table's other entries must not be followed.
struct VisibleKv {
    const u8 *cache;
    const int *pages;
    int kv_heads, kv_head, begin, end;

    INLINE int first_page() const { return begin / PAGE_TOKENS; }
    INLINE int last_page() const { return (end - 1) / PAGE_TOKENS; }
    INLINE const u8 *page(int index) const { return cache + head_offset(pages[index], kv_heads, kv_head); }
};

// Eight lanes write a query as halves. One that is too large for halves is divided by a power of two, since clamping
// would change its direction. Within a chunk, lane t of the tensor cores has dimensions 8 t to 8 t + 7.
INLINE void load_query(BlockQueries &block, int slot, const float *query, int dim, float scale) {
    const int part = threadIdx.x % 8;
    float values[CHUNKS][4];
    u32 largest = 0;
    UNROLL for (int i = 0; i < 4 * CHUNKS; i++) {
        const int d = i / 4 * 32 + 4 * part + i % 4;
        values[i / 4][i % 4] = d < dim ? query[d] : 0.0f;
        largest = max(largest, magnitude_bits(values[i / 4][i % 4]));
    }
    const u32 exponent = max(warp_reduce_max(largest, 8) >> 23, 127u + 14) - 14;
    const float inverse = __uint_as_float((254 - exponent) << 23);
    if (part == 0) block.scales[slot] = scale * __uint_as_float(exponent << 23);
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        u32 *a = (u32 *)&block.queries[slot / TILE_QUERIES][2 * chunk + part % 2][slot % 8 * 4 + part / 2];
        const float(&x)[4] = values[chunk];
        a[slot / 8 % 2] = pack_halves(x[0] * inverse, x[1] * inverse);
        a[slot / 8 % 2 + 2] = pack_halves(x[2] * inverse, x[3] * inverse);
    }
}

// The scores of the lane's queries for its tokens of two pages: [query][page][token]. An unseen token's is -inf.
// If `is_all_seen`, every query sees the whole split.
template <int TILES>
INLINE void score_pages(float (&scores)[2 * TILES][8], const BlockQueries &block, const VisibleKv &kv, int first_page,
                        float cap, bool is_all_seen) {
    const int lane = threadIdx.x % WARP;
    const int g = lane / 4;
    const int t = lane % 4;
    const u8 *pages[2] = {kv.page(max(first_page, kv.first_page())), kv.page(min(first_page + 1, kv.last_page()))};
    if constexpr (!IS_LATENT)
        UNROLL for (int first = 0; first < VALUE_BYTES; first += 16 * 128) {
            const int offset = first + lane % 16 * 128;
            if (offset < VALUE_BYTES) prefetch_line((lane < 16 ? pages[0] : pages[1]) + VALUES_START + offset);
        }

    float products[TILES][4][4] = {};
    _Pragma("unroll (IS_SHORT_OF_REGISTERS<TILES> ? 2 - QUANTISED_KEYS : 4)")
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        uint4 keys[4];
        UNROLL for (int j = 0; j < 4; j++) {
            const int token = g / 2 * 4 + j % 2 * 2 + g % 2;
            keys[j] = load_halves<QUANTISED_KEYS, 8>(pages[j / 2], token * DIM + 32 * chunk + 8 * t);
        }
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            const uint4 first = block.queries[tile][2 * chunk][lane];
            const uint4 second = block.queries[tile][2 * chunk + 1][lane];
            UNROLL for (int j = 0; j < 4; j++) mma_halves(products[tile][j], first, keys[j].x, keys[j].y);
            UNROLL for (int j = 0; j < 4; j++) mma_halves(products[tile][j], second, keys[j].z, keys[j].w);
        }
    }

    UNROLL for (int q = 0; q < 2 * TILES; q++) {
        const float scale = block.scales[8 * q + g];
        UNROLL for (int i = 0; i < 8; i++) scores[q][i] = products[q / 2][i / 2][q % 2 * 2 + i % 2] * scale;
    }
    if (cap > 0)
        UNROLL for (int i = 0; i < 16 * TILES; i++) scores[i / 8][i % 8] = soft_cap(scores[i / 8][i % 8], cap);
    if (is_all_seen) return;
    UNROLL for (int q = 0; q < 2 * TILES; q++) {
        const int first_visible = block.first_visible[8 * q + g];
        const u32 span = block.last_visible[8 * q + g] - first_visible;
        UNROLL for (int i = 0; i < 8; i++) {
            const int position = (first_page + i / 4) * PAGE_TOKENS + 4 * t + i % 4;
            if ((u32)(position - first_visible) > span) scores[q][i] = minus_infinity();
        }
    }
}

// The products of P · V come in groups of up to 8. Column g of a group's product j is dimension g · size + j of the
// group, so that a lane loads neighbouring values, and ends with neighbouring outputs.
INLINE constexpr int size_of_group(int group) { return WARP_PRODUCTS - 8 * group < 8 ? WARP_PRODUCTS - 8 * group : 8; }

// The dimension of a lane's output `index`.
INLINE int output_dimension(int index) {
    const int t = threadIdx.x % 4;
    return threadIdx.x / WARP * WARP_DIMS + index / 16 * 64 + 2 * t * size_of_group(index / 16) + index % 16;
}

// Adds one page's P · V to `products`, for this group and the later ones. What an earlier request left in the page may
// be NaN, which a weight of 0 would not hide, so only the tokens in `seen_tokens` (a bit for each of four) are read.
template <int TILES, int GROUP = 0>
INLINE void weigh_values(float (&products)[TILES][WARP_PRODUCTS][4], const uint4 (&weights)[TILES], const u8 *values,
                         u32 seen_tokens) {
    constexpr int SIZE = size_of_group(GROUP);
    const int lane = threadIdx.x % WARP;
    const int first = lane % 4 * 4 * DIM + threadIdx.x / WARP * WARP_DIMS + 64 * GROUP + lane / 4 * SIZE;
    uint4 tokens[4] = {};
    UNROLL for (int i = 0; i < 4; i++)
        if (seen_tokens >> i & 1) tokens[i] = load_halves<QUANTISED_VALUES, SIZE>(values, first + i * DIM);
    UNROLL for (int j = 0; j < SIZE; j++) {
        const u32 halves = j % 2 ? 0x7632 : 0x5410;
        const u32 b0 = __byte_perm(word_of(tokens[0], j / 2), word_of(tokens[1], j / 2), halves);
        const u32 b1 = __byte_perm(word_of(tokens[2], j / 2), word_of(tokens[3], j / 2), halves);
        UNROLL for (int tile = 0; tile < TILES; tile++)
            mma_halves(products[tile][8 * GROUP + j], weights[tile], b0, b1);
    }
    if constexpr (8 * GROUP + SIZE < WARP_PRODUCTS)
        weigh_values<TILES, GROUP + 1>(products, weights, values, seen_tokens);
}

// Merges one split into the lane's `totals`. `kv` is what any query sees of it. Every thread must call.
template <int TILES>
INLINE void attend_split(LanePartial (&totals)[2 * TILES], BlockQueries &block, const VisibleKv &kv, int split,
                         float cap, bool is_all_seen) {
    const int lane = threadIdx.x % WARP;
    const int warp = threadIdx.x / WARP;
    const int own_page = split * SPLIT_PAGES + 2 * warp;
    const bool has_pages = own_page + 1 >= kv.first_page() && own_page <= kv.last_page();
    float scores[2 * TILES][8] = {};
    if (has_pages) score_pages<TILES>(scores, block, kv, own_page, cap, is_all_seen);
    UNROLL for (int q = 0; q < 2 * TILES; q++) {
        float largest = NO_SCORE;
        if (has_pages) {
            UNROLL for (int i = 0; i < 8; i++) largest = fmaxf(largest, scores[q][i]);
            largest = warp_reduce_max(largest, 4);
        }
        if (lane % 4 == 0) ((float *)&block.maxima[split % 2][8 * q + lane / 4])[warp] = largest;
    }
    __syncthreads();

    const auto max_score = [&](int q) {  // It is read twice, which spares registers in between.
        const float4 maxima = block.maxima[split % 2][8 * q + lane / 4];
        return fmaxf(fmaxf(maxima.x, maxima.y), fmaxf(maxima.z, maxima.w));
    };
    float max_scores[2 * TILES];
    UNROLL for (int q = 0; q < 2 * TILES; q++) max_scores[q] = max_score(q);
    if (has_pages)
        UNROLL for (int i = 0; i < 2 * TILES; i++) {
            u32 a[4];
            UNROLL for (int word = 0; word < 4; word++) {
                const int q = i / 2 * 2 + word % 2;
                const int token = i % 2 * 4 + word / 2 * 2;
                const float largest = max_scores[q];
                a[word] = pack_halves(exp2f(scores[q][token] - largest), exp2f(scores[q][token + 1] - largest));
            }
            block.weights[i / 2][2 * warp + i % 2][lane] = make_uint4(a[0], a[1], a[2], a[3]);
        }
    __syncthreads();
    if (warp * WARP_DIMS >= DIM) return;

    constexpr u32 ONES = 0x3c003c00;  // as halves. The product with them sums the weights.
    float products[TILES][WARP_PRODUCTS][4] = {};
    float sums[TILES][4] = {};
    _Pragma("unroll (IS_SHORT_OF_REGISTERS<TILES> ? 1 : 4)")
    for (int page = kv.first_page(); page <= kv.last_page(); page++) {
        uint4 weights[TILES];
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            weights[tile] = block.weights[tile][page - split * SPLIT_PAGES][lane];
            mma_halves(sums[tile], weights[tile], ONES, ONES);
        }
        const int position = page * PAGE_TOKENS + lane % 4 * 4;
        const u32 seen_tokens = (1u << min(max(kv.end - position, 0), 4)) - 1 & ~0u << max(kv.begin - position, 0);
        weigh_values<TILES>(products, weights, kv.page(page) + VALUES_START, seen_tokens);
    }
    UNROLL for (int q = 0; q < 2 * TILES; q++) {
        LanePartial result = {max_score(q), sums[q / 2][q % 2 * 2]};
        UNROLL for (int i = 0; i < LANE_VALUES; i++) {
            const int size = size_of_group(i / 16);
            result.outputs[i] = products[q / 2][i / 16 * 8 + i % 16 % size][q % 2 * 2 + i % 16 / size];
        }
        totals[q] = merged(totals[q], result);
    }
}
