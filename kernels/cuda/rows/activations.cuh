// The activation functions of kernels/tensors.py, numbered as in operations.py.

enum Activation { IDENTITY, SILU, GELU, EXACT_GELU, QUICK_GELU, SIGMOID, TANH };

// x times the logistic function of y.
INLINE float times_sigmoid(float x, float y) { return __fdividef(x, 1 + expf(-y)); }

INLINE float activated(int activation, float x) {
    switch (activation) {
    case SILU: return times_sigmoid(x, x);
    // (1 + tanh y) / 2 is the logistic function of 2 y.
    case GELU: return times_sigmoid(x, 1.5957691216f * fmaf(0.044715f * x * x, x, x));
    case EXACT_GELU: return 0.5f * x * (1 + erff(x * 0.70710678f));
    case QUICK_GELU: return times_sigmoid(x, 1.702f * x);
    case SIGMOID: return times_sigmoid(1, x);
    case TANH: return tanhf(x);
    default: return x;
    }
}
