"""An attempt's Secret. Its keys are derived, so the operator never has to read one back."""

from rljob_api import sync
from rljob_api.base import Json
from rljob_operator.resources.template import BuildContext


def secret(plan: BuildContext, operator_key: str) -> Json:
    purposes = ["ray", "sync", *["sandboxes"] * plan.spec.has_sandboxes]
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": plan.job.metadata("keys", plan.attempt),
        "immutable": True,
        "stringData": {each: sync.derive_key(operator_key, each, plan.job.uid, plan.attempt) for each in purposes},
    }


def variable(plan: BuildContext, name: str, purpose: str) -> Json:
    attempt = plan.cluster.attempt if plan.cluster and purpose == "ray" else plan.attempt
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": plan.job.name_of("keys", attempt), "key": purpose}}}


def ray_token(plan: BuildContext) -> list[Json]:
    """In `env`, since KubeRay turns the token off unless it finds the mode there."""
    return [{"name": "RAY_AUTH_MODE", "value": "token"}, variable(plan, "RAY_AUTH_TOKEN", "ray")]
