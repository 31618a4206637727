"""Dequantises a model that is published only in a quantised form, as gpt-oss is."""

import inspect
import re
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from filelock import FileLock

from rljob.models import weight_files
from rljob.models.preparation import QUANTIZATION, quantization_method, read_config
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


def dequantising_config(folder: Path) -> Any:
    """Returns the `quantization_config` with which transformers dequantises the model, or refuses the model."""
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    method = quantization_method(folder)
    config_class: Any = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method or "")
    if config_class is None or "dequantize" not in inspect.signature(config_class).parameters:
        raise Refusal(
            Reason.INVALID_MODEL,
            f"spec.model.name is quantised with {method}, which transformers cannot undo. Name the original model.",
        )
    return config_class.from_dict(read_config(folder)[QUANTIZATION] | {"dequantize": True})


def dequantised_weights(folder: Path, digest: str, trust_remote_code: bool) -> Path:
    """Returns a folder with the model's weights in bf16. They are made once, and kept in the Hugging Face cache."""
    try:
        cache = hub.cached_assets_path("rljob", "dequantised", digest)
        weights = cache / "weights"
        with FileLock(cache / "lock"):
            if not weights.exists():
                draft = cache / "draft"
                shutil.rmtree(draft, ignore_errors=True)
                save_dequantised(folder, draft, trust_remote_code)
                draft.rename(weights)
    except OSError as error:
        raise Refusal(
            Reason.STORAGE_NOT_WRITABLE,
            f"The dequantised model cannot be written ({error}). Set HF_ASSETS_CACHE to a folder with room for it.",
        ) from None
    return weights


def save_dequantised(folder: Path, target: Path, trust_remote_code: bool) -> None:
    """Writes the model in `folder` to `target` in bf16. It takes 2 bytes of memory for each parameter."""
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    # The published class has all of the model's towers.
    architecture = (read_config(folder).get("architectures") or [""])[0]
    model_class = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
    model, report = model_class.from_pretrained(
        folder,
        dtype=torch.bfloat16,
        quantization_config=dequantising_config(folder),
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise Refusal(
            Reason.INVALID_MODEL,
            f"spec.model.name: dequantising left {len(missing)} weights out, such as {missing[0]}.",
        )
    # Saving undoes the conversions that loading made, and must not undo this one.
    model._weight_conversions = None
    model.hf_quantizer = None
    model.save_pretrained(target)
    _add_skipped_layers(folder, target)


def _add_skipped_layers(source: Path, target: Path) -> None:
    """Adds the layers that transformers does not load, such as those for speculative decoding, to a saved model."""

    def layer_of(name: str) -> str:
        return re.sub(r"(\.\d+)\..*", r"\1", name) if re.search(r"\.\d+\.", name) else name.rpartition(".")[0]

    saved_layers = set(map(layer_of, weight_files.open_tensors(target)))
    skipped = {
        name: file for name, file in weight_files.open_tensors(source).items() if layer_of(name) not in saved_layers
    }
    if not skipped:
        return
    block_size = read_config(source)[QUANTIZATION].get("weight_block_size")
    tensors = {name: file.get_tensor(name) for name, file in skipped.items()}
    for name in [name for name in tensors if f"{name}_scale_inv" in tensors and block_size]:
        scales = tensors.pop(f"{name}_scale_inv").float()
        rows, columns = tensors[name].shape[-2:]
        scales = scales.repeat_interleave(block_size[0], -2).repeat_interleave(block_size[1], -1)
        tensors[name] = (tensors[name].float() * scales[..., :rows, :columns]).bfloat16()
    weight_files.add_file(target, tensors)
