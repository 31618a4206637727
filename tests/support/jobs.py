"""Job specs and manifests for tests."""

import json

from rljob_api.errors import validate
from rljob_api.spec import GymSpec, LanguageSpec, RLJobSpec
from rljob_api.status import Resolved, ResourceEstimate

DATASET = {"path": "builtin://larger", "rewards": [{"name": "math"}]}
SMALLEST = {"steps": 10, "model": {"name": "org/model"}, "environments": [{"name": "sums", "dataset": DATASET}]}


NO_MODEL = {"model": None, "environments": None}
ENTRYPOINT = NO_MODEL | {"entrypoint": {"command": ["python", "train.py"]}}
CARTPOLE = {"model": None, "environments": [{"name": "pole", "gymnasium": {"id": "CartPole-v1"}}]}
DEMONSTRATIONS = {"name": "chats", "dataset": {"path": "chats.jsonl"}}
SFT = {"algorithm": {"name": "sft"}, "environments": [DEMONSTRATIONS]}


def spec(**changes):
    """Returns SMALLEST with `changes`, validated as the most specific class of spec that applies."""
    if "from" in changes or "entrypoint" in changes:
        spec_class = RLJobSpec
    elif changes.get("model", True):
        spec_class = LanguageSpec
    else:
        spec_class = GymSpec
    return validate(spec_class, SMALLEST | changes, "spec")


def written(spec):
    """Validates a whole spec as a user writes it, without adding the fields of SMALLEST."""
    return validate(RLJobSpec, spec, "spec")


def manifest(spec, name="test"):
    return {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": name}, "spec": spec}


def write(folder, spec, name="test"):
    """Writes the spec as a manifest in the folder, and returns the file's path."""
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(manifest(spec, name)))
    return path


def environment(name="sums", weight=1, **dataset):
    """Returns the spec of a dataset environment, with `dataset` applied to the built-in one."""
    return {"name": name, "weight": weight, "dataset": DATASET | dataset}


def agent(**settings):
    """Returns the changes that give a spec one agent environment with these settings."""
    return {"environments": [{"name": "a", "agent": {"tasks": {"path": "a"}} | settings}]}


def hosting(reward=None, **settings):
    """Returns the changes that give a spec one reward model with these settings, and a reward that names it."""
    rewards = [{"name": "classifier", "model": "rm"} | (reward or {})]
    return {"environments": [environment(rewards=rewards)], "rewardModels": [{"id": "rm", "name": "m"} | settings]}


# Changes to SMALLEST that break one rule each, with a phrase of the refusal. The API server must also refuse them.
INVALID = [
    (ENTRYPOINT | {"model": {"name": "m"}}, "model applies only to a job without an entrypoint"),
    (ENTRYPOINT | {"trainer": {"deepspeed": {}}}, "deepspeed applies only to a job without an entrypoint"),
    (ENTRYPOINT | {"teacher": {"name": "t"}}, "teacher applies only to a job without an entrypoint"),
    (CARTPOLE | {"teacher": {"name": "t"}}, "teacher applies only to a language model"),
    ({"algorithm": {"name": "distill"}}, "need a teacher"),
    ({"algorithm": {"advantage": {"teacherWeight": 0.5}}}, "need a teacher"),
    ({"teacher": {"name": "t"}}, "nothing uses teacher"),
    ({"teacher": {"name": "t"}, "algorithm": {"name": "distill", "maxRefills": 2}}, "does not learn from rewards"),
    ({"teacher": {"name": "t"}, "algorithm": {"name": "distill", "advantage": {"baseline": "none"}}}, "applies only"),
    (ENTRYPOINT | {"mode": "evaluate"}, "remove mode"),
    (ENTRYPOINT | {"sandboxes": {"max": 4}}, "entrypoint with a sandbox"),
    (NO_MODEL | {"entrypoint": {"command": []}}, "command"),
    ({"steps": 0}, "steps"),
    (hosting({"model": "other"}), "must be the id of an entry of rewardModels"),
    (hosting({"name": "math", "model": None}), "would hold pods for nothing"),
    (hosting({"name": "math"}), "model applies only to classifier, judge, or a function"),
    (hosting({"timeout": "5s"}), "timeout does not apply to a hosted model"),
    (hosting(gpus=3, tensorParallel=2), "tensorParallel must divide gpus"),
    (hosting(gpuMemoryUtilization=0.5), "gpuMemoryUtilization applies only with gpus"),
    (hosting(engine="transformers", engineArgs={"a": 1}), "apply only to the vllm engine"),
    (hosting() | {"rewardModels": [{"id": "rm", "name": "a"}, {"id": "rm", "name": "b"}]}, "needs a different id"),
    ({"environments": [environment(rewards=[{"name": "classifier"}])]}, "the classifier reward needs model"),
    ({"environments": [DEMONSTRATIONS]}, "a dataset needs rewards"),
    ({"environments": [DEMONSTRATIONS], "from": {"job": "a"}}, "a dataset needs rewards"),
    ({"environments": [environment(completionColumn="a")]}, "apply only to algorithm.name sft"),
    ({"environments": [{"name": "a", "episodes": {"job": "a"}}]}, "apply only to algorithm.name sft"),
    (SFT | {"environments": [{"name": "a", "episodes": {}}]}, "exactly one of job and path"),
    (SFT | {"environments": [{"name": "a", "text": {"id": "sokoban"}}]}, "has no replies for sft"),
    (SFT | {"mode": "rollout"}, "remove algorithm.name"),
    (SFT | {"algorithm": {"name": "sft", "epochs": 3}}, "raise steps to pass over the data again"),
    (SFT | {"algorithm": {"name": "sft", "groupSize": 4}}, "groupSize applies only to algorithms other than sft"),
    (SFT | {"algorithm": {"name": "sft", "loss": {"kl": 0.1}}}, "kl applies only to algorithms other than sft"),
    (SFT | {"inference": {"gpus": 1}}, "inference applies only to a job that samples"),
    (SFT | {"evaluation": {"samples": 2}}, "samples applies only to a job that samples"),
    ({"algorithm": {"weightDecay": -1}}, "weightDecay"),
    (CARTPOLE | {"algorithm": {"weightDecay": 0.1}}, "weightDecay applies only to a language model"),
    (CARTPOLE | {"algorithm": {"loss": {"maskTruncated": True}}}, "maskTruncated applies only to a language model"),
    (
        CARTPOLE | {"environments": [CARTPOLE["environments"][0] | {"evaluation": {"episodes": 2}}]},
        "evaluation applies only to a language model",
    ),
    (
        {"environments": [environment() | {"evaluation": {"samples": 2, "sampling": {"temperature": 0}}}]},
        "are identical",
    ),
    ({"environments": [environment(rewards=[{"name": "math", "label": "a/b"}])]}, "label"),
    ({"steps": "5"}, "steps"),
    ({"mode": "dream"}, "mode"),
    ({"algorithm": {"group_size": 4}}, "group_size"),
    ({"algorithm": {"groupSize": 1}}, "every advantage would be zero"),
    ({"algorithm": {"learningRate": 0}}, "learningRate"),
    ({"sampling": {"temperature": 0}}, "all identical"),
    ({"sampling": {"topK": 1}}, "all identical"),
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
    ({"environments": [{"name": "a"}]}, "exactly one of dataset, text"),
    ({"environments": [{"name": "a", "text": {}}]}, "exactly one of id, class and openenv"),
    (
        {"environments": [{"name": "a", "text": {"id": "sokoban", "class": "a:B"}}]},
        "exactly one of id, class and openenv",
    ),
    ({"environments": [environment(maxTurns=3)]}, "only to a dataset with tools"),
    ({"environments": [environment(rewards=[{"name": "math", "batch": True}])]}, "function of your own"),
    ({"model": {"name": "m", "toolParser": "hermes"}}, "only to a dataset with tools"),
    ({"evaluation": {"samples": 4, "sampling": {"temperature": 0}}}, "all samples of a task are identical"),
    ({"trainer": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}, "with the field gpus"),
    ({"modelCache": {"claimName": "a", "storageClassName": "b"}}, "modelCache takes"),
    ({"modelCache": {"claimName": "a", "disabled": True}}, "modelCache takes"),
    ({"modelCache": {"size": "1Ti"}}, "set storageClassName too"),
    (CARTPOLE | {"modelCache": {"claimName": "a"}}, "modelCache applies only"),
    (ENTRYPOINT | {"modelCache": {"claimName": "a"}}, "modelCache applies only"),
    ({"storage": {"claimName": "a", "uri": "s3://b"}}, "storage takes"),
    ({"storage": {"claimName": "a", "retain": False}}, "storage takes"),
    ({"storage": {"uri": "s3://b", "size": "1Gi"}}, "storage takes"),
    ({"storage": {"ephemeral": True, "folder": "a"}}, "stores nothing"),
    ({"storage": {"folder": "a", "retain": False}}, "would delete"),
    ({"storage": {"folder": "a/../../b"}}, "folder"),
    ({"storage": {"uri": "s3://key:secret@b/c"}}, "uri"),
    ({"storage": {"uri": "gs://b"}}, "uri"),
    ({"model": None}, "required"),
    ({"tracking": {"mlflow": {"uri": "https://me:secret@host"}}}, "uri"),
    ({"from": {}}, "exactly one of job, sweep and path"),
    ({"from": {"job": "a", "checkpoint": "newest"}}, "checkpoint"),
    ({"from": {"job": "a", "checkpoint": 0}}, "checkpoint"),
    ({"checkpoint": {"every": "soon"}}, "every"),
    ({"checkpoint": {"every": 0}}, "every"),
    ({"timeouts": {"step": "5 minutes"}}, "step"),
    ({"trainer": {"resources": {"limits": {"memory": "8 GB"}}}}, "memory"),
    ({"inference": {"gpus": 4, "tensorParallel": 3}}, "tensorParallel must divide gpus"),
    ({"inference": {"gpus": 2, "tensorParallel": 2, "engine": "transformers"}}, "only to the vllm engine"),
    ({"inference": {"gpuMemoryUtilization": 0.5}}, "only to a job with GPUs"),
    ({"trainer": {"gpus": 1}, "inference": {"replicas": 2}}, "share the trainer's pods"),
    ({"inference": {"colocate": True, "replicas": 2}}, "share the trainer's pods"),
    ({"trainer": {"gpus": 1}, "inference": {"colocate": False}}, "GPUs of their own"),
    ({"inference": {"colocate": True, "gpus": 1}}, "remove either gpus or colocate"),
    ({"trainer": {"gpus": 3}, "inference": {"tensorParallel": 2}}, "tensorParallel must divide gpus"),
    ({"inference": {"tensorParallel": 2}}, "tensorParallel must divide gpus"),
    ({"trainer": {"expertParallel": 2}}, "expertParallel must divide the number of ranks"),
    ({"trainer": {"replicas": 3, "gpus": 2, "expertParallel": 4}}, "expertParallel must divide the number of ranks"),
    ({"trainer": {"gpus": 2, "expertParallel": 2, "deepspeed": {"zero": 2}}}, "expertParallel needs ZeRO-3"),
    (ENTRYPOINT | {"trainer": {"expertParallel": 1}}, "expertParallel applies only to a job without an entrypoint"),
    ({"inference": {"engine": "transformers", "engineArgs": {"seed": 1}}}, "only to the vllm engine"),
    ({"trainer": {"gpus": 1}, "algorithm": {"maxStaleness": 1}}, "cannot run ahead"),
    ({"algorithm": {"name": "rloo", "groupSize": 1}}, "every advantage would be zero"),
    ({"algorithm": {"name": "stepReinforce", "groupSize": 1, "advantage": {"baseline": "group"}}}, "would be zero"),
    ({"algorithm": {"groupSize": 1, "groupsPerStep": 1, "advantage": {"baseline": "batch"}}}, "one episode per step"),
    ({"algorithm": {"name": "ppo", "groupSize": 1, "maxRefills": 4}}, "groupSize must be 2 or more"),
    ({"algorithm": {"groupsPerStep": 1, "minibatches": 9}}, "more minibatches than episodes"),
    ({"algorithm": {"critic": {}}}, "only to ppo"),
    ({"algorithm": {"name": "ppo", "critic": {"warmupSteps": 10}}}, "would never learn"),
    ({"algorithm": {"name": "gspo", "loss": {"dualClip": 3}}}, "only to the clip loss"),
    ({"algorithm": {"advantage": {"turnGamma": 0.9}}}, "turnGamma applies only to stepReinforce, ppo"),
    ({"algorithm": {"name": "ppo", "advantage": {"baseline": "group"}}}, "baseline applies only to"),
    ({"algorithm": {"name": "ppo", "advantage": {"function": "a:b"}}}, "function applies only to"),
    ({"algorithm": {"advantage": {"function": "a:b", "baseline": "batch"}}}, "takes the place of baseline"),
    ({"algorithm": {"advantage": {"baseline": "none", "divideByStd": True}}}, "needs a baseline"),
    ({"algorithm": {"loss": {"function": "a:b", "clipLow": 0.1}}}, "takes the place of name"),
    ({"algorithm": {"loss": {"config": {"a": 1}}}}, "only to a function"),
    ({"model": {"name": "m", "lora": {"rank": 0}}}, "rank"),
    ({"steps": None}, "steps is required"),
    ({"mode": "evaluate", "evaluation": {"episodes": 0}}, "nothing to evaluate"),
    ({"from": {"job": "a", "sweep": "b"}}, "exactly one of job, sweep and path"),
    ({"network": {"hidden": [8]}}, "network applies only to gymnasium"),
    ({"algorithm": {"transitionsPerStep": 64}}, "transitionsPerStep applies only to gymnasium"),
    ({"evaluation": {"video": True}}, "video applies only to gymnasium"),
    ({"environments": CARTPOLE["environments"]}, "model applies only to a language model"),
    ({"environments": [*CARTPOLE["environments"], environment()]}, "cannot be mixed"),
    (CARTPOLE | {"environments": [{"name": "a", "pettingzoo": {}}]}, "exactly one of id and class"),
    (CARTPOLE | {"algorithm": {"name": "grpo"}}, "trained with ppo"),
    (CARTPOLE | {"algorithm": {"groupSize": 4}}, "groupSize applies only to a language model"),
    (CARTPOLE | {"algorithm": {"loss": {"kl": 0.1}}}, "loss.kl applies only to a language model"),
    (CARTPOLE | {"algorithm": {"transitionsPerStep": 8, "minibatches": 5}}, "at least two transitions"),
    (CARTPOLE | {"inference": {"replicas": 2}}, "inference applies only to a language model"),
    (CARTPOLE | {"trainer": {"replicas": 2}}, "one learner"),
    (CARTPOLE | {"network": {"config": {"a": 1}}}, "only to a class"),
    (agent(command=["a"], systemPrompt="b"), "only to the built-in agent"),
    (agent(image="a b"), "image"),
    (agent(verifier={"separate": True, "keepProcesses": True}), "cannot reach the agent's processes"),
    (agent(sandbox={"egress": {"setup": "allowed"}}), "allowed needs a list of destinations"),
    (agent(sandbox={"egress": {"allow": [{"cidr": "10.0.0.1/32"}]}}), "allow needs a phase"),
    (agent() | {"model": {"name": "m", "toolParser": "hermes"}}, "an agent with a command"),
    ({"sandboxes": {"max": 4}}, "sandboxes applies only to"),
    ({"environments": [environment(sandbox={})]}, "only to a dataset with the code reward"),
    ({"environments": [environment(rewards=[{"name": "code", "onError": 0}])]}, "does not apply to the code reward"),
    ({"environments": [{"name": "a", "text": {"id": "sokoban", "sandbox": {}}}]}, "only to a class of your own"),
    (
        {"environments": [{"name": "a", "text": {"openenv": {"image": "a"}, "sandbox": {"image": "b"}}}]},
        "is openenv.image, not sandbox.image",
    ),
    (
        {
            "environments": [
                {"name": "a", "text": {"openenv": {"image": "a", "actionField": "a", "actionFormat": "json"}}}
            ]
        },
        "excludes actionFormat",
    ),
    ({"mode": "rollout", "from": {"job": "a"}}, "no trainer to read a checkpoint"),
    (CARTPOLE | {"mode": "rollout"}, "rollout applies only to a language model"),
]
# Changes to SMALLEST that both the CLI and the API server must accept.
VALID = [
    {"teacher": {"name": "t"}, "algorithm": {"name": "distill", "groupSize": 1, "groupsPerStep": 1}},
    {"teacher": {"name": "t", "inference": {"gpus": 2}}, "algorithm": {"advantage": {"teacherWeight": 0.5}}},
    SFT | {"trainer": {"gpus": 8}, "algorithm": {"name": "sft", "groupsPerStep": 1, "loss": {"average": "episode"}}},
    SFT | {"environments": [environment(completionColumn="a")], "inference": {"gpus": 1}, "sampling": {"topK": 9}},
    SFT | {"environments": [{"name": "a", "episodes": {"job": "a", "minReward": 0.5, "maxPerTask": 2}}]},
    SFT | {"environments": [DEMONSTRATIONS, {"name": "a", "weight": 0, "text": {"id": "sokoban"}}]},
    {"from": {"job": "a", "resume": True}, "environments": [DEMONSTRATIONS]},
    {
        "environments": [
            environment(rewards=[{"name": "math", "label": "right", "success": True}], encoding="cp1250"),
            environment("bench", 0, ignoreColumns=["tools"])
            | {"evaluation": {"samples": 4, "sampling": {"topP": 0.7}}},
        ],
        "algorithm": {"weightDecay": 0.1, "loss": {"maskTruncated": True}},
    },
    agent(sandbox={"egress": {"agent": "allowed", "allow": [{"cidr": "10.0.0.1/32"}]}}) | {"sandboxes": {"max": 4}},
    agent(command=["a"]) | {"model": {"name": "m", "toolParser": "hermes"}},
    {"environments": [environment(rewards=[{"name": "code"}], sandbox={"image": "a:1"})], "sandboxes": {}},
    {"mode": "rollout", "algorithm": {"groupSize": 1, "groupsPerStep": 1}, "sampling": {"temperature": 0}},
    ENTRYPOINT
    | {"steps": None, "trainer": {"gpus": 8}, "inference": {"replicas": 2}, "timeouts": {"scheduling": "1h"}},
    NO_MODEL | {"entrypoint": {"command": ["a"], "sandbox": {}, "mountStorage": True}, "sandboxes": {"max": 4}},
    CARTPOLE,
    CARTPOLE | {"algorithm": {"name": "ppo", "minibatches": 256, "advantage": {"gamma": 0.9}}},
    CARTPOLE | {"trainer": {"gpus": 1}, "network": {"class": "a:B", "config": {"a": 1}}, "evaluation": {"video": True}},
    {"mode": "evaluate", "steps": None, "environments": [environment(weight=0)]},
    {"mode": "evaluate", "steps": None, "from": {"sweep": "a"}, "model": None, "environments": None},
    {},
    {"storage": {"size": "200Gi", "storageClassName": "fast", "retain": True, "folder": "team/run-1"}},
    {"storage": {"ephemeral": True}},
    {"modelCache": {"storageClassName": "nfs", "size": "1Ti", "disabled": False}},
    {"storage": {"uri": "s3://runs/team-a/"}, "tracking": {"tensorboard": {}, "mlflow": {}, "wandb": {"group": "a"}}},
    {"from": {"job": "a", "checkpoint": "best"}, "model": None, "environments": None, "sampling": {"maxNewTokens": 9}},
    {"from": {"path": "a", "checkpoint": 5}, "environments": [environment(weight=0)]},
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
    {"trainer": {"gpus": 4}, "inference": {"tensorParallel": 2, "engineArgs": {"max_num_seqs": 8}}},
    {"trainer": {"replicas": 2, "gpus": 2, "expertParallel": 4}},
    {"trainer": {"expertParallel": 1, "deepspeed": {"zero": 1}}},
    {"inference": {"colocate": True}, "algorithm": {"maxStaleness": 0}},
    {"algorithm": {"name": "ppo", "groupSize": 1, "groupsPerStep": 1, "advantage": {"biLevel": True, "kl": 0.01}}},
    {"algorithm": {"name": "reinforcePlusPlus", "groupSize": 1}, "model": {"name": "m", "lora": {}}},
    {"algorithm": {"groupSize": 1, "advantage": {"function": "a:b"}, "loss": {"function": "a:c", "config": {"a": 1}}}},
    {"algorithm": {"name": "gspo", "loss": {"name": "clip", "dualClip": 3}, "maxStaleness": 2}},
    {
        "algorithm": {
            "name": "stepReinforce",
            "groupSize": 1,
            "advantage": {"turnGamma": 1.0, "baseline": "environment", "whiten": True, "clip": 0.2},
        }
    },
]

# A preflight result, for tests that run no preflight.
RESOLVED = Resolved(
    engine="vllm",
    zero=2,
    max_length=64,
    max_new_tokens=8,
    parameters=10**8,
    trained_parameters=10**8,
    needs=dict.fromkeys(("trainer", "inference", "rollout"), ResourceEstimate(memory_mib=2048)),
    model_digest="m",
    data_digests=["d"],
)
