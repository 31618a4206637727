"""Chooses the storage backend for a location."""

from rljob.storage.backend import Fence, StorageBackend
from rljob.storage.volume import VolumeBackend


def open_backend(location: str, fence: Fence = lambda: None) -> StorageBackend:
    """Returns the backend for an s3:// URI or a file system path.

    The command line's script that deletes a stored run executes in that run's image, which may be of any release. It
    uses this function, and the backend's `location`, `names`, `sizes` and `remove`, so those names must not change.
    """
    if location.startswith("s3://"):
        from rljob.storage.bucket import BucketBackend  # botocore is slow to import.

        return BucketBackend(location, fence)
    return VolumeBackend(location, fence)
