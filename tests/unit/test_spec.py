import pytest

from rljob_api.base import parse_duration
from rljob_api.crd import custom_resource_definition
from rljob_api.errors import Refusal
from rljob_api.outcome import MAX_OUTCOME_BYTES, AttemptResult, Outcome
from rljob_api.status import Progress, RLJobStatus, sanitize_text
from tests.support import jobs


@pytest.mark.parametrize(("changes", "phrase"), jobs.INVALID)
def test_a_broken_spec_is_refused(changes, phrase):
    with pytest.raises(Refusal, match=phrase):
        jobs.spec(**changes)


@pytest.mark.parametrize("changes", jobs.VALID)
def test_a_sound_spec_is_kept_as_written(changes):
    written = {name: value for name, value in (jobs.SMALLEST | changes).items() if value is not None}
    assert jobs.spec(**changes).as_written() == written


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": {"group_size": 4}}, "spec.algorithm.group_size: unknown field; did you mean groupSize?"),
        ({"enviroments": None}, "spec.enviroments: unknown field; did you mean environments?"),
        (
            {"environments": [jobs.environment(evalpath="x")]},
            "spec.environments[0].dataset.evalpath: unknown field; did you mean evalPath?",
        ),
        ({"checkpoint": {"zzz": 1}}, "spec.checkpoint.zzz: unknown field; the fields here are every, keep"),
        ({"model": "gpt2"}, "spec.model: should be a mapping of fields, not 'gpt2'"),
        ({"model": None}, "spec.model: this field is required"),
    ],
)
def test_a_refusal_names_the_field_and_the_fix(changes, message):
    with pytest.raises(Refusal) as caught:
        jobs.spec(**changes)
    assert str(caught.value) == message


def fields(schema, path=""):
    for name, child in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}.{name}", child
        yield from fields(child, f"{path}.{name}")


def test_the_crd_describes_every_field_and_stores_only_constant_defaults():
    found = dict(fields(custom_resource_definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]))
    assert [path for path, field in found.items() if not field.get("description")] == []
    assert found[".spec.seed"]["default"] == 0
    assert [
        path for path, field in found.items() if "default" in field and path.startswith((".spec.algorithm", ".status"))
    ] == []


def test_durations():
    assert [parse_duration(text) for text in ("90s", "10m", "1h30m", "1.5s", "250ms")] == [90, 600, 5400, 1.5, 0.25]


def test_an_outcome_fits_a_termination_message_and_keeps_its_progress():
    data = Outcome(result=AttemptResult.FAILED, reason="X", message="🙂" * 5000, progress=Progress(step=7)).encode()
    assert len(data) <= MAX_OUTCOME_BYTES
    assert Outcome.model_validate_json(data).progress.step == 7


def test_a_status_from_a_newer_release_is_read():
    assert RLJobStatus.model_validate({"step": 3, "somethingNew": 1}).step == 3


def test_control_characters_never_reach_a_terminal():
    assert sanitize_text("a\x1b[2J\x07b\nc") == "a [2J b\nc"
