"""Saving and loading the trainer's state, with ranks that are plain objects and hold any ranges of the tensors."""

import itertools
import json
import threading
import uuid
import zlib

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob import machine
from rljob.storage import crc32
from rljob.storage.backend import StorageError
from rljob.storage.checkpoints import DamagedCheckpoint
from rljob.storage.retry import RetryPolicy
from rljob.storage.volume import VolumeBackend
from rljob.training.backends.base import StatePiece
from rljob.training.checkpoints import loading, saving
from rljob.training.checkpoints.rank_state import NetworkState, RankState
from rljob.training.messages import STATE_KINDS
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from tests.support import checkpoints
from tests.support.s3 import BUCKET

SHAPES = {"embed": (7, 9), "norm": (5,), "experts": (3, 4, 2)}
WHOLE = {kind: {name: torch.randn(shape) for name, shape in SHAPES.items()} for kind in STATE_KINDS}
UPDATES = {"policy": 1}


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(saving, "MAX_FILE_ELEMENTS", 20)
    monkeypatch.setattr(loading, "MAX_READ_ELEMENTS", 8)


def even_layout(count):
    """Returns each rank's ranges as (name, start, stop), as ZeRO-3 cuts them."""
    return [
        [
            (name, tensor.numel() * rank // count, tensor.numel() * (rank + 1) // count)
            for name, tensor in WHOLE["weights"].items()
        ]
        for rank in range(count)
    ]


@st.composite
def layouts(draw):
    """Draws a layout in which each tensor is cut anywhere, and each range is on one rank or on several."""
    layout = [[] for _ in range(draw(st.integers(1, 4)))]
    for name, tensor in WHOLE["weights"].items():
        cuts = sorted({0, tensor.numel()} | draw(st.sets(st.integers(0, tensor.numel()), max_size=4)))
        for start, stop in itertools.pairwise(cuts):
            for rank in draw(st.sets(st.integers(0, len(layout) - 1), min_size=1, max_size=2)):
                layout[rank].append((name, start, stop))
    return layout


class Trainer:
    """Ranks with a layout. They hold their ranges of `WHOLE`, or zeros unless `trained`."""

    def __init__(self, layout, location, trained=False, shared=True, untrained_prefixes=()):
        def pieces(ranges, kind):
            return [
                StatePiece(name, SHAPES[name], start, WHOLE[kind][name].flatten()[start:stop] * trained)
                for name, start, stop in ranges
            ]

        self.pieces = [{kind: pieces(ranges, kind) for kind in STATE_KINDS} for ranges in layout]
        self.states = [RankState({"policy": NetworkState(held.get, untrained_prefixes)}) for held in self.pieces]
        self.around_call = lambda method, run: run()
        self.driver = checkpoints.Driver(self.call, len(layout), location, shared)

    def call(self, rank, method, *arguments):
        return self.around_call(method, lambda: method(self.states[rank], *arguments))

    def save(self):
        self.driver.start_save(UPDATES)
        return self.driver.finish_save()

    def load(self, checkpoint):
        loading.load(self.driver.ranks, checkpoint, UPDATES)

    def assert_is_trained(self):
        for held in self.pieces:
            for kind, pieces in held.items():
                for piece in pieces:
                    expected = WHOLE[kind][piece.name].flatten()[piece.offset :][: len(piece.values)]
                    assert torch.equal(piece.values, expected)


@given(st.lists(st.binary(max_size=3000), max_size=5))
def test_combined_crcs_are_zlibs(chunks):
    assert crc32.combine((zlib.crc32(chunk), len(chunk)) for chunk in chunks) == zlib.crc32(b"".join(chunks))


def test_any_layout_loads_what_any_other_has_saved(tmp_path_factory):
    @settings(max_examples=10, deadline=None)
    @given(layouts(), layouts(), st.booleans())
    def check(before, after, shared):
        location = tmp_path_factory.mktemp("run")
        checkpoint = Trainer(before, location, trained=True, shared=shared).save()
        assert checkpoint.find_damage() is None
        for kind in STATE_KINDS:
            torch.testing.assert_close(checkpoints.tensors(location / checkpoint.path, kind), WHOLE[kind])
        files = (location / checkpoint.path).glob("weights-*")
        stored = [tensor for file in files for tensor in safetensors.torch.load_file(file).values()]
        assert sum(map(torch.numel, stored)) == sum(map(torch.numel, WHOLE["weights"].values())), "replicas count once"
        resumed = Trainer(after, location, shared=shared)
        resumed.load(checkpoint)
        resumed.assert_is_trained()

    check()


def test_ranks_write_and_read_a_bucket_themselves(s3, monkeypatch):
    monkeypatch.setattr(saving, "MAX_FILE_ELEMENTS", 100)
    location = f"s3://{BUCKET}/{uuid.uuid4().hex}"
    checkpoint = Trainer(even_layout(2), location, trained=True).save()
    resumed = Trainer(even_layout(3), location)
    resumed.load(checkpoint)
    resumed.assert_is_trained()
    assert resumed.driver.ranks.reach_storage and checkpoint.find_damage() is None
    assert checkpoint.folder.names() == ["attempts", "checkpoints", "run.json"]


@pytest.mark.parametrize("shared", [True, False])
def test_every_byte_is_read_once(tmp_path, monkeypatch, shared):
    checkpoint = Trainer(even_layout(2), tmp_path, trained=True).save()
    positions = []
    read_range = VolumeBackend.read_range
    read = VolumeBackend.read

    def record_range(backend, name, start, size):
        positions.extend((name.rpartition("/")[2], position) for position in range(start, start + size))
        return read_range(backend, name, start, size)

    def read_other_files(backend, name):
        assert not name.endswith(".safetensors")
        return read(backend, name)

    monkeypatch.setattr(VolumeBackend, "read_range", record_range)
    monkeypatch.setattr(VolumeBackend, "read", read_other_files)
    resumed = Trainer(even_layout(3), tmp_path, shared=shared)
    resumed.load(resumed.driver.manager.store.newest_intact()[0])
    files = checkpoint.manifest.files
    assert sorted(positions) == sorted((name, position) for name in files for position in range(files[name].bytes))


@pytest.mark.parametrize("wants_all", [True, False])
def test_a_flipped_bit_is_found_wherever_it_is(tmp_path, wants_all):
    checkpoint = Trainer(even_layout(2), tmp_path, trained=True).save()
    layout = [[part for part in ranges if wants_all or part[0] != "norm"] for ranges in even_layout(3)]
    resumed = Trainer(layout, tmp_path, untrained_prefixes=("norm",))
    resumed.load(checkpoint)
    file = next(file for file in sorted((tmp_path / checkpoint.path).glob("weights-*")) if b"norm" in file.read_bytes())
    intact = file.read_bytes()
    for position in [*range(8), *range(8, len(intact), 4)]:
        damaged = bytearray(intact)
        damaged[position] ^= 1 << position % 7
        file.write_bytes(damaged)
        with pytest.raises(DamagedCheckpoint, match=file.name):
            resumed.load(checkpoint)


@pytest.mark.parametrize("change", [lambda content: content[:-1], lambda content: content + b"\0", None])
def test_a_missing_file_or_one_of_another_size_is_found_before_the_load(tmp_path, change):
    checkpoint = Trainer(even_layout(2), tmp_path, trained=True).save()
    file = tmp_path / checkpoint.path / "exp_avg-00002.safetensors"
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    assert file.name in checkpoint.find_damage_before_load()


@pytest.mark.parametrize("lacking", ["checkpoint", "job"])
def test_a_checkpoint_of_other_tensors_is_refused(tmp_path, lacking):
    without_norm = [[part for part in ranges if part[0] != "norm"] for ranges in even_layout(2)]
    before, after = (without_norm, even_layout(2)) if lacking == "checkpoint" else (even_layout(2), without_norm)
    checkpoint = Trainer(before, tmp_path, trained=True).save()
    with pytest.raises(Failure, match="differ in norm"):
        Trainer(after, tmp_path).load(checkpoint)


def test_ranks_that_lack_part_of_a_tensor_save_nothing(tmp_path):
    with pytest.raises(Failure, match="do not hold each element of embed once"):
        Trainer(even_layout(3)[:2], tmp_path, trained=True).save()
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("shared", [True, False])
def test_ranks_move_their_files_at_the_same_time(tmp_path, shared):
    """Each rank has one file of each kind, and every call about one waits until the other ranks' have begun."""
    barriers = {name: threading.Barrier(3) for name in ("stage", "write", "chunk", "load_from_storage", "load")}

    def meet(method, run):
        if barrier := barriers.get(method.__name__):
            barrier.wait(timeout=60)
        return run()

    layout = [[("experts", start, start + 8)] for start in (0, 8, 16)]
    trainer = Trainer(layout, tmp_path, trained=True, shared=shared)
    trainer.around_call = meet
    trainer.load(trainer.save())
    assert not any(barrier.broken for barrier in barriers.values())


def test_a_save_holds_the_state_of_its_step_while_training_goes_on(tmp_path):
    may_write = threading.Event()

    def hold_writes(method, run):
        assert method is not RankState.write or may_write.wait(timeout=60)
        return run()

    trainer = Trainer(even_layout(2), tmp_path, trained=True)
    trainer.around_call = hold_writes
    trainer.driver.start_save(UPDATES)
    for piece in (piece for held in trainer.pieces for pieces in held.values() for piece in pieces):
        piece.values.zero_()
    may_write.set()
    trainer.load(trainer.driver.finish_save())
    trainer.assert_is_trained()


def test_buffers_are_kept_for_the_next_save_unless_memory_has_become_short(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "bytes_below_peak", lambda: 0)
    monkeypatch.setattr(machine, "available_bytes", lambda: 2**30)
    trainer = Trainer(even_layout(1), tmp_path, trained=True)
    trainer.save()
    [state] = trainer.states
    pool = state._buffers
    kept = pool.idle_bytes
    assert kept > 0 and state.staging_budget(1) == (2**30 + kept) / 2 and pool.idle_bytes == kept
    buffer = pool.take(4)
    assert pool.idle_bytes == kept - len(buffer)
    pool.give_back(buffer)

    monkeypatch.setattr(machine, "available_bytes", lambda: 0)
    assert state.staging_budget(1) == kept / 2 >= pool.idle_bytes


def test_without_spare_memory_the_ranks_stage_only_a_few_files_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 0)
    trainer = Trainer(even_layout(2), tmp_path, trained=True)
    changes = []

    def count_staged(method, run):
        changes.append({RankState.stage: 1, RankState.release: -1}.get(method, 0))
        return run()

    trainer.around_call = count_staged
    assert len(trainer.save().manifest.files) >= 18
    assert max(itertools.accumulate(changes)) <= 4


@pytest.mark.parametrize(
    ("shared", "failing"), [(True, "write"), (True, "load_from_storage"), (False, "chunk")], ids=str
)
def test_a_transfer_that_fails_is_retried(tmp_path, shared, failing):
    errors = [StorageError(Reason.STORAGE_UNREACHABLE, "It is down.", final=False)]

    def fail_once(method, run):
        result = run()
        if method.__name__ == failing and next(calls) == 0:
            raise errors.pop()
        return result

    calls = itertools.count()
    trainer = Trainer(even_layout(2), tmp_path, trained=True, shared=shared)
    trainer.driver.folder.with_retries = RetryPolicy(timeout=60)
    trainer.around_call = fail_once
    trainer.load(trainer.save())
    trainer.assert_is_trained()
    assert not errors


def test_the_ranks_of_a_replaced_attempt_leave_nothing_behind(tmp_path):
    def take_over(method, run):
        if method is RankState.write and next(writes) == 0:
            Trainer(even_layout(1), tmp_path)
        return run()

    writes = itertools.count()
    old = Trainer(even_layout(2), tmp_path, trained=True)
    old.around_call = take_over
    with pytest.raises(Failure, match="later attempt"):
        old.save()
    assert old.driver.folder.names() == ["attempts", "run.json"]


def test_the_manifest_has_format_2_and_both_checksums_of_each_file(tmp_path):
    checkpoint = Trainer(even_layout(2), tmp_path, trained=True).save()
    manifest = json.loads((tmp_path / checkpoint.path / "manifest.json").read_text())
    assert (manifest["formatVersion"], manifest["crc32"].keys()) == (2, manifest["files"].keys())
    assert all(checksum.keys() == {"bytes", "sha256"} for checksum in manifest["files"].values())
