// Prints the VNNI sets that a processor may run: features LEAF7_EBX LEAF7_ECX LEAF7_1_EAX XCR0, in hexadecimal.
#include <stdio.h>
#include <stdlib.h>

#include "isa/x86_features.h"

int main(int argc, char **argv) {
    if (argc != 5) return 2;
    uint32_t words[4];
    for (int i = 0; i < 4; i++) words[i] = strtoul(argv[1 + i], NULL, 16);
    const struct x86_features features = {words[0], words[1], words[2], words[3]};
    if (has_avx512_vnni(features)) puts("avx512-vnni");
    if (has_avx_vnni(features)) puts("avx-vnni");
    return 0;
}
