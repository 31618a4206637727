"""The metrics of whole runs, in this process."""

import json
import statistics
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from rljob_cli.app import app
from tests.support import jobs, runs, tiny

PLAIN = {"engine": "transformers"}
SOURCE = """
def form(completion, log_metric):
    log_metric("characters", len(completion))
    if completion == "2":
        raise ValueError("two")
    return 1.0
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    """A format reward comes first, and raises on one of the model's replies. None of the preflight's is that one."""
    folder = tmp_path_factory.mktemp("evaluation")
    (folder / "code").mkdir()
    (folder / "code/mine.py").write_text(SOURCE)
    answers = {word: answer for word, answer in tiny.ANSWERS.items() if answer != "2"}
    rows = [task | {"id": f"q{number}"} for number, task in enumerate(tiny.tasks(130, answers))]
    for name, part in (("train", rows[:100]), ("bench", rows[100:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    rewards = [{"function": "mine:form", "label": "form"}, {"name": "math"}]
    environments = [
        jobs.environment("letters", path="train.jsonl", rewards=rewards),
        jobs.environment("bench", 0, path="bench.jsonl") | {"evaluation": {"samples": 2}},
    ]
    changes = {"environments": environments, "code": {"path": "code"}, "evaluation": {"episodes": 16, "samples": 4}}
    runs.in_process(jobs.write(folder, tiny.spec(tiny_model, "", steps=1, inference=PLAIN, **changes)), folder / "run")
    return folder / "run"


def held_out(run, environment):
    return [
        episode for episode in runs.lines(run / "episodes/eval-00000000.jsonl") if episode["environment"] == environment
    ]


def is_right(episode):
    return episode["messages"][-1]["content"] == episode["reference"] and episode["stopReason"] == "stop"


def test_pass_at_1_is_the_accuracy_and_a_reply_that_raises_is_a_failure(run):
    episodes, first = held_out(run, "letters"), runs.status(run)["evaluation"]["first"]
    raised = sum("error" in episode for episode in episodes)
    accuracy = statistics.fmean(map(is_right, episodes))
    assert 0 < accuracy < 0.5 and raised > 0
    assert (first["scored"], first["faulted"], first["lost"]) == (64 - raised, raised, 0)
    assert first["passAt"]["1"] == pytest.approx(accuracy)
    assert first["reward"] == pytest.approx(accuracy + 1 - raised / 64)


def test_a_benchmark_stands_apart(run):
    episodes, bench = held_out(run, "bench"), runs.status(run)["evaluation"]["first"]["benchmarks"]["bench"]
    assert (len(episodes), list(bench["passAt"])) == (60, ["1", "2"])
    assert bench["reward"] == pytest.approx(statistics.fmean(map(is_right, episodes)))


def test_a_value_that_a_reward_logs_reaches_the_metrics(run):
    [line] = runs.lines(run / "metrics.jsonl")
    replies = [
        episode["messages"][-1]["content"]
        for episode in runs.lines(run / "episodes/train-00000001.jsonl")
        if "error" not in episode
    ]
    assert line["figures"] == {"characters": pytest.approx(statistics.fmean(map(len, replies)))}


def test_the_commands_show_pass_at_k_the_counts_and_a_part(run):
    def output(*arguments):
        return CliRunner().invoke(app, [arguments[0], str(run), *arguments[1:]]).output

    first, status = runs.status(run)["evaluation"]["first"], output("status")
    assert f"from {first['reward']:.3f} ({first['faulted']} faulted and 0 lost of 64)" in status
    assert f"pass@4 {runs.status(run)['evaluation']['last']['passAt']['4']:.3f}" in status
    assert "Benchmarks   bench 0." in status
    options = ("--environment", "letters", "--part", "math", "--max-reward", "0", "--limit", "0", "-o", "json")
    wrong = list(map(json.loads, output("episodes", *options).splitlines()))
    assert wrong and all(episode["reward"] == 1 and episode["rowId"].startswith("q") for episode in wrong)
    assert "reference | " in output("episodes")
    assert "have the parts form, math" in output("episodes", "--part", "maths")


@pytest.mark.parametrize(("outage", "lost"), [(1, 0), (2, 1)])
def test_an_episode_that_is_lost_is_run_again(tmp_path, tiny_model, outage, lost):
    """The judge turns away the first requests about one task."""
    failures = [401] * outage

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            request = self.rfile.read(int(self.headers["Content-Length"])).decode()
            is_down = "1 bbbb" in request and (tmp_path / "run/attempts").exists() and failures
            self.send_response(failures.pop() if is_down else 200)
            self.end_headers()
            self.wfile.write(b'{"choices": [{"message": {"content": "Score: 5"}}]}')

    (tmp_path / "tasks.jsonl").write_text(tiny.tasks_text(4))
    with HTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        judge = {"name": "judge", "config": {"url": f"http://127.0.0.1:{server.server_port}", "model": "m"}}
        environment = jobs.environment(weight=0, path="tasks.jsonl", rewards=[judge])
        spec = tiny.spec(tiny_model, "", mode="evaluate", inference=PLAIN, environments=[environment])
        status = runs.in_process(jobs.write(tmp_path, spec), tmp_path / "run")
        server.shutdown()
    last = status["evaluation"]["last"]
    assert not failures
    assert (last["reward"], last["scored"], last["faulted"], last["lost"]) == (0.5, 4 - lost, 0, lost)
    assert ("best" in status["evaluation"]) == (not lost)
