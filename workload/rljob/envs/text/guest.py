"""The script that runs a user's text environment inside a sandbox.

It runs on the image's own Python, so it must work on 3.8 with only the standard library. Each line of its standard
input is a JSON list of a method of `GuestAdapter` and its arguments. It answers with one line of JSON on its standard
error. Everything that the user's code prints goes to standard output.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import functools
import importlib.util
import inspect
import io
import json
import os
import re
import struct
import sys
import traceback
import zlib
from collections.abc import Sequence
from typing import Any


class GuestAdapter:
    """Holds the instance of the user's class. `SandboxedInstance` calls these methods by name."""

    def create(self, name: str, config: dict[str, Any], code: str, base: str, credentials: Sequence[str] = ()) -> None:
        """Imports the class `name`, given as module:Class, from the folder `code`, and creates the instance.

        `base` becomes the working directory. `credentials` are the files in `code` to remove before the first step.
        """
        self.credentials = [os.path.join(code, file) for file in credentials]
        sys.path.insert(0, code)
        os.makedirs(base, exist_ok=True)
        os.chdir(base)
        module, _, attribute_path = name.partition(":")
        env_class: Any = functools.reduce(getattr, attribute_path.split("."), importlib.import_module(module))
        parameters = inspect.signature(env_class).parameters
        arguments = {parameter_name(key, parameters): value for key, value in config.items()}
        if hasattr(env_class, "preload"):
            env_class.preload(**arguments)
        self.instance = env_class(**arguments)

    def reset(self, seed: int, split: str) -> Any:
        return self.instance.reset(seed=seed, options={"split": split})

    def step(self, action: str) -> Any:
        self.remove_credentials()
        return self.instance.step(action)

    def remove_credentials(self) -> None:
        """Deletes the credential files, and the bytecode of those that are Python.

        The class may need them to set itself up, but its `step` may run code that the model wrote.
        """
        while self.credentials:
            file = self.credentials.pop()
            paths = [file, importlib.util.cache_from_source(file)] if file.endswith(".py") else [file]
            for path in paths:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)


def parameter_name(key: str, parameters: Any) -> str:
    """Returns a config key in snake_case if only that spelling is among `parameters`, and otherwise unchanged."""
    snake_case = re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), key)
    return snake_case if key not in parameters and snake_case in parameters else key


def with_data_urls(observation: Any) -> Any:
    """Returns an observation in which each picture is a content part with a data URL. The worker validates it."""
    if isinstance(observation, (list, tuple)):
        return [with_data_urls(item) for item in observation]
    if isinstance(observation, dict) and observation.get("type") == "image":
        picture = observation.get("image")
        return observation if picture is None or isinstance(picture, str) else with_data_urls(picture)
    data = image_file(observation)
    if data is None:
        return observation
    return {"type": "image", "image": "data:image/*;base64," + base64.b64encode(data).decode()}


def image_file(picture: Any) -> bytes | None:
    """Returns the bytes of an image file for a PIL image, an array of pixels or such bytes, and otherwise None."""
    if isinstance(picture, bytes):
        return picture
    if hasattr(picture, "getexif"):
        file = io.BytesIO()
        is_png_mode = picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
        picture.save(file, "PNG" if is_png_mode else "TIFF", exif=picture.getexif())
        return file.getvalue()
    shape: Any = getattr(picture, "shape", ())
    is_pixels = str(getattr(picture, "dtype", "")) == "uint8" and len(shape) == 3 and shape[2] in (1, 3, 4)
    return pixels_to_png(picture) if is_pixels else None


def pixels_to_png(pixels: Any) -> bytes:
    """Encodes an array of pixels. The sandbox's image need not have Pillow."""
    height, width, channels = pixels.shape
    colour_type = {1: 0, 3: 2, 4: 6}[channels]
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, colour_type, 0, 0, 0)
    content = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels), 3)
    chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, content, b"IEND")
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def json_fallback(value: Any) -> Any:
    """Converts arrays and tensors to lists, and any other value that JSON cannot hold to None."""
    return value.tolist() if hasattr(value, "tolist") else None


def describe_error(error: Exception) -> dict[str, str]:
    """Returns the response for an exception, with the innermost line of the user's code that it passed through."""
    user_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/code/" in frame.filename]
    location = ""
    if user_frames:
        frame = user_frames[-1]
        location = f" at {frame.filename.partition('/code/')[2]}, line {frame.lineno}"
    kind = type(error).__name__
    return {"error": f"raised {kind}: {str(error)[:2000]}{location}", "kind": kind}


def main() -> None:
    # The protocol gets private copies of stdin and stderr, so that the user's code cannot disturb it by accident.
    requests = os.fdopen(os.dup(0))
    responses = os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(1, 2)
    adapter = GuestAdapter()
    loop = asyncio.new_event_loop()
    for line in requests:
        method, arguments = json.loads(line)
        try:
            value = getattr(adapter, method)(**arguments)
            if inspect.iscoroutine(value):
                value = loop.run_until_complete(value)
            if isinstance(value, (list, tuple)) and value:
                value = [with_data_urls(value[0]), *value[1:]]
            response = json.dumps({"value": value}, default=json_fallback, skipkeys=True)
        except Exception as error:
            response = json.dumps(describe_error(error))
        print(response, file=responses, flush=True)


if __name__ == "__main__":
    main()
