// A stack for each thread of a block, and a way to pass the processor between them that makes no system call.

#include <ucontext.h>

constexpr int WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = (64 << 10) + 320;  // not a power of two, or all their tops would share a cache set

alignas(64) static char stacks[MAX_THREADS][STACK_BYTES];

struct Fiber {
    void *resume_point[5];
};

// noipa, so that a caller assumes nothing about what happens to registers and memory before these return.
[[noreturn, gnu::noipa]] static void jump_to(Fiber &fiber) { __builtin_longjmp(fiber.resume_point, 1); }

[[gnu::noipa]] static void switch_fiber(Fiber &from, Fiber &to) {
    if (!__builtin_setjmp(from.resume_point)) jump_to(to);
}

// Runs `body` on stack `index`, until it switches to `from`.
[[gnu::noipa]] static void start_fiber(Fiber &from, int index, void (*body)()) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[index];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, body, 0);
    if (!__builtin_setjmp(from.resume_point)) setcontext(&context);
}
