"""A run's folder, read through a pod's input and output."""

import io
import json
import os
import threading

import pytest

from rljob.storage import remote
from rljob.storage.backend import PIECE_BYTES, content_of
from rljob.storage.serve import serve
from rljob.storage.volume import Volume
from rljob_api.errors import Failure


def test_it_reads_as_the_volume_does_also_after_a_file_was_left_half_read(tmp_path):
    volume, large = Volume(str(tmp_path), lambda: None), os.urandom(PIECE_BYTES + 5)
    for name, content in {"a/large": large, "a/é x": b"small", "empty": b""}.items():
        volume.write(name, [content])
    (requests, asking), (answers, answering) = os.pipe(), os.pipe()
    with open(requests, "rb") as theirs, open(answering, "wb") as output, open(answers, "rb") as ours:
        (server := threading.Thread(target=serve, args=(volume, theirs, output), daemon=True)).start()
        place = remote.Remote("there", lambda line: os.write(asking, line), ours.read)
        assert (place.names(), place.sizes("a")) == (["a", "empty"], volume.sizes("a"))
        next(place.read("a/large"))
        assert [content_of(place, name) for name in ("a/é x", "empty")] == [b"small", b""]
        with pytest.raises(FileNotFoundError):
            content_of(place, "absent")
        assert content_of(place, "a/large") == large
        os.close(asking)
        server.join()


@pytest.mark.parametrize("name", ["../outside", "/absolute", "a/../../b"])
def test_a_name_that_leads_out_of_the_folder_is_refused(name):
    listing = json.dumps({name: 1}).encode()
    answer = io.BytesIO(remote.HEAD.pack(remote.DATA, len(listing)) + listing + remote.HEAD.pack(remote.END, 0))
    with pytest.raises(Failure, match="outside itself"):
        remote.Remote("there", lambda _: None, answer.read).sizes("export")
