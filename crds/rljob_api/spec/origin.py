"""The checkpoint that a job starts from."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator

from rljob_api.base import ObjectName, Rule, Settings, Text


def _check_choice(value: Any) -> int | str:
    if value in ("best", "latest") or (type(value) is int and value >= 1):
        chosen: int | str = value
        return chosen
    raise ValueError(f"{value!r} is not best, latest or a step")


class From(Settings):
    job: ObjectName | None = None
    """An RLJob in the same namespace."""
    sweep: ObjectName | None = None
    """An RLSweep in the same namespace, which stands for its best trial. The job waits for it to end."""
    path: Text | None = Field(None, max_length=4096)
    """A run's or a local sweep's folder, or one checkpoint: a path, pvc://CLAIM/PATH or s3://BUCKET/PATH."""
    checkpoint: Annotated[int | str, PlainValidator(_check_choice, json_schema_input_type=int | str)] | None = Field(
        None, json_schema_extra={"pattern": "^(best|latest)$", "minimum": 1}
    )
    """best, latest or a step. By default latest."""
    resume: bool | None = None
    """Whether to go on with its optimizer, its step and its place in the data. By default false: only its weights."""

    rules = (
        Rule(
            "from takes exactly one of job, sweep and path",
            "[has(self.job), has(self.sweep), has(self.path)].exists_one(given, given)",
            lambda self: [self.job, self.sweep, self.path].count(None) == 2,
        ),
    )
