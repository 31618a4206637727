"""Prepares the images of a run's episodes for the report.

The page gets small copies that are encoded here, and never the bytes that a dataset or an agent has supplied.
"""

import base64
import io
from collections.abc import Iterable

from rljob.images import BadImage, Image
from rljob.storage import episode_images
from rljob_cli.jobs.runs import RunReader

MAX_SIDE_PIXELS = 768
# A larger PNG is a photograph, which JPEG stores in a fraction of the size.
MAX_PNG_BYTES = 48 * 2**10
# Each image is a request to the run's storage, so their number decides how long a report takes.
MAX_IMAGES = 2000


def embed(run: RunReader, paths: Iterable[str], max_read_bytes: int, max_page_bytes: int) -> dict[str, str]:
    """Returns data URLs by path, for as many of the first images as fit. A missing or damaged one is left out."""
    urls = {}
    for path in list(dict.fromkeys(paths))[:MAX_IMAGES]:
        try:
            image = episode_images.read_image(run.folder.content, path)
        except BadImage:
            continue
        url = _thumbnail_url(image)
        max_read_bytes -= len(image.data)
        max_page_bytes -= len(url)
        if max_read_bytes < 0 or max_page_bytes < 0:
            break
        urls[path] = url
    return urls


def _thumbnail_url(image: Image) -> str:
    picture = image.to_pil()
    picture.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
    picture.info.clear()
    for kind in ("jpeg",) if image.media_type == "image/jpeg" else ("png", "jpeg"):
        file = io.BytesIO()
        picture.save(file, kind)
        if file.tell() <= MAX_PNG_BYTES:
            break
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
