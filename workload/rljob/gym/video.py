"""Records an episode as an animated GIF."""

import io

import numpy as np
from PIL import Image

from rljob.gym.env_adapters import EnvAdapter
from rljob_api import redaction

MAX_FRAMES = 300
# The maximum width and height of a frame, in pixels.
MAX_FRAME_SIZE = 400
FRAME_MILLISECONDS = 40


class VideoRecorder:
    """Collects an episode's frames. A long episode is subsampled evenly, to at most `MAX_FRAMES`."""

    def __init__(self) -> None:
        self._frames: list[Image.Image] = []
        self._stride = 1
        self._turns = 0
        self.error: str | None = None
        """Why a frame could not be rendered. No more are recorded after that."""

    def add(self, env: EnvAdapter) -> None:
        """Renders the environment if a frame is due. Call it once in every turn."""
        if self._turns % self._stride == 0 and not self.error:
            try:
                frame = Image.fromarray(np.asarray(env.render(), np.uint8))
                frame.thumbnail((MAX_FRAME_SIZE, MAX_FRAME_SIZE))
                self._frames.append(frame)
            except Exception as error:  # Rendering is the user's code, and the episode's reward does not depend on it.
                self.error = redaction.redact(f"render() gives no image: {type(error).__name__}: {error}")
        if len(self._frames) > MAX_FRAMES:
            self._frames = self._frames[::2]
            self._stride *= 2
        self._turns += 1

    def gif(self) -> bytes | None:
        """Returns the GIF file, or None if no frame was recorded."""
        if not self._frames:
            return None
        first, *rest = self._frames
        file = io.BytesIO()
        first.save(file, "GIF", save_all=True, append_images=rest, duration=FRAME_MILLISECONDS, loop=0)
        return file.getvalue()
