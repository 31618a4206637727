"""Accesses a run folder in a cluster, by running a command in a pod that has the folder's volume or credentials.

That pod is the job's driver if it is running. Otherwise a temporary pod, called a reader pod, is started.
"""

import contextlib
import time
from collections.abc import Iterator

from rljob.storage.folder import RunFolder
from rljob.storage.remote import RemoteBackend
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal, validate
from rljob_api.launch import JOB_UID_LABEL, Launch
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import RLJobStatus
from rljob_cli import terminal
from rljob_cli.cluster import Forbidden, KubeClient
from rljob_cli.jobs import stored_runs
from rljob_cli.pod_exec import PodExec
from rljob_operator.names import JobRef
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources import launch, pods, storage
from rljob_operator.resources.template import BuildContext

START_TIMEOUT_SECONDS = 900
STUCK_TIMEOUT_SECONDS = 30
NOTICE_AFTER_SECONDS = 10
# This is sent as source instead of being a module, because the run's image may be of any release.
REMOVE_FOLDER_SCRIPT = """
import contextlib, json, os
try:
    from rljob.storage.factory import open_backend
except ImportError:  # The image is of an older release.
    from rljob.storage.place import open_place as open_backend
place = open_backend(json.load(open(os.environ["RLJOB_LAUNCH_FILE"]))["folder"])
for name in place.names():
    if not any("attempts" in path.split("/")[:-1] for path in place.sizes(name)):  # Skip a nested run's folder.
        place.remove(name)
with contextlib.suppress(OSError):
    os.rmdir(place.location)
"""


@contextlib.contextmanager
def open_job_folder(cluster: KubeClient, job: Json, job_pods: list[Json]) -> Iterator[RunFolder]:
    """Opens the run folder of an existing job, through its running driver or else through a reader pod."""
    ref = JobRef.of(job)
    launch_config_map = cluster.get(cluster.path("configmaps", launch.config_map_name(ref)))
    if launch_config_map is None:
        runs = stored_runs.list_runs(cluster, f"{JOB_UID_LABEL}={ref.uid}")
        if not runs:
            raise Refusal(Reason.NOTHING_STORED, f"rljob/{ref.name} has not started, or its ConfigMaps were deleted.")
        run, _ = runs[0]
        with open_through_new_pod(cluster, run.reader, run.launch.uri) as folder:
            yield folder
        return
    settings = Launch.model_validate_json(launch_config_map["data"][launch.LAUNCH_KEY])
    owned = (pod for pod in map(ObservedPod.of, job_pods) if pod.owner == ref.uid)
    drivers = [pod for pod in owned if pod.role == "driver" and pod.running_since and not (pod.deleted or pod.stopping)]
    if drivers:
        with _open_through_pod(cluster, drivers[-1].name, settings.uri) as folder:
            yield folder
    elif settings.durable:
        with open_through_new_pod(cluster, _reader_manifest(cluster, job, settings), settings.uri) as folder:
            yield folder
    else:
        raise Refusal(
            Reason.NOTHING_STORED, f"rljob/{ref.name} has no storage, so its files were lost when its driver ended."
        )


@contextlib.contextmanager
def open_through_new_pod(cluster: KubeClient, pod_manifest: Json, uri: str) -> Iterator[RunFolder]:
    """Opens a run folder through a reader pod, which is deleted at the end of the context."""
    with _temporary_pod(cluster, pod_manifest) as name, _open_through_pod(cluster, name, uri) as folder:
        yield folder


def remove_folder(cluster: KubeClient, pod_manifest: Json) -> None:
    """Deletes a run folder through a reader pod, except for the folders of other runs inside it."""
    command = ["python", "-c", REMOVE_FOLDER_SCRIPT]
    with _temporary_pod(cluster, pod_manifest) as name, PodExec(cluster, name, command) as removal:
        removal.wait()


def _reader_manifest(cluster: KubeClient, job: Json, settings: Launch) -> Json:
    """Returns the manifest of a reader pod that the job owns.

    The manifest in the run's record is preferred, because it has the pod settings that last ran. Those in the job's
    spec may come from an edit that was refused.
    """
    ref = JobRef.of(job)
    status = RLJobStatus.model_validate(job.get("status", {}))
    pod = None
    with contextlib.suppress(Forbidden):
        pod = next((run.reader for run, _ in stored_runs.list_runs(cluster, f"{JOB_UID_LABEL}={ref.uid}")), None)
    if pod is None:
        spec = validate(RLJobSpec, launch.with_spec(settings, job["spec"]).spec, "spec")
        pod = pods.reader_pod(BuildContext(ref, spec, settings, 1, status.resolved), storage.location_only(settings))
    return pod | {"metadata": pod["metadata"] | {"ownerReferences": ref.metadata("reader")["ownerReferences"]}}


@contextlib.contextmanager
def _open_through_pod(cluster: KubeClient, pod: str, uri: str) -> Iterator[RunFolder]:
    with PodExec(cluster, pod, ["python", "-m", "rljob.storage.serve"]) as server:
        yield RunFolder(RemoteBackend(uri, server.send, server.receive), uri)


@contextlib.contextmanager
def _temporary_pod(cluster: KubeClient, pod_manifest: Json) -> Iterator[str]:
    """Creates a pod, yields its name once it is running, and then deletes it."""
    # The manifest comes from a run's record, which may have been restored from a backup into another namespace.
    body = pod_manifest | {"metadata": pod_manifest["metadata"] | {"namespace": cluster.namespace}}
    name = cluster.create(cluster.path("pods"), body)["metadata"]["name"]
    try:
        _wait_until_running(cluster, name)
        yield name
    finally:
        with contextlib.suppress(Failure):  # If this fails, the pod still exits by itself.
            cluster.delete(cluster.path("pods", name))


def _wait_until_running(cluster: KubeClient, name: str) -> None:
    start_time = time.monotonic()
    notified = False
    cause = "it was deleted"
    while body := cluster.get(cluster.path("pods", name)):
        pod = ObservedPod.of(body)
        if pod.exit:
            cause = pod.exit.message.strip().rpartition("\n")[2]
            break
        if pod.running_since:
            return
        waited = time.monotonic() - start_time
        # A pod that cannot be scheduled gets the long timeout, because an autoscaler may still add a node.
        timeout = STUCK_TIMEOUT_SECONDS if pod.start_problem and pod.scheduled else START_TIMEOUT_SECONDS
        if waited > timeout:
            raise Failure(
                Reason.READ_FAILED,
                pod.start_problem.message if pod.start_problem else f"The pod {name} has not started.",
            )
        if waited > NOTICE_AFTER_SECONDS and not notified:
            terminal.notice(
                f"Waiting for the pod {name}, which reads the run. "
                f"{pod.start_problem.message if pod.start_problem else ''}"
            )
            notified = True
        time.sleep(0.3)
    raise Failure(Reason.READ_FAILED, f"The pod {name}, which was to read the run, has ended: {cause}")
