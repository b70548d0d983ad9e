// Runs one launch at a time, a block at a time, with a fiber for each thread.
//
// A lane runs until it must wait for others, and then hands over to the next lane of its warp. The last hands over to
// the scheduler, which does what they all asked for. So a warp gets as far ahead of the rest as a GPU could let it: to
// the next barrier.
#include "runtime.h"

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "fibers.h"

using namespace emulator;

#define CALLER __builtin_return_address(0)

// launch.py declares these four too.
enum Order { FORWARD, REVERSED, SHUFFLED };

struct Module {
    char *start, *shared, *end;
};

struct Allocation {
    char *start;
    size_t size;
    void *history;
};

struct Launch {
    void (*kernel)(const uint64_t *arguments);
    const Module *module;
    const uint64_t *arguments;
    const Allocation *allocations;  // those that the arguments point into
    int allocation_count;
    Dimensions grid;
    int threads, order, seed, is_checked;
    size_t fault_offset;  // within the module
    char fault[200];
};

enum Wait { AT_END, AT_BARRIER, AT_SHUFFLE, AT_PRODUCT };

struct Thread {
    Fiber fiber;
    Wait wait;
    int line;
    void *caller;
    uint32_t fence_phase;                                 // of its latest __threadfence
    std::vector<std::pair<void *, const void *>> copies;  // asynchronous ones that it has not waited for
};

static Launch launch;
static Dimensions block;
static Thread threads[MAX_THREADS];
static int current;          // the thread that runs
static int next_lane[WARP];  // in this block's order; -1 after the last
static Fiber host, scheduler;

[[noreturn, gnu::format(printf, 2, 3)]] static void fail(void *caller, const char *format, ...) {
    char what[120];
    va_list values;
    va_start(values, format);
    vsnprintf(what, sizeof what, format, values);
    va_end(values);
    snprintf(launch.fault, sizeof launch.fault, "%s, in thread %d of block (%u, %u, %u)", what, current, block.x,
             block.y, block.z);
    launch.fault_offset = (char *)caller - 1 - launch.module->start;
    jump_to(host);
}

#include "memory_checks.h"
#include "tensor_cores.h"

// The threads' side.

// Two arrays, since a lane may reach its next shuffle before another has read the result of this one.
static uint64_t shuffle_inputs[WARP], shuffle_outputs[WARP];
static Fragments fragments[WARP];
static Product product_wanted;

static void wait_at(Wait wait, int line, void *caller) {
    Thread &self = threads[current];
    self.wait = wait;
    self.line = line;
    self.caller = caller;
    const int lane = next_lane[current % WARP];
    if (lane >= 0) current += lane - current % WARP;
    switch_fiber(self.fiber, lane >= 0 ? threads[current].fiber : scheduler);
}

unsigned emulator::thread_index() { return current; }
unsigned emulator::block_threads() { return launch.threads; }
Dimensions emulator::block_index() { return block; }
Dimensions emulator::grid_blocks() { return launch.grid; }

void emulator::barrier(int line) { wait_at(AT_BARRIER, line, CALLER); }

unsigned long long emulator::shuffle(unsigned mask, unsigned long long value, int source_lane, int line) {
    if (mask != ~0u) fail(CALLER, "only shuffles of a whole warp are emulated");
    shuffle_inputs[current % WARP] = value;
    wait_at(AT_SHUFFLE, line, CALLER);
    return shuffle_outputs[source_lane % WARP];
}

Words emulator::multiply(Product product, Words a, unsigned b0, unsigned b1, Words c, int line) {
    Fragments &own = fragments[current % WARP];
    own = {a, c, {b0, b1}};
    product_wanted = product;
    wait_at(AT_PRODUCT, line, CALLER);
    return own.c;
}

static void serve_blocks() {
    switch_fiber(threads[current].fiber, scheduler);
    for (;;) {
        threads[current].copies.clear();
        launch.kernel(launch.arguments);
        wait_at(AT_END, 0, nullptr);
    }
}

// The scheduler's side.

// A GPU forgives threads that return before a barrier, but CUDA does not promise that it will.
static void check_together(int first, int other) {
    if (threads[first].wait == threads[other].wait && threads[first].line == threads[other].line) return;
    current = threads[first].wait >= threads[other].wait ? first : other;
    const char *const names[] = {"", "barrier", "shuffle", "matrix product"};
    fail(threads[current].caller, "divergent %s, which thread %d does not reach", names[threads[current].wait],
         first + other - current);
}

static void run_warp(int first, int leading_lane) {
    for (;;) {
        current = first + leading_lane;
        switch_fiber(scheduler, threads[current].fiber);
        for (int lane = 1; lane < WARP; lane++) check_together(first, first + lane);
        if (threads[first].wait == AT_SHUFFLE) memcpy(shuffle_outputs, shuffle_inputs, sizeof shuffle_inputs);
        else if (threads[first].wait == AT_PRODUCT) multiply_warp(product_wanted, fragments);
        else return;
    }
}

static std::vector<int> in_order(int count, std::minstd_rand &random) {
    std::vector<int> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (launch.order == REVERSED) std::reverse(indices.begin(), indices.end());
    if (launch.order == SHUFFLED) std::shuffle(indices.begin(), indices.end(), random);
    return indices;
}

static void run_block(std::minstd_rand &random) {
    const std::vector<int> lanes = in_order(WARP, random);
    for (int i = 0; i < WARP; i++) next_lane[lanes[i]] = i + 1 < WARP ? lanes[i + 1] : -1;
    block_phase = phase + 1;
    do {
        phase++;
        for (const int warp : in_order(launch.threads / WARP, random)) run_warp(warp * WARP, lanes[0]);
        for (int first = WARP; first < launch.threads; first += WARP) check_together(0, first);
    } while (threads[0].wait == AT_BARRIER);
}

[[gnu::noipa]] static void run_grid() {
    const Module &module = *launch.module;
    memset(module.shared, 0xff, module.end - module.shared);  // NaN, for a build without checks
    shared_history.resize(std::max<size_t>(shared_history.size(), (module.end - module.shared) / 4 + 1));
    launch_phase = phase + 1;
    published_phases.clear();
    std::minstd_rand random(launch.seed);
    const auto [x, y, z] = launch.grid;
    for (const unsigned index : in_order(x * y * z, random)) {
        block = {index % x, index / x % y, index / x / y};
        run_block(random);
    }
}

// CuPy compiles with -ftz=true, so floats too small to be normal are zeros, both going in and coming out.
#if defined(__x86_64__)
constexpr unsigned FLUSH_TO_ZERO = 0x8040;
#define get_float_mode __builtin_ia32_stmxcsr
#define set_float_mode __builtin_ia32_ldmxcsr
#else
constexpr unsigned FLUSH_TO_ZERO = 1 << 24;
#define get_float_mode __builtin_aarch64_get_fpcr
#define set_float_mode __builtin_aarch64_set_fpcr
#endif

extern "C" [[gnu::visibility("default")]] void run_launch(Launch *asked) {
    static int started_threads;
    launch = *asked;
    for (current = started_threads; current < launch.threads; current++, started_threads++)
        start_fiber(scheduler, current, serve_blocks);
    const unsigned mode = get_float_mode();
    set_float_mode(mode | FLUSH_TO_ZERO);
    if (!__builtin_setjmp(host.resume_point)) run_grid();
    else started_threads = 0;  // They were abandoned in the middle of a kernel.
    set_float_mode(mode);
    *asked = launch;
}
