// Checks each load and store before it happens. Kernels are compiled with -fsanitize, which has them call the functions
// at the end of this file, and are linked to these in place of the sanitizers' own libraries.
//
// Time is counted in phases. A new one begins with each block and after each barrier, so two threads that touch a byte
// in one phase, or in two blocks of one launch, are in no order. If either of them writes, that is a race, whatever
// order they happened to run in. A shuffle orders no memory, here as on a GPU.
//
// Blocks are in order in one case. A block publishes its writes when all its threads pass a fence and then a barrier,
// and one of them then makes an atomic access to global memory. Another block may read those with `load_published`.

enum Kind : uint8_t { READ, WRITE, ATOMIC, COPYING, PUBLISHED_READ };
constexpr int COPY_BYTES = 16;
constexpr uint16_t SEVERAL_THREADS = 0xffff;

struct Access {
    uint32_t phase;
    uint16_t thread;
    uint8_t bytes;  // a bit for each
    Kind kind;
};

// What last happened to 4 bytes. device.py sets aside room for these.
struct History {
    Access write, read;
};
static_assert(sizeof(History) == 16);

static uint32_t phase, block_phase, launch_phase;  // now, and the first of this block and of this launch
static std::vector<History> shared_history;
static std::vector<bool> published_phases;  // from `launch_phase`

static bool is_published(const Access &write) {
    return write.phase - launch_phase < published_phases.size() && published_phases[write.phase - launch_phase];
}

static void publish_fenced_writes() {
    uint32_t last_phase = phase - 1;
    for (int i = 0; i < launch.threads; i++) last_phase = std::min(last_phase, threads[i].fence_phase);
    if (last_phase < block_phase) return;
    published_phases.resize(last_phase - launch_phase + 1);
    std::fill(published_phases.begin() + (block_phase - launch_phase), published_phases.end(), true);
}

static bool is_unordered(const Access &earlier, const Access &now, bool is_shared) {
    if (!(earlier.bytes & now.bytes)) return false;
    if (earlier.phase == phase) return earlier.thread != now.thread;
    return !is_shared && earlier.phase >= launch_phase && earlier.phase < block_phase;
}

// Of accesses that do not race with each other, keeps what a later one could race with.
static void remember(Access &earlier, const Access &now, bool is_shared) {
    if (!is_unordered(earlier, now, is_shared)) earlier = now;
    else if (earlier.phase == phase) earlier.thread = SEVERAL_THREADS, earlier.bytes &= now.bytes;
}

static void check_word(History &history, Access now, bool is_shared, void *caller) {
    const char *space = is_shared ? "shared" : "global";
    if (is_shared && now.kind != WRITE && now.kind != COPYING && history.write.phase < block_phase)
        fail(caller, "read of unwritten shared memory");
    if (history.write.kind == COPYING && history.write.phase >= block_phase)
        fail(caller, "use of shared memory before the wait for its asynchronous copy");
    const bool are_both_atomic = now.kind == ATOMIC && history.write.kind == ATOMIC;
    const bool is_ordered = are_both_atomic || (now.kind == PUBLISHED_READ && is_published(history.write));
    if (now.kind == PUBLISHED_READ) now.kind = READ;
    if (!is_ordered && is_unordered(history.write, now, is_shared))
        fail(caller, "race in %s memory with an earlier write", space);
    if (now.kind != READ && is_unordered(history.read, now, is_shared))
        fail(caller, "race in %s memory with an earlier read", space);
    // An atomic must not hide its own thread's plain write, which the next thread's atomic would race with.
    if (now.kind == ATOMIC && history.write.phase == phase && history.write.kind == WRITE) return;
    remember(now.kind == READ ? history.read : history.write, now, is_shared);
}

static void check_words(History *histories, size_t offset, size_t size, Kind kind, bool is_shared, void *caller) {
    for (const size_t end = offset + size; offset < end; offset = offset / 4 * 4 + 4) {
        const uint8_t bytes = ((1 << std::min<size_t>(end - offset, 4)) - 1) << offset % 4 & 0xf;
        check_word(histories[offset / 4], {phase, (uint16_t)current, bytes, kind}, is_shared, caller);
    }
}

static bool is_within(const char *address, size_t size, const char *start, size_t room) {
    const size_t offset = (uintptr_t)address - (uintptr_t)start;
    return offset < room && size <= room - offset;
}

static const Allocation *allocation_of(const char *address, size_t size) {
    for (int i = 0; i < launch.allocation_count; i++) {
        const Allocation *allocation = &launch.allocations[i];
        if (is_within(address, size, allocation->start, allocation->size)) return allocation;
    }
    return nullptr;
}

[[gnu::noinline]] static void check_far_access(const char *address, size_t size, Kind kind, void *caller) {
    const Module &module = *launch.module;
    if (const Allocation *allocation = allocation_of(address, size))
        check_words((History *)allocation->history, address - allocation->start, size, kind, false, caller);
    else if (is_within(address, size, module.shared, module.end - module.shared))
        check_words(shared_history.data(), address - module.shared, size, kind, true, caller);
    else if (kind != READ || !is_within(address, size, module.start, module.shared - module.start))  // a constant
        fail(caller, "out-of-bounds %s of %zu bytes", kind == READ || kind == PUBLISHED_READ ? "read" : "write", size);
}

static void check_access(const void *address, size_t size, Kind kind, void *caller) {
    if ((uintptr_t)address - (uintptr_t)stacks >= sizeof stacks)
        check_far_access((const char *)address, size, kind, caller);
}

void emulator::check_atomic(void *address, int size) {
    if (!launch.is_checked) return;
    check_access(address, size, ATOMIC, CALLER);
    if (allocation_of((const char *)address, size)) publish_fenced_writes();
}

void emulator::fence() { threads[current].fence_phase = phase; }

void emulator::load_published(void *value, const void *address, int size) {
    if ((uintptr_t)address % size) fail(CALLER, "misaligned access");
    if (launch.is_checked) check_access(address, size, PUBLISHED_READ, CALLER);
    memcpy(value, address, size);
}

void emulator::start_copy(void *to_shared, const void *from_global) {
    const Module &module = *launch.module;
    if (((uintptr_t)to_shared | (uintptr_t)from_global) % COPY_BYTES) fail(CALLER, "misaligned asynchronous copy");
    if (!is_within((char *)to_shared, COPY_BYTES, module.shared, module.end - module.shared) ||
        !allocation_of((const char *)from_global, COPY_BYTES))
        fail(CALLER, "out-of-bounds asynchronous copy");
    if (launch.is_checked) {
        check_access(from_global, COPY_BYTES, READ, CALLER);
        check_access(to_shared, COPY_BYTES, COPYING, CALLER);
    }
    threads[current].copies.push_back({to_shared, from_global});
}

void emulator::finish_copies() {
    for (const auto [to, from] : threads[current].copies) {
        memcpy(to, from, COPY_BYTES);
        History *histories = &shared_history[((char *)to - launch.module->shared) / 4];
        for (int i = 0; i < COPY_BYTES / 4; i++) histories[i].write = {phase, (uint16_t)current, 0xf, WRITE};
    }
    threads[current].copies.clear();
}

void emulator::check_prefetch(const void *address) {
    if (!allocation_of((const char *)address, 1)) fail(CALLER, "out-of-bounds prefetch");
}

#define HOOK extern "C" [[gnu::visibility("default")]] void
#define HOOKS_FOR_SIZE(size)                                                       \
    HOOK __tsan_read##size(void *address) { check_access(address, size, READ, CALLER); } \
    HOOK __tsan_write##size(void *address) { check_access(address, size, WRITE, CALLER); }

HOOKS_FOR_SIZE(1)
HOOKS_FOR_SIZE(2)
HOOKS_FOR_SIZE(4)
HOOKS_FOR_SIZE(8)
HOOKS_FOR_SIZE(16)
HOOK __tsan_read_range(void *address, size_t size) { check_access(address, size, READ, CALLER); }
HOOK __tsan_write_range(void *address, size_t size) { check_access(address, size, WRITE, CALLER); }
HOOK __tsan_init() {}

HOOK __ubsan_handle_type_mismatch_v1_abort() { fail(CALLER, "misaligned access"); }
HOOK __ubsan_handle_out_of_bounds_abort() { fail(CALLER, "out-of-bounds index into an array"); }
HOOK __ubsan_handle_shift_out_of_bounds_abort() { fail(CALLER, "shift by more than the width"); }
HOOK __ubsan_handle_divrem_overflow_abort() { fail(CALLER, "integer division by zero"); }
HOOK __ubsan_handle_add_overflow_abort() { fail(CALLER, "integer overflow"); }
HOOK __ubsan_handle_sub_overflow_abort() { fail(CALLER, "integer overflow"); }
HOOK __ubsan_handle_mul_overflow_abort() { fail(CALLER, "integer overflow"); }
HOOK __ubsan_handle_negate_overflow_abort() { fail(CALLER, "integer overflow"); }
