"""A job with images in pods."""

import json

import pytest

from tests.support import families, jobs, runs, vision

pytestmark = pytest.mark.long
STEPS = 40


def test_a_job_is_submitted_with_its_image_files_and_survives_a_kill(namespace, with_models, tmp_path):
    pictures = [vision.picture(seed) for seed in range(12)]
    (tmp_path / "pictures").mkdir()
    with open(tmp_path / "pictures.jsonl", "w") as rows:
        for number, picture in enumerate(pictures):
            (tmp_path / f"pictures/{number}.png").write_bytes(picture.data)
            print(json.dumps({"prompt": "<image>What is this?", "images": [f"pictures/{number}.png"]}), file=rows)
    environment = jobs.environment(path="pictures.jsonl", rewards=[{"function": "odd_tokens:score", "success": False}])
    file = families.write_job(
        tmp_path,
        "/seeing",
        steps=STEPS,
        environments=[environment],
        algorithm={"groupSize": 4, "groupsPerStep": 4, "learningRate": 1e-4},
        checkpoint={"every": 2},
        pod=with_models(seeing=vision.save(tmp_path / "model")),
    )
    namespace.submit(file)
    namespace.wait_for_checkpoint("test")
    namespace.kill("test", "trainer")
    row = namespace.wait("test", lambda row: row["PHASE"] == "Succeeded")[-1]
    assert (row["STEP"], row["RESTARTS"]) == (f"{STEPS}/{STEPS}", "1")

    namespace.rljob("download", "test", "--output", copy := tmp_path / "copy")
    metrics = runs.lines(copy / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, STEPS + 1))
    assert metrics[-1]["gradientNorm"] > 0 and max(line["mismatch"] for line in metrics) < 0.01
    stored = sorted(path.read_bytes() for path in copy.glob("episodes/images/*.png"))
    assert stored == sorted(picture.data for picture in pictures)
