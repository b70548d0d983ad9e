// A block's products of strips of weights with TILES tiles of rows, over all the panels.
//
// A product is the sum of its panels' products, each worked out from zero, and added from the first to the last. That
// fixed order leaves a block's 8 warps free to share the work in any way. WAYS warps take turns at the panels of one
// strip (split-K). With few rows all 8 do, so that enough loads are in flight to fill the memory bus.
//
// With several tiles, the warps share quantised activations through shared memory. A round's activations are copied
// there while the round before is multiplied. Weights need not pass that way, since only one warp uses each.

constexpr int WARPS = 8;
constexpr int INPUTS_VECTORS = sizeof(Inputs) / 16;

template <int TILES, int WAYS> struct BlockShape {
    static constexpr int ROWS = TILES * TILE_ROWS;
    static constexpr int STRIPS = WARPS / WAYS;
    static constexpr int COLUMNS = STRIPS * STRIP_ROWS;
    static constexpr int PRODUCTS_WIDTH = COLUMNS + 4;  // The padding spreads a warp's writes over the banks.
    static constexpr bool IS_STAGED = !IS_FLOAT && TILES > 1;
    static_assert(!IS_STAGED || TILES * WAYS == WARPS, "Each warp copies one `Inputs` in a round.");

    union Shared {
        struct {
            Inputs staged[IS_STAGED ? 2 : 1][IS_STAGED ? WARPS : 1];  // [round % 2][way][tile]
            // What a strip's other warps hand to its first. Without staging's barrier, it holds two rounds' worth.
            float4 handed[IS_STAGED ? 1 : 2][WAYS > 1 ? STRIPS * (WAYS - 1) * TILES : 1][WARP];
        };
        float products[ROWS][PRODUCTS_WIDTH];
    };

    // Starts a warp's copy of one `Inputs` to shared memory. `to` and `from` are this lane's first vector of it.
    static INLINE void stage(uint4 *to, const uint4 *from, int lane) {
        if (lane < INPUTS_VECTORS % WARP) copy_async(to, from);
        UNROLL for (int first = INPUTS_VECTORS % WARP; first < INPUTS_VECTORS; first += WARP)
            copy_async(to + first, from + first);
    }

    // Fills `shared.products`. `strip` is the first panel of this warp's weights. `inputs` is the first panel of the
    // block's first tile, and `rows` of its rows are in use. Every thread must call.
    static INLINE void multiply(Shared &shared, const uint4 *strip, const Inputs *inputs, int tile_stride, int rows,
                                int panels, const u32 *codebook) {
        const int lane = threadIdx.x % WARP;
        const int warp = threadIdx.x / WARP;
        const int way = warp % WAYS;
        // A warp copies one tile of its own panel. The last tile and the last panel stand in for any beyond them.
        const int copied_tile = warp / WAYS;
        const Inputs *tile_inputs = inputs + (u64)min(copied_tile, (rows - 1) / TILE_ROWS) * tile_stride;
        const uint4 *copied = (const uint4 *)(tile_inputs + min(way, panels - 1)) + lane;
        uint4 *copy = (uint4 *)&shared.staged[0][IS_STAGED ? way * TILES + copied_tile : 0] + lane;
        if constexpr (IS_STAGED) stage(copy, copied, lane);

        float totals[TILES][4] = {};
        Panel<WAYS> weights(strip + way * PANEL_VECTORS, way < panels, lane);
        InputTiles<IS_STAGED> x = {inputs + way, tile_stride, rows, lane};
        if constexpr (IS_STAGED) x = {&shared.staged[0][way * TILES], 1, rows, lane};
        int to_other_stage = sizeof(shared.staged[0]);  // in bytes
        for (int left = panels, parity = 0;; left -= WAYS, parity ^= 1) {
            const bool has_panel = WAYS == 1 || way < left;
            const bool has_next = way + WAYS < left;
            if (has_panel) weights.begin(has_next, lane);
            if constexpr (IS_STAGED) {
                wait_for_copies();
                __syncthreads();
                copied += has_next ? WAYS * INPUTS_VECTORS : 0;
                copy = (uint4 *)((u8 *)copy + to_other_stage);
                stage(copy, copied, lane);
            }
            float4(*handed)[WARP] = shared.handed[IS_STAGED ? 0 : parity] + warp / WAYS * (WAYS - 1) * TILES;
            if (has_panel) {
                float product[TILES][4] = {};
                weights.multiply(x, codebook, product);
                UNROLL for (int tile = 0; tile < TILES; tile++) {
                    const float(&c)[4] = product[tile];
                    if (way > 0) handed[(way - 1) * TILES + tile][lane] = make_float4(c[0], c[1], c[2], c[3]);
                    UNROLL for (int i = 0; i < 4; i++) totals[tile][i] += c[i];  // Only way 0's totals are used.
                }
            }
            x.first = IS_STAGED ? (const Inputs *)((const u8 *)x.first + to_other_stage) : x.first + WAYS;
            to_other_stage = -to_other_stage;
            if constexpr (WAYS > 1) __syncthreads();
            UNROLL for (int other = 1; other < WAYS; other++) {
                if (way > 0 || other >= left) break;
                UNROLL for (int tile = 0; tile < TILES; tile++) {
                    const float4 product = handed[(other - 1) * TILES + tile][lane];
                    totals[tile][0] += product.x;
                    totals[tile][1] += product.y;
                    totals[tile][2] += product.z;
                    totals[tile][3] += product.w;
                }
            }
            if (left <= WAYS) break;
        }

        if constexpr (IS_STAGED) wait_for_copies();  // The last are not needed, but `products` takes their place.
        __syncthreads();
        UNROLL for (int i = 0; i < 4 * TILES; i++) {
            const int row = i / 4 * TILE_ROWS + lane % 4 * 2 + i % 2;
            const int column = warp / WAYS * STRIP_ROWS + lane / 4 + 8 * (i % 4 / 2);
            if (way == 0) shared.products[row][column] = totals[i / 4][i % 4];
        }
        __syncthreads();
    }
};
