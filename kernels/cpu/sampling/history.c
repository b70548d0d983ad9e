// See history.h.
#include "sampling/history.h"

#include <stdlib.h>

#define MAX_DRY_PENALTY 1e30

enum { SEARCHES_AT_ONCE = 16 };

struct history *treadle_history_open(const struct history_settings *settings, int vocab_size, int capacity) {
    struct history *h = malloc(sizeof *h);
    if (!h) return NULL;
    const int hash_bits = 32 - __builtin_clz(min_int(capacity, settings->dry_window) | 1);
    *h = (struct history){
        .gram = settings->dry_allowed >= 2 ? 2 : 1,
        .hash_bits = hash_bits,
        .latest = calloc((size_t)1 << hash_bits, sizeof(int32_t)),
        .settings = *settings,
        .capacity = capacity,
        .pushed_token = -1,
        .vocab_size = vocab_size,
        .places = calloc(capacity, sizeof *h->places),
        .tallied = calloc(min_int(capacity, vocab_size), sizeof(int32_t)),
        .tallies = calloc(min_int(capacity, vocab_size), sizeof(int32_t)),
        .last_uses = calloc(vocab_size, sizeof(int32_t)),
        .followers = calloc(capacity, sizeof *h->followers),
    };
    if (h->latest && h->places && h->tallies && h->tallied && h->last_uses && h->followers) return h;
    treadle_history_close(h);
    return NULL;
}

void treadle_history_close(struct history *h) {
    free(h->places), free(h->tallies), free(h->tallied), free(h->last_uses), free(h->followers);
    free(h->latest), free(h);
}

// For each token, the index of the last tally that is not beyond it, or 0. The searches go in step and without
// branches, so that their misses overlap.
INLINE void find_tallies(const struct history *h, const int32_t *tokens, int count, int32_t *found) {
    for (int i = 0; i < count; i++) found[i] = 0;
    for (int left = h->distinct; left > 1; left -= left / 2)
        for (int i = 0; i < count; i++) found[i] += left / 2 & -(h->tallied[found[i] + left / 2] <= tokens[i]);
}

static void count_token(struct history *h, int32_t token, int change) {
    int32_t at;
    find_tallies(h, &token, 1, &at);
    at += h->distinct && h->tallied[at] < token;
    const bool is_new = at == h->distinct || h->tallied[at] != token;
    if (!is_new && (h->tallies[at] += change)) return;
    const int from = at + !is_new, to = at + is_new;
    memmove(h->tallied + to, h->tallied + from, (h->distinct - from) * sizeof(int32_t));
    memmove(h->tallies + to, h->tallies + from, (h->distinct - from) * sizeof(int32_t));
    h->distinct += to - from;
    if (is_new) h->tallied[at] = token, h->tallies[at] = change;
}

// Moves the penalties' window over the newest token: forward for 1, and back for -1.
static void slide_window(struct history *h, int direction) {
    const int newest = h->count - 1, window = h->settings.window;
    if (!window) return;
    count_token(h, h->places[newest].token, direction);
    if (newest >= window) count_token(h, h->places[newest - window].token, -direction);
}

// Of the gram that ends at a position.
static int32_t *latest_like(const struct history *h, int position) {
    const uint32_t before = h->gram == 2 && position ? h->places[position - 1].token : 0;
    return &h->latest[(before * 0x85ebca6bu + h->places[position].token) * 0x9e3779b1u >> (32 - h->hash_bits)];
}

// Whether the `length` tokens that end at a position, all from `start` on, are the last ones of the sequence.
static bool matches_end(const struct history *h, int position, int length, int start) {
    for (int back = 0; back < length; back++)
        if (position - back < start || h->places[position - back].token != h->places[h->count - 1 - back].token)
            return false;
    return true;
}

static void append(struct history *h, int token, int flags) {
    const int position = h->count++;
    const int unbroken_from = flags & ENDS_BREAKER ? h->count : position ? h->places[position - 1].unbroken_from : 0;
    h->places[position] = (struct place){token, 0, h->last_uses[token], 0, 0, unbroken_from, flags};
    h->last_uses[token] = h->count;
    int32_t *latest = latest_like(h, position);
    h->places[position].earlier = *latest - 1;
    *latest = h->count;
}

static int dry_start(const struct history *h) { return max_int(0, h->count - h->settings.dry_window); }

// Works out every run afresh, in linear time: the Z-algorithm, going backwards from the end.
static void find_runs(struct history *h) {
    const int length = h->count - dry_start(h);
    struct place *end = h->places + max_int(0, h->count - 1);
    for (int back = 1, from = 0, reach = 0; back < length; back++) {
        int run = back < reach ? min_int(end[from - back].run, reach - back) : 0;
        while (back + run < length && end[-run].token == end[-back - run].token) run++;
        end[-back].run = run;
        if (back + run > reach) from = back, reach = back + run;
    }
}

bool treadle_history_extend(struct history *h, const int32_t *tokens, const uint8_t *flags, int count) {
    history_catch_up(h);
    int32_t *counts = count > h->capacity - h->count ? NULL : calloc(h->vocab_size, sizeof *counts);
    if (!counts) return false;
    for (int i = 0; i < count; i++) append(h, tokens[i], flags[i]);
    for (int at = max_int(0, h->count - h->settings.window); at < h->count; at++) counts[h->places[at].token]++;
    h->distinct = 0;
    for (int token = 0; h->settings.window && token < h->vocab_size; token++)
        if (counts[token]) h->tallied[h->distinct] = token, h->tallies[h->distinct++] = counts[token];
    free(counts);
    find_runs(h);
    return true;
}

bool treadle_history_push(struct history *h, int token, int flags) {
    if (h->pushed_token >= 0) history_catch_up(h);
    if (h->count == h->capacity) return false;
    h->pushed_token = token, h->pushed_flags = flags;
    return true;
}

void history_catch_up(struct history *h) {
    if (h->pushed_token < 0) return;
    for (int i = 0; i < h->distinct; i += CACHE_LINE / sizeof(int32_t))
        prefetch(h->tallied + i, 0, 1), prefetch(h->tallies + i, 0, 1);
    append(h, h->pushed_token, h->pushed_flags);
    slide_window(h, 1);
    h->pushed_token = -1;
    struct place *places = h->places;
    // From the latest back, so that each reads its neighbour's run from before this token.
    for (int at = places[h->count - 1].earlier, start = dry_start(h); at >= start; at = places[at].earlier)
        if (matches_end(h, at, h->gram, start))
            places[at].run = matches_end(h, at, h->gram + 1, start) ? 1 + places[at - 1].run : h->gram;
}

void treadle_history_rewind(struct history *h, int count) {
    history_catch_up(h);
    for (; count > 0 && h->count; count--, h->count--) {
        slide_window(h, -1);
        const struct place *newest = &h->places[h->count - 1];
        h->last_uses[newest->token] = newest->previous_use;
        *latest_like(h, h->count - 1) = newest->earlier + 1;
    }
    find_runs(h);
}

INLINE float bias_of(const struct history *h, int count) {
    return -(count * h->settings.frequency + h->settings.presence);
}

static int note_follower(struct history *h, int found, int position, int run) {
    if (run < h->settings.dry_allowed || h->places[position].flags & IS_BREAKER) return found;
    const int last_use = h->last_uses[h->places[position].token] - 1;
    if (!h->places[last_use].longest) h->followers[found++].token = h->places[position].token;
    h->places[last_use].longest = max_int(h->places[last_use].longest, 1 + run);
    return found;
}

// By squaring, since the C library's pow differs between systems.
static float dry_bias(const struct history *h, int run) {
    double penalty = h->settings.dry_multiplier, base = h->settings.dry_base;
    for (int power = run - h->settings.dry_allowed; power; power /= 2, base *= base)
        if (power % 2) penalty *= base;
    return -(float)fmin(penalty, MAX_DRY_PENALTY);
}

int history_find_followers(struct history *h) {
    if (!h->count) return 0;
    const struct place *newest = &h->places[h->count - 1];
    const int start = dry_start(h), limit = h->count - max_int(start, newest->unbroken_from);
    int found = 0;
    for (int at = newest->earlier; at >= start && limit >= h->settings.dry_allowed; at = h->places[at].earlier)
        if (matches_end(h, at, h->gram, start))
            found = note_follower(h, found, at + 1, min_int(min_int(h->places[at].run, limit), at + 1 - start));
    for (int at = start + 1; !h->settings.dry_allowed && at < h->count; at++) found = note_follower(h, found, at, 0);
    for (struct follower *each = h->followers; each < h->followers + found; each++) {
        struct place *last_use = &h->places[h->last_uses[each->token] - 1];
        each->value = dry_bias(h, last_use->longest - 1);
        last_use->longest = 0;
    }
    return found;
}

int treadle_history_edit_room(enum penalty penalty, struct history *const *histories, int count) {
    int room = 0;
    for (int i = 0; i < count; i++) {
        history_catch_up(histories[i]);
        room += penalty == DRY ? histories[i]->count - dry_start(histories[i]) : histories[i]->distinct;
    }
    return room;
}

int treadle_history_edits(enum penalty penalty, struct history *const *histories, int count, const int32_t *rows,
                          const struct edits *out) {
    int listed = 0;
    for (int i = 0; i < count; i++) {
        struct history *h = histories[i];
        const int edits = penalty == DRY ? history_find_followers(h) : h->distinct;
        int32_t *restrict tokens = out->tokens + listed, *restrict owners = out->rows + listed;
        float *restrict divisors = out->divisors + listed, *restrict biases = out->biases + listed;
        for (int j = 0; j < edits; j++) owners[j] = rows[i];
        if (penalty == DRY) {
            for (int j = 0; j < edits; j++)
                tokens[j] = h->followers[j].token, divisors[j] = 1, biases[j] = h->followers[j].value;
        } else {
            // A copy, which the compiler knows that these stores cannot change.
            const struct history own = *h;
            memcpy(tokens, own.tallied, edits * sizeof *tokens);
            for (int j = 0; j < edits; j++) biases[j] = bias_of(&own, own.tallies[j]);
            for (int j = 0; j < edits; j++) divisors[j] = divisor_of(&own, own.tallied[j]);
        }
        listed += edits;
    }
    return listed;
}

static void apply_penalties(const struct history *h, const int32_t *tokens, float *logits, int count) {
    for (; h->distinct && count > 0; count -= SEARCHES_AT_ONCE, tokens += SEARCHES_AT_ONCE, logits += SEARCHES_AT_ONCE) {
        const int some = min_int(count, SEARCHES_AT_ONCE);
        int32_t found[SEARCHES_AT_ONCE];
        find_tallies(h, tokens, some, found);
        for (int i = 0; i < some; i++)
            if (h->tallied[found[i]] == tokens[i])
                logits[i] = edited_logit(logits[i], divisor_of(h, tokens[i]), bias_of(h, h->tallies[found[i]]));
    }
}

static void apply_dry(struct history *h, const int32_t *tokens, float *logits, int count) {
    const int found = history_find_followers(h);
    uint64_t sieve = 0;  // spares most candidates a miss in `last_uses`
    for (int j = 0; j < found; j++) {  // `longest` is borrowed, to lead from a token to its follower.
        sieve |= 1ull << h->followers[j].token % 64;
        h->places[h->last_uses[h->followers[j].token] - 1].longest = 1 + j;
    }
    for (int i = 0; found && i < count; i++) {
        const int last_use = sieve >> tokens[i] % 64 & 1 ? h->last_uses[tokens[i]] - 1 : -1;
        if (last_use >= 0 && h->places[last_use].longest)
            logits[i] = edited_logit(logits[i], 1, h->followers[h->places[last_use].longest - 1].value);
    }
    for (int j = 0; j < found; j++) h->places[h->last_uses[h->followers[j].token] - 1].longest = 0;
}

void history_apply(enum penalty penalty, struct history *h, const int32_t *tokens, float *logits, int count) {
    if (penalty == DRY) apply_dry(h, tokens, logits, count);
    if (penalty == PENALTIES) apply_penalties(h, tokens, logits, count);
}
