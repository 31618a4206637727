"""A language job whose engine loses its GPU, on fake actors."""

import pytest

from rljob.actors.base import Location
from rljob.hardware import gpu_errors
from rljob_api.errors import Failure
from tests.support import tiny
from tests.support.orchestration import Engine, Run, saved_steps, trained


@pytest.mark.parametrize("engines", [1, 2])
@pytest.mark.parametrize("moment", ["learn", "send_weights", "receive_weights"])
def test_the_trainer_saves_before_the_attempt_ends(tmp_path, monkeypatch, engines, moment):
    model = tiny.make_long_context(tmp_path / "model")
    (model / "tasks.jsonl").write_text(tiny.tasks_text(64))
    monkeypatch.setattr(Engine, "claim_devices", lambda *_: Location("node", "engine-pod", ("0",)))
    monkeypatch.setattr(gpu_errors, "ask_driver", lambda: "GPU 0 does not answer")
    settings = {"steps": 5, "inference": {"engine": "transformers", "replicas": engines}}
    job = Run(tmp_path / "run", model, **settings)

    def break_in_step_two(actor, method, args):
        if method == moment and len(job.called("learn")) == (1 if moment == "learn" else 2):
            job.runtime.kill(job.runtime.actors["engine 0"])

    job.runtime.before_call = break_in_step_two
    with pytest.raises(Failure, match="GPU 0 does not answer") as caught:
        job.train()
    assert (caught.value.reason, caught.value.pod, saved_steps(job)) == ("BadNode", "engine-pod", [2])
    assert f"engine {engines}" not in job.runtime.actors
    resumed = Run(tmp_path / "run", model, **settings).train()
    assert trained(resumed) == trained(Run(tmp_path / "undisturbed", model, **settings).train())
