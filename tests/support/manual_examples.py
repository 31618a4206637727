"""Validates the YAML on a page of the manual, and runs its Python. Each check returns or yields the mistakes found."""

import ast
import contextlib
import functools
import re

from rljob.envs.dataset.reward_adapter import RewardAdapter
from rljob.envs.dataset.tool_adapter import ToolAdapter
from rljob.envs.text.adapter import TextAdapter
from rljob.usercode import content
from rljob_api.errors import Refusal, validate
from rljob_api.manifest import RLJob
from rljob_api.spec import RLJobSpec
from rljob_cli import yaml_text
from tests.support import jobs
from tests.support.manual import ROOT
from tests.support.manual_mentions import names_in

CHART = yaml_text.load_documents((ROOT / "helm/rljob/values.yaml").read_text())[0]

# The allowed languages of code blocks. A block marked otherwise, such as yml or bash, would escape its check.
LANGUAGES = {"yaml", "python", "sh", "", "text", "json", "promql"}
# These identify YAML for Kubernetes or Prometheus, which is not validated.
OTHER_KINDS = {"NetworkPolicy", "PodMonitor", "ServiceMonitor", "PrometheusRule", "Role", "RoleBinding", "Secret"}
PROMETHEUS_KEYS = {"scrape_configs", "groups"}

ROW = {"question": "What is 2 + 2?", "answer": "4"}
REPLY = "It is 4."


def merged(base, override):
    """Merges two values recursively. `override` wins, except where both are dicts."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: merged(base.get(key), value) for key, value in override.items()}


def as_spec(document):
    """Completes a YAML fragment to a whole spec and validates it. Returns None for YAML that is not about a job."""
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


def check_values(values, chart_values):
    """Raises `Refusal` if `values` has a key that the chart's values do not."""
    for key, value in values.items():
        if key not in chart_values:
            raise Refusal("InvalidSpec", f"the chart has no value {key}")
        if chart_values[key] and isinstance(chart_values[key], dict) and key != "resources":
            check_values(value, chart_values[key])


def specs_in(block):
    specs = [as_spec(document) for document in yaml_text.load_documents(block)]
    return [spec for spec in specs if spec is not None]


def unknown_languages(page):
    return [f"no check knows blocks of {language}" for language in page.languages - LANGUAGES]


def invalid_yaml(page):
    for block in page.blocks("yaml"):
        try:
            specs_in(block)
        except Refusal as refusal:
            yield f"{refusal}, in\n{block}"


def check_reward(function, settings):
    """Calls a reward function on a sample reply."""
    config = {key: value for key, value in settings.config.items() if not (settings.model and key == "classifier")}
    adapter = RewardAdapter(function, config, settings.batch)
    of_model = {"model_score": 0.5} if settings.model else {}
    if settings.batch:
        state = {"global_step": 1, "max_steps": 2}
        packed = content.pack({"row": ROW, "prompts": [ROW["question"]], "completions": [REPLY]})
        adapter.score_batch(packed, state, completion_ids=[[1]])
    else:
        messages = [{"role": "user", "content": ROW["question"]}, {"role": "assistant", "content": REPLY}]
        adapter.score(
            content.pack({"row": ROW, "messages": messages}), completion=REPLY, stop_reason="stop", **of_model
        )


def check_tool(function, _):
    """Calls a tool. A string argument gets its first enum value, or else the first value that its description quotes."""
    adapter = ToolAdapter(function)
    arguments = {}
    for name, schema in adapter.describe()["function"]["parameters"]["properties"].items():
        texts = [*schema.get("enum", []), *re.findall(r'"(.+?)"', schema.get("description", "")), "1"]
        arguments[name] = texts[0] if schema["type"] == "string" else 1
    result = content.unpack(adapter.run(arguments))
    if result.startswith("Error: "):
        raise ValueError(result)


def check_environment(user_class, settings):
    """Runs one turn of a text environment."""
    adapter = TextAdapter(user_class, settings.config)
    adapter.create()
    adapter.reset(0, "train")
    adapter.step(REPLY)
    adapter.close()


def check_in_trainer(adapter_name, function, settings):
    """Calls an advantage or loss function through the trainer's adapter class of that name."""
    from rljob.training import plugins  # Imported late, because it imports torch.

    getattr(plugins, adapter_name)(function, settings.config).probe()


def check_encoder(user_class, settings):
    """Runs an encoder network on a batch of two observations."""
    import gymnasium
    import torch

    encoder = user_class(observation_space=gymnasium.spaces.Box(-1, 1, (3,)), **settings.config)
    features = encoder(torch.zeros(2, 3))
    if features.shape[:-1] != (2,):
        raise ValueError("it must give a row for each observation")


def code_references(spec):
    """Yields each module:attribute reference of a spec, the function that checks it, and its settings.

    The reference is None where the spec does not set it.
    """
    yield (
        spec.algorithm.advantage.function,
        functools.partial(check_in_trainer, "UsersAdvantage"),
        spec.algorithm.advantage,
    )
    yield spec.algorithm.loss.function, functools.partial(check_in_trainer, "UsersLoss"), spec.algorithm.loss
    if spec.network:
        yield spec.network.to_json().get("class"), check_encoder, spec.network
    for environment in spec.environments:
        if environment.text:
            yield environment.text.to_json().get("class"), check_environment, environment.text
        if environment.dataset:
            yield from ((reward.function, check_reward, reward) for reward in environment.dataset.rewards)
            yield from ((tool, check_tool, None) for tool in environment.dataset.tools or ())


def broken_python(page):
    """Compiles each Python block, runs those that define something, and uses the definitions as the page's YAML does."""
    checks_by_name = {}
    for block in page.blocks("yaml"):
        with contextlib.suppress(Refusal):  # invalid_yaml reports it.
            for spec in specs_in(block):
                for reference, check, settings in code_references(spec):
                    if reference:
                        checks_by_name[reference.partition(":")[2]] = (check, settings)
    for block in page.blocks("python"):
        try:
            code = compile(block, page.path.name, "exec")
            tree = ast.parse(block)
            module = {}
            defined = {
                node.name
                for node in tree.body
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            }
            used_names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
            yield from (f"no YAML on the page names {name}" for name in defined - used_names - checks_by_name.keys())
            if defined:
                exec(code, module)
            for name in defined & checks_by_name.keys():
                check, settings = checks_by_name[name]
                check(module[name], settings)
        except Exception as error:
            yield f"{type(error).__name__}: {error}, in\n{block}"
