"""Manifests for tests."""

import json

from rljob_api.errors import validate
from rljob_api.spec import RLJobSpec

DATASET = {"path": "builtin://larger", "rewards": [{"name": "math"}]}
SMALLEST = {"steps": 10, "model": {"name": "org/model"}, "environments": [{"name": "sums", "dataset": DATASET}]}


def spec(**changes):
    return validate(RLJobSpec, SMALLEST | changes, "spec")


def manifest(spec, name="test"):
    return {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": name}, "spec": spec}


def write(folder, spec, name="test"):
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(manifest(spec, name)))
    return path


def environment(name="sums", weight=1, **dataset):
    return {"name": name, "weight": weight, "dataset": DATASET | dataset}


# Specs that break one rule each, and a phrase of the refusal. The API server must refuse each as well.
BROKEN = [
    ({"steps": 0}, "steps"),
    ({"steps": "5"}, "steps"),
    ({"mode": "dream"}, "mode"),
    ({"algorithm": {"group_size": 4}}, "group_size"),
    ({"algorithm": {"groupSize": 1}}, "every advantage would be zero"),
    ({"algorithm": {"learningRate": 0}}, "learningRate"),
    ({"sampling": {"temperature": 0}}, "all alike"),
    ({"sampling": {"topK": 1}}, "all alike"),
    ({"sampling": {"maxNewTokens": 64}, "model": {"name": "m", "maxLength": 64}}, "leaves no room"),
    ({"environments": []}, "environments"),
    ({"environments": [environment(weight=0)]}, "nothing to train on"),
    ({"environments": [environment(), environment()]}, "environment"),
    ({"environments": [environment(rewards=[{}])]}, "exactly one of name and function"),
    (
        {"environments": [environment(rewards=[{"name": "math", "function": "a:b"}])]},
        "exactly one of name and function",
    ),
    ({"environments": [environment(rewards=[{"function": "a.b"}])]}, "function"),
    ({"code": {}}, "one of path and configMap"),
    ({"code": {"path": "a", "configMap": "b"}}, "one of path and configMap"),
    ({"code": {"requirements": ["--index-url=x"]}}, "requirements"),
    ({"environments": [{"name": "a"}]}, "exactly one of dataset and text"),
    ({"environments": [{"name": "a", "text": {}}]}, "exactly one of id and class"),
    ({"environments": [{"name": "a", "text": {"id": "sokoban", "class": "a:B"}}]}, "exactly one of id and class"),
    ({"environments": [environment(maxTurns=3)]}, "only to a data set with tools"),
    ({"environments": [environment(rewards=[{"name": "math", "batch": True}])]}, "function of your own"),
    ({"model": {"name": "m", "toolParser": "hermes"}}, "only to a data set with tools"),
    ({"evaluation": {"samples": 4, "sampling": {"temperature": 0}}}, "all samples of a task are alike"),
    ({"trainer": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}, "with the field gpus"),
    ({"storage": {}}, "storage needs"),
    ({"checkpoint": {"every": "soon"}}, "every"),
    ({"checkpoint": {"every": 0}}, "every"),
    ({"timeouts": {"step": "5 minutes"}}, "step"),
    ({"trainer": {"resources": {"limits": {"memory": "8 GB"}}}}, "memory"),
    ({"inference": {"gpus": 4, "tensorParallel": 3}}, "tensorParallel must divide gpus"),
    ({"inference": {"gpus": 2, "tensorParallel": 2, "engine": "transformers"}}, "only to the vllm engine"),
    ({"inference": {"gpuMemoryUtilization": 0.5}}, "only to a job with GPUs"),
    ({"trainer": {"gpus": 1}, "inference": {"replicas": 2}}, "share the trainer's pods"),
]
SOUND = [
    {},
    {
        "environments": [{"name": "a", "text": {"class": "a:B", "config": {"deep": {"er": [1]}}}}],
        "code": {"requirements": ["six>=1"]},
    },
    {"environments": [environment(tools=["a:b"], maxTurns=3)], "model": {"name": "m", "toolParser": "hermes"}},
    {"evaluation": {"samples": 4, "metric": "sums/pass@4"}},
    {"checkpoint": {"every": 5}, "evaluation": {"sampling": {"temperature": 0}}},
    {"checkpoint": {"every": "1h30m"}, "sampling": {"temperature": 1, "topK": 2}},
    {"trainer": {"gpus": 1}, "inference": {"gpuMemoryUtilization": 0.4}},
    {"inference": {"gpus": 4, "tensorParallel": 2}, "driver": {"resources": {"limits": {"cpu": 2, "memory": "8Gi"}}}},
    {"environments": [environment(), environment("other", weight=0)]},
]
