"""Merges one piece of a pod over another, as kubectl patch would."""

from typing import Any

MERGED_BY = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
}
APPENDED = ("envFrom", "tolerations")
# Half of one variable's or volume's source with half of another's would be neither.
ITEMS_REPLACED = ("env", "volumes", "volumeMounts")


def merge(base: Any, over: Any, field: str = "") -> Any:
    """A null in `over` is kept, so that it still removes a field when the result is merged over something else."""
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: merge(base.get(key), value, key) for key, value in over.items()}
    if isinstance(base, list) and isinstance(over, list):
        if field in APPENDED:
            return base + [item for item in over if item not in base]
        if (key := MERGED_BY.get(field)) and all(isinstance(item, dict) for item in base + over):
            items = {str(item.get(key)): item for item in base}
            for item in over:
                name = str(item.get(key))
                items[name] = item if field in ITEMS_REPLACED else merge(items.get(name), item)
            return list(items.values())
    return over


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
