"""Reads a run folder on a volume or in a bucket.

Usage: python -m tests.support.stored FUNCTION LOCATION

Tests run this as a script inside the test cluster, where its storage is reachable. It prints the result as JSON.
"""

import json
import sys

from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import RunFolder
from rljob.storage.layout import MANIFEST_FILE


def lines(folder, name):
    return [json.loads(line) for line in folder.content(name).splitlines()]


def contents(location):
    """Returns the run's file sizes, status, metrics, the tasks of each step, and any damage to each checkpoint."""
    folder = RunFolder(location, location)
    tasks_by_file = {
        name: list({episode["group"]: episode["task"] for episode in lines(folder, f"episodes/{name}")}.values())
        for name in folder.names("episodes")
        if name.startswith("train")
    }
    return {
        "files": folder.backend.sizes(""),
        "status": folder.status().to_json(),
        "metrics": lines(folder, "metrics.jsonl"),
        "tasks": tasks_by_file,
        "checkpoints": {checkpoint.path: checkpoint.find_damage() for checkpoint in CheckpointStore(folder).all()},
    }


def files(location):
    """Returns the size of each file of the run."""
    return RunFolder(location, location).backend.sizes("")


def await_save(location):
    """Waits until a new checkpoint has some files in the bucket but no manifest yet, and returns its step."""
    backend = RunFolder(location, location).backend
    earlier = set(backend.names("checkpoints"))
    while True:
        files = backend.sizes("checkpoints")
        for name in {name.partition("/")[0] for name in files} - earlier:
            if f"{name}/{MANIFEST_FILE}" not in files:
                return int(name.split("-")[1])


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
