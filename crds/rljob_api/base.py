"""Base classes and value types of all API models: camelCase names, Kubernetes formats and cross-field rules."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from pydantic.alias_generators import to_camel

Json = dict[str, Any]


class ApiModel(BaseModel):
    """Base class of data that a program writes. Unknown fields are ignored, as a newer release may have added them."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        frozen=True,
    )

    def to_json(self) -> Json:
        """Returns the model as a JSON-compatible dict with camelCase keys, omitting fields that are None."""
        return self.model_dump(mode="json", exclude_none=True)

    def updated(self, **changes: Any) -> Self:
        """Returns a copy with the given fields replaced. The new values are not validated."""
        return self.model_copy(update=changes)


@dataclass(frozen=True)
class ValidationRule:
    """A validation rule across fields, written twice: in CEL for the API server, and in Python for everything else."""

    message: str
    cel: str
    predicate: Callable[[Any], bool]
    """The Python form of `cel`. It takes the model, and returns whether it is valid."""


class StrictModel(ApiModel):
    """Base class of data that a user writes.

    Validation is as strict as the API server's: it rejects unknown fields, and does not convert "5" to 5.
    """

    model_config = ConfigDict(extra="forbid", strict=True, validate_by_name=False, allow_inf_nan=False)

    rules: ClassVar[tuple[ValidationRule, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, data: Any) -> Any:
        """Drops known fields that are null, as the API server does. Unknown ones are kept, to be reported."""
        if not isinstance(data, dict):
            return data
        aliases = {field.alias for field in cls.model_fields.values()}
        return {key: value for key, value in data.items() if value is not None or key not in aliases}

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.predicate(self):
                raise ValueError(rule.message)
        return self

    def as_written(self) -> Json:
        """Returns a JSON-compatible dict of only the fields that the user set, without defaults."""
        return self.model_dump(mode="json", exclude_unset=True)


# Marks a field whose default the CRD omits, because the API server would store it as if the user had set it. That would
# be wrong if the default depends on other fields, if an unset field is inherited or a set one is rejected in some jobs,
# or if a job's image may be of a release that does not know the field.
NO_CRD_DEFAULT: Json = {"notStored": True}


@dataclass(frozen=True)
class StringPattern:
    """An `Annotated` constraint that a string matches a pattern. Its error describes the expected format in words."""

    pattern: str
    expected: str
    max_length: int

    def check(self, text: str) -> str:
        if len(text) > self.max_length or not re.fullmatch(self.pattern, text):
            raise ValueError(f"{text[:80]!r} is not {self.expected}")
        return text

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return AfterValidator(self.check).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, *_: Any) -> Json:
        return {"type": "string", "pattern": self.pattern, "maxLength": self.max_length}


_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
DURATION = StringPattern(r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$", "a duration such as 90s, 10m or 1h30m", 32)


def parse_duration(duration: str) -> float:
    """Converts a duration such as "1h30m" to seconds."""
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(r"([0-9.]+)(ms|s|m|h)", duration))


Duration = Annotated[str, DURATION]
# A positive number that fits in an int32.
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
NonEmptyStr = Annotated[str, Field(min_length=1)]
ObjectName = Annotated[str, StringPattern(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", "a name of a-z, 0-9, - and .", 253)]
PythonObject = Annotated[
    str, StringPattern(r"^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$", "of the form module:attribute", 253)
]
