import json

import pytest

from tests.support import agents, images, jobs
from tests.support.cluster import NODE_ADDRESS
from tests.support.sandbox_harness import BARE_IMAGE, SandboxHarness

PUBLIC = "203.0.113.1"
# Only its prompts are cut down, to fit a tiny model.
MINI = {
    "agent": {"system_template": agents.SYSTEM, "instance_template": "{{task}}", "cost_limit": 0},
    "model": {
        "model_class": "litellm_textbased",
        "action_regex": "```bash\n(.*?)\n```",
        "cost_tracking": "ignore_errors",
    },
}
CLIENTS = """
import anthropic, openai
asked = {"model": "any", "max_tokens": 24, "messages": [{"role": "user", "content": sys.argv[1]}]}
print(openai.OpenAI().chat.completions.create(**asked).choices[0].finish_reason)
with anthropic.Anthropic().messages.stream(**asked) as events:
    print(events.get_final_message().stop_reason)
"""


@pytest.mark.long
def test_a_missing_command_fails_the_preflight_and_is_named_with_its_image(harness):
    agents.task(harness.folder / "tasks/a")
    harness.submit([agents.environment(tasks={"image": BARE_IMAGE}, command=["rock", "{prompt}"])])
    status = harness.wait_for_end()
    assert (status["phase"], status["reason"]) == ("Failed", "AgentFailed")
    assert f"there is no command rock in the image {BARE_IMAGE}" in status["message"]
    assert not harness.namespace.items("rayclusters")


@pytest.mark.long
@pytest.mark.parametrize(
    ("changes", "reason", "words"),
    [
        ({"tasks": {"image": "localhost/absent:1"}}, "ImagePullFailed", "localhost/absent:1 cannot be pulled"),
        ({"sandbox": {"runAsUser": 0}}, "SandboxRefused", "sandboxPolicy.allowRoot=true"),
        ({"image": BARE_IMAGE}, "SandboxCannotStart", "the image has no folder /agent"),
        ({}, "NotIsolated", "another policy in the namespace overrides them"),
    ],
)
def test_a_sandbox_that_cannot_start_or_is_not_sealed_fails_the_preflight(harness, changes, reason, words):
    if not changes:
        everything = {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{}]}
        policy = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "open"}}
        harness.namespace.apply(policy | {"spec": everything})
    agents.task(harness.folder / "tasks/a")
    harness.submit([agents.environment(**{"tasks": {"image": BARE_IMAGE}} | changes)])
    status = harness.wait_for_end()
    assert (status["phase"], status["reason"]) == ("Failed", reason) and words in status["message"], status


@pytest.mark.long
def test_rollout_workers_on_the_hosts_network_are_refused_before_a_cluster_exists(harness):
    agents.task(harness.folder / "tasks/a")
    on_host = {"pod": {"template": {"spec": {"hostNetwork": True}}}}
    harness.submit([agents.environment(tasks={"image": BARE_IMAGE})], rollout=on_host)
    status = harness.wait_for_end()
    assert (status["phase"], status["reason"]) == ("Failed", "SandboxRefused"), status
    assert "The rollout pods have hostNetwork" in status["message"]
    assert not harness.namespace.items("rayclusters")


@pytest.mark.long
def test_egress_is_set_apart_for_each_phase(harness):
    """Beside its address in the cluster, the node gets one that stands for the internet."""
    harness.cluster.run("ip", "address", "replace", f"{PUBLIC}/32", "dev", "cni0")
    probes = {
        "dns": "nslookup kubernetes.default.svc.cluster.local",
        "mirror": f"nc -w 1 {NODE_ADDRESS} 10250",
        "api": "nc -w 1 10.96.0.1 443",
        "public": f"nc -w 1 {PUBLIC} 10250",
    }
    probe_script = (
        "; ".join(f"{line} </dev/null >/dev/null 2>&1 && printf '{name} ' >>seen" for name, line in probes.items())
        + "; printf '| ' >>seen"
    )
    agents.task(
        harness.folder / "tasks/a",
        test=f"{probe_script}; cat seen\n" + agents.reward_if("false"),
        solution=probe_script,
    )
    egress = {"setup": "internet", "verifier": "allowed", "allow": [{"cidr": f"{NODE_ADDRESS}/32", "ports": [10250]}]}
    harness.submit(
        [agents.environment(tasks={"image": BARE_IMAGE}, setup=[{"command": probe_script}], sandbox={"egress": egress})]
    )
    assert "ended with: dns mirror public | | dns mirror |" in harness.wait_for_end()["message"]


@pytest.mark.long
@pytest.mark.parametrize("mode", ["rollout", "train"])
def test_a_published_agent_runs_on_tasks_of_two_images(harness, mode):
    names = [
        harness.load_image(f"localhost/{name}:1", images.python, {"library.py": f"VERSION = '{name}'"})
        for name in ("old", "new")
    ]
    rows = [
        {"task_name": word, "prompt": f"100 {word}", "sandbox_image": image}
        for word, image in zip(agents.DIGITS, names, strict=True)
    ]
    files = {"rows.jsonl": "\n".join(map(json.dumps, rows))}
    for word in agents.DIGITS:
        test = 'python3 -c "import library; print(library.VERSION)"; echo SWEBench results starts here; [ "$(cat a)" -gt 1 ] && echo PASSED'
        files |= {f"tests/{word}/run-tests.sh": test, f"tests/{word}/solution.sh": "echo 2 >a"}
    agents.write(harness.folder, files)
    common = {
        "tasks": {"tests": "tests"},
        "image": harness.load_image("localhost/agent:1", images.agent, {"clients": CLIENTS}),
    }
    mini = agents.environment(
        "rows.jsonl",
        "mini",
        **common,
        setup=[{"command": 'echo "$CONFIG" >/tmp/mini.yaml', "timeout": "1m"}],
        command=[
            "mini",
            "--model=openai/policy",
            "--task={prompt}",
            "--config=/tmp/mini.yaml",
            "--agent-class=default",
        ],
        env={"CONFIG": json.dumps(MINI), "MSWEA_CONFIGURED": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        maxTurns=2,
    )
    clients = agents.environment("rows.jsonl", "clients", **common, command=["clients", "{prompt}"])
    size = 1 if mode == "rollout" else 4
    harness.submit(
        [mini | {"weight": 2}, clients][: 2 if mode == "rollout" else 1],
        mode=mode,
        algorithm={"name": "stepReinforce", "groupSize": size, "groupsPerStep": 3 if mode == "rollout" else 2},
        sandboxes={"max": 3},
        timeouts={"call": "10m"},
    )
    roles = set()
    status = harness.wait_for_end(
        on_poll=lambda: roles.update(
            pod["metadata"]["labels"]["rljob.dev/role"] for pod in harness.namespace.items("pods")
        )
    )
    assert status["phase"] == "Succeeded" and ("trainer" in roles) == ("export" in status) == (mode == "train"), status
    (line,), episodes = harness.stored_run()
    mini_episodes = [episode for episode in episodes if episode["environment"] == "mini"]
    assert (line["faulted"], {episode["outputs"]["verifier"].split()[0] for episode in mini_episodes}) == (
        0,
        {"old", "new"},
    )
    assert {(episode["turns"], episode["stopReason"]) for episode in mini_episodes} == {(2, "maxTurns")}
    if mode == "train":
        # The trainer's probabilities agree with the engine's only for the very ids that were sampled.
        assert line["gradientNorm"] > 0 and line["mismatch"] < 1e-3, line
    else:
        assert [(episode["turns"], episode["stopReason"]) for episode in episodes if episode not in mini_episodes] == [
            (2, "stop")
        ]


@pytest.mark.long
def test_the_built_in_agent_learns(harness):
    agents.digit_tasks(harness.folder / "tasks", 100)
    harness.submit(
        [agents.environment(tasks={"image": BARE_IMAGE}, maxTurns=1, systemPrompt=agents.SYSTEM)],
        steps=6,
        algorithm={"groupSize": 8, "groupsPerStep": 4, "learningRate": 1e-3},
        evaluation={"episodes": 20, "sampling": {"temperature": 1}},
        sandboxes={"max": 12},
    )
    evaluation = (status := harness.wait_for_end())["evaluation"]
    print(evaluation, [line["reward"] for line in harness.stored_run()[0]])
    assert status["phase"] == "Succeeded" and evaluation["last"]["reward"] >= evaluation["first"]["reward"] + 0.2


@pytest.mark.long
def test_humanevals_solutions_score_1_and_empty_ones_and_tricks_0(namespace, tmp_path, long_context_model):
    rows = agents.humaneval()
    cases = [(row, row["canonical_solution"]) for row in rows] + [(row, "") for row in rows]
    cases += [(rows[0], trick) for trick in agents.CHEATS.values()]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row | {"reply": reply}) + "\n" for row, reply in cases))
    harness = SandboxHarness(namespace, tmp_path, long_context_model)
    sandbox = {
        "image": harness.load_image("localhost/python:1", images.python, {}),
        "resources": {"limits": {"memory": "256Mi"}},
    }
    environment = jobs.environment(path="rows.jsonl", rewards=[{"name": "code"}], sandbox=sandbox)
    found = harness.run_in_pod([environment], "replies", sandboxes={"max": 12})
    assert found["rewards"] == [1] * len(rows) + [0] * (len(cases) - len(rows))
