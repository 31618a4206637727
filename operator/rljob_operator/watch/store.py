"""The cache of jobs, sweeps and their children that the watches keep up to date."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from rljob_api.base import Json
from rljob_api.launch import JOB_UID_LABEL
from rljob_api.worker_groups import REPLACEABLE_ROLES
from rljob_operator.reconcile.observed import ObservedCluster, ObservedPod

ObjectKey = tuple[str, str]
"""A job's or sweep's namespace and UID. A pod that copies a job's UID label in another namespace gets another key."""

MAX_DELETED_CHILDREN = 16


@dataclass
class CachedChildren:
    """One job's pods and RayClusters, by UID."""

    present: dict[str, ObservedPod | ObservedCluster] = field(default_factory=dict)
    gone: dict[str, ObservedPod | ObservedCluster] = field(default_factory=dict)
    """The last state of some deleted children, which may explain why an attempt ended."""


class WatchCache:
    """The latest known state of every RLJob and RLSweep, and of each job's children other than sandboxes.

    In all methods, `gone` says that the watch reported the object's deletion.
    """

    def __init__(self) -> None:
        self.jobs: dict[ObjectKey, Json] = {}
        self.sweeps: dict[ObjectKey, Json] = {}
        self._children: dict[ObjectKey, CachedChildren] = {}

    def update_job(self, job: Json, gone: bool = False) -> ObjectKey | None:
        """Stores or removes a job. Returns its key, or None if the cache already has this version or a newer one."""
        key = _update(self.jobs, job, gone=gone)
        if key and gone:
            self.forget(key)
        return key

    def update_sweep(self, sweep: Json, gone: bool = False) -> ObjectKey:
        """Stores or removes a sweep, and returns its key."""
        _update(self.sweeps, sweep, gone=gone)
        return (sweep["metadata"]["namespace"], sweep["metadata"]["uid"])

    def update_child(
        self, kind: type[ObservedPod] | type[ObservedCluster], body: Json, gone: bool = False
    ) -> ObjectKey | None:
        """Stores a pod or RayCluster. Returns the key of the job to reconcile, or None if nothing relevant changed."""
        key = (body["metadata"]["namespace"], body["metadata"]["labels"][JOB_UID_LABEL])
        changed = self._store_child(key, kind.of(body, gone=gone), gone=gone)
        return key if changed else None

    def _store_child(self, key: ObjectKey, child: ObservedPod | ObservedCluster, *, gone: bool) -> bool:
        """Stores the child, and returns whether it differs from the cached one."""
        children = self._children.setdefault(key, CachedChildren())
        previous = children.present.pop(child.uid, None)
        if gone:
            children.gone[child.uid] = child
        else:
            children.present[child.uid] = child
        if len(children.gone) > MAX_DELETED_CHILDREN:
            del children.gone[_least_informative(list(children.gone.values())).uid]
        if key not in self.jobs and not children.present:
            del self._children[key]
        return child != previous

    def uids(self) -> set[str]:
        """Returns the UIDs of all cached objects that are believed to exist."""
        owner_uids = {uid for _, uid in (*self.jobs, *self.sweeps)}
        return owner_uids.union(*(children.present for children in self._children.values()))

    def mark_deleted(self, uids: Collection[str]) -> Iterator[ObjectKey]:
        """Treats these objects as deleted, and yields the keys that must be reconciled again."""
        for key in [key for key in (*self.jobs, *self.sweeps) if key[1] in uids]:
            self.sweeps.pop(key, None)
            self.forget(key)
            yield key
        for key, children in list(self._children.items()):
            for child in [child for uid, child in children.present.items() if uid in uids]:
                self._store_child(key, replace(child, deleted=True), gone=True)
                yield key

    def replace_children(self, key: ObjectKey, live: list[ObservedPod | ObservedCluster]) -> None:
        """Replaces a job's existing children with the result of a list. Deleted children stay cached."""
        self._children.setdefault(key, CachedChildren()).present = {child.uid: child for child in live}

    def children(self, key: ObjectKey) -> list[ObservedPod | ObservedCluster]:
        """Returns a job's children, including recently deleted ones."""
        children = self._children.get(key, CachedChildren())
        return list((children.present | children.gone).values())

    def forget(self, key: ObjectKey) -> None:
        """Removes a job and its children from the cache."""
        self.jobs.pop(key, None)
        self._children.pop(key, None)


def _update(cache: dict[ObjectKey, Json], body: Json, *, gone: bool) -> ObjectKey | None:
    """Stores or removes a job or sweep. Returns its key, or None if `body` is no newer than the cached version."""
    key = (body["metadata"]["namespace"], body["metadata"]["uid"])
    if gone:
        cache.pop(key, None)
    # The watch may deliver an older version than the response to this operator's own write.
    elif key in cache and _resource_version(body) <= _resource_version(cache[key]):
        return None
    else:
        # managedFields make up half of the object, and a write that omits them leaves them unchanged.
        metadata = {name: value for name, value in body["metadata"].items() if name != "managedFields"}
        cache[key] = body | {"metadata": metadata}
    return key


def _least_informative(gone: list[ObservedPod | ObservedCluster]) -> ObservedPod | ObservedCluster:
    """Returns the deleted child that is best dropped from the cache. It is always one of the oldest attempt.

    Of the pods that are replaced within an attempt, the latest loss matters, so the earliest is dropped. Of the others
    the first loss matters, because the rest followed from it, so the latest is dropped.
    """
    oldest_attempt = min(child.attempt for child in gone)
    candidates = [child for child in gone if child.attempt == oldest_attempt]
    replaceable = (child for child in candidates if isinstance(child, ObservedPod) and child.role in REPLACEABLE_ROLES)
    return next(replaceable, candidates[-1])


def _resource_version(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])
