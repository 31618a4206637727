"""Reads the images that the rows of one data file hold or name."""

import os
import posixpath
import threading
from dataclasses import replace
from urllib.parse import unquote

import fsspec

from rljob import images
from rljob.envs.dataset.image_cells import Reference
from rljob.envs.dataset.sources import DataFile, redact_url, refusing_io_errors
from rljob.images import BadImage, Image
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

STORE_SCHEMES = ("s3", "gs", "gcs", "az", "abfs", "hf")
# A decoded picture takes up to 160 MB, so only a few are decoded at a time.
_DECODING_SLOTS = threading.Semaphore(4)


def load(reference: Reference, file: DataFile) -> Image:
    """Returns the image for a reference in `file`. Raises `BadImage`, or a `Refusal` if a store cannot be reached.

    Data may come from anyone. So no web address is fetched, and a remote file reaches only into its own store.
    """
    if isinstance(reference, bytes):
        return _decode(reference)
    if images.looks_like_image(reference) or reference[:5].lower() == "data:":
        return _decode(images.decode_text(reference))
    name = unquote(reference.removeprefix("file://")) if reference.startswith("file://") else reference
    scheme = name.partition("://")[0].lower() if "://" in name else None
    file_scheme = file.name.partition("://")[0] if file.filesystem else None
    if {scheme or file_scheme} & {"http", "https"}:
        raise BadImage(
            f"is on the web, as {redact_url(name):.200}, and web addresses are not fetched. "
            "Download the images, and embed them in the data or name their files"
        )
    if scheme and (scheme not in ([file_scheme] if file_scheme else STORE_SCHEMES) or "::" in name):
        raise BadImage(f"is at {redact_url(name):.200}, in a store that this file may not name")
    if scheme:
        return _decode(_read_remote(name, file))
    if file_scheme and posixpath.isabs(name):
        raise BadImage(f"is at {name:.200}, but a remote file may not name a local one. Make the path relative")
    if file_scheme:
        location = posixpath.normpath(posixpath.join(posixpath.dirname(file.location), name))
        return _decode(_read_remote(f"{file_scheme}://{location}", file))
    path = os.path.abspath(os.path.join(os.path.dirname(file.location), name))
    return replace(_decode(_read_local(path)), path=path)


def _decode(data: bytes) -> Image:
    with _DECODING_SLOTS:
        return Image.from_bytes(data)


def _read_local(path: str) -> bytes:
    if not os.path.isfile(path):
        raise BadImage(f"is not at {path:.300}. A relative path starts at the data file's folder")
    try:
        images.check_byte_count(os.path.getsize(path))
        with open(path, "rb") as file:
            return file.read(images.MAX_BYTES + 1)
    except OSError as error:
        raise BadImage(f"cannot be read from {path:.300}: {error.strerror}") from None


def _read_remote(url: str, file: DataFile) -> bytes:
    try:
        with refusing_io_errors(redact_url(url), file.field, remote=True):
            filesystem, location = fsspec.url_to_fs(url)
            data: bytes = filesystem.cat_file(location, start=0, end=images.MAX_BYTES + 1)
    except Refusal as refusal:
        if refusal.reason == Reason.DATA_NOT_FOUND:
            raise BadImage(f"is not at {redact_url(url):.300}, or you may not read it") from None
        raise
    if len(data) > images.MAX_BYTES:
        raise BadImage(f"is larger than the limit of {images.MAX_BYTES // 2**20} MiB. Scale it down")
    return data
