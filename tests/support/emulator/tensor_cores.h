// mma.sync for a whole warp: C [16, 8] += A [16, k] · B [k, 8], with the fragments that ptx.cuh describes.
//
// Integer sums are exact, as on a GPU. Tensor cores add floats in extra precision and then round toward zero, and so
// does this, but their last bits differ by generation and are not copied.

struct Fragments {
    Words a, c;
    unsigned b[2];
};

static int widened(int8_t value) { return value; }
static double widened(_Float16 value) { return (float)value + 0.0f; }  // in two steps, each of which is an instruction
static int narrowed(int sum) { return sum; }
static float narrowed(double sum) { return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, sum) >> 29 << 29); }

template <typename Element, typename Result, typename Sum, int K>
static void multiply_fragments(Fragments (&lanes)[WARP]) {
    constexpr int PER_WORD = 4 / sizeof(Element);
    constexpr int B_WORDS = K / (4 * PER_WORD);
    typedef Sum Row __attribute__((vector_size(8 * sizeof(Sum))));
    Element a[16][K], b[8][K];  // B is kept by columns.
    Row c[16], b_rows[K];
    for (int lane = 0; lane < WARP; lane++) {
        const int g = lane / 4;
        const int t = lane % 4;
        for (int i = 0; i < 2 * B_WORDS; i++)
            memcpy(&a[g + 8 * (i % 2)][PER_WORD * (t + 4 * (i / 2))], &lanes[lane].a.word[i], 4);
        for (int i = 0; i < B_WORDS; i++) memcpy(&b[g][PER_WORD * (t + 4 * i)], &lanes[lane].b[i], 4);
        for (int i = 0; i < 4; i++)
            c[g + 8 * (i / 2)][2 * t + i % 2] = __builtin_bit_cast(Result, lanes[lane].c.word[i]);
    }
    for (int k = 0; k < K; k++)
        for (int column = 0; column < 8; column++) b_rows[k][column] = widened(b[column][k]);
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < K; k++) c[row] += widened(a[row][k]) * b_rows[k];
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++)
            lanes[lane].c.word[i] =
                __builtin_bit_cast(unsigned, narrowed(c[lane / 4 + 8 * (i / 2)][lane % 4 * 2 + i % 2]));
}

static void multiply_warp(Product product, Fragments (&lanes)[WARP]) {
    if (product == BYTES_16) multiply_fragments<int8_t, int, int, 16>(lanes);
    if (product == BYTES_32) multiply_fragments<int8_t, int, int, 32>(lanes);
    if (product == HALVES) multiply_fragments<_Float16, float, double, 16>(lanes);
}
