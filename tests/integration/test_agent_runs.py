import subprocess

import pytest

from tests.support import agents, jobs, needs
from tests.support.runs import RLJOB, in_process, kill_process_tree, lines, logs, rljob, status, steps_done, until


@pytest.mark.parametrize("kills", [0, pytest.param(1, marks=pytest.mark.long)])
def test_a_rollout_trains_nothing_and_runs_each_task_once(tmp_path, shell_model, kills):
    needs.bubblewrap()
    agents.digit_tasks(tmp_path / "tasks", 16)
    spec = {
        "mode": "rollout",
        "steps": 8,
        "model": {"name": str(shell_model), "lora": {}},
        "environments": [agents.environment(maxTurns=1, systemPrompt=agents.SYSTEM, setup=[{"command": "sleep 0.3"}])],
        "algorithm": {"groupSize": 1, "groupsPerStep": 2},
        "sampling": {"maxNewTokens": 24},
        "inference": {"engine": "transformers"},
    }
    arguments = ["run", jobs.write(tmp_path, spec), "--output", output := tmp_path / "run"]
    if kills:
        with subprocess.Popen([*RLJOB, *arguments]) as first:
            until(lambda: first.poll() is not None or steps_done(output) >= 3, "some steps", pause=0.05)
            kill_process_tree(first.pid)
        done = rljob(*arguments)
        assert done.returncode == 0, done.stderr + logs(output)
    else:
        in_process(arguments[1], output)

    episodes = [episode for file in output.glob("episodes/*") for episode in lines(file)]
    assert sorted(episode["task"] for episode in episodes) == sorted(f"t{number}" for number in range(16))
    assert {episode["reward"] for episode in episodes} == {0, 1}
    assert (status(output)["phase"], status(output)["restarts"], steps_done(output)) == ("Succeeded", kills, 8)
    assert logs(output).count("Resuming after step") == kills
    assert "Trainer" not in logs(output) and not (output / "export").exists()
