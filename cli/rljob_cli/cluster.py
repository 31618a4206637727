"""Kubernetes' API as plain JSON. The client's typed models alone take half a second to import."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import urllib3
from kubernetes import client

from rljob_api import API_VERSION, PLURAL, SWEEP_PLURAL
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_cli.kubeconfig import Headers, load_kubeconfig

TIMEOUT = 30
GROUPS = {
    PLURAL: f"/apis/{API_VERSION}",
    SWEEP_PLURAL: f"/apis/{API_VERSION}",
    "networkpolicies": "/apis/networking.k8s.io/v1",
}
Query = Mapping[str, object]


class Denied(Failure):
    """The user lacks a right."""


class KubeClient:
    def __init__(self, kubeconfig: Path | None, context: str | None, namespace: str | None) -> None:
        configuration, default, self._impersonation = load_kubeconfig(kubeconfig, context)
        self.namespace: str = namespace or default or "default"
        self.client: Any = client.ApiClient(configuration)

    def path(self, plural: str, *rest: str) -> str:
        """In the namespace."""
        parts = (quote(each, safe="") for each in (self.namespace, plural, *rest))
        return f"{GROUPS.get(plural, '/api/v1')}/namespaces/{'/'.join(parts)}"

    def get(self, path: str, **query: object) -> Json | None:
        found: Json | None = self._json("GET", path, query, tolerate=404)
        return found

    def items(self, path: str, selector: str = "") -> list[Json]:
        return list(self._json("GET", path, {"labelSelector": selector})["items"])

    def create(self, path: str, body: Json, dry_run: bool = False, tolerate: int = 0) -> Json:
        return self._json("POST", path, _strictly(dry_run), body, tolerate) or {}

    def patch(self, path: str, changes: list[Json], dry_run: bool = False) -> Json:
        return self._json("PATCH", path, _strictly(dry_run), changes) or {}

    def delete(self, path: str, uid: str | None = None) -> None:
        """With a `uid`, never another object that has since taken its name."""
        self._json("DELETE", path, {}, {"preconditions": {"uid": uid}} if uid else None, tolerate=404)

    def lines(self, path: str, **query: object) -> Iterator[bytes]:
        """As they come."""
        with _reachable():
            rest = b""
            for piece in self._call("GET", path, query, None, 0, (TIMEOUT, None)).stream(2**16):
                *whole, rest = (rest + piece).split(b"\n")
                yield from whole
            yield from filter(None, [rest])

    def job(self, name: str) -> Json | None:
        return self.get(self.path(PLURAL, name))

    def edit(self, job: Json, path: str, value: object, dry_run: bool = False) -> Json:
        """Never another job that has since taken its name."""
        same = {"op": "test", "path": "/metadata/uid", "value": job["metadata"]["uid"]}
        change = {"op": "add", "path": path, "value": value}
        return self.patch(self.path(f"{job['kind'].lower()}s", job["metadata"]["name"]), [same, change], dry_run)

    def signed(self, method: str, path: str, query: Query) -> tuple[str, Headers]:
        """A request's address and headers."""
        kind = "application/json-patch+json" if method == "PATCH" else "application/json"
        pairs = [
            (name, each) for name, value in query.items() for each in (value if isinstance(value, list) else [value])
        ]
        _, url, headers, _, _ = self.client.param_serialize(
            method,
            path,
            query_params=[pair for pair in pairs if pair[1] is not None],
            header_params={"Content-Type": kind},
            auth_settings=["BearerToken"],
        )
        return url, [*headers.items(), *self._impersonation]

    def _json(self, method: str, path: str, query: Query, body: object = None, tolerate: int = 0) -> Any:
        with _reachable():
            answer = self._call(method, path, query, body, tolerate, TIMEOUT)
            content = answer.data
        try:
            return None if answer.status == tolerate else json.loads(content)
        except ValueError:
            raise Failure(
                Reason.CLUSTER_UNREACHABLE, "What answers at the cluster's address is not Kubernetes."
            ) from None

    def _call(self, method: str, path: str, query: Query, body: object, tolerate: int, timeout: object) -> Any:
        url, pairs = self.signed(method, path, query)
        # Python sends headers in Latin-1, and Kubernetes reads a user's name as UTF-8.
        headers = urllib3.HTTPHeaderDict([(name, value.encode().decode("latin-1")) for name, value in pairs])
        body = self.client.sanitize_for_serialization(body)
        answer = self.client.call_api(method, url, headers, body, _request_timeout=timeout).response
        if answer.status < 300 or answer.status == tolerate:
            return answer
        try:
            message = json.loads(answer.data)["message"]
        except (ValueError, KeyError, TypeError):
            absent = answer.status == 404 and path.startswith(GROUPS[PLURAL])
            message = (
                "RLJob is not installed in this cluster, or its CRDs are old: see rljob doctor"
                if absent
                else answer.reason
            )
        kind = Refusal if answer.status in (400, 404, 422) else Denied if answer.status == 403 else Failure
        raise kind(Reason.CLUSTER_REFUSED, f"The cluster answered: {message}")


def _strictly(dry_run: bool) -> Query:
    return {"fieldValidation": "Strict", "dryRun": "All" if dry_run else None}


@contextlib.contextmanager
def _reachable() -> Iterator[None]:
    try:
        yield
    except (urllib3.exceptions.HTTPError, client.ApiException) as error:
        cause = getattr(error, "reason", None) or error
        raise Failure(Reason.CLUSTER_UNREACHABLE, f"The cluster does not answer: {cause}") from None
