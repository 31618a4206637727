"""What MLflow is told of an edited spec."""

from unittest import mock

from rljob.telemetry.mlflow_tracker import MLflowTracker
from rljob_api.spec.tracking import MLflowSpec


def pairs(values):
    return [{"key": key, "value": value} for key, value in values.items()]


def test_an_edited_parameter_gets_a_tag_with_the_value_in_force():
    spec = {"algorithm": {"learningRate": 0.2}, "steps": 5, "seed": 1}
    tracker = MLflowTracker(mock.Mock(spec=["spec"]), MLflowSpec(uri="http://127.0.0.1:1"))
    tracker._run.spec = spec
    first = {"algorithm.learningRate": "0.1", "algorithm.clip": "3", "steps": "5", "seed": "1", "users_own": "x"}
    run = {"info": {"run_id": "r"}, "data": {"params": pairs(first), "tags": pairs({"edited.steps": "9"})}}
    with mock.patch.multiple(tracker, _experiment_id=mock.Mock(), _find_or_create_run=lambda _: run, _post=mock.Mock()):
        tracker.open()
        tags = {"edited.algorithm.learningRate": "0.2", "edited.algorithm.clip": "(unset)", "edited.steps": "5"}
        assert tracker._post.call_args_list[1:] == [mock.call("runs/log-batch", run_id="r", tags=pairs(tags))]
