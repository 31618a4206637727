"""Reads from a model's config how it treats positions: how many it has, and at which lengths its scheme changes."""

from typing import Any

from rljob.models import structure
from rljob_api.base import Json


def context_length(config: Any) -> int | None:
    """Returns the maximum context length, if the model declares one. YaRN extends it beyond the declared one."""
    declared = structure.size(config, "max_position_embeddings")
    rope = _rope(config)
    if declared and rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(declared, int(rope["factor"] * rope.get("original_max_position_embeddings", declared)))
    return declared


def rope_switch(config: Any) -> int | None:
    """Returns the length beyond which a model with LongRoPE uses its second table, or None for any other model."""
    rope = _rope(config)
    if rope.get("rope_type") != "longrope":
        return None
    return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)


def one_rope_table(config: Any, max_length: int) -> Json:
    """Returns the config overrides that make a model with LongRoPE use one table at every length up to `max_length`.

    transformers picks the table by the longest row in a pass, so a row's probabilities would depend on the other rows,
    and on how long its reply turns out to be. vLLM picks it once, by the maximum length.
    """
    switch = rope_switch(config)
    if switch is None or max_length <= switch:
        return {}
    return {"rope_parameters": {"short_factor": _rope(config)["long_factor"]}}


def boundaries(config: Any) -> list[int]:
    """Returns the lengths beyond which attention behaves differently: a window, a chunk or a RoPE table ends there."""
    lengths = [
        structure.size(config, "sliding_window"),
        structure.size(config, "attention_chunk_size"),
        rope_switch(config),
    ]
    return sorted({length for length in lengths if length})


def _rope(config: Any) -> Json:
    return dict(getattr(config.get_text_config(), "rope_parameters", None) or {})
