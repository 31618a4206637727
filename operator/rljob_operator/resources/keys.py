"""Builds the Secret with an attempt's keys, and the environment variables that refer to it."""

from rljob_api import sync
from rljob_api.base import Json
from rljob_operator.resources.template import BuildContext


def attempt_secret(context: BuildContext, operator_key: str) -> Json:
    """Builds the Secret. Its keys are derived from `operator_key`, so the operator never has to read one back."""
    purposes = ["ray", "sync"]
    if context.spec.has_sandboxes:
        purposes.append("sandboxes")
    keys = {purpose: sync.derive_key(operator_key, purpose, context.job.uid, context.attempt) for purpose in purposes}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": context.job.metadata("keys", context.attempt),
        "immutable": True,
        "stringData": keys,
    }


def secret_env_var(context: BuildContext, name: str, purpose: str) -> Json:
    """Returns an environment variable that holds one key. Ray's token is from the attempt that created the cluster."""
    attempt = context.cluster.attempt if context.cluster and purpose == "ray" else context.attempt
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": context.job.name_of("keys", attempt), "key": purpose}}}


def ray_auth_env(context: BuildContext) -> list[Json]:
    """Returns the variables for Ray's token authentication. KubeRay disables it unless it finds the mode in `env`."""
    return [{"name": "RAY_AUTH_MODE", "value": "token"}, secret_env_var(context, "RAY_AUTH_TOKEN", "ray")]
