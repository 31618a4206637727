"""A run's folder in S3, or in a store that speaks its protocol. AWS's variables give the address and keys."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import botocore.session
from botocore import config, exceptions

from rljob.storage import aws_credentials, ownership
from rljob.storage.backend import PIECE_BYTES, Bytes, Checksum, Fence, Hasher, StorageError, Superseded
from rljob_api.base import Json
from rljob_api.reasons import Reason

T = TypeVar("T")
# One connection carries far less than a node's network can.
CONNECTIONS = 4
MISSING, OUTRUN = ("NoSuchKey", "404"), ("PreconditionFailed", "ConditionalRequestConflict")
SETTINGS = config.Config(
    connect_timeout=10,
    read_timeout=60,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=64,
    # Many other stores refuse the trailers in which botocore would send checksums. The manifests have their own.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class Bucket:
    renames = False

    def __init__(self, location: str, fence: Fence) -> None:
        self.location, self._fence = location, fence
        self._bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self._prefix = _as_folder(prefix)
        session = botocore.session.get_session()
        with self._getting_credentials():
            session.set_default_client_config(SETTINGS)  # For STS too.
            self._credentials: Any = session.get_credentials()
        with self._explained():
            self._client: Any = session.create_client("s3")

    def names(self, folder: str = "") -> list[str]:
        prefix = self._prefix + _as_folder(folder)
        found = {
            (each.get("Key") or each["Prefix"]).removeprefix(prefix).rstrip("/")
            for page in self._pages("list_objects_v2", Prefix=prefix, Delimiter="/")
            for each in page.get("Contents", []) + page.get("CommonPrefixes", [])
        }
        return sorted(found - {""})

    def sizes(self, folder: str) -> dict[str, int]:
        prefix = self._prefix + _as_folder(folder)
        listed = (each for page in self._pages("list_objects_v2", Prefix=prefix) for each in page.get("Contents", []))
        return {each["Key"].removeprefix(prefix): each["Size"] for each in listed if not each["Key"].endswith("/")}

    def read(self, name: str) -> Iterator[bytes]:
        def get(**wanted: str) -> bytes:
            with self._explained():
                content: bytes = self._call("get_object", name, **wanted)["Body"].read()
            return content

        def piece(start: int) -> bytes:
            return get(Range=f"bytes={start}-{start + PIECE_BYTES - 1}", IfMatch=head["ETag"])

        if (head := self._call("head_object", name))["ContentLength"] <= PIECE_BYTES:
            yield get()  # In one request it is whole, even if it has just been replaced.
        else:
            yield from _several_at_once(piece, range(0, head["ContentLength"], PIECE_BYTES))

    def write(self, name: str, pieces: Iterable[Bytes]) -> Checksum:
        tally = Hasher()
        parts = _in_parts(tally.over(pieces))
        if len(first := next(parts)) < PIECE_BYTES:
            self._commit("put_object", name, Body=first)
        else:
            self._write_parts(name, itertools.chain([first], filter(None, parts)))
        return tally.checksum

    def create(self, name: str, content: bytes) -> None:
        with contextlib.suppress(FileExistsError):
            try:
                self._call("head_object", name)  # For stores that ignore the condition.
            except FileNotFoundError:
                self._conditionally("put_object", name, {"IfNoneMatch": "*"}, Body=content)

    def remove(self, name: str) -> None:
        for each in [*(f"{name}/{inner}" for inner in self.sizes(name)), name]:
            with contextlib.suppress(FileNotFoundError):
                self._call("delete_object", each)

    def draft(self, folder: str, superseded: Superseded | None = None) -> str:
        older = [name for name in self.sizes(folder) if not superseded or superseded(name)]
        self._fence()
        for name in older:
            self._call("delete_object", f"{folder}/{name}")
        return folder

    def finish(self, draft: str, folder: str, superseded: Superseded | None = None) -> None:
        """Its files are in their places already."""

    def sweep(self, fence: Fence) -> None:
        begun: list[Json] = []
        with contextlib.suppress(StorageError):  # Many policies do not allow this listing.
            for page in self._pages("list_multipart_uploads", Prefix=self._prefix):
                begun += page.get("Uploads", [])
        fence()
        for upload in begun:
            if ownership.is_own_upload(name := upload["Key"].removeprefix(self._prefix)):
                self._abort(name, upload["UploadId"])

    def room(self) -> int | None:
        return None

    def _write_parts(self, name: str, parts: Iterable[bytes]) -> None:
        def send(numbered: tuple[int, bytes]) -> Json:
            number, part = numbered
            sent = self._call("upload_part", name, UploadId=upload, PartNumber=number, Body=part)
            return {"PartNumber": number, "ETag": sent["ETag"]}

        upload = self._call("create_multipart_upload", name)["UploadId"]
        try:
            listing = {"Parts": list(_several_at_once(send, enumerate(parts, 1)))}
            self._commit("complete_multipart_upload", name, UploadId=upload, MultipartUpload=listing)
        except BaseException:
            self._abort(name, upload)
            raise

    def _abort(self, name: str, upload: str) -> None:
        with contextlib.suppress(StorageError, FileNotFoundError):
            self._call("abort_multipart_upload", name, UploadId=upload)

    def _commit(self, method: str, name: str, **arguments: Any) -> None:
        """Whatever a later attempt writes either comes before the fence, or makes the condition fail."""
        try:
            condition = {"IfMatch": self._call("head_object", name)["ETag"]}
        except FileNotFoundError:
            condition = {"IfNoneMatch": "*"}
        self._fence()
        try:
            self._conditionally(method, name, condition, **arguments)
        except (FileExistsError, FileNotFoundError) as error:
            self._fence()
            raise self._unreachable(f"{name} changed while it was written") from error

    def _conditionally(self, method: str, name: str, condition: Json, **arguments: Any) -> None:
        try:
            self._call(method, name, **condition, **arguments)
        except NotImplementedError:
            self._call(method, name, **arguments)

    def _call(self, method: str, name: str, **arguments: Any) -> Any:
        self._refresh_credentials()
        with self._explained(conditional=method != "get_object"):
            return getattr(self._client, method)(Bucket=self._bucket, Key=self._prefix + name, **arguments)

    def _pages(self, method: str, **arguments: Any) -> Iterator[Json]:
        self._refresh_credentials()
        with self._explained():
            yield from self._client.get_paginator(method).paginate(Bucket=self._bucket, **arguments)

    def _refresh_credentials(self) -> None:
        """Left to a request, a failure to assume the role would look like the bucket's answer."""
        if self._credentials:
            with self._getting_credentials():
                self._credentials.get_frozen_credentials()

    @contextlib.contextmanager
    def _getting_credentials(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.ClientError, exceptions.BotoCoreError, OSError, ValueError, RuntimeError) as error:
            raise aws_credentials.trouble_of(error, self.location) from error

    @contextlib.contextmanager
    def _explained(self, conditional: bool = False) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
            if code in MISSING:
                raise FileNotFoundError(self.location) from error
            if conditional and code in OUTRUN:
                raise FileExistsError(self.location) from error
            if conditional and code == "NotImplemented":
                raise NotImplementedError(str(error)) from error
            if status in (301, 400, 401, 403, 404) and code not in ("RequestTimeout", "NoSuchUpload"):
                raise self._forbidden(f"HTTP {status}" if code == str(status) else code) from error
            raise self._unreachable(f"{code}, HTTP {status}") from error
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise self._forbidden("there are no credentials") from error
        except (exceptions.BotoCoreError, ValueError) as error:
            raise self._unreachable(type(error).__name__) from error

    def _forbidden(self, cause: str) -> StorageError:
        fix = (
            "Check that the bucket exists, and AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (in a cluster, in spec.pod)."
        )
        if self._credentials and self._credentials.method.startswith(("assume-role", "container-role", "iam-role")):
            fix = "Check that the bucket exists, and that the job's role may list, get, put and delete there."
        return StorageError(Reason.STORAGE_FORBIDDEN, f"{self.location} refuses: {cause}. {fix}", False)

    def _unreachable(self, cause: str) -> StorageError:
        fix = "Check the server, and AWS_ENDPOINT_URL if it is not Amazon's."
        return StorageError(Reason.STORAGE_UNREACHABLE, f"{self.location} cannot be reached: {cause}. {fix}", False)


def _as_folder(name: str) -> str:
    return f"{name.rstrip('/')}/" if name else ""


def _in_parts(pieces: Iterable[Bytes]) -> Iterator[bytes]:
    """All of one size, as some stores demand, and then a shorter one, which may be empty."""
    buffer = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), PIECE_BYTES):
            buffer += memoryview(piece)[start : start + PIECE_BYTES]
            if len(buffer) >= PIECE_BYTES:
                yield bytes(memoryview(buffer)[:PIECE_BYTES])
                del buffer[:PIECE_BYTES]
    yield bytes(buffer)


def _several_at_once(function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Unlike an executor's map, it takes items only as fast as their results are taken."""
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        running: deque[Future[T]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) == CONNECTIONS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
