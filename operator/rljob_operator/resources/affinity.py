"""Keeps a pod off given nodes, within whatever node affinity the user has set."""

from collections.abc import Sequence

from rljob_api.base import Json
from rljob_operator.names import AVOIDED_NODES_ANNOTATION
from rljob_operator.resources.merge import merge

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def avoiding_nodes(pod: Json, nodes: Sequence[str]) -> Json:
    """Returns the pod template with a node affinity that excludes these nodes.

    The nodes are matched by name, because a node's hostname label may differ from that.
    """
    if not nodes:
        return pod
    # A requirement on a field takes only one value.
    exclusions = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    terms = pod["spec"].get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {}).get("nodeSelectorTerms")
    # A node needs to match only one term, so each term gets the exclusions.
    terms = [_with_fields(term, exclusions) for term in terms] if terms else [{"matchFields": exclusions}]
    patch = {
        "metadata": {"annotations": {AVOIDED_NODES_ANNOTATION: ",".join(nodes)}},
        "spec": {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}},
    }
    merged: Json = merge(pod, patch)
    return merged


def _with_fields(term: Json, requirements: list[Json]) -> Json:
    """Adds requirements to a term. An empty term matches no node, and must stay empty so that it matches none."""
    if not (term.get("matchExpressions") or term.get("matchFields")):
        return term
    return term | {"matchFields": [*term.get("matchFields", []), *requirements]}
