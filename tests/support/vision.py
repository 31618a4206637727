"""Tiny random models that see images, with their processors, and what plain transformers computes with them."""

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import torch
import transformers
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from rljob.images import Image, image_part, images_of, parts_of, text_part
from rljob.models.chat import ChatTokenizer
from rljob.models.files import ModelFiles
from rljob_api.spec import ModelSpec
from tests.support import families, templates

QWEN_PIXELS = {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}
SMOL_TOKENS = ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
SMOL_TILES = tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
LLAMA_TOKENS = ("<|image|>", "<|image_start|>", "<|image_end|>", "<|patch|>")
LLAMA_SEPARATORS = ("<|tile_x_separator|>", "<|tile_y_separator|>")
LLAMA_TEMPLATE = (
    "{% for message in messages %}<|header_start|>{{ message.role }}<|header_end|>"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|header_start|>assistant<|header_end|>{% endif %}"
)


def _qwen(name):
    family = families.FAMILIES[name]
    tokenizer = templates.make_tokenizer(templates.read(family.template), special=family.image_tokens.values())
    images = transformers.Qwen2VLImageProcessor(patch_size=16, size=dict(QWEN_PIXELS))
    processor = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())
    token_ids = {key: tokenizer.vocab[token] for key, token in family.image_tokens.items()}
    return family, processor, token_ids


def _gemma3(name):
    family = families.FAMILIES[name]
    tokenizer = templates.make_tokenizer(templates.read(family.template), special=family.image_tokens.values())
    # As in the real vocabulary, runs of newlines are single tokens, which merge with those around an image.
    tokenizer.add_tokens([AddedToken("\n" * count, normalized=False) for count in range(1, 5)])
    tokenizer._set_model_specific_special_tokens(
        {key.removesuffix("_index"): token for key, token in family.image_tokens.items()}
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    token_ids = {key: tokenizer.vocab[token] for key, token in family.image_tokens.items()}
    family = families.Family(family.model_type, "", family.text, family.vision | {"image_size": 56})
    return (
        family,
        transformers.Gemma3Processor(images, tokenizer, image_seq_length=16),
        token_ids | {"mm_tokens_per_image": 16},
    )


def _gemma4(name):
    family = families.FAMILIES[name]
    tokens = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "audio_token": "<|audio|>"}
    tokens |= {"boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = templates.make_tokenizer(templates.read(family.template), special=[*tokens.values(), "<|video|>"])
    tokenizer._set_model_specific_special_tokens(tokens)
    tokenizer.pad_token = "<bos>"
    images = transformers.Gemma4ImageProcessor(max_soft_tokens=70)
    sound = transformers.Gemma4AudioFeatureExtractor()
    processor = transformers.Gemma4Processor(sound, images, tokenizer, transformers.Gemma4VideoProcessor())
    token_ids = {f"{key}_id": tokenizer.vocab[tokens[key]] for key in ("image_token", "boi_token", "eoi_token")}
    text = family.text | {"use_bidirectional_attention": "vision"}
    return (
        families.Family(family.model_type, "", text, family.vision | {"position_embedding_size": 64}),
        processor,
        token_ids,
    )


def _smolvlm(name):
    tokenizer = templates.make_tokenizer(templates.read("idefics3"), special=[*SMOL_TOKENS, *SMOL_TILES])
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    vision = families.VISION | {"image_size": 32, "patch_size": 8}
    family = families.Family("idefics3", "", {"model_type": "llama"}, vision)
    settings = {"image_token_id": tokenizer.vocab["<image>"], "scale_factor": 2, "pad_token_id": None}
    return family, transformers.Idefics3Processor(images, tokenizer, image_seq_len=4), settings


def _llama4(name):
    family = families.FAMILIES[name]
    tokenizer = templates.make_tokenizer(LLAMA_TEMPLATE, special=[*LLAMA_TOKENS, *LLAMA_SEPARATORS])
    images = transformers.Llama4ImageProcessor(size={"height": 56, "width": 56}, max_patches=2)
    vision = family.vision | {"image_size": 56, "intermediate_size": 256, "projector_output_dim": 64}
    family = families.Family(family.model_type, "", family.text, vision)
    return family, transformers.Llama4Processor(images, tokenizer), {"image_token_index": tokenizer.vocab["<|patch|>"]}


# For each family, the function that returns its sizes, its processor, and the rest of its config.
FAMILIES = {
    "Qwen3-VL": _qwen,
    "Qwen3.5": _qwen,
    "Qwen3.5-MoE": _qwen,
    "Gemma 3": _gemma3,
    "Gemma 4": _gemma4,
    "SmolVLM": _smolvlm,
    "Llama 4": _llama4,
}


def save(folder, name="Qwen3-VL", **changes):
    """Saves a model of the family in the folder, with `changes` to its text settings, and returns the folder.

    In Qwen's, a picture takes one token for each 32 x 32 pixels, and 16 at most.
    """
    torch.manual_seed(0)
    family, processor, settings = FAMILIES[name](name)
    text = {key: value for key, value in (families.SIZES | family.text | changes).items() if value != "unset"}
    config = AutoConfig.for_model(family.model_type, text_config=text, vision_config=family.vision, **settings)
    config.initializer_range = text["initializer_range"]
    model = AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() > 1 and not parameter.any():  # Gemma 3's projector starts as zeros, and so is blind.
            torch.nn.init.normal_(parameter, std=config.initializer_range)
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(folder)
    processor.chat_template = processor.tokenizer.chat_template
    processor.save_pretrained(folder)
    return folder


def picture(seed, size=(96, 64)):
    """Returns an `Image` of random pixels."""
    pixels = np.random.RandomState(seed).randint(256, size=(size[1], size[0], 3), dtype=np.uint8)
    return Image.from_pil(PIL.Image.fromarray(pixels))


def ask(*pieces, role="user"):
    """Returns a message with these texts and images."""
    parts = [image_part(piece) if isinstance(piece, Image) else text_part(piece) for piece in pieces]
    return {"role": role, "content": parts}


def plain_inputs(folder, messages):
    """Returns the model's arguments for a reply to the messages, from transformers' processor alone."""
    processor = AutoProcessor.from_pretrained(folder)
    as_parts = [message | {"content": parts_of(message["content"])} for message in messages]
    text = processor.apply_chat_template(as_parts, add_generation_prompt=True)
    pictures = [image.to_pil() for image in images_of(messages)]
    return processor(
        text=[text], images=[pictures] if pictures else None, add_special_tokens=False, return_tensors="pt"
    )


def plain_log_probabilities(model, inputs, reply):
    """Returns the log-probability of each of the reply's tokens after `plain_inputs`, with a gradient."""
    reply = torch.tensor([list(reply)])
    inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
    inputs |= {name: value.to(model.dtype) for name, value in inputs.items() if value.is_floating_point()}
    inputs["input_ids"] = torch.cat([inputs["input_ids"], reply], 1)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], 0 * reply], 1)
    logits = model(**inputs, use_cache=False).logits[0, -reply.shape[1] - 1 : -1]
    return logits.float().log_softmax(-1).gather(1, reply.T)[:, 0]


def files(folder, tower="frozen"):
    return ModelFiles(str(folder), tower=tower)


def prompt_of(folder, messages):
    """Returns the `ModelInput` for a reply to the messages."""
    chat = ChatTokenizer(folder, ModelSpec(name="tiny"))
    return chat.to_input(chat.render(messages), images_of(messages))


def write_verl_parquet(path, images, answers, question):
    """Writes a task for each image, with the columns that verl's datasets have."""
    rows = [
        {
            "data_source": "pictures",
            "prompt": [{"role": "user", "content": f"<image>{question}"}],
            "images": [{"bytes": image.data, "path": None}],
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": index},
        }
        for index, (image, answer) in enumerate(zip(images, answers, strict=True))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def coloured(colour, rng, size=(64, 64)):
    """Returns an `Image` of one RGB colour, with noise that makes each a different one."""
    pixels = np.add(colour, rng.normal(0, 12, (size[1], size[0], 3))).clip(0, 255)
    return Image.from_pil(PIL.Image.fromarray(pixels.astype(np.uint8)))
