"""Settings of the volume into which a model is downloaded once for all of a job's pods."""

from rljob_api.base import ObjectName, StrictModel, ValidationRule
from rljob_api.spec.pods import Quantity


class ModelCacheSpec(StrictModel):
    """A volume that pods can share, into which a model from the Hugging Face Hub is downloaded once."""

    claim_name: ObjectName | None = None
    """The name of an existing ReadWriteMany PersistentVolumeClaim. The models go into its folder rljob-models."""
    storage_class_name: ObjectName | None = None
    """A StorageClass that can provision ReadWriteMany volumes. The operator creates one PersistentVolumeClaim of it in
    each namespace, which the jobs there share, and never deletes it.
    """
    size: Quantity | None = None
    """The size with which that PersistentVolumeClaim is first created. Defaults to 500Gi."""
    disabled: bool | None = None
    """Whether to use no cache, so that each pod downloads the model in each attempt. Defaults to false."""

    rules = (
        ValidationRule(
            "modelCache takes only one of claimName, storageClassName and disabled: true",
            "[has(self.claimName), has(self.storageClassName), has(self.disabled) && self.disabled]"
            ".filter(given, given).size() <= 1",
            lambda self: sum(map(bool, (self.claim_name, self.storage_class_name, self.disabled))) <= 1,
        ),
        ValidationRule(
            "modelCache.size applies only to a claim that is created: set storageClassName too",
            "!has(self.size) || has(self.storageClassName)",
            lambda self: self.size is None or self.storage_class_name is not None,
        ),
    )

    @property
    def names_a_volume(self) -> bool:
        return bool(self.claim_name or self.storage_class_name)
