// Paged flash attention, and the writing of its pages. It is compiled for each size of head and type of cache.
//
// A query is one head of one row. A warp takes a tile of up to 16 queries of one sequence that share a KV head, and
// runs over the pages on the tensor cores. Positions are split every 128: a query gets a softmax and an output for each
// split alone, and these are merged in order. So its bits are the same whether one warp does all of its splits, as for
// a prompt, or many do one each and `merge` joins them, as for a lone user's next token.
#include "common.cuh"
#include "cache.cuh"
#include "rope_store.cuh"

constexpr int SPLIT_TOKENS = 128, TILE_QUERIES = 16, WARPS = 4;
constexpr int PART_FLOATS = DIM + 2;  // a query's output for one split, not yet divided, then its `Weights`
constexpr float NO_SCORE = -1e30f;    // finite, so that a query which sees nothing of a split gives no NaN

// attention_work.py lists these, after a first that holds their number and how many of them are single splits.
struct Task {
    int sequence, first, count;  // queries are numbered by row, and then by head within the group
    int split;                   // or -1 for all
};

// A softmax so far: the best score, and the sum of the weights relative to it.
struct Weights {
    float best, sum;
};

// What a warp keeps in shared memory. Each lane reads only what it wrote: these spare registers.
struct Tile {
    uint4 queries[2 * CHUNKS][WARP];  // as halves
    float scales[2][WARP];            // what they were divided by
    int positions[2][WARP];
    Weights totals[2][WARP];          // of the splits done so far
};

// Joins a split's weights to the total's, and returns what the total's outputs and the split's are multiplied by.
INLINE float2 join(Weights &total, Weights split, float scale) {
    const float best = fmaxf(total.best, split.best);
    const float2 shares = make_float2(exp2f((total.best - best) * scale), exp2f((split.best - best) * scale));
    total = {best, fmaf(total.sum, shares.x, split.sum * shares.y)};
    return shares;
}

INLINE float mix(float total, float split, float2 shares) { return fmaf(total, shares.x, split * shares.y); }

// Where a query's head starts in a buffer whose rows are `width` long.
INLINE u64 head_index(int query, int group, int dim, int width) {
    return (u64)(query / group) * width + (blockIdx.y * group + query % group) * dim;
}

// The parts are [task][KV head][query][PART_FLOATS].
INLINE u64 part_index(int task, int query) {
    return (((u64)task * gridDim.y + blockIdx.y) * TILE_QUERIES + query) * PART_FLOATS;
}

// The first position that any of a task's queries sees.
INLINE int earliest_seen(const Task &task, const int *positions, int group, int window) {
    return max(positions[task.first / group] - window + 1, 0);
}

// Ones over those of lane t's four halves that are among a page's first `tokens`.
INLINE u64 leading_halves(int tokens, int t) {
    const int own = min(max(tokens - 4 * t, 0), 4);
    return own == 4 ? ~0ull : (1ull << 16 * own) - 1;
}

// Takes in one page. Lane (g, t) holds queries g and g + 8, and is dealt tokens 4 t to 4 t + 3. The page starts at
// position `first`, and the whole tile sees nothing outside `begin` to `end`.
INLINE void attend_page(const u8 *head, const Tile &tile, int first, int window, int begin, int end,
                        float scale, float cap, Weights (&weights)[2], float (&outputs)[DIM / 8][4]) {
    const int lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    float scores[2][4] = {};
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
        UNROLL for (int j = 0; j < 2; j++) {
            const uint4 keys = load_keys(head, g / 2 * 4 + 2 * j + g % 2, chunk, t);
            mma_halves(scores[j], tile.queries[2 * chunk][lane], keys.x, keys.y);
            mma_halves(scores[j], tile.queries[2 * chunk + 1][lane], keys.z, keys.w);
        }

    u32 pairs[2][2];
    UNROLL for (int q = 0; q < 2; q++) {
        float own[4], best = weights[q].best;
        UNROLL for (int i = 0; i < 4; i++) {
            const float score = capped(scores[i / 2][2 * q + i % 2] * tile.scales[q][lane], cap);
            own[i] = (u32)(tile.positions[q][lane] - first - 4 * t - i) < (u32)window ? score : minus_infinity();
            best = fmaxf(best, own[i]);
        }
        best = max_of_lanes(best, 4);
        const float fade = exp2f((weights[q].best - best) * scale);
        UNROLL for (int i = 0; i < 4; i++) own[i] = exp2f((own[i] - best) * scale);
        weights[q] = {best, fmaf(weights[q].sum, fade, (own[0] + own[1]) + (own[2] + own[3]))};
        UNROLL for (int j = 0; j < 2; j++) pairs[j][q] = pack_halves(own[2 * j], own[2 * j + 1]);
        UNROLL for (int n = 0; n < DIM / 8; n++) outputs[n][2 * q] *= fade, outputs[n][2 * q + 1] *= fade;
    }

    // What an earlier request left in the page may be NaN, which a weight of 0 would not hide.
    const u64 mask = leading_halves(end - first, t) & ~leading_halves(begin - first, t);
    const uint4 a = make_uint4(pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]);
    UNROLL for (int n = 0; n < DIM / 8; n++) {
        if (n == 16) hold_back_loads();
        const uint2 values = load_values(head, 8 * n + g, t);
        mma_halves(outputs[n], a, values.x & (u32)mask, values.y & (u32)(mask >> 32));
    }
}

// Returns the size of the largest value that each of the lane's two queries had. The order of the dimensions within a
// chunk is that of `load_keys`.
INLINE uint2 pack_queries(Tile &tile, const float *low, const float *high, int dim, float2 factors) {
    const int lane = threadIdx.x % WARP;
    u32 largest[2] = {};
    for (int step = 0; step < 2 * CHUNKS; step++) {
        u32 a[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const int d = step / 2 * 32 + lane % 4 * 8 + step % 2 * 4 + i / 2 * 2;
            const float *query = i % 2 ? high : low, factor = i % 2 ? factors.y : factors.x;
            const float x = d < dim ? query[d] : 0.0f, y = d + 1 < dim ? query[d + 1] : 0.0f;
            largest[i % 2] = max(largest[i % 2], max(size_bits(x), size_bits(y)));
            a[i] = pack_halves(x * factor, y * factor);
        }
        tile.queries[step][lane] = make_uint4(a[0], a[1], a[2], a[3]);
    }
    return make_uint2(largest[0], largest[1]);
}

// The power of two, seldom more than 1, that brings a query below 2^15. Cutting its values would turn it instead.
INLINE float query_scale(u32 largest) {
    return __uint_as_float((max(max_of_lanes(largest, 4) >> 23, 127u + 14) - 14) << 23);
}

INLINE void load_queries(Tile &tile, const float *low, const float *high, int dim) {
    const uint2 largest = pack_queries(tile, low, high, dim, make_float2(1, 1));
    const float2 scales = make_float2(query_scale(largest.x), query_scale(largest.y));
    if (scales.x > 1 || scales.y > 1) pack_queries(tile, low, high, dim, make_float2(1 / scales.x, 1 / scales.y));
    tile.scales[0][threadIdx.x % WARP] = scales.x, tile.scales[1][threadIdx.x % WARP] = scales.y;
}

// The grid is (any, KV heads). `scale` includes log2 e, and `cap` is for scores that are not yet scaled.
extern "C" __global__ void __launch_bounds__(128, 1)
attend(float *out, const float *qkv, int group, int dim, float scale, int window, float cap, const u8 *cache,
       const int *positions, const int *tables, const int *work, float *parts) {
    __shared__ Tile tiles[WARPS];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, kv_heads = gridDim.y;
    const int out_width = kv_heads * group * dim, qkv_width = out_width + 2 * kv_heads * dim;

    for (int index = blockIdx.x * WARPS + warp; index < work[0]; index += gridDim.x * WARPS) {
        const Task task = ((const Task *)work)[1 + index];
        const int *pages = pages_of(tables, task.sequence), last = positions[(task.first + task.count - 1) / group];
        const int earliest = earliest_seen(task, positions, group, window), first_split = earliest / SPLIT_TOKENS;
        if (task.split >= 0 && task.split < first_split) continue;  // One list serves layers with any window.
        // A lane beyond the tile's queries works on the last again, and writes nothing.
        const int query[2] = {task.first + min(lane / 4, task.count - 1),
                              task.first + min(lane / 4 + 8, task.count - 1)};
        UNROLL for (int q = 0; q < 2; q++) tiles[warp].positions[q][lane] = positions[query[q] / group];
        load_queries(tiles[warp], qkv + head_index(query[0], group, dim, qkv_width),
                     qkv + head_index(query[1], group, dim, qkv_width), dim);

        UNROLL for (int q = 0; q < 2; q++) tiles[warp].totals[q][lane] = {NO_SCORE, 0};
        const int last_split = task.split < 0 ? last / SPLIT_TOKENS : task.split;
        for (int split = max(task.split, first_split); split <= last_split; split++) {
            const int start = max(split * SPLIT_TOKENS, earliest / PAGE_TOKENS * PAGE_TOKENS);
            const int end = min((split + 1) * SPLIT_TOKENS, last + 1);
            if (start + lane / 4 * PAGE_TOKENS < end) {
                const u8 *head = cache + head_offset(pages[start / PAGE_TOKENS + lane / 4], kv_heads, blockIdx.y);
                for (int offset = lane % 4 * 128; offset < HEAD_BYTES; offset += 4 * 128) prefetch_line(head + offset);
            }
            Weights weights[2] = {{NO_SCORE, 0}, {NO_SCORE, 0}};
            float outputs[DIM / 8][4] = {};
            for (int first = start; first < end; first += PAGE_TOKENS)
                attend_page(cache + head_offset(pages[first / PAGE_TOKENS], kv_heads, blockIdx.y), tiles[warp],
                            first, window, earliest, end, scale, cap, weights, outputs);

            UNROLL for (int q = 0; q < 2; q++) {
                weights[q].sum = sum_of_lanes(weights[q].sum, 4);
                if (lane / 4 + 8 * q >= task.count) continue;
                if (task.split >= 0) {
                    float2 *part = (float2 *)(parts + part_index(index, lane / 4 + 8 * q));
                    UNROLL for (int n = 0; n < DIM / 8; n++)
                        part[4 * n + lane % 4] = make_float2(outputs[n][2 * q], outputs[n][2 * q + 1]);
                    if (lane % 4 == 0) part[DIM / 2] = make_float2(weights[q].best, weights[q].sum);
                    continue;
                }
                // Between splits the totals wait in `out`, where they take no registers.
                const float2 shares = join(tiles[warp].totals[q][lane], weights[q], scale);
                const float divisor = split == last_split ? 1 / tiles[warp].totals[q][lane].sum : 1.0f;
                float *total = out + head_index(query[q], group, dim, out_width);
                UNROLL for (int i = 0; i < DIM / 4; i++) {
                    const int d = i / 2 * 8 + lane % 4 * 2 + i % 2;
                    if (d >= dim) continue;
                    const float so_far = split > first_split ? total[d] : 0.0f;
                    total[d] = mix(so_far, outputs[i / 2][2 * q + i % 2], shares) * divisor;
                }
            }
        }
    }
}

// Joins the splits that were done apart, which are neighbours among the tasks. A thread takes a dimension, and the grid
// is (any, KV heads, queries of a tile).
extern "C" __global__ void __launch_bounds__(256)
merge(float *out, int group, int dim, float scale, int window, const int *positions, const int *work,
      const float *parts) {
    const int kv_heads = gridDim.y, d = threadIdx.x;
    for (int index = blockIdx.x; index < work[1] && d < dim; index += gridDim.x) {
        const Task task = ((const Task *)work)[1 + index];
        const int splits = task.split ? 0 : positions[(task.first + task.count - 1) / group] / SPLIT_TOKENS + 1;
        const int first_split = earliest_seen(task, positions, group, window) / SPLIT_TOKENS;
        for (int q = blockIdx.z; splits && q < task.count; q += gridDim.z) {
            Weights weights = {NO_SCORE, 0};
            float total = 0;
            _Pragma("unroll 4") for (int split = first_split; split < splits; split++) {
                const float *part = parts + part_index(index + split, q);
                total = mix(total, part[d], join(weights, {part[DIM], part[DIM + 1]}, scale));
            }
            out[head_index(task.first + q, group, dim, kv_heads * group * dim) + d] = total * (1 / weights.sum);
        }
    }
}
