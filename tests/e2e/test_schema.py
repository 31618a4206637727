"""The real API server refuses and accepts what `rljob` does."""

import json

import pytest

from tests.support import jobs, needs


@pytest.fixture(scope="module")
def dry_run(cluster):
    def run(*arguments, text=None):
        return cluster.run("kubectl", "create", "--dry-run=server", "-o", "json", *arguments, text=text, check=False)

    return run


@pytest.mark.parametrize(("changes", "phrase"), jobs.INVALID)
def test_a_broken_spec_is_refused(dry_run, changes, phrase):
    done = dry_run("-f", "-", text=json.dumps(jobs.manifest(jobs.SMALLEST | changes)))
    assert done.returncode
    assert phrase in done.stderr


@pytest.mark.parametrize("changes", jobs.VALID)
def test_stored_defaults_change_no_meaning(dry_run, changes):
    done = dry_run("-f", "-", text=json.dumps(jobs.manifest(jobs.SMALLEST | changes)))
    assert done.returncode == 0, done.stderr
    stored, written = jobs.written(json.loads(done.stdout)["spec"]), jobs.written(jobs.SMALLEST | changes)
    assert stored.to_json() == written.to_json()
    assert stored.evaluation.sampling.model_fields_set == written.evaluation.sampling.model_fields_set


@pytest.mark.parametrize("file", sorted(needs.ROOT.glob("examples/*.yaml")), ids=lambda file: file.name)
def test_the_examples_are_accepted(dry_run, file):
    assert dry_run("-f", file).stderr == ""


JUDGED = {"name": "judge", "config": {"url": "http://judge", "model": "m", "path": "a"}}
SUMS, BENCHMARK = jobs.environment(rewards=[JUDGED]), jobs.environment() | {"name": "benchmark", "weight": 0}
EDITED = jobs.SMALLEST | {
    "suspend": True,
    "model": {"name": "m", "chatTemplateArgs": {"a": 1}},
    "environments": [SUMS, BENCHMARK],
}


def judged(**changes):
    return {"environments": [jobs.environment(rewards=[JUDGED | changes])]}


REFUSED = [
    ({"seed": 5}, "spec.seed cannot be edited"),
    ({"model": {"name": "m", "chatTemplateArgs": {"a": 2}}}, "spec.model.chatTemplateArgs cannot be edited"),
    ({"model": EDITED["model"] | {"lora": {}}}, "spec.model.lora cannot be edited"),
    ({"algorithm": {"groupSize": 4}}, "spec.algorithm.groupSize cannot be edited"),
    ({"algorithm": {"loss": {"entropy": 0.1}}}, "spec.algorithm.loss cannot be edited"),
    (judged(weight=2), "dataset.rewards cannot be edited"),
    (judged(config=JUDGED["config"] | {"path": "b"}), "dataset.rewards cannot be edited"),
    ({"environments": [BENCHMARK | {"weight": 1}]}, "only environments with weight 0"),
    ({"environments": [SUMS, SUMS | {"name": "more"}]}, "only environments with weight 0"),
    ({"storage": {"claimName": "other"}}, "only size and retain"),
    ({"from": {"job": "other"}}, "spec.from cannot be edited"),
    ({"steps": 9}, "can only be raised"),
]
TAKEN = [
    {"algorithm": {"learningRate": 0.1, "maxStaleness": 1, "schedule": {"name": "cosine"}}},
    {"evaluation": {"every": 5, "episodes": 9, "samples": 4}},
    {"environments": [BENCHMARK | {"name": "new"}, SUMS | {"weight": 3}]},
    {"environments": [SUMS, SUMS | {"name": "benchmark", "weight": 0}]},
    {"environments": [SUMS | {"weight": 0}, BENCHMARK | {"weight": 1}]},
    judged(timeout="5m"),
    {"model": EDITED["model"] | {"name": "/moved"}},
    {"storage": {"size": "1Ti", "retain": False}},
]


def test_the_api_server_takes_the_edits_that_a_run_can_follow(namespace):
    def tried(change):
        return namespace.apply(jobs.manifest(EDITED | change), "--dry-run=server", check=False).stderr

    namespace.apply(jobs.manifest(EDITED))
    for change, phrase in REFUSED:
        assert phrase in (refusal := tried(change)) and "delete" not in refusal
    assert [tried(change) for change in TAKEN] == [""] * len(TAKEN)
    namespace.apply(jobs.manifest(EDITED | {"steps": 11, "pod": {"env": [{"name": "A", "value": "2"}]}}))
    assert namespace.wait("test", lambda row: row["STEP"] == "0/11")[-1]["PHASE"] == "Suspended"
    assert not namespace.items("pods")
