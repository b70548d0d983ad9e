// Paged flash attention, and the writing of its pages. It is compiled for each size of head and type of cache.
//
//     qkv           float [rows][qkv_width], which begins with Q [query heads][dim]
//     out           float [rows][query heads][dim]
//     cache         pages of K and V, as cache.cuh describes
//     positions     int [rows]. A row sees from `window` - 1 before its own
//     last_visible  int [rows], the last position that each row sees
//     sinks         float [query heads], or null
//     plan          `PlanHeader`, then its tasks, then its cut query blocks, from tasks.py
//     partials      float [slot][KV head][MAX_QUERIES][PARTIAL_FLOATS]
//     stacks        `LanePartial` [thread block][stack_levels][2 MAX_TILES][thread], for merge.cuh
//
// Neighbouring query heads share a KV head in groups of `group_size`. A query is one head of one row, and a query block
// is up to MAX_QUERIES queries of one sequence that share a KV head. A split is a run of 128 positions. A query gets a
// softmax and an output for each split alone (split.cuh), and these are merged in a fixed order (merge.cuh). So its
// output has the same bits whether one thread block does all its splits, or many do some each and `merge_splits` joins
// them. `scale` and `cap` include log2 e.
#include "runtime/common.cuh"
#include "attention/cache.cuh"
#include "attention/rope_store.cuh"
#include "attention/merge.cuh"
#include "attention/split.cuh"

constexpr int PARTIAL_FLOATS = DIM + 4;  // a query's outputs, and then its largest score and its sum
constexpr int MAX_STACK_LEVELS = 12;     // enough for any position that fits an int
constexpr float LOG2_E = 1.44269504f;

// A query block with some of its splits. It is done for each KV head.
struct Task {
    int sequence;
    int first_query;  // Queries are numbered by row, and then by head within the group.
    int query_count;
    int first_split, end_split;
    int slot;  // in `partials`, or -1 if these are all of its splits
};

// A query block that is cut has a task for each node of `node_splits` splits, in neighbouring slots. It is listed once
// more, as a `Task` with all its splits and the first of those slots.
struct PlanHeader {
    int tasks, cut_blocks, node_splits, unused[3];
};

// Where the queries of one KV head lie.
struct QueryLayout {
    int group_size, dim, kv_heads, kv_head;

    INLINE int row(int query) const { return query / group_size; }
    INLINE int head(int query) const { return kv_head * group_size + query % group_size; }
    INLINE u64 in_qkv(int query, int width) const { return (u64)row(query) * width + head(query) * dim; }
    INLINE u64 in_out(int query) const { return in_qkv(query, kv_heads * group_size * dim); }

    INLINE u64 in_partials(int slot, int query_in_block) const {
        return (((u64)slot * kv_heads + kv_head) * MAX_QUERIES + query_in_block) * PARTIAL_FLOATS;
    }

    INLINE float sink(const float *sinks, int query) const { return sinks ? sinks[head(query)] * LOG2_E : NO_SCORE; }
};

// Stores four outputs times `factor` as dimensions d onwards of a head of `dim`.
INLINE void store_outputs(float *head, int d, int dim, const float *outputs, float factor) {
    if (dim % 4 == 0 && d < dim) {
        *(float4 *)(head + d) =
            make_float4(outputs[0] * factor, outputs[1] * factor, outputs[2] * factor, outputs[3] * factor);
    } else {
        UNROLL for (int i = 0; i < 4; i++)
            if (d + i < dim) head[d + i] = outputs[i] * factor;
    }
}

#define ATTEND_PARAMETERS                                                                                              \
    float *out, const float *qkv, int qkv_width, int kv_heads, int group_size, int dim, float scale, int window,       \
    float cap, const float *sinks, const u8 *cache, const int *positions, const int *last_visible,                     \
    const int *page_tables, int cache_group, const int *plan, float *partials, float *stacks, int stack_levels
#define ATTEND_ARGUMENTS                                                                                               \
    out, qkv, qkv_width, kv_heads, group_size, dim, scale, window, cap, sinks, cache, positions, last_visible,         \
    page_tables, cache_group, plan, partials, stacks, stack_levels

// Runs a task of up to TILES tiles of queries, for one KV head.
template <int TILES> INLINE void run_task(const Task &task, int kv_head, BlockQueries &block, ATTEND_PARAMETERS) {
    const int thread = threadIdx.x;
    const QueryLayout layout = {group_size, dim, kv_heads, kv_head};
    const int last_query = task.first_query + task.query_count - 1;
    const auto first_visible = [&](int query) { return max(positions[layout.row(query)] - window + 1, 0); };
    for (int slot = thread / 8; slot < TILES * TILE_QUERIES; slot += TILE_QUERIES) {
        const int query = min(task.first_query + slot, last_query);  // Spare slots repeat the last query.
        load_query(block, slot, qkv + layout.in_qkv(query, qkv_width), dim, scale);
        if (thread % 8 == 0) block.first_visible[slot] = first_visible(query);
        if (thread % 8 == 1) block.last_visible[slot] = last_visible[layout.row(query)];
    }
    __syncthreads();

    constexpr int THREADS = WARPS * WARP;
    LanePartial *own_stack = (LanePartial *)stacks + blockIdx.x * stack_levels * 2 * MAX_TILES * THREADS + thread;
    MergeStack<LANE_VALUES, 2 * TILES> stack = {own_stack, THREADS, 0};
    LanePartial totals[2 * TILES];
    UNROLL for (int q = 0; q < 2 * TILES; q++) totals[q] = LanePartial::of_nothing();
    VisibleKv kv = {cache, page_table_of(page_tables, task.sequence, cache_group), kv_heads, kv_head};
    for (int split = task.first_split; split < task.end_split; split++) {
        const int begin = split * SPLIT_TOKENS, end = begin + SPLIT_TOKENS;
        constexpr int LAST = TILES * TILE_QUERIES - 1;
        kv.begin = max(begin, block.first_visible[0]);
        kv.end = min(end, block.last_visible[LAST] + 1);
        const bool is_all_seen = block.first_visible[LAST] <= begin && end <= block.last_visible[0] + 1;
        attend_split<TILES>(totals, block, kv, split, cap, is_all_seen);
        const bool is_last = split + 1 == task.end_split;
        if (is_last || split % BRANCHES == BRANCHES - 1) stack.carry(totals, split / BRANCHES, is_last);
    }

    UNROLL for (int q = 0; q < 2 * TILES; q++) {
        const int slot = 8 * q + thread % WARP / 4;
        if (slot >= task.query_count || thread / WARP * WARP_DIMS >= DIM) continue;
        const int query = task.first_query + slot;
        const bool is_whole = task.slot < 0;
        float *head = is_whole ? out + layout.in_out(query) : partials + layout.in_partials(task.slot, slot);
        const float factor = is_whole ? totals[q].normaliser(layout.sink(sinks, query)) : 1.0f;
        UNROLL for (int i = 0; i < LANE_VALUES; i += 4)
            store_outputs(head, output_dimension(i), is_whole ? dim : DIM, totals[q].outputs + i, factor);
        if (!is_whole && thread < WARP && thread % 4 == 0)
            *(float2 *)(head + DIM) = make_float2(totals[q].max_score, totals[q].sum);
    }
}

// Runs the tasks, for each KV head. The thread blocks take them in turn, and tasks.py plans for the grid's size.
extern "C" __global__ void __launch_bounds__(128, 2) attend(ATTEND_PARAMETERS) {
    __shared__ BlockQueries block;
    const PlanHeader *header = (const PlanHeader *)plan;
    for (int index = blockIdx.x; index < header->tasks * kv_heads; index += gridDim.x) {
        const Task &task = ((const Task *)(header + 1))[index / kv_heads];
        if (MAX_TILES == 1 || task.query_count <= TILE_QUERIES)
            run_task<1>(task, index % kv_heads, block, ATTEND_ARGUMENTS);
        else run_task<MAX_TILES>(task, index % kv_heads, block, ATTEND_ARGUMENTS);
    }
}

// Merges the `partials` of the query blocks that were cut into `out`. A thread takes four dimensions of a query.
// The grid is (any, any).
extern "C" __global__ void __launch_bounds__(128)
merge_splits(float *out, int kv_heads, int group_size, int dim, const float *sinks, const int *plan,
             const float *partials) {
    const PlanHeader header = *(const PlanHeader *)plan;
    for (int index = blockIdx.x; index < header.cut_blocks * kv_heads; index += gridDim.x) {
        const Task whole = ((const Task *)plan)[1 + header.tasks + index / kv_heads];
        const QueryLayout layout = {group_size, dim, kv_heads, index % kv_heads};
        const int first_node = whole.first_split / header.node_splits;
        const int end_node = divide_up(whole.end_split, header.node_splits);
        for (int item = blockIdx.y * blockDim.x + threadIdx.x; item < whole.query_count * (DIM / 4);
             item += gridDim.y * blockDim.x) {
            const int slot = item / (DIM / 4);
            const int d = item % (DIM / 4) * 4;
            Partial<4> entries[MAX_STACK_LEVELS];
            MergeStack<4, 1> stack = {entries, 1, 0};
            Partial<4> total[1] = {Partial<4>::of_nothing()};
            for (int parent = first_node / BRANCHES; parent * BRANCHES < end_node; parent++) {
                Partial<4> nodes[BRANCHES];
                UNROLL for (int i = 0; i < BRANCHES; i++) {
                    const int node = parent * BRANCHES + i;
                    nodes[i] = Partial<4>::of_nothing();
                    if (node < first_node || node >= end_node) continue;
                    const float *head = partials + layout.in_partials(whole.slot + node - first_node, slot);
                    const float2 softmax = *(const float2 *)(head + DIM);
                    const float4 outputs = *(const float4 *)(head + d);
                    nodes[i] = {softmax.x, softmax.y, {outputs.x, outputs.y, outputs.z, outputs.w}};
                }
                UNROLL for (int i = 0; i < BRANCHES; i++) total[0] = merged(total[0], nodes[i]);
                stack.carry(total, parent, (parent + 1) * BRANCHES >= end_node);
            }
            const int query = whole.first_query + slot;
            const float factor = total[0].normaliser(layout.sink(sinks, query));
            store_outputs(out + layout.in_out(query), d, dim, total[0].outputs, factor);
        }
    }
}
