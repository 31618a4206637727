"""The configurations of published models, for tests that need realistic sizes but no weights."""

from transformers import AutoConfig

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 131072}
MODELS = {
    "Qwen3-0.6B": ("qwen3", (28, 1024, 3072, 16, 8), QWEN3 | {"tie_word_embeddings": True}),
    "Qwen2.5-7B": ("qwen2", (28, 3584, 18944, 28, 4), {"vocab_size": 152064, "max_position_embeddings": 131072}),
    "Qwen3-32B": ("qwen3", (64, 5120, 25600, 64, 8), QWEN3),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        (48, 2048, 6144, 32, 4),
        QWEN3 | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
}
SIZE_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def config(name, **changes):
    """Returns the transformers configuration of a model in MODELS, with `changes` applied."""
    model_type, sizes, other_fields = MODELS[name]
    return AutoConfig.for_model(
        model_type, dtype="bfloat16", **dict(zip(SIZE_FIELDS, sizes, strict=True)) | other_fields | changes
    )


def row_flops(config, length):
    """Returns the FLOPs of a dense model's forward and backward pass over one row.

    Causal attention counts as half of full attention, and recomputed activations are not counted.
    """
    heads = config.num_attention_heads + config.num_key_value_heads
    layer = config.hidden_size * (3 * config.intermediate_size + 2 * config.head_dim * heads)
    weights = config.num_hidden_layers * layer + config.vocab_size * config.hidden_size
    return 6 * length * (weights + config.num_hidden_layers * config.num_attention_heads * config.head_dim * length)
