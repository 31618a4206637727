"""Merges partial pods, in the manner of kubectl's strategic merge patch."""

from typing import Any

# The lists whose entries are merged, with the field that identifies an entry.
MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
}
APPENDED_LISTS = ("envFrom", "tolerations")
# In these lists a matching entry is replaced whole. A mix of two variables' or volumes' sources would be invalid.
REPLACED_ENTRY_LISTS = ("env", "volumes", "volumeMounts")


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """Returns `patch` merged over `base`. `field` is the name under which both stand, and decides how lists merge.

    A null in `patch` is kept, so that it still removes the field when the result is merged over something else.
    """
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: merge(base.get(key), value, key) for key, value in patch.items()}
    if isinstance(base, list) and isinstance(patch, list):
        if field in APPENDED_LISTS:
            return base + [entry for entry in patch if entry not in base]
        merge_key = MERGE_KEYS.get(field)
        if merge_key and all(isinstance(entry, dict) for entry in base + patch):
            entries = {str(entry.get(merge_key)): entry for entry in base}
            for entry in patch:
                name = str(entry.get(merge_key))
                entries[name] = entry if field in REPLACED_ENTRY_LISTS else merge(entries.get(name), entry)
            return list(entries.values())
    return patch


def without_nulls(value: Any) -> Any:
    """Returns a JSON value with all null fields removed, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(child) for key, child in value.items() if child is not None}
    return [without_nulls(child) for child in value] if isinstance(value, list) else value
