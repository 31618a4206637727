"""Looks into a run's folder, wherever it is. As a program, it runs where a test cluster's storage is in reach."""

import json
import sys

from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import RunFolder
from rljob.storage.layout import MANIFEST_FILE


def lines(folder, name):
    return [json.loads(line) for line in folder.content(name).splitlines()]


def contents(location):
    folder = RunFolder(location, location)
    groups = {
        name: list({each["group"]: each["task"] for each in lines(folder, f"episodes/{name}")}.values())
        for name in folder.names("episodes")
        if name.startswith("train")
    }
    return {
        "files": folder.backend.sizes(""),
        "status": folder.status().to_json(),
        "metrics": lines(folder, "metrics.jsonl"),
        "tasks": groups,
        "checkpoints": {each.path: each.find_damage() for each in CheckpointStore(folder).all()},
    }


def files(location):
    return RunFolder(location, location).backend.sizes("")


def await_save(location):
    """Returns as soon as a checkpoint has some of its files in the bucket, and no manifest."""
    place = RunFolder(location, location).backend
    known = set(place.names("checkpoints"))
    while True:
        files = place.sizes("checkpoints")
        for name in {name.partition("/")[0] for name in files} - known:
            if f"{name}/{MANIFEST_FILE}" not in files:
                return int(name.split("-")[1])


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
