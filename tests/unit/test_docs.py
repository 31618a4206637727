"""Checks the manual against the code."""

import re

import pytest

from rljob_api.reasons import Reason
from rljob_api.status import DEGRADED, Phase
from rljob_cli import yaml_text
from tests.support import manual
from tests.support.manual import ROOT, Page
from tests.support.manual_examples import broken_python, invalid_yaml, unknown_languages
from tests.support.manual_mentions import (
    broken_links,
    unknown_counterparts,
    unknown_fields,
    unknown_in_notes,
    unknown_targets,
    wrong_commands,
    wrong_inline_commands,
)

# The operator reads this from the preflight's outcome, and goes on to the next phase without showing it.
NEVER_SHOWN = {"PreflightPassed"}


def yaml(text):
    return f"```yaml\n{text}\n```\n"


def python(text, named_by=None):
    return f"```python\n{text}\n```\n" + (yaml(named_by) if named_by else "")


def sh(text):
    return f"```sh\n{text}\n```\n"


# A page with one mistake, the check that must find it, and a phrase of what that says.
PLANTED = [
    ("```yml\nstep: 1\n```", unknown_languages, "yml"),
    (yaml("apiVersion: rljob.dev/v1alpha1\nkind: RLJob\nmetadata: {name: a}\nspec: {steps: 1}"), invalid_yaml, "spec.environments"),
    (yaml("spec: {algorithm: {group_size: 4}}"), invalid_yaml, "group_size"),
    (yaml("algorithm: {advantage: {gaeLambda: 0.9}}"), invalid_yaml, "only to ppo"),
    (yaml("dataset: {path: a.csv}"), invalid_yaml, "rewards"),
    (yaml("- name: maths"), invalid_yaml, "maths"),
    (yaml("algoritm: {name: ppo}"), invalid_yaml, "algoritm"),
    (yaml("kind: RLjob"), invalid_yaml, "kind"),
    (yaml("operator: {replica: 2}"), invalid_yaml, "no value replica"),
    (yaml("defaults: {pod: {images: a}}"), invalid_yaml, "images"),
    (python("print(1"), broken_python, "SyntaxError"),
    (python("def f(completion): return 1"), broken_python, "names f"),
    (python("def f(reply): return 1", "- function: m:f"), broken_python, "takes reply"),
    (python("def f(completions): return 1", "- {function: 'm:f', batch: true}"), broken_python, "not a list"),
    (python("def f(x: int): return x / 0", "tools: ['m:f']"), broken_python, "ZeroDivisionError"),
    (python("class E:\n  def reset(self, *, seed, options): return '', {}\n  def step(self, a): return ''", "text: {class: 'm:E'}"), broken_python, "must return"),
    (python("def f(rewards): return rewards.mean()", "algorithm: {advantage: {function: 'm:f'}}"), broken_python, "one advantage"),
    (python("def f(advantages): return advantages", "algorithm: {loss: {function: 'm:f'}}"), broken_python, "gradient"),
    (python("class N:\n  def __init__(self, observation_space): ...\n  def __call__(self, x): return x[0]", "apiVersion: rljob.dev/v1alpha1\nkind: RLJob\nmetadata: {name: a}\nspec: {steps: 1, environments: [{name: a, gymnasium: {id: A-v0}}], network: {class: 'm:N'}}"), broken_python, "a row for each"),
    (sh("rljob run job.yaml \\\n  --out-dir mine  # here"), wrong_commands, "--out-dir"),
    (sh("cd jobs && A=1 kubectl rljob submit | cat"), wrong_commands, "submit"),
    (sh("rljob train job.yaml"), wrong_commands, "train"),
    ("`rljob train`", wrong_inline_commands, "no such command"),
    ("## `rljob check FILE [--yaml]`", wrong_inline_commands, "--yaml"),
    ("`make tests ARGS=-x`", unknown_targets, "tests"),
    (sh("CI=true make check"), unknown_targets, "check"),
    ("![a](nowhere.png)", broken_links, "no such file"),
    ("[a](status.md#nowhere)", broken_links, "no such heading"),
    ("# One\n[a](#two)", broken_links, "no such heading"),
    ("`spec.environments[0].dataset.file`", unknown_fields, "dataset.file"),
    ("`status.resolved.gpus`", unknown_fields, "resolved.gpus"),
    ("`model.lora.dropout: 0`", unknown_fields, "lora.dropout"),
    (sh("rljob run job.yaml --set spec.step=1"), unknown_fields, "spec.step"),
    ("| TRL | RLJob |\n|-|-|\n| `beta` | `loss.beta` |", unknown_counterparts, "loss.beta"),
    ("| TRL | RLJob |\n|-|-|\n| `grpo` | `loss.average: sequence` |", unknown_counterparts, "cannot be sequence"),
    ("| RLJob | Note |\n|-|-|\n| `steps` | `top_k` is `topK`, not `topN` |", unknown_in_notes, "topN"),
]  # fmt: skip
CHECKS = list(dict.fromkeys(check for _, check, _ in PLANTED))


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("page", manual.pages(), ids=lambda page: page.path.name)
def test_a_page_has_no(page, check):
    mistakes = list(check(page))
    assert not mistakes, "\n".join(mistakes)


@pytest.mark.parametrize(("text", "check", "phrase"), PLANTED, ids=[phrase for *_, phrase in PLANTED])
def test_a_planted_mistake_is_found(text, check, phrase):
    [mistake] = check(Page(ROOT / "docs/planted.md", text))
    assert phrase in mistake.partition(", in\n")[0]


def test_each_project_that_one_may_come_from_has_a_table_and_a_manifest():
    page = Page.read(ROOT / "docs/switching.md")
    assert {"verl", "ROLL", "TRL", "prime-rl", "RLJob"} <= {column for _, column in page.spans}
    assert [yaml_text.load_documents(block)[0]["kind"] for block in page.blocks("yaml")] == ["RLJob"] * 4


def test_every_reason_is_explained():
    explained = {text for text, _ in Page.read(ROOT / "docs/status.md").spans} | NEVER_SHOWN
    assert set(Reason) - explained == set()


def test_every_explained_reason_exists():
    explained = {text for text, column in Page.read(ROOT / "docs/status.md").spans if column == "Reason"}
    assert explained and explained - set(Reason) == set()


def test_every_reason_is_used():
    used = set(re.findall(r"\bReason\.([A-Z_]+)", "\n".join(manual.source().values())))
    assert {reason.name for reason in Reason} == used


def test_the_architecture_names_only_files_and_classes_that_exist():
    source = manual.source()
    spans = {text for text, _ in Page.read(ROOT / "docs/architecture.md").spans}
    paths = {span for span in spans if re.fullmatch(r"[\w/]+(/|\.py)", span)}
    assert len(paths) > 50
    assert {path for path in paths if not any(f"/{path}" in f"/{file}" for file in source)} == set()
    text = "\n".join(source.values())
    names = {span for span in spans if re.fullmatch(r"([A-Z][a-z]+)+(\.\w+)?", span)}
    values = {*Reason, *Phase, DEGRADED}
    for name in names - values:
        class_name, _, method = name.partition(".")
        assert re.search(rf"^class {class_name}\b", text, re.MULTILINE), name
        assert f"def {method}" in text, name
