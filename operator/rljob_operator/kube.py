"""Kubernetes' API as plain JSON. The client's typed models would cost more time and memory than all the rest."""

import builtins
import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from kubernetes.aio import client

from rljob_api import API_VERSION, PLURAL, SWEEP_PLURAL
from rljob_api.base import Json
from rljob_operator import metrics

TIMEOUT_SECONDS, PAGE = 30, 500
ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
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
    def __init__(self, kind: str, status: int, message: str) -> None:
        super().__init__(f"{kind}: HTTP {status}: {message}")
        self.kind, self.status, self.message = kind, status, message


API_TROUBLE = (ApiError, aiohttp.ClientError, TimeoutError)


class Kube:
    def __init__(self) -> None:
        self._client: Any = client.ApiClient()

    async def get(self, kind: str, namespace: str, name: str) -> Json | None:
        return await self._call("GET", kind, namespace, name, tolerate=(404,))

    async def list(self, kind: str, namespace: str = "", selector: str = "", fields: str = "") -> list[Json]:
        query = [("labelSelector", selector), ("fieldSelector", fields)]
        found = await self._call("GET", kind, namespace, query=query, tolerate=(404,))
        return found["items"] if found else []

    async def versions(self, kind: str, namespace: str, selector: str) -> AsyncIterator[tuple[str, int]]:
        """Each object's UID and resourceVersion, as of one moment."""
        token = ""
        while True:
            query = [("labelSelector", selector), ("limit", PAGE), ("continue", token)]
            page = await self._call(
                "GET", kind, namespace, query=query, tolerate=(404,), headers={"Accept": ONLY_METADATA}
            )
            for each in (page and page["items"]) or ():
                yield each["metadata"]["uid"], int(each["metadata"]["resourceVersion"])
            if not (token := page["metadata"].get("continue", "") if page else ""):
                return

    async def exists(self, kind: str, namespace: str, name: str) -> bool:
        if kind != "Secret":
            return bool(await self.list(kind, namespace, fields=f"metadata.name={name}"))
        # The operator may read none. A deletion whose precondition cannot hold tells whether there is one.
        options = {"preconditions": {"uid": "none"}, "dryRun": ["All"]}
        status, _ = await self._send("DELETE", kind, namespace, name, options, tolerate=(404, 409))
        return status != 404

    async def last_lines(self, namespace: str, pod: str, container: str) -> builtins.list[str]:
        query = [("container", container), ("tailLines", 20), ("limitBytes", 2**20)]
        _, data = await self._send("GET", "Pod", namespace, f"{pod}/log", query=query)
        return data.decode(errors="replace").split("\n")

    async def patch(self, live: Json, changes: Json) -> None:
        """Raises ApiError also if another object has taken its name."""
        metadata = live["metadata"]
        changes = changes | {"metadata": changes.get("metadata", {}) | {"uid": metadata["uid"]}}
        await self._call("PATCH", live["kind"], metadata["namespace"], metadata["name"], changes)

    async def ensure(self, body: Json, dry_run: bool = False) -> Json | None:
        """Creates the object. None if one of its name exists."""
        query = [("fieldValidation", "Strict")]  # A misspelt field in a pod template would else be dropped.
        query += [("dryRun", "All")] * dry_run
        return await self._call("POST", body["kind"], body["metadata"]["namespace"], "", body, query, (409,))

    async def replace(self, body: Json) -> Json | None:
        """None if it has changed or gone since it was read."""
        metadata = body["metadata"]
        return await self._call("PUT", body["kind"], metadata["namespace"], metadata["name"], body, None, (404, 409))

    async def apply(self, body: Json, manager: str) -> None:
        """For an object of no namespace."""
        query, headers = (
            [("fieldManager", manager), ("force", "true")],
            {"Content-Type": "application/apply-patch+yaml"},
        )
        await self._call("PATCH", body["kind"], "", body["metadata"]["name"], body, query, headers=headers)

    async def write_status(self, job: Json, status: Json) -> Json | None:
        """None if the job has changed or gone since it was read."""
        metadata = job["metadata"]
        path = f"{metadata['name']}/status"
        return await self._call(
            "PUT", job["kind"], metadata["namespace"], path, job | {"status": status}, tolerate=(404, 409)
        )

    async def stop_pod(self, namespace: str, name: str, uid: str) -> None:
        """A pod that is past its deadline is killed but kept."""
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
        options = {
            "preconditions": ({"uid": uid} if uid else {}) | ({"resourceVersion": version} if version else {}),
            "propagationPolicy": "Background",
            **({} if grace is None else {"gracePeriodSeconds": grace}),
        }
        await self._call("DELETE", kind, namespace, name, options, tolerate=(404, 409))

    async def close(self) -> None:
        await self._client.close()

    async def _call(self, *arguments: Any, **options: Any) -> Json | None:
        """The answer to `_send`, or None for a status that is tolerated."""
        status, data = await self._send(*arguments, **options)
        answer: Json | None = json.loads(data) if status < 300 else None
        return answer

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
        metrics.API_REQUESTS.labels(method, kind).inc()
        root, plural = PATHS[kind]
        path = "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))
        form = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": form} | (headers or {})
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
