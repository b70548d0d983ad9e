// The change that a penalty or a bias makes to one logit, as in kernels/cpu/sampling/history.h.

// The logit is divided if positive and multiplied if not, clamped if it was finite, and then biased.
INLINE float edited_logit(float logit, float divisor, float bias) {
    const float scaled = clamp_magnitude(logit > 0 ? logit / divisor : logit * divisor, MAX_LOGIT);
    return (is_finite(logit) ? scaled : logit) + bias;
}
