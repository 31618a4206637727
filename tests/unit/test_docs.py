"""The manual, held against the product. Each check gives the mistakes that it finds in one page."""

import ast
import contextlib
import functools
import io
import re
import shlex
from urllib.parse import unquote, urlsplit

import pytest
import typer

from rljob.envs.reward_adapter import RewardAdapter
from rljob.envs.text.adapter import TextAdapter
from rljob.envs.tool_adapter import ToolAdapter
from rljob_api import crd
from rljob_api.errors import Refusal, validate
from rljob_api.manifest import RLJob
from rljob_api.spec import RLJobSpec
from rljob_cli import yaml_text
from rljob_cli.app import app
from tests.support import jobs, manual
from tests.support.manual import ROOT, Page

SCHEMA = crd.custom_resource_definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
CHART = yaml_text.documents((ROOT / "helm/rljob/values.yaml").read_text())[0]
COMMAND = typer.main.get_command(app)

# A block under another name, such as yml or bash, would escape its check.
LANGUAGES = {"yaml", "python", "sh", "", "text", "json", "promql"}
# YAML that is not ours to validate.
OTHER_KINDS = {"NetworkPolicy", "PodMonitor", "ServiceMonitor", "PrometheusRule", "Role", "RoleBinding", "Secret"}
PROMETHEUS_KEYS = {"scrape_configs", "groups"}
# The operator reads this from the preflight's outcome, and goes on to the next phase without showing it.
NEVER_SHOWN = {"PreflightPassed"}

ROW = {"question": "What is 2 + 2?", "answer": "4"}
REPLY = "It is 4."


def field(path):
    """The schema of a path such as spec.environments[0].name, or None."""
    node = SCHEMA
    for name in re.findall(r"\[\d*\]|[^.\[]+", path):
        if node.get("x-kubernetes-preserve-unknown-fields") or "additionalProperties" in node:
            return {}
        inner = node.get("items", node)
        node = node.get("items") if name.startswith("[") else inner.get("properties", {}).get(name)
        if node is None:
            return None
    return node


def names_in(path):
    node = field(path)
    return node.get("items", node)["properties"].keys()


def merged(under, over):
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: merged(under.get(key), value) for key, value in over.items()}


def as_spec(document):
    """The whole spec that a piece of YAML is part of, or None if it is known to be about something else."""
    if isinstance(document, list):
        document = {"environments" if {"dataset", "text"} & set(document[0]) else "rewards": document}
    keys = document.keys()
    if document.get("kind") == "RLJob":
        return validate(RLJob, document).spec
    if document.get("kind") in OTHER_KINDS or keys <= PROMETHEUS_KEYS:
        return None
    if keys <= CHART.keys():
        check_values(document, CHART)
        part = {key: value for key, value in document.get("defaults", {}).items() if key in ("pod", "storage")}
    elif keys == {"spec"}:
        part = document["spec"]
    elif keys <= names_in("spec"):
        part = document
    elif keys <= names_in("spec.environments"):
        part = {"environments": [{"name": "example"} | document]}
    elif keys <= names_in("spec.environments.dataset"):
        part = {"environments": [jobs.environment(**document)]}
    else:
        raise Refusal("InvalidSpec", f"no part of a job, nor anything else that is known, has {', '.join(keys)}")
    return validate(RLJobSpec, part if "entrypoint" in part else merged(jobs.SMALLEST, part), "spec")


def check_values(given, known):
    for key, value in given.items():
        if key not in known:
            raise Refusal("InvalidSpec", f"the chart has no value {key}")
        if known[key] and isinstance(known[key], dict) and key != "resources":
            check_values(value, known[key])


def specs_in(block):
    return list(filter(None, map(as_spec, yaml_text.documents(block))))


def unknown_languages(page):
    return [f"no check knows blocks of {each}" for each in page.languages - LANGUAGES]


def invalid_yaml(page):
    for block in page.blocks("yaml"):
        try:
            specs_in(block)
        except Refusal as refusal:
            yield f"{refusal}, in\n{block}"


def try_reward(function, settings):
    adapter = RewardAdapter(function, settings.config, settings.batch)
    if settings.batch:
        state = {"global_step": 1, "max_steps": 2}
        adapter.score_batch(ROW, state, prompts=[ROW["question"]], completions=[REPLY], completion_ids=[[1]])
    else:
        messages = [{"role": "user", "content": ROW["question"]}, {"role": "assistant", "content": REPLY}]
        adapter.score(completion=REPLY, row=ROW, messages=messages, stop_reason="stop")


def try_tool(function, _):
    """A text argument gets the first value that its description quotes."""
    adapter, arguments = ToolAdapter(function), {}
    for name, schema in adapter.describe()["function"]["parameters"]["properties"].items():
        texts = [*schema.get("enum", []), *re.findall(r'"(.+?)"', schema.get("description", "")), "1"]
        arguments[name] = texts[0] if schema["type"] == "string" else 1
    if (result := adapter.run(arguments)).startswith("Error: "):
        raise ValueError(result)


def try_environment(kind, settings):
    adapter = TextAdapter(kind, settings.config)
    adapter.create()
    adapter.reset(0, "train")
    adapter.step(REPLY)
    adapter.close()


def try_in_trainer(adapter, function, settings):
    from rljob.training import plugins  # It imports torch.

    getattr(plugins, adapter)(function, settings.config).trial()


def uses(spec):
    """Each module:attribute that a spec names, with how to try it, and its settings."""
    yield (
        spec.algorithm.advantage.function,
        functools.partial(try_in_trainer, "UsersAdvantage"),
        spec.algorithm.advantage,
    )
    yield spec.algorithm.loss.function, functools.partial(try_in_trainer, "UsersLoss"), spec.algorithm.loss
    for each in spec.environments:
        if each.text:
            yield each.text.to_json().get("class"), try_environment, each.text
        if each.dataset:
            yield from ((reward.function, try_reward, reward) for reward in each.dataset.rewards)
            yield from ((tool, try_tool, None) for tool in each.dataset.tools or ())


def broken_python(page):
    """A block that defines something is run as a module of its own, and used as the page's YAML says."""
    named = {}
    for block in page.blocks("yaml"):
        with contextlib.suppress(Refusal):  # invalid_yaml reports it.
            named |= {name.partition(":")[2]: use for spec in specs_in(block) for name, *use in uses(spec) if name}
    for block in page.blocks("python"):
        try:
            code, tree, module = compile(block, page.path.name, "exec"), ast.parse(block), {}
            defined = {
                each.name
                for each in tree.body
                if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            }
            helpers = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)}
            yield from (f"no YAML on the page names {name}" for name in defined - helpers - named.keys())
            if defined:
                exec(code, module)
            for name in defined & named.keys():
                attempt, settings = named[name]
                attempt(module[name], settings)
        except Exception as error:
            yield f"{type(error).__name__}: {error}, in\n{block}"


def invocations(page, program):
    """The arguments of each command in a shell block that runs the program."""
    lines = (line for block in page.blocks("sh") for line in block.replace("\\\n", " ").splitlines())
    for line in (line for line in lines if program in line):
        lexer = shlex.shlex(re.sub(r"\s\d?>>?(&\d|\s*\S+)", "", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        commands = [[]]
        for word in lexer:
            if set(word) <= set(lexer.punctuation_chars):
                commands.append([])
            elif commands[-1] or not re.match(r"\w+=|(kubectl|sudo|time|watch|\$)$", word):
                commands[-1].append(word)
        yield from (words[1:] for words in commands if words and re.fullmatch(rf"(.*/)?(kubectl-)?{program}", words[0]))


def wrong_commands(page):
    for arguments in invocations(page, "rljob"):
        command, rest = COMMAND, arguments
        while rest and rest[0] in getattr(command, "commands", ()):
            command, rest = command.commands[rest[0]], rest[1:]
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(typer.Exit):  # --help and --version
                command.make_context("rljob", list(rest))
                if hasattr(command, "commands"):
                    yield f"rljob {shlex.join(arguments)}: there is no such command"
        except Exception as error:  # Typer does not export the class of its usage errors.
            yield f"rljob {shlex.join(arguments)}: {error}"


def wrong_inline_commands(page):
    """In a sentence or a heading a command may lack its arguments, so only its name and options are checked."""
    for text, _ in page.spans:
        if found := re.match(r"(?:kubectl )?rljob ([a-z][a-z-]*)(.*)", text):
            if not (command := COMMAND.commands.get(found[1])):
                yield f"{text}: there is no such command"
                continue
            known = {"--help", *(name for each in command.params for name in (*each.opts, *each.secondary_opts))}
            given = re.findall(r"(?<=[\s\[|])--?[a-z][a-z-]*", found[2])
            yield from (f"{text}: there is no option {each}" for each in given if each not in known)


def unknown_targets(page):
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    inline = [shlex.split(text)[1:] for text, _ in page.spans if text.startswith("make ")]
    words = (word for arguments in (*inline, *invocations(page, "make")) for word in arguments)
    return [f"make has no target {word}" for word in words if not re.match(r"-|\w+=", word) and word not in targets]


def broken_links(page):
    for link in page.links:
        address = urlsplit(link)
        if address.scheme:
            continue
        target = page.path.parent / unquote(address.path) if address.path else page.path
        if address.path and not target.exists():
            yield f"{link}: there is no such file"
        elif address.fragment and address.fragment not in (Page.read(target) if address.path else page).anchors:
            yield f"{link}: there is no such heading"


def unknown_fields(page):
    """Paths from `spec` or `status`, and those from a field of the spec, such as `model.lora`."""
    # In these columns are other projects' settings, and paths from the status.
    own = [text for text, column in page.spans if column not in ("verl", "ROLL", "TRL", "Field")]
    path = r"(?:\.[A-Za-z]\w*|\[\d*\])+"
    texts = "\n".join([*(text for text, _ in page.spans), *page.blocks("sh")])
    paths = re.findall(rf"(?<![\w/-])(?<!\w\.)(?:spec|status){path}", texts)
    paths += [
        f"spec.{found[0]}" for text in own if (found := re.match(rf"(?:{'|'.join(names_in('spec'))}){path}", text))
    ]
    is_file = re.compile(r"\.(json|jsonl|md|py|yaml|gz|safetensors)$").search
    return [f"there is no field {each}" for each in paths if field(each) is None and not is_file(each)]


def unknown_counterparts(page):
    """In a column headed RLJob, all code is a field, perhaps with a value."""
    for text in (text for text, column in page.spans if column == "RLJob"):
        path, _, value = text.partition(": ")
        nodes = (field(start + path) for start in ("spec.", "spec.algorithm.", "spec.environments."))
        if (node := next((each for each in nodes if each is not None), None)) is None:
            yield f"there is no field {path}"
        elif value and not fits(yaml_text.documents(value)[0], node):
            yield f"{path} cannot be {value}"


def unknown_in_notes(page):
    """Beside that column, only our fields and values are in camelCase or have a dot. A path may lack its start."""
    columns = {column for _, column in page.spans}
    notes = [text for text, column in page.spans if column == "Note" and "RLJob" in columns]
    known = list(words_in(field("spec")))
    ours = (text for text in notes if re.fullmatch(r"[a-z]+[A-Z.][\w.]*", text))
    return [f"there is no field or value {text}" for text in ours if not any(w.endswith(f".{text}") for w in known)]


def words_in(node, path=""):
    yield from (path, *(f".{value}" for value in node.get("enum", ())))
    for name, child in node.get("items", node).get("properties", {}).items():
        yield from words_in(child, f"{path}.{name}")


def fits(value, schema):
    kinds = {"boolean": [bool], "integer": [int], "number": [int, float], "string": [str], "object": [dict]}
    return type(value) in kinds[schema["type"]] and value in schema.get("enum", [value])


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
    assert {"verl", "ROLL", "TRL", "RLJob"} <= {column for _, column in page.spans}
    assert [yaml_text.documents(block)[0]["kind"] for block in page.blocks("yaml")] == ["RLJob"] * 3


@pytest.fixture(scope="module")
def reasons():
    return manual.reasons(manual.source())


def test_every_reason_in_the_source_is_explained(reasons):
    explained = {text for text, _ in Page.read(ROOT / "docs/status.md").spans} | NEVER_SHOWN
    missing = [f"{reason} ({place})" for reason, place in sorted(reasons.items()) if reason not in explained]
    assert not missing, "docs/status.md lacks\n" + "\n".join(missing)


def test_every_explained_reason_is_in_the_source(reasons):
    explained = {text for text, column in Page.read(ROOT / "docs/status.md").spans if column == "Reason"}
    assert explained and explained - reasons.keys() == set()


def test_a_reason_is_found_however_it_is_given():
    text = """
class Failure(Exception):
    def __init__(self, reason, message): ...
class Refusal(Failure): ...
class Late(Refusal): ...
class Loss:
    reason: str
def in_phase(self, phase, reason): ...
CONSTANT = "Constant"
kind = Refusal if bad else Failure
Late("Inherited", "No"), Loss("Either" if a else "Or"), Alert(type="No", reason="Keyword"), kind("Chosen", "No")
status.in_phase("No", other.reason or "Fallback"), errors.Failure(CONSTANT, "No"), self._phases.start("Phase")
"""
    expected = {"Inherited", "Either", "Or", "Keyword", "Chosen", "Fallback", "Constant", "Phase"}
    assert manual.reasons({"planted.py": text}).keys() == expected
    with pytest.raises(ValueError, match="from parts"):
        manual.reasons({"planted.py": text + 'Failure(f"No{thing}", "")'})
