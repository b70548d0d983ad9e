// All that Python sees of the library. cffi reads this very file, so it holds plain declarations only.

enum format {
    F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0, FORMAT_COUNT
};

// Weights [rows, columns].
struct matrix {
    uint8_t *data;  // packed as formats/strip.h says, and aligned to 64 bytes
    enum format format;
    int rows, columns;
    const uint16_t *codebook;  // for a format that has one, as formats/decoded.h says
};

// Rows of activations. An operation reads how many are in use when it runs, so a recorded step serves any batch.
struct buffer {
    float *data;  // [*rows, width]
    const int32_t *rows;
    int width;
};

// A view [*rows, runs, width] of a buffer, as `Columns` in kernels/tensors.py.
struct columns {
    float *data;  // the first value of the first run
    const int32_t *rows;
    int width, runs;
    int run_stride, row_stride;
};

// One layer's KV cache.
struct cache {
    uint8_t *data;  // laid out as attention/cache.h says
    int kv_heads, head_dim;
    enum format keys, values;  // F16 or Q8_0
    bool is_latent;            // It stores no values. The keys serve as those, so `values` is their format
};

// One recurrent operation's state slots.
struct state {
    float *data;  // [slots, width]
    int width;
};

// One step's tokens and page tables. `ForwardBatch` in kernels/batch.py describes the fields. There, `owners` is
// `sequence_indices`, `starts` is `query_starts` and `pages` is one group's `page_tables`. `sequences` is their count.
struct batch {
    const int32_t *sequences, *tokens, *positions, *owners, *starts, *pages;
    int max_pages;
    const int32_t *streams;  // [axes, max_tokens] M-RoPE's positions
    int max_tokens;
    const int32_t *source_slots, *target_slots;
};

// As `Activation` and `Gating` in kernels/tensors.py.
enum activation { IDENTITY, SILU, GELU, EXACT_GELU, QUICK_GELU, SIGMOID, TANH, CLAMPED_SWIGLU };

// The operations of `Backend`, which defines each. The arguments of OP_NAME are a struct name_op.
enum op_kind {
    OP_PACK, OP_EMBED, OP_PROJECT, OP_PROJECT_HEADS, OP_EXPERTS, OP_NORMALIZE, OP_COMBINE, OP_GATHER, OP_ROUTE,
    OP_ROTATE, OP_ROPE_STORE, OP_FETCH, OP_ATTEND, OP_ATTEND_UNPAGED, OP_CONVOLVE, OP_DELTA_NET,
    OP_LORA_SHRINK, OP_LORA_EXPAND,
    OP_GUIDE, OP_MASK, OP_EDIT, OP_DIVIDE, OP_CUT, OP_LOG_SUM_EXP, OP_DEVIATION, OP_TOP_K, OP_DRAW, OP_COUNT
};

// One operation of a list that treadle_run runs.
struct op {
    enum op_kind kind;
    const void *args;
};

// Rearranges a file's weights into the order that matmul reads.
struct pack_op {
    struct matrix out;      // zeroed
    const uint8_t *blocks;  // as in a GGUF file
};

// out[row] = table[batch.tokens[row]]
struct embed_op {
    struct buffer out;
    struct matrix table;
    struct batch batch;
};

// out[i] = x[indices[i]]
struct gather_op {
    struct buffer out, x;
    const int32_t *indices;
};

// Writes or adds the norm of each run of x.
struct normalize_op {
    struct columns out, x;
    const float *norm;  // [x.width]
    const float *bias;  // [x.width] for a layer norm, or NULL for an RMS norm
    float epsilon;
    bool add;
};

enum combine_mode { COMBINE_WRITE, COMBINE_ADD, COMBINE_MULTIPLY };

// Combines `out` with factor · activation(x).
struct combine_op {
    struct columns out, x;
    enum combine_mode mode;
    enum activation activation;
    float factor;
};

// What is done with the products. PROJECT_GATED joins the first matrix's with the second's, as `gating` says.
enum project_mode { PROJECT_WRITE, PROJECT_ADD, PROJECT_GATED };

// Multiplies the norm of x by up to three matrices, whose products lie side by side in `out`.
struct project_op {
    struct buffer out, x;
    struct matrix matrices[3];
    int matrix_count;
    const float *norm;  // [x.width], or NULL
    float epsilon;
    enum project_mode mode;
    const float *bias;  // a value for each row of the matrices, or NULL
    float cap;
    enum activation gating;
    int bias_stride;  // from the bias of one row of x to the next row's; 0 if all have the same
    bool uses_int16;  // The matrices are all F16 or BF16, and are multiplied in 16-bit integers: see matmul/int16.h
};

// The adapters of a step's rows, and the targets of one operation. kernels/lora.py describes them.
struct lora {
    const uint8_t *pool;
    const int32_t *uses;         // `LoraBatch.data`
    const int32_t *owners;       // as in struct batch
    const int32_t *output_rows;  // the batch's row for each row of the buffers, or NULL if they are the same
    int targets[3], heights[3], target_count;
};

// low_rank = factor · scale · A · x. With `tokens`, each picks a column of A, and of x only the width is read.
struct lora_shrink_op {
    struct buffer low_rank;
    struct lora lora;
    struct columns x;
    const int32_t *tokens;  // [rows], or NULL
    float factor;
};

// Adds B · low_rank to `out`. Unless `add` is set, `out` first becomes the bias.
struct lora_expand_op {
    struct buffer low_rank;
    struct lora lora;
    struct buffer out;
    const float *bias;  // a value for each row of the targets, or NULL
    bool add;
};

// Multiplies each run of x by its own rows of `stack`.
struct project_heads_op {
    struct columns out, x;
    struct matrix stack;
};

// Chooses each row's experts. The fields are those of `RoutingRule`.
struct route_op {
    struct buffer routing, logits;
    bool is_sigmoid, renormalises;
    float scale;
    int groups, used_groups;
    const float *choice_bias, *expert_scales;  // [experts], or NULL
};

// Adds or writes to each row of `out` the weighted outputs of the experts that `routing` lists.
struct experts_op {
    struct buffer out, x, routing;
    struct matrix gate, up, down;
    enum activation gating;
    const float *gate_bias, *up_bias, *down_bias;  // a value for each row of the matrix, or all NULL
    bool add;
};

// As `Rope` in kernels/rope.py.
struct rope {
    const float *table;
    int pairs;
    bool halves;             // NeoX style: pair i is dimensions i and pairs + i, and not 2 i and 2 i + 1
    const int32_t *streams;  // [pairs], or NULL. For M-RoPE, the axis of `batch.streams` that positions each pair
    const float *query_scales;  // or NULL
    int query_scale_tokens;
};

// Norms and rotates heads in place.
struct rotate_op {
    struct columns heads;
    struct rope rope;
    struct batch batch;
    const float *norm;  // [heads.width], or NULL
    float epsilon;
};

// Rotates Q in place, and writes the rotated K, and V, to their pages.
struct rope_store_op {
    struct buffer qkv;
    struct cache cache;
    struct rope rope;
    struct batch batch;
    const float *q_norm, *k_norm, *v_norm;  // [head_dim], or NULL
    float epsilon;
};

// Reads K and V back into `qkv`, from each row's position in `source`.
struct fetch_op {
    struct buffer qkv;
    struct cache cache;
    struct batch source;
};

// Attention of each row's Q over its sequence's pages. A `window` or `cap` of 0 is off.
struct attend_op {
    struct buffer out, qkv;
    struct cache cache;
    float scale;
    struct batch batch;
    int window;
    float cap;
    const float *sinks;        // [heads], or NULL
    const int32_t *span_ends;  // [rows] the last position that each row sees, or NULL for its own
};

// Attention among the rows of each sequence.
struct attend_unpaged_op {
    struct buffer out, qkv;
    int head_dim;
    float scale;
    struct batch batch;
    bool is_causal;
    int window;
    bool uses_int16;  // It may multiply in 16-bit integers, if every row sees every other: see matmul/int16_tile.h
};

// A causal convolution of each column.
struct convolve_op {
    struct buffer out;
    struct columns x;
    const float *taps;  // [state.width / out.width + 1, out.width]
    struct state state;
    struct batch batch;
    enum activation activation;
};

// The gated delta rule. The last fields are those of `DeltaNetWeights`.
struct delta_net_op {
    struct buffer out, qkv;
    struct columns gates;
    struct state state;
    struct batch batch;
    int key_heads, value_heads, head_dim;
    bool tiles_key_heads;
    const float *decay_rates, *decay_biases;
};

// Some rows of a buffer of logits. The operations on them are those of `SamplingBackend` in kernels/sampling.py, and
// their arrays are [count] unless they say otherwise.
struct logits {
    float *data;
    int width;
    const int32_t *rows;  // [count]
    int count;
};

struct guide_op {
    struct logits logits;
    const int32_t *negative_rows;
    const float *scales;
};

struct mask_op {
    struct logits logits;
    const int32_t *allowed;  // [count, width / 32 rounded up]
};

struct edit_op {
    struct logits logits;  // a row for each edit
    const int32_t *tokens;
    const float *divisors, *biases;
};

struct divide_op {
    struct logits logits;
    const float *divisors;
};

struct deviation_op {
    struct logits logits;
    float *out;
};

struct log_sum_exp_op {
    struct logits logits;
    float *out;
};

struct top_k_op {
    struct logits logits;
    int k;
    int32_t *tokens;  // [count, k]
    float *values;    // [count, k]
    struct history *const *histories;  // [count], or NULL. A row with a history gets its penalties during the top-k
};

struct cut_op {
    struct logits logits;
    const int32_t *top_k;
    const float *top_p, *depths;
    const int32_t *min_keep;
};

struct draw_op {
    struct logits logits;
    const float *uniforms;
    int32_t *tokens;
};

// The name of instruction set `index` among those that this processor runs, best first. NULL after the last.
const char *treadle_instruction_set(int index);

// Opens a device. NULL if this processor does not run the instruction set, or the threads cannot start.
struct device *treadle_open(const char *instruction_set, int threads);
void treadle_close(struct device *device);
void treadle_limit_threads(struct device *device, int threads);  // The others sleep. No result changes.

size_t treadle_row_bytes(enum format format, int columns);  // in a file
size_t treadle_matrix_bytes(enum format format, int rows, int columns);
size_t treadle_page_bytes(const struct cache *cache);

// Runs the operations in order. False if there was no memory for scratch space.
bool treadle_run(struct device *device, const struct op *ops, int count);

// The rest runs on the host for every backend. kernels/host/ wraps it.

// A sequence's token history, for the penalties and DRY. sampling/history.h describes it.
enum penalty { NO_PENALTY, PENALTIES, DRY };

struct history_settings {
    int penalty_window;  // in tokens; 0 is off
    float repeat_penalty;
    float older_repeat_penalty;  // for a token that is only in the older half of the window
    float frequency_penalty, presence_penalty;
    int dry_window;  // in tokens; 0 is off
    int dry_allowed_length;
    double dry_multiplier, dry_base;

    // The stages that a top_k_op runs in one go: penalties on the full vocabulary, top-k, penalties on the candidates.
    enum penalty before_top_k[2];
    int top_k;  // 0 is the operation's own k
    enum penalty after_top_k[2];
};

// How a token relates to DRY's sequence breakers: a breaker ends within the token, or the token holds a whole breaker.
enum token_flags { ENDS_BREAKER = 1, IS_BREAKER = 2 };

// The arrays of an edit_op, each with room for treadle_history_max_edits values.
struct edits {
    int32_t *rows, *tokens;
    float *divisors, *biases;
};

// An empty history for up to `capacity` tokens, or NULL if there is no memory.
struct history *treadle_history_open(const struct history_settings *settings, int vocab_size, int capacity);
void treadle_history_close(struct history *history);

// Both add tokens, and return false without adding any beyond the capacity. `extend` also fails if there is no memory.
bool treadle_history_extend(struct history *history, const int32_t *tokens, const uint8_t *flags, int count);
bool treadle_history_push(struct history *history, int token, int flags);
// Removes the last `count` tokens.
void treadle_history_rewind(struct history *history, int count);

// The most edits that treadle_history_edits can list. Call this first: it also takes in each history's pending token.
int treadle_history_max_edits(enum penalty penalty, struct history *const *histories, int count);
// Lists the edits that each of `histories` [count] makes to its row of `rows` [count], and returns their number.
int treadle_history_edits(enum penalty penalty, struct history *const *histories, int count, const int32_t *rows,
                          const struct edits *out);

// The sampler's stages on a row's candidates. `STAGES` in workers/sampling/stages.py names them.
enum stage {
    STAGE_TOP_K, STAGE_PENALTIES, STAGE_DRY, STAGE_TOP_N_SIGMA, STAGE_TOP_A, STAGE_TAIL_FREE, STAGE_TYPICAL,
    STAGE_TOP_P, STAGE_MIN_P, STAGE_XTC, STAGE_TEMPERATURE, STAGE_DYNAMIC_TEMPERATURE, STAGE_GREEDY, STAGE_ADAPTIVE_P,
    STAGE_INFILL, STAGE_END
};

// Each field is filled from the field of `SamplingParams` that has its name.
struct stage_settings {
    double top_k, top_n_sigma, top_a, tfs_z, typical_p, top_p, min_p, min_keep, xtc_threshold;
    double temperature, dynatemp_range, dynatemp_exponent, smoothing_factor, smoothing_curve;
    double adaptive_target, adaptive_decay;
};

// The text of each token in the vocabulary.
struct pieces {
    const uint8_t *bytes;
    const int32_t *starts;  // [vocab_size + 1] in `bytes`
    const uint8_t *is_end;  // [vocab_size] whether the token ends a generation
};

// One row's stages and the draw that ends them.
struct candidate_draw {
    const enum stage *stages;  // up to STAGE_END
    const struct stage_settings *settings;
    struct history *history;  // for the penalties and DRY, or NULL
    const struct pieces *pieces;  // for infill, or NULL
    double uniform;           // the random number, in [0, 1)
    double adaptive_average;  // adaptive-p's running average, which the draw updates
    int end_token;            // what infill draws if no candidate is likely enough, or -1 for the best
    int token;                // the result, or -1 if no logit was finite
    double margin;            // by how much of a logit it won the draw: infinite if it was the only survivor
};

// Makes a draw from each row of candidates [count, width], which come best first. On return a row holds its survivors,
// best first and padded with -inf. False if there is no memory.
bool treadle_draw_candidates(struct candidate_draw *draws, int count, int32_t *tokens, float *logits, int width);

// Puts one row of candidates [count] best first. False if there is no memory.
bool treadle_sort_candidates(int32_t *tokens, float *logits, int count);
