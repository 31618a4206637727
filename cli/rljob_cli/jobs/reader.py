"""Opens the folder of a job in a cluster, through a pod that has its volume or its keys."""

import contextlib
import time
from collections.abc import Iterator

from rljob.storage.folder import RunFolder
from rljob.storage.remote import Remote
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal, validate
from rljob_api.launch import JOB_UID_LABEL, Launch
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import RLJobStatus
from rljob_cli import terminal
from rljob_cli.cluster import Denied, KubeClient
from rljob_cli.execs import Exec
from rljob_cli.jobs import kept
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources import launch, pods, storage
from rljob_operator.resources.names import JobRef
from rljob_operator.resources.template import BuildContext

START_SECONDS, HOPELESS_SECONDS, NOTICE_SECONDS = 900, 30, 10
# A program and not a module, since the run's image may be of any release.
REMOVE = """
import contextlib, json, os
from rljob.storage.place import open_place
place = open_place(json.load(open(os.environ["RLJOB_LAUNCH_FILE"]))["folder"])
for name in place.names():
    if not any("attempts" in path.split("/")[:-1] for path in place.sizes(name)):  # Else another run lies there.
        place.remove(name)
with contextlib.suppress(OSError):
    os.rmdir(place.location)
"""


@contextlib.contextmanager
def folder_of(cluster: KubeClient, job: Json, present: list[Json]) -> Iterator[RunFolder]:
    ref = JobRef.of(job)
    if (stored := cluster.get(cluster.path("configmaps", launch.name_of(ref)))) is None:
        if not (runs := kept.in_namespace(cluster, f"{JOB_UID_LABEL}={ref.uid}")):
            raise Refusal(Reason.NOTHING_STORED, f"rljob/{ref.name} has not started, or its ConfigMaps were deleted.")
        with folder_through(cluster, runs[0][0].reader, runs[0][0].launch.uri) as folder:
            yield folder
        return
    settings = Launch.model_validate_json(stored["data"][launch.LAUNCH_KEY])
    own = (pod for pod in map(ObservedPod.of, present) if pod.owner == ref.uid)
    drivers = [pod for pod in own if pod.role == "driver" and pod.running_since and not (pod.deleted or pod.stopping)]
    if drivers:
        with _served(cluster, drivers[-1].name, settings.uri) as folder:
            yield folder
    elif settings.durable:
        with folder_through(cluster, _reader_of(cluster, job, settings), settings.uri) as folder:
            yield folder
    else:
        raise Refusal(Reason.NOTHING_STORED, f"rljob/{ref.name} has no storage, so its files went with its driver.")


@contextlib.contextmanager
def folder_through(cluster: KubeClient, reader: Json, uri: str) -> Iterator[RunFolder]:
    with _started(cluster, reader) as name, _served(cluster, name, uri) as folder:
        yield folder


def remove_folder(cluster: KubeClient, reader: Json) -> None:
    with _started(cluster, reader) as name, Exec(cluster, name, ["python", "-c", REMOVE]) as removing:
        removing.wait()


def _reader_of(cluster: KubeClient, job: Json, settings: Launch) -> Json:
    """The one in the run's record has the pod settings that last ran. The job's own may be a refused edit."""
    ref, status = JobRef.of(job), RLJobStatus.model_validate(job.get("status", {}))
    pod = None
    with contextlib.suppress(Denied):
        pod = next((run.reader for run, _ in kept.in_namespace(cluster, f"{JOB_UID_LABEL}={ref.uid}")), None)
    if pod is None:
        spec = validate(RLJobSpec, launch.with_spec(settings, job["spec"]).spec, "spec")
        pod = pods.reader(BuildContext(ref, spec, settings, 1, status.resolved), storage.place_of(settings))
    return pod | {"metadata": pod["metadata"] | {"ownerReferences": ref.metadata("reader")["ownerReferences"]}}


@contextlib.contextmanager
def _served(cluster: KubeClient, pod: str, uri: str) -> Iterator[RunFolder]:
    with Exec(cluster, pod, ["python", "-m", "rljob.storage.serve"]) as server:
        yield RunFolder(Remote(uri, server.send, server.receive), uri)


@contextlib.contextmanager
def _started(cluster: KubeClient, reader: Json) -> Iterator[str]:
    """A record may have been restored into another namespace."""
    body = reader | {"metadata": reader["metadata"] | {"namespace": cluster.namespace}}
    name = cluster.create(cluster.path("pods"), body)["metadata"]["name"]
    try:
        _await_start(cluster, name)
        yield name
    finally:
        with contextlib.suppress(Failure):  # It also ends by itself.
            cluster.delete(cluster.path("pods", name))


def _await_start(cluster: KubeClient, name: str) -> None:
    started, told = time.monotonic(), False
    while (body := cluster.get(cluster.path("pods", name))) and not (pod := ObservedPod.of(body)).exit:
        if pod.running_since:
            return
        waited = time.monotonic() - started
        # An autoscaler may yet bring a node.
        if waited > (HOPELESS_SECONDS if pod.trouble and pod.scheduled else START_SECONDS):
            raise Failure(
                Reason.READ_FAILED, pod.trouble.message if pod.trouble else f"The pod {name} has not started."
            )
        if waited > NOTICE_SECONDS and not told:
            terminal.notice(
                f"Waiting for the pod {name}, which reads the run. {pod.trouble.message if pod.trouble else ''}"
            )
            told = True
        time.sleep(0.3)
    why = pod.exit.message.strip().rpartition("\n")[2] if body and pod.exit else "it was deleted"
    raise Failure(Reason.READ_FAILED, f"The pod {name}, which was to read the run, has ended: {why}")
