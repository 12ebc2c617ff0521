"""The building blocks of every section of a config: the base class, shared field types, and helpers for settings."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from voxmill.errors import UserError, format_value, suggest

T = TypeVar("T")
MOST_CANDIDATES = 10_000


class Unkeyed:
    """A marker for a setting that is left out of a run's key, so that changing it starts no new run."""


class Derived(NamedTuple):
    """The value that was derived from the data for an `auto` setting, with the reason for it."""

    value: Any
    reason: str


def config_error(message: str, key: str = "") -> PydanticCustomError:
    """Return the error for a validator to raise about its section, or about `key` within that section.

    The user sees `message` as it is, without pydantic's wording.
    """
    return PydanticCustomError("voxmill", "{message}", {"key": key, "message": message})


@dataclass(frozen=True)
class SchemaAlternative:
    """An annotation that adds to the JSON Schema the second form that a field's validator accepts."""

    form: str | None = None
    """The JSON Schema of that form, as text. `None` stands for a single entry in place of a list."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> dict[str, Any]:
        usual_schema = handler(core_schema)
        return {"anyOf": [usual_schema, json.loads(self.form) if self.form else usual_schema["items"]]}


def _scientific(value: Any) -> Any:
    """Turn text such as `1e4` into a whole number, and leave any other value as it is."""
    try:
        number = Decimal(value) if isinstance(value, str) else None
    except InvalidOperation:
        return value
    if number is None or not number.is_finite():
        return value
    if number.adjusted() > 15:
        raise config_error(f"{value} is too large.")
    return int(number) if number == number.to_integral_value() else value


def parse_switch(given: Any) -> Any:
    """Turn `true` into a section with its defaults, and `false` into no section."""
    switch: dict[str, Any] = {"true": {}, "yes": {}, "on": {}, "false": None, "no": None, "off": None}
    return switch.get(str(given).lower(), given)


def _folder_name(name: str) -> str:
    """Return the name in Unicode's composed form, or refuse it if it cannot name a folder."""
    name = unicodedata.normalize("NFC", name)
    if not re.fullmatch(r"\w([\w .-]{0,62}\w)?", name) or ".." in name:
        raise config_error(
            f'"{name}" cannot name a folder. Use up to 64 letters, digits and underscores, '
            "with spaces, dots or hyphens only between them."
        )
    return name


Int = Annotated[int, BeforeValidator(_scientific)]
NonNegativeInt = Annotated[Int, Field(ge=0)]
PositiveInt = Annotated[Int, Field(gt=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Sides = Annotated[list[PositiveInt], Field(min_length=2, max_length=3)]
Auto = Annotated[
    T | None, BeforeValidator(lambda value: None if value == "auto" else value), SchemaAlternative('{"const": "auto"}')
]
"""A setting that may be `auto`, which is read as `None`."""
Switch = Annotated[T | None, BeforeValidator(parse_switch), SchemaAlternative('{"type": "boolean"}')]
"""A section that `true` switches on with its defaults, and `false` switches off."""
Name = Annotated[str, AfterValidator(_folder_name)]
# Ids have up to 64 bits, and files may hold negative values to ignore.
LabelValue = Annotated[int, Field(ge=-(2**63), lt=2**64)]
OneOrMore = Annotated[
    list[T],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    SchemaAlternative(),
]
"""A list whose brackets may be left out if it has one entry."""


class BaseConfig(BaseModel):
    """A section of settings that refuses unknown keys. A setting that is `None` is absent or derived from the data."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
    )

    shorthand: ClassVar[str | None] = None
    """The key that plain text in place of the section stands for."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """Expand the shorthand, refuse unknown keys, and drop the keys whose value is null."""
        if isinstance(given, BaseConfig):
            return given
        if cls.shorthand and isinstance(given, str):
            return {cls.shorthand: given}
        if not isinstance(given, dict):
            keys = ", ".join(cls._keys())
            raise config_error(f"{format_value(given)} has the wrong type. Give `key: value` pairs, of {keys}.")
        for key in given:
            if key not in cls._keys():
                raise config_error(f"unknown key. {cls._way_out(str(key))}", key=str(key))
        return {key: value for key, value in given.items() if value is not None}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> dict[str, Any]:
        reference = handler(core_schema)
        schema = handler.resolve_ref_schema(reference)
        types = ["object", "null", "string"] if cls.shorthand else ["object", "null"]
        schema |= {"additionalProperties": False, "type": types}
        return reference

    @classmethod
    def _way_out(cls, key: str) -> str:
        """Return the advice for an unknown key: where it belongs, or which key was probably meant."""
        if (head := key.split(".")[0]) in cls.model_fields:
            return f'Nest it under "{head}". Only a sweep takes dotted keys.'
        for name, field in cls.model_fields.items():
            if isinstance(field.default, BaseConfig) and key in type(field.default).model_fields:
                return f'It belongs under "{name}".'
        return suggest(key, cls._keys())

    @classmethod
    def _keys(cls) -> list[str]:
        """Return the keys that a config may have here. One that Python reserves is the alias of a field."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    def keyed(self) -> dict[str, Any]:
        """Return the settings that go into the key of a run or of a shared result.

        Defaults stay out, so that a setting that a new version adds retrains nothing.
        """
        settings = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if Unkeyed in field.metadata or value == field.default:
                continue
            if not isinstance(value, BaseConfig):
                settings[name] = value
            elif (inner := value.keyed()) or field.default is None:
                settings[name] = inner
        return settings

    def unkeyed(self, prefix: str = "") -> Iterator[str]:
        """Yield the dotted names of the settings that are marked `Unkeyed`."""
        for name, field in type(self).model_fields.items():
            if Unkeyed in field.metadata:
                yield prefix + (field.alias or name)
            elif isinstance(value := getattr(self, name), BaseConfig):
                yield from value.unkeyed(f"{prefix}{name}.")


class CandidateGrid(BaseConfig):
    """Settings whose lists are tried in all their combinations."""

    @model_validator(mode="after")
    def _within_the_limit(self) -> Self:
        counts = {name: len(values) for name, values in self.keyed().items() if isinstance(values, list)}
        if (combinations := math.prod(counts.values())) > MOST_CANDIDATES:
            raise config_error(
                f"the values of {', '.join(counts)} make {combinations:,} combinations, and the limit is "
                f"{MOST_CANDIDATES:,}. Each is decoded and scored, so give fewer."
            )
        return self


def world_length(key: str, given: float | None, voxel: float, bounds: tuple[float, float, float]) -> float:
    """Return the length that was given, in world units, or else the default.

    Args:
        key: The setting's dotted key, for the error if the length is out of bounds.
        given: The setting's value.
        voxel: The length of one voxel, in world units.
        bounds: The least, the default and the greatest length, in voxels.
    """
    least, default, most = (voxels * voxel for voxels in bounds)
    if given and not least <= given <= most:
        raise UserError(
            f"{given:g} is {given / voxel:.3g} voxels. It is in world units: give "
            f"{least:g} to {most:g}, such as {default:g}.",
            key=key,
        )
    return given or default


def fitted_length(wanted: float, voxel: float, least: float, most: float) -> float:
    """Return a length in world units, clamped to between `least` and `most` voxels and rounded to two digits.

    >>> fitted_length(34.4, 4.6, 2, 16), fitted_length(1, 4.6, 2, 16)
    (34.0, 9.2)
    """
    return float(f"{min(max(wanted, least * voxel), most * voxel):.2g}")


def lies_under(key: str, sections: Iterable[str]) -> bool:
    """Return whether a dotted key is one of `sections`, or lies within one.

    >>> lies_under("task.decoder.min_size", ["task.decoder"]), lies_under("training.devices", ["training.device"])
    (True, False)
    """
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def flatten(settings: Mapping[str, Any], prefix: str = "", keep_empty: bool = False) -> dict[str, Any]:
    """Return nested settings by their dotted keys. With `keep_empty`, an empty section is kept as a value.

    >>> flatten({"training": {"optimizer": {"lr": 0.1}, "patch": [8, 8]}})
    {'training.optimizer.lr': 0.1, 'training.patch': [8, 8]}
    """
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        is_section = isinstance(value, dict) and (value or not keep_empty)
        flat |= flatten(value, f"{prefix}{key}.", keep_empty) if is_section else {f"{prefix}{key}": value}
    return flat
