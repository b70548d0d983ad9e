"""The values of the GGUF key `expert_gating_func`, which says how a router's logits become scores."""

SOFTMAX_GATING = 1
SIGMOID_GATING = 2
