"""Mounts a PersistentVolumeClaim in a pod that may have a volume of that claim already."""

from rljob_api.base import Json
from rljob_api.launch import CONTAINER
from rljob_operator.resources.merge import merge


def with_claim(pod: Json, claim: str, volume_name: str, mount: Json) -> Json:
    """Returns the pod with the claim mounted in its main container. `mount` is a volume mount without its name.

    An existing volume of the claim is reused, because the kubelet cannot mount one claim as two volumes. The new
    mount is writable unless it says otherwise, while the existing mounts of a read-only volume stay read-only.
    """
    existing = (
        volume for volume in pod["spec"]["volumes"] if volume.get("persistentVolumeClaim", {}).get("claimName") == claim
    )
    volume: Json = next(existing, {"name": volume_name, "persistentVolumeClaim": {"claimName": claim}})
    if volume["persistentVolumeClaim"].get("readOnly") and not mount.get("readOnly"):
        pod = _with_read_only_mounts(pod, volume["name"])
        volume = volume | {"persistentVolumeClaim": {"claimName": claim}}
    container = {"name": CONTAINER, "volumeMounts": [{"name": volume["name"], **mount}]}
    merged: Json = merge(pod, {"spec": {"volumes": [volume], "containers": [container]}})
    return merged


def _with_read_only_mounts(pod: Json, volume_name: str) -> Json:
    patch = {
        field: [
            {"name": container["name"], "volumeMounts": [mount | {"readOnly": True} for mount in mounts]}
            for container in pod["spec"][field]
            if (mounts := [mount for mount in container.get("volumeMounts", []) if mount["name"] == volume_name])
        ]
        for field in ("containers", "initContainers")
        if field in pod["spec"]
    }
    merged: Json = merge(pod, {"spec": patch})
    return merged
