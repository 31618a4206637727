"""The storage backend for S3 and S3-compatible stores. botocore finds the endpoint and the credentials."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import botocore.session
from botocore import config, exceptions

from rljob.storage import aws_credentials, ownership
from rljob.storage.backend import CHUNK_BYTES, Bytes, Checksum, Fence, Hasher, IsSuperseded, StorageError
from rljob_api.base import Json
from rljob_api.reasons import Reason

T = TypeVar("T")
# A large file is transferred over several connections, because one uses only a fraction of a node's bandwidth.
CONNECTIONS_PER_FILE = 4
NOT_FOUND_CODES = ("NoSuchKey", "404")
# The error codes of a conditional request that lost a race with another writer.
CONFLICT_CODES = ("PreconditionFailed", "ConditionalRequestConflict")
CLIENT_CONFIG = config.Config(
    connect_timeout=10,
    read_timeout=60,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=64,
    # Many S3-compatible stores reject the trailers in which botocore sends checksums. Manifests have checksums anyway.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class BucketBackend:
    """A `StorageBackend` for a run folder under an s3:// URI."""

    supports_rename = False

    def __init__(self, location: str, fence: Fence) -> None:
        self.location = location
        self._fence = fence
        self._bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self._prefix = _as_prefix(prefix)
        session = botocore.session.get_session()
        with self._translate_credential_errors():
            session.set_default_client_config(CLIENT_CONFIG)  # The STS client uses it too.
            self._credentials: Any = session.get_credentials()
        with self._translate_errors():
            self._client: Any = session.create_client("s3")

    def names(self, folder: str = "") -> list[str]:
        prefix = self._prefix + _as_prefix(folder)
        names = {
            (entry.get("Key") or entry["Prefix"]).removeprefix(prefix).rstrip("/")
            for page in self._paginate("list_objects_v2", Prefix=prefix, Delimiter="/")
            for entry in page.get("Contents", []) + page.get("CommonPrefixes", [])
        }
        return sorted(names - {""})

    def sizes(self, folder: str) -> dict[str, int]:
        prefix = self._prefix + _as_prefix(folder)
        return {
            entry["Key"].removeprefix(prefix): entry["Size"]
            for page in self._paginate("list_objects_v2", Prefix=prefix)
            for entry in page.get("Contents", [])
            if not entry["Key"].endswith("/")
        }

    def read(self, name: str) -> Iterator[bytes]:
        def get(**arguments: str) -> bytes:
            with self._translate_errors():
                content: bytes = self._call("get_object", name, **arguments)["Body"].read()
            return content

        def get_chunk(start: int) -> bytes:
            return get(Range=f"bytes={start}-{start + CHUNK_BYTES - 1}", IfMatch=head["ETag"])

        head = self._call("head_object", name)
        if head["ContentLength"] <= CHUNK_BYTES:
            yield get()  # A single request returns a consistent object, even if it has just been replaced.
        else:
            yield from _map_concurrently(get_chunk, range(0, head["ContentLength"], CHUNK_BYTES))

    def read_range(self, name: str, start: int, size: int) -> bytearray:
        with self._translate_errors():
            return bytearray(self._call("get_object", name, Range=f"bytes={start}-{start + size - 1}")["Body"].read())

    def write(self, name: str, chunks: Iterable[Bytes]) -> Checksum:
        hasher = Hasher()
        parts = _split_into_parts(hasher.pass_through(chunks))
        first_part = next(parts)
        if len(first_part) < CHUNK_BYTES:
            self._commit("put_object", name, Body=first_part)
        else:
            other_parts = (part for part in parts if part)
            self._upload_multipart(name, itertools.chain([first_part], other_parts))
        return hasher.checksum

    def create_if_absent(self, name: str, content: bytes) -> None:
        with contextlib.suppress(FileExistsError):
            try:
                self._call("head_object", name)  # Some stores ignore the condition below.
            except FileNotFoundError:
                self._call_conditionally("put_object", name, {"IfNoneMatch": "*"}, Body=content)

    def remove(self, name: str) -> None:
        children = [f"{name}/{child}" for child in self.sizes(name)]
        for path in [*children, name]:
            with contextlib.suppress(FileNotFoundError):
                self._call("delete_object", path)

    def create_draft(self, folder: str, is_superseded: IsSuperseded | None = None) -> str:
        """Deletes the superseded files and returns `folder` itself, because a bucket cannot rename a folder."""
        superseded = [name for name in self.sizes(folder) if not is_superseded or is_superseded(name)]
        self._fence()
        for name in superseded:
            self._call("delete_object", f"{folder}/{name}")
        return folder

    def publish_draft(self, draft: str, folder: str, is_superseded: IsSuperseded | None = None) -> None:
        """Does nothing, because the draft's files already have their final names."""

    def remove_partial_writes(self, fence: Fence) -> None:
        uploads: list[Json] = []
        with contextlib.suppress(StorageError):  # Many IAM policies do not allow this listing.
            for page in self._paginate("list_multipart_uploads", Prefix=self._prefix):
                uploads += page.get("Uploads", [])
        fence()
        for upload in uploads:
            name = upload["Key"].removeprefix(self._prefix)
            if ownership.is_rljob_upload(name):
                self._abort_upload(name, upload["UploadId"])

    def free_bytes(self) -> int | None:
        return None

    def _upload_multipart(self, name: str, parts: Iterable[bytes]) -> None:
        def upload_part(numbered_part: tuple[int, bytes]) -> Json:
            number, part = numbered_part
            response = self._call("upload_part", name, UploadId=upload_id, PartNumber=number, Body=part)
            return {"PartNumber": number, "ETag": response["ETag"]}

        upload_id = self._call("create_multipart_upload", name)["UploadId"]
        try:
            uploaded = {"Parts": list(_map_concurrently(upload_part, enumerate(parts, 1)))}
            self._commit("complete_multipart_upload", name, UploadId=upload_id, MultipartUpload=uploaded)
        except BaseException:
            self._abort_upload(name, upload_id)
            raise

    def _abort_upload(self, name: str, upload_id: str) -> None:
        with contextlib.suppress(StorageError, FileNotFoundError):
            self._call("abort_multipart_upload", name, UploadId=upload_id)

    def _commit(self, method: str, name: str, **arguments: Any) -> None:
        """Sends the request that makes an object visible, without overwriting what a later attempt has written.

        The request is conditional on the object's state just before the fence. So a later attempt's write either
        precedes the fence, which then raises, or makes the condition fail. A store without conditional requests is
        protected only by the fence.
        """
        try:
            condition = {"IfMatch": self._call("head_object", name)["ETag"]}
        except FileNotFoundError:
            condition = {"IfNoneMatch": "*"}
        self._fence()
        try:
            self._call_conditionally(method, name, condition, **arguments)
        except (FileExistsError, FileNotFoundError) as error:
            self._fence()
            raise self._unreachable_error(f"{name} changed while it was written") from error

    def _call_conditionally(self, method: str, name: str, condition: Json, **arguments: Any) -> None:
        """Sends a conditional request, or an unconditional one if the store does not implement conditions."""
        try:
            self._call(method, name, **condition, **arguments)
        except NotImplementedError:
            self._call(method, name, **arguments)

    def _call(self, method: str, name: str, **arguments: Any) -> Any:
        """Calls a method of the S3 client on one object."""
        self._refresh_credentials()
        with self._translate_errors(conditional=method != "get_object"):
            return getattr(self._client, method)(Bucket=self._bucket, Key=self._prefix + name, **arguments)

    def _paginate(self, method: str, **arguments: Any) -> Iterator[Json]:
        self._refresh_credentials()
        with self._translate_errors():
            yield from self._client.get_paginator(method).paginate(Bucket=self._bucket, **arguments)

    def _refresh_credentials(self) -> None:
        """Refreshes expired credentials before a request, within which a failure would look like an S3 error."""
        if self._credentials:
            with self._translate_credential_errors():
                self._credentials.get_frozen_credentials()

    @contextlib.contextmanager
    def _translate_credential_errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.ClientError, exceptions.BotoCoreError, OSError, ValueError, RuntimeError) as error:
            raise aws_credentials.to_storage_error(error, self.location) from error

    @contextlib.contextmanager
    def _translate_errors(self, conditional: bool = False) -> Iterator[None]:
        """Converts botocore's errors to FileNotFoundError or `StorageError`.

        With `conditional`, a failed condition raises FileExistsError, and an unsupported one NotImplementedError.
        """
        try:
            yield
        except exceptions.ClientError as error:
            code = error.response["Error"].get("Code")
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if code in NOT_FOUND_CODES:
                raise FileNotFoundError(self.location) from error
            if conditional and code in CONFLICT_CODES:
                raise FileExistsError(self.location) from error
            if conditional and code == "NotImplemented":
                raise NotImplementedError(str(error)) from error
            if status in (301, 400, 401, 403, 404) and code not in ("RequestTimeout", "NoSuchUpload"):
                raise self._forbidden_error(f"HTTP {status}" if code == str(status) else code) from error
            raise self._unreachable_error(f"{code}, HTTP {status}") from error
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise self._forbidden_error("there are no credentials") from error
        except (exceptions.BotoCoreError, ValueError) as error:
            raise self._unreachable_error(type(error).__name__) from error

    def _forbidden_error(self, cause: str) -> StorageError:
        fix = (
            "Check that the bucket exists, and AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (in a cluster, in spec.pod)."
        )
        if self._credentials and self._credentials.method.startswith(("assume-role", "container-role", "iam-role")):
            fix = "Check that the bucket exists, and that the job's role may list, get, put and delete there."
        return StorageError(Reason.STORAGE_FORBIDDEN, f"{self.location} refuses: {cause}. {fix}", final=False)

    def _unreachable_error(self, cause: str) -> StorageError:
        fix = "Check the server, and AWS_ENDPOINT_URL if it is not Amazon's."
        message = f"{self.location} cannot be reached: {cause}. {fix}"
        return StorageError(Reason.STORAGE_UNREACHABLE, message, final=False)


def _as_prefix(folder: str) -> str:
    """Returns the folder's name with one trailing slash, or an empty string for the root."""
    return f"{folder.rstrip('/')}/" if folder else ""


def _split_into_parts(chunks: Iterable[Bytes]) -> Iterator[bytes]:
    """Yields upload parts of equal size, as some stores require, and then a shorter one, which may be empty."""
    buffer = bytearray()
    for chunk in chunks:
        for start in range(0, len(chunk), CHUNK_BYTES):
            buffer += memoryview(chunk)[start : start + CHUNK_BYTES]
            if len(buffer) >= CHUNK_BYTES:
                yield bytes(memoryview(buffer)[:CHUNK_BYTES])
                del buffer[:CHUNK_BYTES]
    yield bytes(buffer)


def _map_concurrently(function: Callable[[Any], T], arguments: Iterable[Any]) -> Iterator[T]:
    """Maps on a few threads, in order. Unlike `Executor.map`, it reads arguments only as fast as results are used."""
    with ThreadPoolExecutor(CONNECTIONS_PER_FILE) as pool:
        running: deque[Future[T]] = deque()
        for argument in arguments:
            running.append(pool.submit(function, argument))
            if len(running) == CONNECTIONS_PER_FILE:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
