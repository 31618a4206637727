"""A run that is evicted while replies are under way, with the real trainer and engines."""

import time

import pytest

from rljob.jobs import loop
from rljob.jobs.language.job import LanguageJob
from rljob_api.errors import Failure
from tests.support import jobs, needs, runs, tiny, turns


@pytest.mark.long
@pytest.mark.parametrize("colocate", [False, True], ids=["apart", "colocated"])
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_the_last_finished_step_is_saved_and_the_run_goes_on_from_it(
    engine, colocate, tiny_model, tasks, tmp_path, monkeypatch
):
    if engine == "vllm":
        needs.vllm()
    changes = {"steps": 5, "evaluation": {"episodes": 0}, "inference": {"engine": engine, "colocate": colocate}}
    file = jobs.write(tmp_path, tiny.spec(tiny_model, tasks, **changes))
    collect = LanguageJob.collect
    turns.force(monkeypatch)

    class Evicting(loop.RequestPoller):
        def poll(self, **options):
            time.sleep(0.03)  # For the first requests to reach the engine.
            self.requests.evicted = True
            super().poll(**options)

    def evicted_in_step_4(self, step, poller):
        return collect(self, step, Evicting(poller.requests) if step == 4 else poller)

    monkeypatch.setattr(LanguageJob, "collect", evicted_in_step_4)
    with pytest.raises(Failure, match="Saved after step 3"):
        runs.in_process(file, tmp_path / "evicted")
    monkeypatch.undo()
    runs.in_process(file, tmp_path / "evicted")
    assert [line["step"] for line in runs.lines(tmp_path / "evicted/metrics.jsonl")] == [1, 2, 3, 4, 5]
    if engine == "transformers":
        runs.in_process(file, tmp_path / "undisturbed")
        assert runs.tensors(tmp_path / "evicted") == runs.tensors(tmp_path / "undisturbed")
