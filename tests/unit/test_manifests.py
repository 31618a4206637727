import json

import pytest

from rljob_api.errors import Refusal
from rljob_cli import manifests
from rljob_cli.cluster import KubeClient
from tests.support import jobs, needs, runs

TEXT = """apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: sums, labels: {day: 2026-01-31}}
spec:
  steps: 1e3
  model: {name: org/model, chatTemplateArgs: {enable_thinking: no, at: 1:30}}
  environments:
    - name: sums
      dataset: {path: sums.jsonl, systemPrompt: Zoë, rewards: [{name: math}]}
  algorithm: {learningRate: 1e-5}
  sampling:
"""


@pytest.fixture
def load(tmp_path):
    def read(content=TEXT, *changes):
        (tmp_path / "job.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return manifests.load(tmp_path / "job.yaml", changes)

    return read


def test_values_mean_what_they_do_to_kubectl(load):
    job = load()
    assert (job.spec.steps, job.spec.algorithm.learning_rate) == (1000, 1e-5)
    assert job.spec.model.chat_template_args == {"enable_thinking": False, "at": "1:30"}
    assert job.metadata.labels == {"day": "2026-01-31"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_manifest_saved_on_windows(load, encoding):
    assert load(TEXT.replace("\n", "\r\n").encode(encoding)) == load()


def test_json_and_other_documents_beside_the_job(load):
    assert load(json.dumps(load().as_written(), indent="\t")) == load()
    assert load(f"---\nkind: ConfigMap\n---\n{TEXT}---\n") == load()


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "holds none"),
        ("just words", "holds none"),
        (TEXT + "---\n" + TEXT, "holds 2"),
        (TEXT.replace("RLJob", "Job"), "should be RLJob"),
        (TEXT + "  steps: 5\n", "line 12: .* steps is given twice"),
        (TEXT.replace("  steps", "\tsteps"), "line 5: .* not tabs"),
        ("a: &a [*a]", "not valid YAML"),
        (BOMB, "aliases"),
    ],
    ids=range(8),
)
def test_a_broken_file_is_refused(load, text, phrase):
    with pytest.raises(Refusal, match=phrase):
        load(text)


def test_set_changes_adds_and_removes(load):
    spec = load(
        TEXT,
        "spec.algorithm.learningRate=null",
        "spec.trainer.deepspeed.zero=3",
        "spec.environments[0].dataset.path=a=b.jsonl",
        "spec.environments[0].dataset.rewards[1]={function: 'a:b', weight: 1e-1}",
        "spec.sampling.stop[0]=END",
        "spec.code.path=null",
    ).spec
    assert (
        spec.algorithm.with_defaults(False, False).learning_rate,
        spec.trainer.deepspeed.zero,
        spec.sampling.stop,
        spec.code,
    ) == (
        1e-6,
        3,
        ["END"],
        None,
    )
    dataset = spec.environments[0].dataset
    assert (dataset.path, dataset.rewards[1].weight) == ("a=b.jsonl", 0.1)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ("spec.steps", "write it as"),
        ("spec.environments[3].weight=1", "only 1 items"),
        ("spec.steps.x=1", "steps has no field x"),
        ("spec.environments.name=x", "environments has no field name"),
        ("spec.seed={", "not valid YAML"),
        ("steps=1", "steps: unknown field"),
    ],
)
def test_a_wrong_set_is_refused(load, change, phrase):
    with pytest.raises(Refusal, match=phrase):
        load(TEXT, change)


@pytest.mark.parametrize("file", sorted(needs.ROOT.glob("examples/*.yaml")), ids=lambda file: file.name)
def test_the_examples_are_valid(file):
    assert manifests.load(file, []).metadata.name == file.stem


@pytest.mark.parametrize("command", ["run", "check", "submit"])
def test_a_refusal_is_exit_code_2_and_a_few_lines(tmp_path, command):
    done = runs.rljob(command, jobs.write(tmp_path, jobs.SMALLEST | {"[red]sead": 1}))
    assert done.returncode == 2
    assert done.stderr.splitlines()[0] == f"{tmp_path}/test.yaml is refused:"
    assert done.stderr.splitlines()[1].startswith("  spec.[red]sead: unknown field")
    assert len(done.stderr.splitlines()) == 2


def test_metadata_may_come_from_a_cluster_but_not_hold_a_typo(load):
    assert load(TEXT, "metadata.uid=1", "metadata.creationTimestamp=2026-01-01T00:00:00Z") == load()
    with pytest.raises(Refusal, match="did you mean namespace"):
        load(TEXT, "metadata.namepsace=team")


def test_a_context_serves_without_a_current_one_and_a_broken_kubeconfig_is_refused(tmp_path):
    (file := tmp_path / "config").write_text(
        "{clusters: [{name: c, cluster: {server: 'http://127.0.0.1:1'}}], contexts: [{name: a, context: {cluster: c, namespace: team}}]}"
    )
    assert KubeClient(file, "a", None).namespace == "team"
    for text in ("{", "words"):
        file.write_text(text)
        with pytest.raises(Refusal):
            KubeClient(file, None, None)
