"""What all models share: camelCase names, Kubernetes' value types, and rules across fields."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from pydantic.alias_generators import to_camel

Json = dict[str, Any]


class Record(BaseModel):
    """Data that a program wrote. Unknown fields are ignored, since a newer release may have written it."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        frozen=True,
    )

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


@dataclass(frozen=True)
class Rule:
    """One rule across fields, in CEL for the API server and in Python for everyone else."""

    message: str
    cel: str
    holds: Callable[[Any], bool]


class Settings(Record):
    """Data that a person wrote. It is as strict as the API server: no unknown fields, and no "5" for 5."""

    model_config = ConfigDict(extra="forbid", strict=True, validate_by_name=False, allow_inf_nan=False)

    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = {field.alias for field in cls.model_fields.values()}
        return {key: value for key, value in data.items() if value is not None or key not in known}

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise ValueError(rule.message)
        return self

    def as_written(self) -> Json:
        """Only the fields that were given, without defaults."""
        return self.model_dump(mode="json", exclude_unset=True)


# Marks a default that depends on the kind of job. The CRD leaves it out, or the API server would store it as if set.
NOT_STORED: Json = {"notStored": True}


@dataclass(frozen=True)
class Matching:
    """Annotates a string with a pattern whose error says in words what is expected."""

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


_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
DURATION = Matching(r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$", "a duration such as 90s, 10m or 1h30m", 32)


def seconds(duration: str) -> float:
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(r"([0-9.]+)(ms|s|m|h)", duration))


Duration = Annotated[str, DURATION]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Text = Annotated[str, Field(min_length=1)]
ObjectName = Annotated[str, Matching(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", "a name of a-z, 0-9, - and .", 253)]
PythonObject = Annotated[
    str, Matching(r"^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$", "of the form module:attribute", 253)
]
