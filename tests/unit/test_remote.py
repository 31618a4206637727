"""A run's folder, read through a pod's input and output."""

import io
import json
import os
import threading

import pytest

from rljob.storage import remote
from rljob.storage.backend import CHUNK_BYTES, read_bytes
from rljob.storage.serve import serve
from rljob.storage.volume import VolumeBackend
from rljob_api.errors import Failure


def test_it_reads_as_the_volume_does_also_after_a_file_was_left_half_read(tmp_path):
    volume, large = VolumeBackend(str(tmp_path), lambda: None), os.urandom(CHUNK_BYTES + 5)
    for name, content in {"a/large": large, "a/é x": b"small", "empty": b""}.items():
        volume.write(name, [content])
    (requests, asking), (answers, answering) = os.pipe(), os.pipe()
    with open(requests, "rb") as theirs, open(answering, "wb") as output, open(answers, "rb") as ours:
        (server := threading.Thread(target=serve, args=(volume, theirs, output), daemon=True)).start()
        backend = remote.RemoteBackend("there", lambda line: os.write(asking, line), ours.read)
        assert (backend.names(), backend.sizes("a")) == (["a", "empty"], volume.sizes("a"))
        next(backend.read("a/large"))
        assert [read_bytes(backend, name) for name in ("a/é x", "empty")] == [b"small", b""]
        with pytest.raises(FileNotFoundError):
            read_bytes(backend, "absent")
        assert read_bytes(backend, "a/large") == large
        os.close(asking)
        server.join()


@pytest.mark.parametrize("name", ["../outside", "/absolute", "a/../../b"])
def test_a_name_that_leads_out_of_the_folder_is_refused(name):
    listing = json.dumps({name: 1}).encode()
    answer = io.BytesIO(
        remote.FRAME_HEADER.pack(remote.DATA, len(listing)) + listing + remote.FRAME_HEADER.pack(remote.END, 0)
    )
    with pytest.raises(Failure, match="outside itself"):
        remote.RemoteBackend("there", lambda _: None, answer.read).sizes("export")
