"""Tiny random models of published families, saved as their publishers save them."""

import json
from dataclasses import dataclass, field

import safetensors.torch
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import jobs, templates

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "vocab_size": 320,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.2,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 32}
LONGROPE = {
    "original_max_position_embeddings": 32,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": 32,
        "short_factor": [1.0] * 16,
        "long_factor": [1.0 + 4 * index for index in range(16)],
    },
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": MROPE | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_IMAGE_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
GEMMA_IMAGE_TOKENS = {
    "boi_token_index": "<start_of_image>",
    "eoi_token_index": "<end_of_image>",
    "image_token_index": "<image_soft_token>",
}


@dataclass(frozen=True)
class Family:
    """How to build a tiny model of a family. With `vision`, it is published with a vision tower and a processor."""

    model_type: str
    template: str
    text: dict = field(default_factory=dict)
    vision: dict | None = None
    image_tokens: dict = field(default_factory=dict)

    def save(self, folder, **changes):
        """Saves the model in the folder, with `changes` to its text settings, and returns the folder."""
        torch.manual_seed(0)
        tokenizer = templates.make_tokenizer(templates.read(self.template), special=self.image_tokens.values())
        text = {key: value for key, value in (SIZES | self.text | changes).items() if value != "unset"}
        if self.vision is None:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(self.model_type, **text))
        else:
            token_ids = {key: tokenizer.vocab[token] for key, token in self.image_tokens.items()}
            config = AutoConfig.for_model(self.model_type, text_config=text, vision_config=self.vision, **token_ids)
            config.initializer_range = SIZES["initializer_range"]
            model = AutoModelForImageTextToText.from_config(config)
            self._save_processor(folder)
        model.to(torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    def _save_processor(self, folder):
        if self.model_type.startswith("qwen"):
            transformers.Qwen2VLImageProcessor(patch_size=16).save_pretrained(folder)
            transformers.Qwen3VLVideoProcessor().save_pretrained(folder)
        else:
            transformers.Gemma3ImageProcessor().save_pretrained(folder)


# Every family is trained with each of these engines, both whole and with LoRA.
ENGINES = ("transformers", "vllm")
FAMILIES = {
    "Llama 3": Family("llama", "llama3"),
    "Llama 4": Family(
        "llama4",
        "llama3",
        {"num_local_experts": 2, "intermediate_size_mlp": 96, "attention_chunk_size": 32, "no_rope_layer_interval": 2},
        VISION | {"image_size": 28, "patch_size": 14, "vision_output_dim": 64, "projector_input_dim": 64},
    ),
    "Qwen2.5": Family("qwen2", "qwen2_base", {"tie_word_embeddings": True}),
    "Qwen2-MoE": Family("qwen2_moe", "qwen2", SHARED_EXPERT),
    "Qwen3": Family("qwen3", "qwen3"),
    "Qwen3-MoE": Family("qwen3_moe", "qwen3", EXPERTS),
    "Qwen3-VL": Family(
        "qwen3_vl",
        "qwen3_vl",
        {"rope_parameters": MROPE | {"mrope_section": [6, 5, 5]}},
        QWEN_VISION | {"deepstack_visual_indexes": [0]},
        QWEN_IMAGE_TOKENS,
    ),
    "Qwen3.5": Family("qwen3_5", "qwen3_5_think", QWEN3_5, QWEN_VISION, QWEN_IMAGE_TOKENS),
    "Qwen3.5-MoE": Family(
        "qwen3_5_moe",
        "qwen3_5_think",
        QWEN3_5 | SHARED_EXPERT | {"intermediate_size": "unset"},
        QWEN_VISION,
        QWEN_IMAGE_TOKENS,
    ),
    "Gemma 2": Family("gemma2", "gemma", WINDOW | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32}),
    "Gemma 3": Family(
        "gemma3",
        "gemma3",
        WINDOW | {"query_pre_attn_scalar": 32},
        VISION | {"image_size": 224, "patch_size": 14, "vision_use_head": False},
        GEMMA_IMAGE_TOKENS,
    ),
    "Gemma 4": Family(
        "gemma4",
        "gemma4",
        WINDOW
        | {"global_head_dim": 64, "final_logit_softcapping": 30.0, "pad_token_id": 0}
        | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8},
        VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16, "use_clipped_linears": True},
    ),
    "gpt-oss": Family("gpt_oss", "gptoss", WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "GLM-4-MoE": Family(
        "glm4_moe",
        "glm4moe",
        {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1},
    ),
    "Mistral": Family("mistral", "mistral_v3", {"sliding_window": 16}),
    "Phi-3": Family("phi3", "phi3_5", LONGROPE),
    "Nemotron-H": Family(
        "nemotron_h",
        "nemotron_3_nano",
        {"num_hidden_layers": "unset", "layers_block_type": ["mamba", "attention", "mlp"], "n_groups": 1}
        | {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 8, "chunk_size": 8},
    ),
    "Falcon-H1": Family(
        "falcon_h1",
        "qwen2",
        {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_n_groups": 1}
        | {"mamba_chunk_size": 8, "mamba_d_ssm": 128},
    ),
}

TOKENS = torch.arange(10, 58)[None]
REWARD = "def score(completion_ids):\n    return sum(token % 2 for token in completion_ids) / 10\n"


def write_job(folder, model, model_settings=None, **changes):
    """Writes a job of two steps whose reward differs between any replies of a random model. Returns its manifest."""
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code/odd_tokens.py").write_text(REWARD)
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"Count to {number}."}) + "\n" for number in range(9))
    )
    spec = {
        "steps": 2,
        "model": {"name": str(model), "maxLength": 384} | (model_settings or {}),
        "code": {"path": "code"},
        "environments": [
            jobs.environment(path="rows.jsonl", rewards=[{"function": "odd_tokens:score", "success": False}])
        ],
        "algorithm": {"groupSize": 4, "groupsPerStep": 2, "learningRate": 5e-3},
        "sampling": {"maxNewTokens": 8},
        "evaluation": {"episodes": 0},
        "inference": {"engine": "transformers"},
    }
    return jobs.write(folder, spec | changes)


def load(folder):
    """Loads a folder as the class that its config names, and requires that it has exactly that class's weights."""
    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, architecture).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def log_probabilities(model):
    logits = model(input_ids=TOKENS, use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, TOKENS[0, 1:, None])[:, 0]


def tensors(folder, name="model.safetensors"):
    return safetensors.torch.load_file(folder / name)
