"""Settings for `spec.from`, the checkpoint that a job starts from."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator

from rljob_api.base import NonEmptyStr, ObjectName, StrictModel, ValidationRule


def _check_checkpoint(value: Any) -> int | str:
    if value in ("best", "latest") or (type(value) is int and value >= 1):
        chosen: int | str = value
        return chosen
    raise ValueError(f"{value!r} is not best, latest or a step")


class FromSpec(StrictModel):
    """A reference to another run's checkpoint."""

    job: ObjectName | None = None
    """The name of an RLJob in the same namespace, or the name or ID of a stored run that `rljob runs` lists."""
    sweep: ObjectName | None = None
    """The name of an RLSweep in the same namespace, whose best trial is used. The job waits for the sweep to end."""
    path: NonEmptyStr | None = Field(None, max_length=4096)
    """A run folder, a local sweep's folder or a single checkpoint, as a path, pvc://CLAIM/PATH or s3://BUCKET/PATH."""
    checkpoint: Annotated[int | str, PlainValidator(_check_checkpoint, json_schema_input_type=int | str)] | None = (
        Field(None, json_schema_extra={"pattern": "^(best|latest)$", "minimum": 1})
    )
    """The checkpoint to use: `best`, `latest` or a step number. Defaults to `latest`."""
    resume: bool | None = None
    """Whether to continue that run: to restore its optimizer state, step and position in the data, and to inherit its
    `seed`, `algorithm`, `sampling` and `evaluation`. `spec.steps` then includes the steps already trained. Defaults to
    false, which loads only the weights and starts at step 0.
    """

    rules = (
        ValidationRule(
            "from takes exactly one of job, sweep and path",
            "[has(self.job), has(self.sweep), has(self.path)].exists_one(given, given)",
            lambda self: [self.job, self.sweep, self.path].count(None) == 2,
        ),
    )
