"""The table of which fields can be edited in an existing run. The CRD's rules and the preflight both use it."""

# These parts of the spec determine what is learned, so they are immutable. Other parts can be edited, except that
# `steps` can only be raised and `IMMUTABLE_STORAGE_FIELDS` are fixed.
IMMUTABLE_PARTS = (
    "mode",
    "seed",
    "from",
    "model",
    "rewardModels",
    "network",
    "environments",
    "algorithm",
    "teacher",
    "sampling",
    "code",
    "entrypoint",
)

# The settings of the pods that host a frozen model.
HOSTING_FIELDS = (
    "replicas",
    "gpus",
    "resources",
    "pod",
    "engine",
    "tensorParallel",
    "gpuMemoryUtilization",
    "engineArgs",
)
# Fields within the immutable parts that can be edited anyway. `[]` stands for every element of a list.
TUNABLE_FIELDS = (
    "algorithm.learningRate",
    "algorithm.critic.learningRate",
    "algorithm.schedule",
    "algorithm.maxStaleness",
    "model.lora.merge",
    "teacher.inference",
    "model.readsImages",
    *(f"rewardModels[].{name}" for name in HOSTING_FIELDS),
    "environments[].weight",
    "environments[].evaluation",
    "environments[].dataset.rewards[].timeout",
    "environments[].text.concurrency",
    "environments[].gymnasium.concurrency",
    "environments[].pettingzoo.concurrency",
    "environments[].text.openenv.startTimeout",
    "environments[].agent.timeout",
    "environments[].agent.setup[].timeout",
    "environments[].agent.verifier.timeout",
    "environments[].agent.verifier.reward",
    "environments[].agent.verifier.audit",
    "environments[].agent.verifier.keepProcesses",
)
# Fields that give the location of files. They can be edited, because the preflight compares the files by content.
LOCATION_FIELDS = (
    "model.name",
    "teacher.name",
    "rewardModels[].name",
    "code.path",
    "environments[].dataset.path",
    "environments[].dataset.evalPath",
    "environments[].text.openenv.tasks.path",
    "environments[].text.openenv.tasks.evalPath",
    "environments[].agent.tasks.path",
    "environments[].agent.tasks.evalPath",
    "environments[].agent.tasks.tests",
)
EDITABLE_FIELDS = (*TUNABLE_FIELDS, *LOCATION_FIELDS)

# In addition, environments are matched by name, and a benchmark (weight 0) can be added, changed or removed.

# The fields of `spec.storage` that give the run's location. They are immutable once the job has storage.
IMMUTABLE_STORAGE_FIELDS = ("claimName", "uri", "folder", "storageClassName", "ephemeral")
# The fields of `spec.storage` that the operator applies to the job's PersistentVolumeClaim without a new attempt.
EDITABLE_CLAIM_FIELDS = ("size", "retain")
