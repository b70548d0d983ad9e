// Lets the compiled AVX-VNNI kernels run on any processor with AVX2, under Linux. Link with --wrap=read_x86_features.
//
// PRETEND_FEATURES, four hexadecimal numbers, replaces `struct x86_features`. A vpdpbusd or vpdpwssd that the
// processor then refuses is performed here, as Intel's manual defines it. Any other that it refuses ends the program.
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

enum { VPDPBUSD = 0x50, VPDPWSSD = 0x52, INSTRUCTION_BYTES = 5 };

struct instruction {
    int opcode, sum, first, second;
};

// Takes only the VEX forms on ymm registers, and otherwise gives an opcode of 0.
static struct instruction decode(const uint8_t *code) {
    const bool is_vex = code[0] == 0xc4 && (code[1] & 0x1f) == 0x02 && (code[2] & 0x87) == 0x05;
    if (!is_vex || (code[3] != VPDPBUSD && code[3] != VPDPWSSD) || code[4] < 0xc0) return (struct instruction){0};
    return (struct instruction){code[3], (code[4] >> 3 & 7) | (~code[1] >> 4 & 8), ~code[2] >> 3 & 15,
                                (code[4] & 7) | (~code[1] >> 2 & 8)};
}

static void perform(uint8_t *state, struct instruction in) {
    for (int lane = 0; lane < 8; lane++) {
        uint8_t *lanes = state + (lane < 4 ? LOW_HALVES : HIGH_HALVES) + lane % 4 * 4;
        uint32_t sum;
        memcpy(&sum, lanes + 16 * in.sum, 4);
        const uint8_t *first = lanes + 16 * in.first;
        const uint8_t *second = lanes + 16 * in.second;
        if (in.opcode == VPDPBUSD)
            for (int i = 0; i < 4; i++) sum += first[i] * (int8_t)second[i];
        else
            for (int i = 0; i < 2; i++) sum += ((const int16_t *)first)[i] * ((const int16_t *)second)[i];
        sum += is_faulty && lane == 5;
        memcpy(lanes + 16 * in.sum, &sum, 4);
    }
}

static void on_illegal_instruction(int number, siginfo_t *info, void *context) {
    (void)info;
    mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    uint8_t *state = (uint8_t *)machine->fpregs;
    const struct instruction in = decode((const uint8_t *)machine->gregs[REG_RIP]);
    if (!in.opcode) {
        signal(number, SIG_DFL);
        return;
    }
    // Halves that were not in use are all zero, and were not saved.
    if (!(state[IN_USE] & 2)) memset(state + LOW_HALVES, 0, 256);
    if (!(state[IN_USE] & 4)) memset(state + HIGH_HALVES, 0, 256);
    state[IN_USE] |= 6;
    perform(state, in);
    machine->gregs[REG_RIP] += INSTRUCTION_BYTES;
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
