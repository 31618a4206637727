"""Jobs whose model comes through the cluster's model cache."""

from tests.support import tiny
from tests.support.hub import TOKEN

WEIGHTS = "model.safetensors"


def hub_spec(tiny_spec, hub, **changes):
    """Returns a job on the hub's model. Only its preflight, download and driver pods have the token."""
    driver_pod = tiny_spec["driver"]["pod"] | {"env": [{"name": "HF_TOKEN", "value": TOKEN}]}
    return tiny.spec(
        "team/tiny",
        "/tasks/tasks.jsonl",
        steps=1,
        evaluation={"episodes": 2},
        inference={"engine": "transformers"},
        pod={"env": [{"name": "HF_ENDPOINT", "value": hub.url}]},
        driver={"pod": driver_pod},
        **changes,
    )
