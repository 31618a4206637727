"""How image files are decoded and limited, and how a run folder keeps them."""

import io
import json
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from rljob import images
from rljob.episodes import Episode
from rljob.images import BadImage, Image
from rljob.storage import episode_files, episode_images
from tests.support import recorders
from tests.support.s3 import BUCKET


def encoded(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def flat(mode, colour):
    return PIL.Image.new(mode, (4, 4), colour)


def with_palette():
    picture = flat("P", 1)
    picture.putpalette([0, 0, 0, 10, 20, 30])
    return picture


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(flat("RGBA", (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(flat("RGBA", (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (encoded(flat("LA", (0, 0))), (255, 255, 255)),
        (encoded(with_palette()), (10, 20, 30)),
        (encoded(with_palette(), transparency=1), (255, 255, 255)),
        (encoded(with_palette(), "GIF"), (10, 20, 30)),
        (encoded(flat("I;16", 32896)), (128, 128, 128)),
        (encoded(flat("I;16B", 32896), "TIFF"), (128, 128, 128)),
        (encoded(flat("F", 0.5), "TIFF"), (128, 128, 128)),
        (encoded(flat("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encoded(flat("1", 1), "BMP"), (255, 255, 255)),
    ],
    ids=range(11),
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(data, colour):
    assert images.looks_like_image(data)
    for image in (Image.from_bytes(data), Image.from_pil(PIL.Image.open(io.BytesIO(data)))):
        assert (image.to_pil().mode, image.to_pil().getpixel((1, 1))) == ("RGB", colour)


def test_a_photograph_is_turned_upright_once():
    stored = PIL.Image.new("RGB", (32, 16), "black")
    stored.paste("white", (0, 0, 16, 16))
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # The left side is the top.
    data = encoded(stored, "JPEG", exif=exif)
    for image in (Image.from_bytes(data), Image.from_pil(PIL.Image.open(io.BytesIO(data)))):
        assert image.size == image.to_pil().size == (16, 32)
        assert image.to_pil().getpixel((8, 4))[0] > 250 and image.to_pil().getpixel((8, 28))[0] < 5


def claiming(width, height):
    """Returns a small PNG whose header claims a size."""
    data = encoded(flat("L", 0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


NOISE = PIL.Image.fromarray(np.random.RandomState(0).randint(256, size=(64, 64, 3), dtype=np.uint8))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (claiming(7000, 7000), "7,000 x 7,000 pixels"),
        (claiming(100_000, 100_000), "more pixels than the limit"),
        (claiming(2010, 10), "at most 200 times"),
        (encoded(NOISE)[:-2000], "is damaged"),
        (encoded(NOISE, "JPEG")[:-500], "is damaged"),
        (encoded(NOISE, "EPS"), "is not a PNG"),
        (b"<svg/>", "is not a PNG"),
        (bytes(21 * 2**20), "limit is 20 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(data, words):
    with pytest.raises(BadImage, match=words):
        Image.from_bytes(data)


def picture(number):
    return Image.from_pil(flat("RGB", (number, 0, 0)))


def record(recorder, *numbers):
    """Records a step with two episodes that show these pictures."""
    messages = [{"role": "user", "content": images.join_content(["Look.", *map(picture, numbers)])}]
    groups = [[Episode("sums", "t", messages, "stop", 1, reward) for reward in (0.0, 1.0)]]
    recorder.record_episodes(recorder.step + 1, groups)
    recorder.record_step(recorder.step + 1, groups, {}, recorders.TIMINGS)
    return messages


def stored_episodes(folder):
    names = (name for name in folder.names("episodes") if episode_files.step_of(name))
    return [json.loads(line) for name in names for line in folder.content(f"episodes/{name}").splitlines()]


def test_an_image_is_written_once_and_reads_back(tmp_path):
    recorder = recorders.start_attempt(tmp_path, 1)
    messages = record(recorder, 1, 2, 1)
    recorders.save(recorder)
    inode = (file := tmp_path / episode_images.path_of(picture(1))).stat().st_ino
    record(recorder := recorders.start_attempt(tmp_path, 2), 1)
    assert file.stat().st_ino == inode and len(list(tmp_path.glob("episodes/images/*.png"))) == 2
    stored = stored_episodes(recorder.folder)[0]["messages"]
    assert episode_images.load_messages(recorder.folder.content, stored) == messages
    file.write_bytes(picture(3).data)
    with pytest.raises(BadImage, match="is damaged"):
        episode_images.load_messages(recorder.folder.content, stored)
    with pytest.raises(BadImage, match="is not in episodes/images"):
        episode_images.read_image(recorder.folder.content, "episodes/images/../../run.json")


@pytest.mark.parametrize("where", ["volume", pytest.param("bucket", marks=pytest.mark.long)])
def test_images_are_pruned_with_the_last_episode_that_shows_them(where, tmp_path, monkeypatch, request):
    location = tmp_path
    if where == "bucket":
        request.getfixturevalue("s3")
        location = f"s3://{BUCKET}/{tmp_path.name}"
    monkeypatch.setattr(episode_files, "MAX_TOTAL_BYTES", 16 * episode_images.MIN_COUNTED_BYTES)
    recorder = recorders.start_attempt(location, 1, steps=100)
    while recorder.step < 12:
        # Step 12's own picture is shown by no step of the next attempt.
        record(recorder, 0, 200 if recorder.step == 11 else recorder.step + 1)
        if recorder.step == 11:
            recorders.save(recorder)
    recorder.folder.flush()
    recorder = recorders.start_attempt(location, 2, steps=100)
    while recorder.step < 30:
        record(recorder, 0, recorder.step + 1)
    recorder.folder.flush()
    episodes = stored_episodes(recorder.folder)
    steps = sorted({episode["step"] for episode in episodes})
    assert steps == [8, 12, 16, 20, *range(21, 31)]
    shown = {path for episode in episodes for path in episode_images.paths_in(episode["messages"])}
    lists = {episode_images.list_path(episode_files.name_of("train", step)) for step in steps}
    assert {f"episodes/images/{name}" for name in recorder.folder.names("episodes/images")} == shown | lists
