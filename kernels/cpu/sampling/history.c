// Updates a sequence's token history, and works out the penalties and DRY from it. history.h has the data structure.
#include "sampling/history.h"

#include <stdlib.h>

#define MAX_DRY_PENALTY 1e30

enum { SEARCHES_AT_ONCE = 16 };

struct history *treadle_history_open(const struct history_settings *settings, int vocab_size, int capacity) {
    struct history *history = malloc(sizeof *history);
    if (!history) return NULL;
    const int hash_bits = 32 - __builtin_clz(min_int(capacity, settings->dry_window) | 1);
    const int max_distinct = min_int(capacity, vocab_size);
    *history = (struct history){
        .capacity = capacity,
        .pending_token = -1,
        .settings = *settings,
        .vocab_size = vocab_size,
        .ngram_length = settings->dry_allowed_length >= 2 ? 2 : 1,
        .hash_bits = hash_bits,
        .window_tokens = calloc(max_distinct, sizeof(int32_t)),
        .window_counts = calloc(max_distinct, sizeof(int32_t)),
        .latest_by_hash = calloc((size_t)1 << hash_bits, sizeof(int32_t)),
        .entries = calloc(capacity, sizeof(struct history_entry)),
        .last_uses = calloc(vocab_size, sizeof(int32_t)),
        .dry_tokens = calloc(capacity, sizeof(struct dry_token)),
    };
    const bool has_memory = history->window_tokens && history->window_counts && history->latest_by_hash &&
                            history->entries && history->last_uses && history->dry_tokens;
    if (has_memory) return history;
    treadle_history_close(history);
    return NULL;
}

void treadle_history_close(struct history *history) {
    free(history->window_tokens);
    free(history->window_counts);
    free(history->latest_by_hash);
    free(history->entries);
    free(history->last_uses);
    free(history->dry_tokens);
    free(history);
}

// The penalties' window.

// Writes to `found` [count], for each token, the index of the last of `window_tokens` that is no greater, or else 0.
// The binary searches go in step and without branches, so that their cache misses overlap.
INLINE void search_window(const struct history *history, const int32_t *tokens, int count, int32_t *found) {
    for (int i = 0; i < count; i++) found[i] = 0;
    for (int span = history->num_distinct; span > 1; span -= span / 2) {
        const int half = span / 2;
        for (int i = 0; i < count; i++) {
            const int32_t upper_half_mask = -(history->window_tokens[found[i] + half] <= tokens[i]);
            found[i] += half & upper_half_mask;
        }
    }
}

// Moves the window's tokens and counts from index `from` on to index `to`, to open or close a gap.
static void move_window_tail(struct history *history, int from, int to) {
    const size_t bytes = (history->num_distinct - from) * sizeof(int32_t);
    memmove(history->window_tokens + to, history->window_tokens + from, bytes);
    memmove(history->window_counts + to, history->window_counts + from, bytes);
    history->num_distinct += to - from;
}

// Adds `change` to a token's count. A token whose count reaches 0 leaves the list.
static void change_count(struct history *history, int32_t token, int change) {
    int32_t index;
    search_window(history, &token, 1, &index);
    if (history->num_distinct && history->window_tokens[index] < token) index++;
    if (index == history->num_distinct || history->window_tokens[index] != token) {
        move_window_tail(history, index, index + 1);
        history->window_tokens[index] = token;
        history->window_counts[index] = change;
        return;
    }
    history->window_counts[index] += change;
    if (!history->window_counts[index]) move_window_tail(history, index + 1, index);
}

// Moves the window over the newest token: forward for a `direction` of 1, and back for -1.
static void slide_window(struct history *history, int direction) {
    const int window = history->settings.penalty_window;
    if (!window) return;
    const int newest = history->count - 1;
    change_count(history, history->entries[newest].token, direction);
    if (newest >= window) change_count(history, history->entries[newest - window].token, -direction);
}

// Counts the window afresh. `counts` [vocab_size] is zeroed scratch space.
static void recount_window(struct history *history, int32_t *counts) {
    const int window = history->settings.penalty_window;
    history->num_distinct = 0;
    if (!window) return;
    for (int position = max_int(0, history->count - window); position < history->count; position++)
        counts[history->entries[position].token]++;
    for (int token = 0; token < history->vocab_size; token++) {
        if (!counts[token]) continue;
        history->window_tokens[history->num_distinct] = token;
        history->window_counts[history->num_distinct] = counts[token];
        history->num_distinct++;
    }
}

// DRY's matches.

// The first position in DRY's window.
static int dry_start(const struct history *history) {
    return max_int(0, history->count - history->settings.dry_window);
}

// The slot of `latest_by_hash` for the n-gram that ends at a position.
static int32_t *hash_slot(const struct history *history, int position) {
    const uint32_t previous_token = history->ngram_length == 2 && position ? history->entries[position - 1].token : 0;
    const uint32_t hash = (previous_token * 0x85ebca6bu + history->entries[position].token) * 0x9e3779b1u;
    return &history->latest_by_hash[hash >> (32 - history->hash_bits)];
}

// Whether the `length` tokens that end at a position, all from `start` on, are the last ones of the sequence.
static bool matches_end(const struct history *history, int position, int length, int start) {
    const struct history_entry *entries = history->entries;
    for (int back = 0; back < length; back++) {
        if (position - back < start) return false;
        if (entries[position - back].token != entries[history->count - 1 - back].token) return false;
    }
    return true;
}

// Works out every match length afresh, in linear time: the Z-algorithm, going backwards from the end.
static void find_match_lengths(struct history *history) {
    const int length = history->count - dry_start(history);
    struct history_entry *newest = history->entries + max_int(0, history->count - 1);
    int box_start = 0, box_end = 0;  // of the match that reaches furthest, as distances from the end
    for (int back = 1; back < length; back++) {
        int matched = back < box_end ? min_int(newest[box_start - back].match_length, box_end - back) : 0;
        while (back + matched < length && newest[-matched].token == newest[-back - matched].token) matched++;
        newest[-back].match_length = matched;
        if (back + matched > box_end) {
            box_start = back;
            box_end = back + matched;
        }
    }
}

// Updates the match lengths for the newest token. It goes from the latest occurrence back, so that each occurrence
// reads the length that the position before it had until this token came.
static void extend_matches(struct history *history) {
    struct history_entry *entries = history->entries;
    const int start = dry_start(history), ngram_length = history->ngram_length;
    const int latest = entries[history->count - 1].previous_same_hash;
    for (int position = latest; position >= start; position = entries[position].previous_same_hash) {
        if (!matches_end(history, position, ngram_length, start)) continue;
        const bool is_longer = matches_end(history, position, ngram_length + 1, start);
        entries[position].match_length = is_longer ? 1 + entries[position - 1].match_length : ngram_length;
    }
}

// Adding and removing tokens.

// Adds an entry, and links it to the earlier uses of its token and hash. The caller updates the window and the matches.
static void append_entry(struct history *history, int token, int flags) {
    const int position = history->count++;
    int unbroken_from = position ? history->entries[position - 1].unbroken_from : 0;
    if (flags & ENDS_BREAKER) unbroken_from = position + 1;
    history->entries[position] = (struct history_entry){
        .token = token,
        .previous_use = history->last_uses[token],
        .unbroken_from = unbroken_from,
        .flags = flags,
    };
    history->last_uses[token] = position + 1;
    int32_t *latest = hash_slot(history, position);
    history->entries[position].previous_same_hash = *latest - 1;
    *latest = position + 1;
}

bool treadle_history_extend(struct history *history, const int32_t *tokens, const uint8_t *flags, int count) {
    history_catch_up(history);
    if (count > history->capacity - history->count) return false;
    int32_t *counts = calloc(history->vocab_size, sizeof *counts);
    if (!counts) return false;
    for (int i = 0; i < count; i++) append_entry(history, tokens[i], flags[i]);
    recount_window(history, counts);
    free(counts);
    find_match_lengths(history);
    return true;
}

bool treadle_history_push(struct history *history, int token, int flags) {
    if (history->pending_token >= 0) history_catch_up(history);
    if (history->count == history->capacity) return false;
    history->pending_token = token;
    history->pending_flags = flags;
    return true;
}

void history_catch_up(struct history *history) {
    if (history->pending_token < 0) return;
    for (int i = 0; i < history->num_distinct; i += CACHE_LINE / sizeof(int32_t)) {
        prefetch(history->window_tokens + i, 0, 1);
        prefetch(history->window_counts + i, 0, 1);
    }
    append_entry(history, history->pending_token, history->pending_flags);
    slide_window(history, 1);
    history->pending_token = -1;
    extend_matches(history);
}

void treadle_history_rewind(struct history *history, int count) {
    history_catch_up(history);
    for (int removed = 0; removed < count && history->count; removed++) {
        slide_window(history, -1);
        const struct history_entry *newest = &history->entries[history->count - 1];
        history->last_uses[newest->token] = newest->previous_use;
        *hash_slot(history, history->count - 1) = newest->previous_same_hash + 1;
        history->count--;
    }
    find_match_lengths(history);
}

// The penalties that follow from the history.

// The frequency and presence penalties of a token that is in the window `count` times.
INLINE float count_bias(const struct history *history, int count) {
    return -(count * history->settings.frequency_penalty + history->settings.presence_penalty);
}

// The entry at which a token, which must be in the history, was last used.
INLINE struct history_entry *last_use_of(const struct history *history, int token) {
    return &history->entries[history->last_uses[token] - 1];
}

// Lists the token at a position in `dry_tokens`, once, if the match that it follows is long enough to be penalised.
// Its `mark` becomes 1 + its longest match so far. Returns the new number of tokens listed.
static int note_dry_token(struct history *history, int num_listed, int position, int match_length) {
    const struct history_entry *entry = &history->entries[position];
    if (match_length < history->settings.dry_allowed_length || entry->flags & IS_BREAKER) return num_listed;
    struct history_entry *last_use = last_use_of(history, entry->token);
    if (!last_use->mark) history->dry_tokens[num_listed++].token = entry->token;
    last_use->mark = max_int(last_use->mark, 1 + match_length);
    return num_listed;
}

// -multiplier * base ^ (match_length - allowed_length). By squaring, since the C library's pow differs between systems.
static float dry_bias(const struct history *history, int match_length) {
    double penalty = history->settings.dry_multiplier;
    double base = history->settings.dry_base;
    for (int power = match_length - history->settings.dry_allowed_length; power; power /= 2) {
        if (power % 2) penalty *= base;
        base *= base;
    }
    return -(float)fmin(penalty, MAX_DRY_PENALTY);
}

int history_find_dry_tokens(struct history *history) {
    if (!history->count) return 0;
    const struct history_entry *entries = history->entries;
    const struct history_entry *newest = &entries[history->count - 1];
    const int start = dry_start(history), allowed_length = history->settings.dry_allowed_length;
    const int max_length = history->count - max_int(start, newest->unbroken_from);  // No match spans a breaker.
    int num_listed = 0;
    if (max_length >= allowed_length) {
        for (int end = newest->previous_same_hash; end >= start; end = entries[end].previous_same_hash) {
            if (!matches_end(history, end, history->ngram_length, start)) continue;
            const int length = min_int(min_int(entries[end].match_length, max_length), end + 1 - start);
            num_listed = note_dry_token(history, num_listed, end + 1, length);
        }
    }
    if (allowed_length == 0) {  // Even an empty match is penalised, and every token follows one.
        for (int position = start + 1; position < history->count; position++)
            num_listed = note_dry_token(history, num_listed, position, 0);
    }
    for (int i = 0; i < num_listed; i++) {
        struct dry_token *listed = &history->dry_tokens[i];
        struct history_entry *last_use = last_use_of(history, listed->token);
        listed->value = dry_bias(history, last_use->mark - 1);
        last_use->mark = 0;
    }
    return num_listed;
}

// The penalties as lists of sparse edits, for a row of logits that stays on the backend.

int treadle_history_max_edits(enum penalty penalty, struct history *const *histories, int count) {
    int max_edits = 0;
    for (int i = 0; i < count; i++) {
        struct history *history = histories[i];
        history_catch_up(history);
        max_edits += penalty == DRY ? history->count - dry_start(history) : history->num_distinct;
    }
    return max_edits;
}

// These two write one history's edits, and return their number.
static int list_dry_edits(struct history *history, int32_t *restrict tokens, float *restrict divisors,
                          float *restrict biases) {
    const int count = history_find_dry_tokens(history);
    for (int i = 0; i < count; i++) {
        tokens[i] = history->dry_tokens[i].token;
        divisors[i] = 1;
        biases[i] = history->dry_tokens[i].value;
    }
    return count;
}

static int list_penalty_edits(const struct history *history, int32_t *restrict tokens, float *restrict divisors,
                              float *restrict biases) {
    const struct history copy = *history;  // The compiler knows that the stores below cannot change a copy.
    const int count = copy.num_distinct;
    memcpy(tokens, copy.window_tokens, count * sizeof *tokens);
    for (int i = 0; i < count; i++) biases[i] = count_bias(&copy, copy.window_counts[i]);
    for (int i = 0; i < count; i++) divisors[i] = repeat_divisor(&copy, copy.window_tokens[i]);
    return count;
}

int treadle_history_edits(enum penalty penalty, struct history *const *histories, int count, const int32_t *rows,
                          const struct edits *out) {
    int num_listed = 0;
    for (int i = 0; i < count; i++) {
        int32_t *tokens = out->tokens + num_listed;
        float *divisors = out->divisors + num_listed;
        float *biases = out->biases + num_listed;
        const int num_edits = penalty == DRY ? list_dry_edits(histories[i], tokens, divisors, biases)
                                             : list_penalty_edits(histories[i], tokens, divisors, biases);
        int32_t *restrict edit_rows = out->rows + num_listed;
        for (int j = 0; j < num_edits; j++) edit_rows[j] = rows[i];
        num_listed += num_edits;
    }
    return num_listed;
}

// The penalties applied in place, to a row's candidates.

static void apply_penalties(const struct history *history, const int32_t *tokens, float *logits, int count) {
    if (!history->num_distinct) return;
    for (int first = 0; first < count; first += SEARCHES_AT_ONCE) {
        const int num_searches = min_int(count - first, SEARCHES_AT_ONCE);
        int32_t found[SEARCHES_AT_ONCE];
        search_window(history, tokens + first, num_searches, found);
        for (int i = 0; i < num_searches; i++) {
            const int token = tokens[first + i];
            if (history->window_tokens[found[i]] != token) continue;
            const float bias = count_bias(history, history->window_counts[found[i]]);
            logits[first + i] = edited_logit(logits[first + i], repeat_divisor(history, token), bias);
        }
    }
}

static void apply_dry(struct history *history, const int32_t *tokens, float *logits, int count) {
    const int num_listed = history_find_dry_tokens(history);
    if (!num_listed) return;
    const struct dry_token *listed = history->dry_tokens;
    uint64_t filter = 0;  // a bit for each listed id modulo 64, which spares most candidates a miss in `last_uses`
    for (int i = 0; i < num_listed; i++) {
        filter |= 1ull << listed[i].token % 64;
        last_use_of(history, listed[i].token)->mark = 1 + i;  // leads from a token to its index in the list
    }
    for (int i = 0; i < count; i++) {
        const bool may_be_listed = filter >> tokens[i] % 64 & 1;
        if (!may_be_listed || !history->last_uses[tokens[i]]) continue;
        const int mark = last_use_of(history, tokens[i])->mark;
        if (mark) logits[i] = edited_logit(logits[i], 1, listed[mark - 1].value);
    }
    for (int i = 0; i < num_listed; i++) last_use_of(history, listed[i].token)->mark = 0;
}

void history_apply(enum penalty penalty, struct history *history, const int32_t *tokens, float *logits, int count) {
    if (penalty == DRY) apply_dry(history, tokens, logits, count);
    if (penalty == PENALTIES) apply_penalties(history, tokens, logits, count);
}
