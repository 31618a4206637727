"""The one table of what may change in a run that exists. The CRD's rules and the preflight both follow it."""

# These parts of the spec decide what is learned. Every other part may change.
FIXED = ("mode", "seed", "from", "model", "network", "environments", "algorithm", "sampling", "code", "entrypoint")

# Fields within those parts that may change all the same. `[]` stands for each item of a list.
TUNABLE = (
    "algorithm.learningRate",
    "algorithm.critic.learningRate",
    "algorithm.schedule",
    "algorithm.maxStaleness",
    "model.lora.merge",
    "environments[].weight",
    "environments[].evaluation",
    "environments[].dataset.rewards[].timeout",
    "environments[].text.concurrency",
    "environments[].gymnasium.concurrency",
    "environments[].pettingzoo.concurrency",
    "environments[].agent.timeout",
    "environments[].agent.setup[].timeout",
    "environments[].agent.verifier.timeout",
)
# These say where files are. The preflight compares the files by content, so they may move.
MOVABLE = (
    "model.name",
    "code.path",
    "environments[].dataset.path",
    "environments[].dataset.evalPath",
    "environments[].agent.tasks.path",
    "environments[].agent.tasks.evalPath",
    "environments[].agent.tasks.tests",
)
EDITABLE = (*TUNABLE, *MOVABLE)

# Besides, environments are matched by name, and one of weight 0 may be added, changed or removed: it is a benchmark.

# These say where the run is, which is settled once a job has storage.
FIXED_STORAGE = ("claimName", "uri", "folder", "storageClassName", "ephemeral")
# The operator applies these to the job's own claim, and no attempt ends for them.
CLAIM_EDITS = ("size", "retain")
