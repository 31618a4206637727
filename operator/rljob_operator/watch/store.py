"""The newest that the watches have shown of each job and its children."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from rljob_api.base import Json
from rljob_api.groups import REPLACEABLE
from rljob_api.launch import JOB_UID_LABEL
from rljob_operator.reconcile.observed import ObservedCluster, ObservedPod

Key = tuple[str, str]
"""A job's namespace and UID. With the namespace in it, a label cannot claim a pod for a job elsewhere."""

KEPT_GONE = 16


@dataclass
class CachedChildren:
    present: dict[str, ObservedPod | ObservedCluster] = field(default_factory=dict)
    gone: dict[str, ObservedPod | ObservedCluster] = field(default_factory=dict)


class Store:
    def __init__(self) -> None:
        self.jobs: dict[Key, Json] = {}
        self.sweeps: dict[Key, Json] = {}
        self._children: dict[Key, CachedChildren] = {}

    def note_job(self, job: Json, gone: bool = False) -> Key | None:
        """Its key, if this is news."""
        key = _note(self.jobs, job, gone)
        if key and gone:
            self.forget(key)
        return key

    def note_sweep(self, sweep: Json, gone: bool = False) -> Key:
        _note(self.sweeps, sweep, gone)
        return (sweep["metadata"]["namespace"], sweep["metadata"]["uid"])

    def note_child(self, kind: type[ObservedPod] | type[ObservedCluster], body: Json, gone: bool = False) -> Key | None:
        """The job to look at again, unless nothing that matters has changed."""
        key = (body["metadata"]["namespace"], body["metadata"]["labels"][JOB_UID_LABEL])
        return key if self._keep(key, kind.of(body, gone), gone) else None

    def _keep(self, key: Key, child: ObservedPod | ObservedCluster, gone: bool) -> bool:
        children = self._children.setdefault(key, CachedChildren())
        before = children.present.pop(child.uid, None)
        (children.gone if gone else children.present)[child.uid] = child
        if len(children.gone) > KEPT_GONE:
            del children.gone[_least_telling(list(children.gone.values())).uid]
        if key not in self.jobs and not children.present:
            del self._children[key]
        return child != before

    def uids(self) -> set[str]:
        owners = {uid for _, uid in (*self.jobs, *self.sweeps)}
        return owners.union(*(each.present for each in self._children.values()))

    def lose(self, uids: Collection[str]) -> Iterator[Key]:
        for key in [key for key in (*self.jobs, *self.sweeps) if key[1] in uids]:
            self.sweeps.pop(key, None)
            self.forget(key)
            yield key
        for key, children in list(self._children.items()):
            for child in [each for uid, each in children.present.items() if uid in uids]:
                self._keep(key, replace(child, deleted=True), gone=True)
                yield key

    def replace_children(self, key: Key, live: list[ObservedPod | ObservedCluster]) -> None:
        self._children.setdefault(key, CachedChildren()).present = {child.uid: child for child in live}

    def children(self, key: Key) -> list[ObservedPod | ObservedCluster]:
        children = self._children.get(key, CachedChildren())
        return list((children.present | children.gone).values())

    def forget(self, key: Key) -> None:
        self.jobs.pop(key, None)
        self._children.pop(key, None)


def _note(known: dict[Key, Json], body: Json, gone: bool) -> Key | None:
    key = (body["metadata"]["namespace"], body["metadata"]["uid"])
    if gone:
        known.pop(key, None)
    # The watch may bring an older version than the answer to this operator's own write.
    elif key in known and _version(body) <= _version(known[key]):
        return None
    else:  # A write without managedFields leaves them as they are, and they are half of the object.
        known[key] = body | {
            "metadata": {name: each for name, each in body["metadata"].items() if name != "managedFields"}
        }
    return key


def _least_telling(gone: list[ObservedPod | ObservedCluster]) -> ObservedPod | ObservedCluster:
    """Of pods that are replaced in place, the last matters. Of the others the first does: the rest went with it."""
    oldest = min(each.attempt for each in gone)
    among = [each for each in gone if each.attempt == oldest]
    return next((each for each in among if isinstance(each, ObservedPod) and each.role in REPLACEABLE), among[-1])


def _version(job: Json) -> int:
    return int(job["metadata"]["resourceVersion"])
