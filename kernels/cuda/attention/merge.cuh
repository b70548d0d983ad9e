// How a query's results for its splits are merged, in one fixed order.
//
// The order is a tree over the splits' numbers. Each aligned run of 4 splits is merged from first to last, then each
// aligned run of 4 such runs, and so on. Any node of that tree can be worked out by itself, on any block. Merging with
// a result that saw nothing changes no bit, so the splits outside a window can be left out.

constexpr int BRANCHES = 4;         // of a node, as in layouts.py
constexpr float NO_SCORE = -1e30f;  // finite, so that a query which sees nothing of a split gives no NaN

// Some dimensions of a query's result for some positions. Scores are in units for which a weight is 2^score.
template <int VALUES> struct alignas(8) Partial {
    float max_score;
    float sum;              // of the weights, relative to that score's
    float outputs[VALUES];  // not yet divided by `sum`

    static INLINE Partial of_nothing() { return {NO_SCORE, 0, {}}; }

    // What the outputs are multiplied by in the end. `sink` is the score of a position with no value, or NO_SCORE.
    INLINE float normaliser(float sink) const {
        const float largest = fmaxf(max_score, sink);
        const float factor = exp2f(max_score - largest);
        return factor / fmaf(sum, factor, exp2f(sink - largest));
    }
};

template <int VALUES> INLINE Partial<VALUES> merged(const Partial<VALUES> &earlier, const Partial<VALUES> &later) {
    Partial<VALUES> both;
    both.max_score = fmaxf(earlier.max_score, later.max_score);
    const float earlier_factor = exp2f(earlier.max_score - both.max_score);
    const float later_factor = exp2f(later.max_score - both.max_score);
    both.sum = fmaf(earlier.sum, earlier_factor, later.sum * later_factor);
    UNROLL for (int i = 0; i < VALUES; i++)
        both.outputs[i] = fmaf(earlier.outputs[i], earlier_factor, later.outputs[i] * later_factor);
    return both;
}

// One thread's unfinished nodes above the lowest, for QUERIES queries: [level][query], `stride` apart.
template <int VALUES, int QUERIES> struct MergeStack {
    Partial<VALUES> *entries;
    int stride;
    u32 held_levels;  // a bit for each

    // Takes `totals`, the finished node of number `node` on the lowest level, and leaves it empty for the next.
    // After the last node, it instead leaves there the result of them all.
    INLINE void carry(Partial<VALUES> (&totals)[QUERIES], int node, bool is_last) {
        for (int level = 0; !is_last || held_levels; level++, node /= BRANCHES) {
            Partial<VALUES> *held = entries + level * QUERIES * stride;
            if (held_levels >> level & 1)
                UNROLL for (int q = 0; q < QUERIES; q++) totals[q] = merged(held[q * stride], totals[q]);
            held_levels &= ~(1u << level);
            if (is_last || node % BRANCHES == BRANCHES - 1) continue;
            UNROLL for (int q = 0; q < QUERIES; q++) {
                held[q * stride] = totals[q];
                totals[q] = Partial<VALUES>::of_nothing();
            }
            held_levels |= 1u << level;
            return;
        }
    }
};
