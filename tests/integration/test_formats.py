"""What a release has stored must open in every later one. Add a folder to tests/formats for each format; change none."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from tests.support import needs, runs


@pytest.mark.parametrize("kept", sorted((needs.ROOT / "tests/formats").iterdir()), ids=lambda path: path.name)
def test_a_stopped_run_goes_on_from_its_manifest_and_folder(kept, tmp_path):
    shutil.copytree(kept, tmp_path, dirs_exist_ok=True)
    folder = tmp_path / "run"
    earlier, [old] = runs.lines(folder / "metrics.jsonl"), (kept / "run").glob("checkpoints/*")
    state = json.loads((old / "manifest.json").read_text())["state"]

    done = runs.rljob("run", tmp_path / "job.yaml", "--output", folder, f"--set=spec.steps={len(earlier) + 2}")

    assert done.returncode == 0, done.stderr + runs.logs(folder)
    *before, first, _ = runs.lines(folder / "metrics.jsonl")
    assert before == earlier
    # An engine that still had the initial weights would be as far from the trainer as the reference is.
    assert first["mismatch"] < first["kl"] / 5 and first["maxStaleness"] == 0
    new = max(folder.glob("checkpoints/*"))
    after = json.loads((new / "manifest.json").read_text())["state"]
    assert after["updates"] == {role: count + 2 for role, count in state["updates"].items()}
    assert state["inFlight"] and (after["inFlight"], after["drawn"]) == ([], state["drawn"])
    # Adam's second moment forgets a thousandth a step, so it can be this large only if it was restored.
    for name in ("exp_avg_sq-00001.safetensors", "critic-exp_avg_sq-00001.safetensors"):
        was, now = (safetensors.torch.load_file(each / name) for each in (old, new))
        assert was.keys() == now.keys()
        assert all(torch.all(now[key] >= 0.997 * was[key]) for key in was)
