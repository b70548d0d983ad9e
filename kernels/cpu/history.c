// What the penalties and DRY know of a sequence, kept up token by token so that a step never walks the window.
//
// The penalties keep a list of the distinct tokens in their window, with counts. DRY keeps, for each earlier use of the
// newest gram, the length of the run ending there that equals the end of the sequence. A gram is the shortest run that
// matters: two tokens, or one if DRY allows less. A new token can only extend runs at its gram's earlier uses, and a
// hash table links those. Every step finds all this out of the processor's cache, so misses are what it costs.
#include <stdlib.h>

#include "device.h"

#define MAX_DRY_PENALTY 1e30

struct tally {
    int32_t token, count;
};

struct place {
    int32_t token, earlier;  // the previous position whose gram has the same hash, or -1
    int32_t previous_use;    // 1 + the position of this token's, or 0
    int32_t run;             // valid only at earlier uses of the newest gram
    int32_t longest;         // scratch, at a token's last use: 1 + the longest run that it would extend
    int32_t unbroken_from;   // the position after the latest breaker up to here
    int32_t flags;
};

struct history {
    struct history_settings settings;
    int capacity, count, distinct, gram, hash_bits;
    int32_t *latest;          // [1 << hash_bits] 1 + the last position with each hash, or 0
    struct place *places;     // [capacity]
    struct tally *tallies;    // [distinct]
    int32_t *tally_numbers;   // [vocabulary] 1 + the index in `tallies`, or 0
    int32_t *last_uses;       // [vocabulary] 1 + the position, or 0
    int32_t *followers;       // [capacity] scratch: the last uses of the tokens that DRY penalises
};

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
        .places = calloc(capacity, sizeof *h->places),
        .tallies = calloc(min_int(capacity, vocab_size), sizeof *h->tallies),
        .tally_numbers = calloc(vocab_size, sizeof(int32_t)),
        .last_uses = calloc(vocab_size, sizeof(int32_t)),
        .followers = calloc(capacity, sizeof(int32_t)),
    };
    if (h->latest && h->places && h->tallies && h->tally_numbers && h->last_uses && h->followers) return h;
    treadle_history_close(h);
    return NULL;
}

void treadle_history_close(struct history *h) {
    free(h->places), free(h->tallies), free(h->tally_numbers), free(h->last_uses), free(h->followers);
    free(h->latest), free(h);
}

static void count_token(struct history *h, int token, int change) {
    if (!h->tally_numbers[token]) {
        h->tallies[h->distinct] = (struct tally){token, 0};
        h->tally_numbers[token] = ++h->distinct;
    }
    struct tally *tally = &h->tallies[h->tally_numbers[token] - 1];
    if (tally->count += change) return;
    *tally = h->tallies[--h->distinct];
    h->tally_numbers[tally->token] = h->tally_numbers[token];
    h->tally_numbers[token] = 0;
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
    slide_window(h, 1);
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
    if (count > h->capacity - h->count) return false;
    for (int i = 0; i < count; i++) append(h, tokens[i], flags[i]);
    find_runs(h);
    return true;
}

bool treadle_history_push(struct history *h, int token, int flags) {
    if (h->count == h->capacity) return false;
    append(h, token, flags);
    struct place *places = h->places;
    // From the latest back, so that each reads its neighbour's run from before this token.
    for (int at = places[h->count - 1].earlier, start = dry_start(h); at >= start; at = places[at].earlier)
        if (matches_end(h, at, h->gram, start))
            places[at].run = matches_end(h, at, h->gram + 1, start) ? 1 + places[at - 1].run : h->gram;
    return true;
}

void treadle_history_rewind(struct history *h, int count) {
    for (; count > 0 && h->count; count--, h->count--) {
        slide_window(h, -1);
        const struct place *newest = &h->places[h->count - 1];
        h->last_uses[newest->token] = newest->previous_use;
        *latest_like(h, h->count - 1) = newest->earlier + 1;
    }
    find_runs(h);
}

// A token seen only in the older half of the window gets the gentler divisor.
INLINE float divisor_of(const struct history *h, int token) {
    if (h->settings.older_repeat == h->settings.repeat) return h->settings.repeat;
    const int newer_from = h->count - min_int(h->count, h->settings.window) / 2;
    return h->last_uses[token] > newer_from ? h->settings.repeat : h->settings.older_repeat;
}

INLINE float bias_of(const struct history *h, int count) {
    return -(count * h->settings.frequency + h->settings.presence);
}

static int note_follower(struct history *h, int found, int position, int run) {
    if (run < h->settings.dry_allowed || h->places[position].flags & IS_BREAKER) return found;
    const int last_use = h->last_uses[h->places[position].token] - 1;
    if (!h->places[last_use].longest) h->followers[found++] = last_use;
    h->places[last_use].longest = max_int(h->places[last_use].longest, 1 + run);
    return found;
}

// Fills `followers`, and returns their number. Each must then be given to take_dry_bias.
static int find_followers(struct history *h) {
    if (!h->count) return 0;
    const struct place *newest = &h->places[h->count - 1];
    const int start = dry_start(h), limit = h->count - max_int(start, newest->unbroken_from);
    int found = 0;
    for (int at = newest->earlier; at >= start && limit >= h->settings.dry_allowed; at = h->places[at].earlier)
        if (matches_end(h, at, h->gram, start))
            found = note_follower(h, found, at + 1, min_int(min_int(h->places[at].run, limit), at + 1 - start));
    for (int at = start + 1; !h->settings.dry_allowed && at < h->count; at++) found = note_follower(h, found, at, 0);
    return found;
}

// By squaring, since the C library's pow differs between systems.
static float take_dry_bias(struct history *h, int follower) {
    double penalty = h->settings.dry_multiplier, base = h->settings.dry_base;
    for (int power = h->places[follower].longest - 1 - h->settings.dry_allowed; power; power /= 2, base *= base)
        if (power % 2) penalty *= base;
    h->places[follower].longest = 0;
    return -(float)fmin(penalty, MAX_DRY_PENALTY);
}

int treadle_history_edit_room(enum penalty penalty, struct history *const *histories, int count) {
    int room = 0;
    for (int i = 0; i < count; i++)
        room += penalty == DRY ? histories[i]->count - dry_start(histories[i]) : histories[i]->distinct;
    return room;
}

int treadle_history_edits(enum penalty penalty, struct history *const *histories, int count, const int32_t *rows,
                          const struct edits *out) {
    int listed = 0;
    for (int i = 0; i < count; i++) {
        struct history *h = histories[i];
        const int edits = penalty == DRY ? find_followers(h) : h->distinct;
        int32_t *restrict tokens = out->tokens + listed, *restrict owners = out->rows + listed;
        float *restrict divisors = out->divisors + listed, *restrict biases = out->biases + listed;
        for (int j = 0; j < edits; j++) owners[j] = rows[i];
        if (penalty == DRY) {
            for (int j = 0; j < edits; j++) {
                tokens[j] = h->places[h->followers[j]].token;
                divisors[j] = 1;
                biases[j] = take_dry_bias(h, h->followers[j]);
            }
        } else {
            // A copy, which the compiler knows that these stores cannot change.
            const struct history own = *h;
            const struct tally *restrict tallies = own.tallies;
            for (int j = 0; j < edits; j++) tokens[j] = tallies[j].token;
            for (int j = 0; j < edits; j++) biases[j] = bias_of(&own, tallies[j].count);
            for (int j = 0; j < edits; j++) divisors[j] = own.settings.repeat;
            if (own.settings.older_repeat != own.settings.repeat)
                for (int j = 0; j < edits; j++) divisors[j] = divisor_of(h, tokens[j]);
        }
        listed += edits;
    }
    return listed;
}

static void apply_penalties(const struct history *h, const int32_t *tokens, float *logits, int width) {
    // No branch in this first pass, so that its misses overlap.
    for (int i = 0; i < width; i++) prefetch(h->tallies, (h->tally_numbers[tokens[i]] - 1) * sizeof *h->tallies, 1);
    for (int i = 0; i < width; i++)
        if (h->tally_numbers[tokens[i]])
            logits[i] = edited_logit(logits[i], divisor_of(h, tokens[i]),
                                     bias_of(h, h->tallies[h->tally_numbers[tokens[i]] - 1].count));
}

static void apply_dry(struct history *h, const int32_t *tokens, float *logits, int width) {
    const int found = find_followers(h);
    uint64_t sieve = 0;  // spares most candidates a miss in `last_uses`
    for (int j = 0; j < found; j++) sieve |= 1ull << h->places[h->followers[j]].token % 64;
    for (int i = 0; found && i < width; i++) {
        const int last_use = sieve >> tokens[i] % 64 & 1 && logits[i] > -INFINITY ? h->last_uses[tokens[i]] - 1 : -1;
        if (last_use >= 0 && h->places[last_use].longest)
            logits[i] = edited_logit(logits[i], 1, take_dry_bias(h, last_use));
    }
    for (int j = 0; j < found; j++) h->places[h->followers[j]].longest = 0;
}

void treadle_history_apply(enum penalty penalty, struct history *const *histories, int count, const int32_t *tokens,
                           float *logits, int width) {
    for (int i = 0; i < count; i++, tokens += width, logits += width)
        if (penalty == DRY) apply_dry(histories[i], tokens, logits, width);
        else apply_penalties(histories[i], tokens, logits, width);
}
