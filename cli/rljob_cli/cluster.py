"""A Kubernetes client that works with plain JSON, because the library's typed models take half a second to import."""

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

TIMEOUT_SECONDS = 30
API_PREFIXES = {
    PLURAL: f"/apis/{API_VERSION}",
    SWEEP_PLURAL: f"/apis/{API_VERSION}",
    "networkpolicies": "/apis/networking.k8s.io/v1",
}
"""The path prefix of each resource that is not in the core API group."""
Query = Mapping[str, object]


class Forbidden(Failure):
    """The API server responded with 403: the user lacks a permission."""


class KubeClient:
    """A client for one cluster, with a default namespace.

    A request raises `Refusal` if the server rejects it as invalid, `Forbidden` if the user lacks permission, and
    `Failure` for any other error. A `tolerate` parameter names an HTTP status that gives an empty result instead.
    """

    def __init__(self, kubeconfig: Path | None, context: str | None, namespace: str | None) -> None:
        access = load_kubeconfig(kubeconfig, context)
        self._impersonation_headers = access.impersonation_headers
        self.namespace: str = namespace or access.namespace or "default"
        self.client: Any = client.ApiClient(access.configuration)

    def path(self, plural: str, *segments: str) -> str:
        """Returns the API path of a resource in the namespace, such as `path("pods", name, "log")`."""
        quoted = (quote(segment, safe="") for segment in (self.namespace, plural, *segments))
        return f"{API_PREFIXES.get(plural, '/api/v1')}/namespaces/{'/'.join(quoted)}"

    def get(self, path: str, **query: object) -> Json | None:
        """Returns an object, or None if it does not exist."""
        body: Json | None = self._request_json("GET", path, query, tolerate=404)
        return body

    def items(self, path: str, selector: str = "") -> list[Json]:
        """Lists the objects of a collection that match a label selector."""
        return list(self._request_json("GET", path, {"labelSelector": selector})["items"])

    def create(self, path: str, body: Json, dry_run: bool = False, tolerate: int = 0) -> Json:
        return self._request_json("POST", path, _write_query(dry_run), body, tolerate) or {}

    def patch(self, path: str, changes: list[Json], dry_run: bool = False) -> Json:
        """Applies a JSON Patch, and returns the patched object."""
        return self._request_json("PATCH", path, _write_query(dry_run), changes) or {}

    def delete(self, path: str, uid: str | None = None) -> None:
        """Deletes an object if it exists. With a `uid`, never deletes a newer object of the same name."""
        self._request_json("DELETE", path, {}, {"preconditions": {"uid": uid}} if uid else None, tolerate=404)

    def stream_lines(self, path: str, **query: object) -> Iterator[bytes]:
        """Yields the lines of a response as they arrive, without their newlines."""
        with _translate_connection_errors():
            response = self._request("GET", path, query, body=None, tolerate=0, timeout=(TIMEOUT_SECONDS, None))
            partial_line = b""
            for chunk in response.stream(2**16):
                *complete_lines, partial_line = (partial_line + chunk).split(b"\n")
                yield from complete_lines
            if partial_line:
                yield partial_line

    def job(self, name: str) -> Json | None:
        """Returns the RLJob of that name, or None if it does not exist."""
        return self.get(self.path(PLURAL, name))

    def edit(self, job: Json, values_by_pointer: Json, dry_run: bool = False) -> Json:
        """Sets the fields at these JSON Pointers in an RLJob or RLSweep. Never edits a newer job of the same name."""
        require_same_uid = {"op": "test", "path": "/metadata/uid", "value": job["metadata"]["uid"]}
        changes = [{"op": "add", "path": pointer, "value": value} for pointer, value in values_by_pointer.items()]
        job_path = self.path(f"{job['kind'].lower()}s", job["metadata"]["name"])
        return self.patch(job_path, [require_same_uid, *changes], dry_run=dry_run)

    def prepare_request(self, method: str, path: str, query: Query) -> tuple[str, Headers]:
        """Returns a request's URL and headers, including those for authentication and impersonation.

        In `query`, a list repeats its parameter, and None omits it.
        """
        content_type = "application/json-patch+json" if method == "PATCH" else "application/json"
        query_params = []
        for name, value in query.items():
            elements = value if isinstance(value, list) else [value]
            query_params += [(name, element) for element in elements if element is not None]
        _, url, headers, _, _ = self.client.param_serialize(
            method,
            path,
            query_params=query_params,
            header_params={"Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        return url, [*headers.items(), *self._impersonation_headers]

    def _request_json(self, method: str, path: str, query: Query, body: object = None, tolerate: int = 0) -> Any:
        with _translate_connection_errors():
            response = self._request(method, path, query, body, tolerate, TIMEOUT_SECONDS)
            content = response.data
        try:
            return None if response.status == tolerate else json.loads(content)
        except ValueError:
            raise Failure(
                Reason.CLUSTER_UNREACHABLE, "The server at the cluster's address is not Kubernetes."
            ) from None

    def _request(self, method: str, path: str, query: Query, body: object, tolerate: int, timeout: object) -> Any:
        """Sends a request, and returns the urllib3 response with its body unread."""
        url, header_pairs = self.prepare_request(method, path, query)
        # Python sends headers in Latin-1, and Kubernetes reads a user's name as UTF-8.
        headers = urllib3.HTTPHeaderDict([(name, value.encode().decode("latin-1")) for name, value in header_pairs])
        body = self.client.sanitize_for_serialization(body)
        response = self.client.call_api(method, url, headers, body, _request_timeout=timeout).response
        if response.status < 300 or response.status == tolerate:
            return response
        raise _error_from_response(response, path)


def _error_from_response(response: Any, path: str) -> Failure:
    try:
        detail = json.loads(response.data)["message"]
    except (ValueError, KeyError, TypeError):
        if response.status == 404 and path.startswith(API_PREFIXES[PLURAL]):
            detail = "RLJob is not installed in this cluster, or its CRDs are old: see rljob doctor"
        else:
            detail = response.reason
    message = f"The cluster answered: {detail}"
    if response.status in (400, 404, 422):
        return Refusal(Reason.CLUSTER_REFUSED, message)
    if response.status == 403:
        return Forbidden(Reason.CLUSTER_REFUSED, message)
    return Failure(Reason.CLUSTER_REFUSED, message)


def _write_query(dry_run: bool) -> Query:
    """Returns the query of a create or a patch. Strict validation makes the server reject unknown fields."""
    return {"fieldValidation": "Strict", "dryRun": "All" if dry_run else None}


@contextlib.contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except (urllib3.exceptions.HTTPError, client.ApiException) as error:
        cause = getattr(error, "reason", None) or error
        raise Failure(Reason.CLUSTER_UNREACHABLE, f"The cluster does not answer: {cause}") from None
