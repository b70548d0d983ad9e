// Lets the compiled VNNI kernels run on any processor with AVX2, under Linux. Link with --wrap=read_x86_features.
//
// PRETEND_FEATURES, four hexadecimal numbers, replaces `struct x86_features`. A vpdpbusd that the processor then
// refuses is performed here, as Intel's manual defines it. Any other instruction that it refuses ends the program.
// PRETEND_FAULT spoils the results, as a faulty processor would.
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "isa/x86_features.h"

// Offsets in the XSAVE area that a signal's context points to.
enum { LOW_HALVES = 160, IN_USE = 512, HIGH_HALVES = 576 };

static bool is_faulty;

struct instruction {
    int length, sum, unsigned_bytes, signed_bytes;
};

// Takes only the forms on ymm0 to ymm15 with no mask, and otherwise gives a length of 0.
static struct instruction decode(const uint8_t *code) {
    const bool is_vex = code[0] == 0xc4 && (code[1] & 0x1f) == 0x02;
    const bool is_evex = code[0] == 0x62 && (code[1] & 0x5f) == 0x52 && code[3] == 0x28;
    const uint8_t *opcode = code + 3 + is_evex;
    if (!(is_vex || is_evex) || (code[2] & 0x87) != 0x05 || opcode[0] != 0x50 || opcode[1] < 0xc0)
        return (struct instruction){0};
    return (struct instruction){5 + is_evex, (opcode[1] >> 3 & 7) | (~code[1] >> 4 & 8), ~code[2] >> 3 & 15,
                                (opcode[1] & 7) | (~code[1] >> 2 & 8)};
}

static void perform(uint8_t *state, struct instruction in) {
    for (int lane = 0; lane < 8; lane++) {
        uint8_t *lanes = state + (lane < 4 ? LOW_HALVES : HIGH_HALVES) + lane % 4 * 4;
        uint32_t sum;
        memcpy(&sum, lanes + 16 * in.sum, 4);
        for (int i = 0; i < 4; i++) sum += lanes[16 * in.unsigned_bytes + i] * (int8_t)lanes[16 * in.signed_bytes + i];
        sum += is_faulty && lane == 5;
        memcpy(lanes + 16 * in.sum, &sum, 4);
    }
}

static void on_illegal_instruction(int number, siginfo_t *info, void *context) {
    (void)info;
    mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    uint8_t *state = (uint8_t *)machine->fpregs;
    const struct instruction in = decode((const uint8_t *)machine->gregs[REG_RIP]);
    if (!in.length) {
        signal(number, SIG_DFL);
        return;
    }
    // Halves that were not in use are all zero, and were not saved.
    if (!(state[IN_USE] & 2)) memset(state + LOW_HALVES, 0, 256);
    if (!(state[IN_USE] & 4)) memset(state + HIGH_HALVES, 0, 256);
    state[IN_USE] |= 6;
    perform(state, in);
    machine->gregs[REG_RIP] += in.length;
}

struct x86_features __real_read_x86_features(void);

struct x86_features __wrap_read_x86_features(void) {
    const char *features = getenv("PRETEND_FEATURES");
    if (!features) return __real_read_x86_features();
    struct x86_features x;
    if (sscanf(features, "%x %x %x %x", &x.leaf7_ebx, &x.leaf7_ecx, &x.leaf7_1_eax, &x.saved_state) != 4) abort();
    is_faulty = getenv("PRETEND_FAULT");
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO}, NULL);
    return x;
}
