"""An async Kubernetes client that works on plain JSON.

The official client's typed models would cost more time and memory than all the rest of the operator.
"""

import builtins
import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from kubernetes.aio import client

from rljob_api import API_VERSION, PLURAL, SWEEP_PLURAL
from rljob_api.base import Json
from rljob_operator import metrics

TIMEOUT_SECONDS = 30
PAGE_SIZE = 500
ACCEPT_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
# The API prefix and the plural name of each kind.
PATHS = {
    "RLJob": (f"/apis/{API_VERSION}", PLURAL),
    "RLSweep": (f"/apis/{API_VERSION}", SWEEP_PLURAL),
    "RayCluster": ("/apis/ray.io/v1", "rayclusters"),
    "Workload": ("/apis/kueue.x-k8s.io/v1beta2", "workloads"),
    "LocalQueue": ("/apis/kueue.x-k8s.io/v1beta2", "localqueues"),
    "CustomResourceDefinition": ("/apis/apiextensions.k8s.io/v1", "customresourcedefinitions"),
    "Lease": ("/apis/coordination.k8s.io/v1", "leases"),
    "StorageClass": ("/apis/storage.k8s.io/v1", "storageclasses"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
    "Pod": ("/api/v1", "pods"),
    "Event": ("/api/v1", "events"),
    "Secret": ("/api/v1", "secrets"),
    "ConfigMap": ("/api/v1", "configmaps"),
    "LimitRange": ("/api/v1", "limitranges"),
    "ResourceQuota": ("/api/v1", "resourcequotas"),
    "PersistentVolumeClaim": ("/api/v1", "persistentvolumeclaims"),
}


class ApiError(Exception):
    """An error response from the API server."""

    def __init__(self, kind: str, status: int, message: str) -> None:
        super().__init__(f"{kind}: HTTP {status}: {message}")
        self.kind = kind
        self.status = status
        self.message = message


# Every exception that a request to the API server can raise.
API_ERRORS = (ApiError, aiohttp.ClientError, TimeoutError)


class KubeApi:
    """The requests that the operator sends to the API server. An empty namespace means the whole cluster."""

    def __init__(self) -> None:
        self._client: Any = client.ApiClient()

    async def get(self, kind: str, namespace: str, name: str) -> Json | None:
        """Returns the object, or None if it does not exist."""
        return await self._call("GET", kind, namespace, name, tolerate=(404,))

    async def list(self, kind: str, namespace: str = "", selector: str = "", fields: str = "") -> list[Json]:
        """Returns the objects that match a label and a field selector. A kind that is not installed has none."""
        query = [("labelSelector", selector), ("fieldSelector", fields)]
        response = await self._call("GET", kind, namespace, query=query, tolerate=(404,))
        return response["items"] if response else []

    async def versions(self, kind: str, namespace: str, selector: str) -> AsyncIterator[tuple[str, int]]:
        """Yields each object's UID and resourceVersion, from one consistent snapshot."""
        token = ""
        while True:
            query = [("labelSelector", selector), ("limit", PAGE_SIZE), ("continue", token)]
            page = await self._call(
                "GET", kind, namespace, query=query, tolerate=(404,), headers={"Accept": ACCEPT_ONLY_METADATA}
            )
            if not page:
                return
            for body in page["items"] or ():
                yield body["metadata"]["uid"], int(body["metadata"]["resourceVersion"])
            token = page["metadata"].get("continue", "")
            if not token:
                return

    async def exists(self, kind: str, namespace: str, name: str) -> bool:
        if kind != "Secret":
            return bool(await self.list(kind, namespace, fields=f"metadata.name={name}"))
        # The operator may not read jobs' Secrets. A dry-run delete with an impossible precondition shows if one exists.
        options = {"preconditions": {"uid": "none"}, "dryRun": ["All"]}
        status, _ = await self._send("DELETE", kind, namespace, name, options, tolerate=(404, 409))
        return status != 404

    async def tail_log(self, namespace: str, pod: str, container: str) -> builtins.list[str]:
        """Returns the last lines of a container's log."""
        query = [("container", container), ("tailLines", 20), ("limitBytes", 2**20)]
        _, data = await self._send("GET", "Pod", namespace, f"{pod}/log", query=query)
        return data.decode(errors="replace").split("\n")

    async def patch(self, live: Json, changes: Json) -> None:
        """Applies a JSON merge patch to `live`. Raises ApiError on failure, also if another object now has its name."""
        metadata = live["metadata"]
        changes = changes | {"metadata": changes.get("metadata", {}) | {"uid": metadata["uid"]}}
        await self._call("PATCH", live["kind"], metadata["namespace"], metadata["name"], changes)

    async def ensure(self, body: Json, *, dry_run: bool = False) -> Json | None:
        """Creates the object and returns it. Returns None if an object with its name already exists."""
        query = [("fieldValidation", "Strict")]  # Otherwise a misspelt field in a pod template is silently dropped.
        if dry_run:
            query.append(("dryRun", "All"))
        return await self._call("POST", body["kind"], body["metadata"]["namespace"], "", body, query, tolerate=(409,))

    async def replace(self, body: Json) -> Json | None:
        """Replaces the object and returns it. Returns None if it was changed or deleted since it was read."""
        metadata = body["metadata"]
        return await self._call("PUT", body["kind"], metadata["namespace"], metadata["name"], body, tolerate=(404, 409))

    async def apply(self, body: Json, field_manager: str) -> None:
        """Applies a cluster-scoped object with a forced server-side apply."""
        query = [("fieldManager", field_manager), ("force", "true")]
        headers = {"Content-Type": "application/apply-patch+yaml"}
        await self._call("PATCH", body["kind"], "", body["metadata"]["name"], body, query, headers=headers)

    async def write_status(self, job: Json, status: Json) -> Json | None:
        """Writes a job's or sweep's status, and returns the object, or None if it has changed since it was read."""
        metadata = job["metadata"]
        path = f"{metadata['name']}/status"
        return await self._call(
            "PUT", job["kind"], metadata["namespace"], path, job | {"status": status}, tolerate=(404, 409)
        )

    async def stop_pod(self, namespace: str, name: str, uid: str) -> None:
        """Kills a pod's containers but keeps the pod and its log, by giving it a deadline that has already passed."""
        patch = {"metadata": {"uid": uid}, "spec": {"activeDeadlineSeconds": 1}}
        await self._call("PATCH", "Pod", namespace, name, patch, tolerate=(404, 409, 422))

    async def label_pod(self, namespace: str, name: str, uid: str, labels: dict[str, str]) -> None:
        patch = {"metadata": {"uid": uid, "labels": labels}}
        await self._call("PATCH", "Pod", namespace, name, patch, tolerate=(404, 409, 422))

    async def suspend_job(self, job: Json) -> None:
        metadata = job["metadata"]
        patch = {"metadata": {"uid": metadata["uid"]}, "spec": {"suspend": True}}
        await self._call("PATCH", "RLJob", metadata["namespace"], metadata["name"], patch, tolerate=(404, 409))

    async def delete(
        self,
        kind: str,
        namespace: str,
        name: str,
        uid: str | None,
        version: str | None = None,
        grace: int | None = None,
    ) -> None:
        """Deletes the object if it exists and has the given UID and resourceVersion. `grace` is in seconds."""
        preconditions = {}
        if uid:
            preconditions["uid"] = uid
        if version:
            preconditions["resourceVersion"] = version
        options: Json = {"preconditions": preconditions, "propagationPolicy": "Background"}
        if grace is not None:
            options["gracePeriodSeconds"] = grace
        await self._call("DELETE", kind, namespace, name, options, tolerate=(404, 409))

    async def close(self) -> None:
        await self._client.close()

    async def _call(self, *arguments: Any, **options: Any) -> Json | None:
        """Calls `_send` and returns the parsed response, or None for a tolerated error status."""
        status, data = await self._send(*arguments, **options)
        response: Json | None = json.loads(data) if status < 300 else None
        return response

    async def _send(
        self,
        method: str,
        kind: str,
        namespace: str,
        name: str = "",
        body: Json | None = None,
        query: Any = None,
        tolerate: tuple[int, ...] = (),
        headers: dict[str, str] | None = None,
    ) -> tuple[int, bytes]:
        """Sends a request, and returns the response's status and body. Raises ApiError unless it is tolerated."""
        metrics.API_REQUESTS.labels(method, kind).inc()
        prefix, plural = PATHS[kind]
        path = f"{prefix}/namespaces/{namespace}/{plural}" if namespace else f"{prefix}/{plural}"
        if name:
            path += f"/{name}"
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": content_type} | (headers or {})
        request = await self._client.param_serialize(
            method, path, query_params=query, header_params=headers, body=body, auth_settings=["BearerToken"]
        )
        response = await self._client.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
        data = await response.read()
        if response.status < 300 or response.status in tolerate:
            return response.status, data
        try:
            message = json.loads(data)["message"]
        except (ValueError, KeyError):
            message = data.decode(errors="replace").strip()
        raise ApiError(kind, response.status, message)
