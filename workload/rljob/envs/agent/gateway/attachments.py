"""Decides what the model gets for the images and files in an agent's messages: a picture, or a note.

Only an image that the request itself contains is read. A URL or a path is never opened, because the policy may have
chosen it, and the rollout worker can reach much that a sandbox cannot.
"""

import functools
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from rljob import images
from rljob.envs.agent.gateway.calls import OMITTED_PART, AgentMessage, Attachment, BadModelCall, ModelCall, join_lines
from rljob.images import BadImage, Image
from rljob.models.chat import ChatTokenizer

log = logging.getLogger(__name__)
# Decoding holds up the worker's other episodes, and a small file can have many pixels.
MAX_NEW_PIXELS_PER_CALL = 10 * images.MAX_PIXELS
TOWER_HINT = "Set spec.model.readsImages to true to have the model see an agent's images."


class AttachmentReader:
    """Reads the attachments of one episode's calls. Each image is decoded once, though later calls repeat it."""

    def __init__(self, chat: ChatTokenizer) -> None:
        self._chat = chat
        self._read: dict[bytes, Image | str] = {}
        """The image, or what is wrong with it, by the digest of its text."""
        self._new_pixels = 0

    def resolve(self, call: ModelCall, only_counts: bool = False) -> ModelCall:
        """Returns the call with an image or a note for each attachment.

        Raises `BadModelCall` instead of leaving out a part of the task, which is a request without any reply yet.
        Later on that would end the episode, because the agent would send the same history again. A call that
        `only_counts` tokens is never taken for the task.
        """
        has_replies = call.previous_id or any(
            given.message["role"] not in ("system", "user") for given in call.messages
        )
        is_task = not (has_replies or only_counts)
        count = sum(isinstance(piece, Attachment) for given in call.messages for piece in given.pieces)
        if self._chat.takes_images and count > images.MAX_IMAGES_PER_PROMPT:
            raise BadModelCall(f"A request may have at most {images.MAX_IMAGES_PER_PROMPT} images, and not {count}.")
        self._new_pixels = 0
        return replace(call, messages=[self._resolve_message(given, is_task) for given in call.messages])

    def _resolve_message(self, given: AgentMessage, is_task: bool) -> AgentMessage:
        if not given.pieces:
            return given
        role = given.message["role"]
        pieces: Sequence[str | Image] = [
            piece if isinstance(piece, str) else self._resolve_attachment(piece, role, is_task)
            for piece in given.pieces
        ]
        return AgentMessage(given.message | {"content": join_lines(pieces)}, given.call_ids)

    def _resolve_attachment(self, attachment: Attachment, role: str, is_task: bool) -> str | Image:
        if not self._chat.takes_images:
            hint = f" {TOWER_HINT}" if self._chat.sees_images else ""
            if is_task:
                problem = "The model reads only text, and the task comes with an image or another attachment."
                raise BadModelCall(problem + hint)
            if hint and attachment.encoded:
                _warn_of_missing_tower()
            return OMITTED_PART
        if role not in ("user", "tool"):
            result: Image | str = "is neither in a user's message nor in a tool's result"
        elif attachment.encoded is None:
            result = "is not an image that the request itself contains, in base64"
        else:
            result = self._decode(attachment.encoded)
        if isinstance(result, Image):
            return result
        if is_task:
            raise BadModelCall(f"The task comes with an attachment that {result}.")
        return f"[An attachment is left out here, because it {result}.]"

    def _decode(self, encoded: str) -> Image | str:
        key = hashlib.sha256(encoded.encode()).digest()
        if key not in self._read:
            if self._new_pixels >= MAX_NEW_PIXELS_PER_CALL:
                raise BadModelCall(f"A request may add at most {MAX_NEW_PIXELS_PER_CALL:,} pixels of new images.")
            try:
                image = Image.from_bytes(images.decode_text(encoded))
                self._new_pixels += image.width * image.height
                self._read[key] = image
            except BadImage as error:
                self._read[key] = str(error)
        return self._read[key]


@functools.cache
def _warn_of_missing_tower() -> None:
    log.warning("An agent has sent an image, and the model has read a note in its place. %s", TOWER_HINT)
