// Paged flash attention, and the writing of its pages. It is compiled for each size of head and type of cache.
//
//     qkv       float [rows][query heads, then K's heads, then V's][dim], of which only Q is read
//     out       float [rows][query heads][dim]
//     cache     pages of K and V, as cache.cuh describes
//     tasks     `Task` [1 + their number]
//     partials  float [task][KV head][TILE_QUERIES][PARTIAL_FLOATS]
//
// Neighbouring query heads share a KV head in groups of `group_size`. A "half" is a float16. cache.cuh defines DIM and
// CHUNKS. Lane (g, t) is lane 4 g + t of a warp: runtime/ptx.cuh says which parts of a matrix it holds.
//
// A query is one head of one row. A warp takes a tile of up to 16 queries of one sequence that share a KV head, and
// runs over the pages on the tensor cores. A split is a run of 128 positions. A query gets a softmax and an output for
// each split alone, and these are merged in order. So the query's output has the same bits whether one warp does all
// its splits, as in prefill, or many warps do a split each and `merge_splits` joins them, as in a lone user's decode.
#include "runtime/common.cuh"
#include "attention/cache.cuh"
#include "attention/rope_store.cuh"

constexpr int SPLIT_TOKENS = 128;
constexpr int TILE_QUERIES = 16;
constexpr int WARPS = 4;
constexpr int PARTIAL_FLOATS = DIM + 2;  // a query's output for one split, not yet divided, then its `SoftmaxState`
constexpr float NO_SCORE = -1e30f;  // finite, so that a query which sees nothing of a split gives no NaN

// One warp's work for one KV head. tasks.py lists the tasks after a header the size of a `Task`. The header holds the
// number of tasks, and then the number of them that cover a single split.
struct Task {
    int sequence;
    int first_query;  // Queries are numbered by row, and then by head within the group.
    int query_count;
    int split;  // or -1 for all of the tile's splits
};

// The state of an online softmax: the largest score so far, and the sum of the weights relative to it.
struct SoftmaxState {
    float max_score, sum;
};

// A warp's queries. They are in shared memory only to spare registers: each lane reads only what it wrote.
struct QueryTile {
    uint4 queries[2 * CHUNKS][WARP];  // as halves
    float scales[2][WARP];            // what each query was divided by, to fit in halves
    int positions[2][WARP];
    SoftmaxState totals[2][WARP];  // of the splits done so far
};

// Merges a split's softmax into the total's. Returns the factors for the total's outputs and for the split's.
INLINE float2 merge_softmax(SoftmaxState &total, SoftmaxState split, float scale) {
    const float max_score = fmaxf(total.max_score, split.max_score);
    const float2 factors =
        make_float2(exp2f((total.max_score - max_score) * scale), exp2f((split.max_score - max_score) * scale));
    total = {max_score, fmaf(total.sum, factors.x, split.sum * factors.y)};
    return factors;
}

// Merges one dimension of a split's output into the total's, by the factors from `merge_softmax`.
INLINE float merge_output(float total, float split, float2 factors) {
    return fmaf(total, factors.x, split * factors.y);
}

// Where a query's head starts in a buffer whose rows are `width` long.
INLINE u64 head_index(int query, int group_size, int dim, int width) {
    return (u64)(query / group_size) * width + (blockIdx.y * group_size + query % group_size) * dim;
}

// Where a query's partial result for a task starts.
INLINE u64 partial_index(int task, int query) {
    return (((u64)task * gridDim.y + blockIdx.y) * TILE_QUERIES + query) * PARTIAL_FLOATS;
}

// The first position that any of a task's queries sees.
INLINE int first_visible_position(const Task &task, const int *positions, int group_size, int window) {
    return max(positions[task.first_query / group_size] - window + 1, 0);
}

// Lane t holds a page's tokens 4 t to 4 t + 3 as four halves. This masks the halves that are among the first `tokens`.
INLINE u64 leading_halves_mask(int tokens, int t) {
    const int halves = min(max(tokens - 4 * t, 0), 4);
    return halves == 4 ? ~0ull : (1ull << 16 * halves) - 1;
}

// Adds one page to a tile's softmax and outputs. Lane (g, t) holds queries g and g + 8, and takes tokens 4 t to
// 4 t + 3. The page starts at position `page_start`, and the whole tile sees nothing outside `begin` to `end`.
INLINE void attend_page(const u8 *kv_page, const QueryTile &tile, int page_start, int window, int begin, int end,
                        float scale, float cap, SoftmaxState (&softmax)[2], float (&outputs)[DIM / 8][4]) {
    const int lane = threadIdx.x % WARP;
    const int g = lane / 4;
    const int t = lane % 4;

    // Q · K
    float scores[2][4] = {};
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
        UNROLL for (int j = 0; j < 2; j++) {
            const uint4 keys = load_keys(kv_page, g / 2 * 4 + 2 * j + g % 2, chunk, t);
            mma_halves(scores[j], tile.queries[2 * chunk][lane], keys.x, keys.y);
            mma_halves(scores[j], tile.queries[2 * chunk + 1][lane], keys.z, keys.w);
        }

    // The online softmax. Outputs so far are rescaled to the new maximum.
    u32 packed_probs[2][2];
    UNROLL for (int q = 0; q < 2; q++) {
        float probs[4];
        float max_score = softmax[q].max_score;
        UNROLL for (int i = 0; i < 4; i++) {
            const float score = soft_cap(scores[i / 2][2 * q + i % 2] * tile.scales[q][lane], cap);
            // As an unsigned number, the distance to a later token is beyond any window.
            const u32 distance = tile.positions[q][lane] - page_start - 4 * t - i;
            probs[i] = distance < (u32)window ? score : minus_infinity();
            max_score = fmaxf(max_score, probs[i]);
        }
        max_score = warp_reduce_max(max_score, 4);
        const float rescale = exp2f((softmax[q].max_score - max_score) * scale);
        UNROLL for (int i = 0; i < 4; i++) probs[i] = exp2f((probs[i] - max_score) * scale);
        softmax[q] = {max_score, fmaf(softmax[q].sum, rescale, (probs[0] + probs[1]) + (probs[2] + probs[3]))};
        UNROLL for (int j = 0; j < 2; j++) packed_probs[j][q] = pack_halves(probs[2 * j], probs[2 * j + 1]);
        UNROLL for (int n = 0; n < DIM / 8; n++) {
            outputs[n][2 * q] *= rescale;
            outputs[n][2 * q + 1] *= rescale;
        }
    }

    // P · V. What an earlier request left in the page may be NaN, which a weight of 0 would not hide.
    const u64 mask = leading_halves_mask(end - page_start, t) & ~leading_halves_mask(begin - page_start, t);
    const uint4 a = make_uint4(packed_probs[0][0], packed_probs[0][1], packed_probs[1][0], packed_probs[1][1]);
    UNROLL for (int n = 0; n < DIM / 8; n++) {
        if (n == 16) hold_back_loads();
        const uint2 values = load_values(kv_page, 8 * n + g, t);
        mma_halves(outputs[n], a, values.x & (u32)mask, values.y & (u32)(mask >> 32));
    }
}

// Writes the lane's two queries to the tile as halves, each times its factor, and returns each one's largest magnitude.
// The order of the dimensions within a chunk is that of `load_keys`.
INLINE uint2 pack_queries(QueryTile &tile, const float *query_g, const float *query_g8, int dim, float2 factors) {
    const int lane = threadIdx.x % WARP;
    u32 largest[2] = {};
    for (int step = 0; step < 2 * CHUNKS; step++) {
        u32 a[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const int d = step / 2 * 32 + lane % 4 * 8 + step % 2 * 4 + i / 2 * 2;
            const float *query = i % 2 ? query_g8 : query_g;
            const float factor = i % 2 ? factors.y : factors.x;
            const float x = d < dim ? query[d] : 0.0f;
            const float y = d + 1 < dim ? query[d + 1] : 0.0f;
            largest[i % 2] = max(largest[i % 2], max(magnitude_bits(x), magnitude_bits(y)));
            a[i] = pack_halves(x * factor, y * factor);
        }
        tile.queries[step][lane] = make_uint4(a[0], a[1], a[2], a[3]);
    }
    return make_uint2(largest[0], largest[1]);
}

// The power of two, usually 1, that a query is divided by to bring it below 2^15. Clamping would change its direction.
INLINE float query_scale(u32 largest) {
    return __uint_as_float((max(warp_reduce_max(largest, 4) >> 23, 127u + 14) - 14) << 23);
}

// Writes the lane's two queries to the tile. If either is too large for halves, it writes them again, scaled down.
INLINE void load_queries(QueryTile &tile, const float *query_g, const float *query_g8, int dim) {
    const uint2 largest = pack_queries(tile, query_g, query_g8, dim, make_float2(1, 1));
    const float2 scales = make_float2(query_scale(largest.x), query_scale(largest.y));
    if (scales.x > 1 || scales.y > 1)
        pack_queries(tile, query_g, query_g8, dim, make_float2(1 / scales.x, 1 / scales.y));
    tile.scales[0][threadIdx.x % WARP] = scales.x;
    tile.scales[1][threadIdx.x % WARP] = scales.y;
}

// Runs the tasks. A task that covers all splits writes `out`, and a task for a single split writes `partials`. The grid
// is (any, KV heads). `scale` includes log2 e. `cap` is the soft cap, for scores that are not yet scaled.
extern "C" __global__ void __launch_bounds__(128, 1)
attend(float *out, const float *qkv, int group_size, int dim, float scale, int window, float cap, const u8 *cache,
       const int *positions, const int *page_tables, const int *tasks, float *partials) {
    __shared__ QueryTile tiles[WARPS];
    const int lane = threadIdx.x % WARP;
    const int warp = threadIdx.x / WARP;
    const int kv_heads = gridDim.y;
    const int out_width = kv_heads * group_size * dim;
    const int qkv_width = out_width + 2 * kv_heads * dim;

    for (int index = blockIdx.x * WARPS + warp; index < tasks[0]; index += gridDim.x * WARPS) {
        const Task task = ((const Task *)tasks)[1 + index];
        const int *pages = page_table_of(page_tables, task.sequence);
        const int last_position = positions[(task.first_query + task.query_count - 1) / group_size];
        const int first_visible = first_visible_position(task, positions, group_size, window);
        const int first_split = first_visible / SPLIT_TOKENS;
        if (task.split >= 0 && task.split < first_split) continue;  // One list serves layers with any window.
        // A lane beyond the tile's queries repeats the last query, and writes nothing.
        const int query[2] = {task.first_query + min(lane / 4, task.query_count - 1),
                              task.first_query + min(lane / 4 + 8, task.query_count - 1)};
        UNROLL for (int q = 0; q < 2; q++) tiles[warp].positions[q][lane] = positions[query[q] / group_size];
        load_queries(tiles[warp], qkv + head_index(query[0], group_size, dim, qkv_width),
                     qkv + head_index(query[1], group_size, dim, qkv_width), dim);

        UNROLL for (int q = 0; q < 2; q++) tiles[warp].totals[q][lane] = {NO_SCORE, 0};
        const int last_split = task.split < 0 ? last_position / SPLIT_TOKENS : task.split;
        for (int split = max(task.split, first_split); split <= last_split; split++) {
            const int start = max(split * SPLIT_TOKENS, first_visible / PAGE_TOKENS * PAGE_TOKENS);
            const int end = min((split + 1) * SPLIT_TOKENS, last_position + 1);
            if (start + lane / 4 * PAGE_TOKENS < end) {  // Four lanes prefetch each page of the split.
                const u8 *kv_page = cache + head_offset(pages[start / PAGE_TOKENS + lane / 4], kv_heads, blockIdx.y);
                for (int offset = lane % 4 * 128; offset < HEAD_BYTES; offset += 4 * 128)
                    prefetch_line(kv_page + offset);
            }
            SoftmaxState softmax[2] = {{NO_SCORE, 0}, {NO_SCORE, 0}};
            float outputs[DIM / 8][4] = {};
            for (int page_start = start; page_start < end; page_start += PAGE_TOKENS)
                attend_page(cache + head_offset(pages[page_start / PAGE_TOKENS], kv_heads, blockIdx.y), tiles[warp],
                            page_start, window, first_visible, end, scale, cap, softmax, outputs);

            UNROLL for (int q = 0; q < 2; q++) {
                softmax[q].sum = warp_reduce_sum(softmax[q].sum, 4);
                if (lane / 4 + 8 * q >= task.query_count) continue;
                if (task.split >= 0) {
                    float2 *partial = (float2 *)(partials + partial_index(index, lane / 4 + 8 * q));
                    UNROLL for (int n = 0; n < DIM / 8; n++)
                        partial[4 * n + lane % 4] = make_float2(outputs[n][2 * q], outputs[n][2 * q + 1]);
                    if (lane % 4 == 0) partial[DIM / 2] = make_float2(softmax[q].max_score, softmax[q].sum);
                    continue;
                }
                // Between splits the running outputs are kept in `out`, where they take no registers.
                const float2 factors = merge_softmax(tiles[warp].totals[q][lane], softmax[q], scale);
                const float normaliser = split == last_split ? 1 / tiles[warp].totals[q][lane].sum : 1.0f;
                float *total = out + head_index(query[q], group_size, dim, out_width);
                UNROLL for (int i = 0; i < DIM / 4; i++) {
                    const int d = i / 2 * 8 + lane % 4 * 2 + i % 2;
                    if (d >= dim) continue;
                    const float so_far = split > first_split ? total[d] : 0.0f;
                    total[d] = merge_output(so_far, outputs[i / 2][2 * q + i % 2], factors) * normaliser;
                }
            }
        }
    }
}

// Merges the `partials` of the single-split tasks into `out`. One tile's tasks are neighbours in the list. A thread
// takes a dimension, and the grid is (any, KV heads, any).
extern "C" __global__ void __launch_bounds__(256)
merge_splits(float *out, int group_size, int dim, float scale, int window, const int *positions, const int *tasks,
             const float *partials) {
    const int kv_heads = gridDim.y;
    const int d = threadIdx.x;
    for (int index = blockIdx.x; index < tasks[1] && d < dim; index += gridDim.x) {
        const Task task = ((const Task *)tasks)[1 + index];
        // Only the task for a tile's split 0 does any work here: it merges all of the tile's splits.
        const int splits =
            task.split ? 0 : positions[(task.first_query + task.query_count - 1) / group_size] / SPLIT_TOKENS + 1;
        const int first_split = first_visible_position(task, positions, group_size, window) / SPLIT_TOKENS;
        for (int q = blockIdx.z; splits && q < task.query_count; q += gridDim.z) {
            SoftmaxState softmax = {NO_SCORE, 0};
            float total = 0;
            _Pragma("unroll 4") for (int split = first_split; split < splits; split++) {
                const float *partial = partials + partial_index(index + split, q);
                total =
                    merge_output(total, partial[d], merge_softmax(softmax, {partial[DIM], partial[DIM + 1]}, scale));
            }
            out[head_index(task.first_query + q, group_size, dim, kv_heads * group_size * dim) + d] =
                total * (1 / softmax.sum);
        }
    }
}
