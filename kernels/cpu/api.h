// All that Python sees of the library. cffi reads this very file, so it holds plain declarations only.

enum format { F32, F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K, FORMAT_COUNT };

struct matrix {
    uint8_t *data;  // packed as formats.h says, and aligned to 64 bytes
    enum format format;
    int rows, columns;
};

struct buffer {
    float *data;  // [*rows, width]
    const int32_t *rows;
    int width;
};

struct cache {
    uint16_t *data;  // laid out as cache.h says
    int kv_heads, head_dim;
};

// `Batch` in backend.py describes these.
struct batch {
    const int32_t *sequences, *tokens, *positions, *owners, *output_rows, *starts, *pages;
    int max_pages;
};

// The operations of `Backend`. The arguments of OP_NAME are a struct name_op.
enum op_kind {
    OP_PACK, OP_EMBED, OP_GATHER, OP_PROJECT, OP_ROPE_STORE, OP_ATTEND,
    OP_LOG_SUM_EXP, OP_TOP_K, OP_CUT, OP_DRAW, OP_COUNT
};

struct op {
    enum op_kind kind;
    const void *args;
};

struct pack_op {
    struct matrix out;      // zeroed
    const uint8_t *blocks;  // as in a GGUF file
};

struct embed_op {
    struct buffer out;
    struct matrix table;
    struct batch batch;
};

struct gather_op {
    struct buffer out, x;
    struct batch batch;
};

enum project_mode { PROJECT_WRITE, PROJECT_ADD, PROJECT_GATED };

struct project_op {
    struct buffer out, x;
    struct matrix matrices[3];
    int matrix_count;
    const float *norm;  // [x.width], or NULL
    float epsilon;
    enum project_mode mode;
};

struct rope_store_op {
    struct buffer qkv;
    struct cache cache;
    const float *table;  // `Rope.table`
    int pairs;
    struct batch batch;
};

struct attend_op {
    struct buffer out, qkv;
    struct cache cache;
    float scale;
    struct batch batch;
};

// Some rows of a buffer of logits.
struct logits {
    float *data;
    int width;
    const int32_t *rows;
    int count;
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
};

struct cut_op {
    struct logits logits;
    const int32_t *top_k;
    const float *top_p, *min_p;
};

struct draw_op {
    struct logits logits;
    const float *temperatures, *uniforms;
    int32_t *tokens;
};

// The instruction sets that this processor runs, best first, and then NULL.
const char *treadle_instruction_set(int index);

// NULL if the instruction set is not one of those, or the threads cannot start.
struct device *treadle_open(const char *instruction_set, int threads);
void treadle_close(struct device *device);

size_t treadle_matrix_bytes(enum format format, int rows, int columns);
size_t treadle_page_bytes(int kv_heads, int head_dim);

// Runs the operations in order. False if there was no memory for scratch space.
bool treadle_run(struct device *device, const struct op *ops, int count);
