"""Validates the YAML on a page of the manual and runs its Python. Each check gives the mistakes that it finds."""

import ast
import contextlib
import functools
import re

from rljob.envs.dataset.reward_adapter import RewardAdapter
from rljob.envs.dataset.tool_adapter import ToolAdapter
from rljob.envs.text.adapter import TextAdapter
from rljob_api.errors import Refusal, validate
from rljob_api.manifest import RLJob
from rljob_api.spec import RLJobSpec
from rljob_cli import yaml_text
from tests.support import jobs
from tests.support.manual import ROOT
from tests.support.manual_mentions import names_in

CHART = yaml_text.load_documents((ROOT / "helm/rljob/values.yaml").read_text())[0]

# A block under another name, such as yml or bash, would escape its check.
LANGUAGES = {"yaml", "python", "sh", "", "text", "json", "promql"}
# YAML that is not ours to validate.
OTHER_KINDS = {"NetworkPolicy", "PodMonitor", "ServiceMonitor", "PrometheusRule", "Role", "RoleBinding", "Secret"}
PROMETHEUS_KEYS = {"scrape_configs", "groups"}

ROW = {"question": "What is 2 + 2?", "answer": "4"}
REPLY = "It is 4."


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
    return list(filter(None, map(as_spec, yaml_text.load_documents(block))))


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


def try_encoder(kind, settings):
    import gymnasium
    import torch

    features = kind(observation_space=gymnasium.spaces.Box(-1, 1, (3,)), **settings.config)(torch.zeros(2, 3))
    if features.shape[:-1] != (2,):
        raise ValueError("it must give a row for each observation")


def uses(spec):
    """Each module:attribute that a spec names, with how to try it, and its settings."""
    yield (
        spec.algorithm.advantage.function,
        functools.partial(try_in_trainer, "UsersAdvantage"),
        spec.algorithm.advantage,
    )
    yield spec.algorithm.loss.function, functools.partial(try_in_trainer, "UsersLoss"), spec.algorithm.loss
    if spec.network:
        yield spec.network.to_json().get("class"), try_encoder, spec.network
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
