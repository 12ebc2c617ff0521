"""Settings that name the user's own code, and the values that are passed to it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from voxmill.config.reading import UnquotedText
from voxmill.settings import Auto, BaseConfig, PositiveInt, SchemaAlternative, config_error

SAVED_MODEL = ".pt2"


def is_import_path(kind: str) -> bool:
    return "." in kind or ":" in kind


def _typed(value: Any) -> Any:
    """No schema says what these are, so text without quotes is read as YAML 1.2 reads it.

    >>> _typed({"rate": UnquotedText("1e-4"), "sides": [UnquotedText("010"), UnquotedText("true")], "quoted": "3"})
    {'rate': 0.0001, 'sides': [10, True], 'quoted': '3'}
    """
    if isinstance(value, dict):
        return {str(key): _typed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, UnquotedText):
        return value
    if re.fullmatch(r"[-+]?\d{1,100}", value):
        return int(value)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value) and math.isfinite(float(value)):
        return float(value)
    if value.lower() in ("yes", "no", "on", "off") or re.fullmatch(r"[-+]?\.(inf|nan)|[-+.\d]+e\+?\d+", value.lower()):
        raise config_error(
            f"{value} could be read in two ways. Write true, false or a finite number, or put it in quotes."
        )
    return {"true": True, "false": False, "null": None}.get(value.lower(), None if value == "None" else str(value))


def _by_parameter(given: Any) -> Any:
    wired = _typed(dict(enumerate(given)) if isinstance(given, list) else given)
    for name, source in wired.items() if isinstance(wired, dict) else ():
        if isinstance(source, dict) and list(source) != ["constant"]:
            raise config_error("give a name, a number, a list of numbers, or {constant: VALUE}.", key=name)
        if isinstance(source, list) and not _is_numeric(source):
            raise config_error("a list here becomes a tensor, so give numbers, or write {constant: [...]}.", key=name)
    return wired


def _is_numeric(values: Any) -> bool:
    return all(map(_is_numeric, values)) if isinstance(values, list) else isinstance(values, int | float)


def _tensor_name(name: str) -> str:
    if not re.fullmatch(r"\w+([.-]\w+)*", name):
        raise config_error(f'"{name}" cannot name a tensor. Use letters, digits and underscores.')
    return name


Arguments = Annotated[dict[str, Any], BeforeValidator(_typed)]
Wiring = Annotated[dict[str, Any], BeforeValidator(_by_parameter), SchemaAlternative('{"type": "array"}')]
TensorName = Annotated[str, AfterValidator(_tensor_name)]


# The settings of the model and the loss.


# These come from labels, which a prediction must do without.
FROM_LABELS = ("gt", "target", "weight")
Width = Annotated[PositiveInt, Field(le=1024)]
Depth = Auto[Annotated[PositiveInt, Field(le=8)]]


@dataclass(frozen=True)
class ModelFamily:
    """A kind of built-in network. Each kind of data has a subclass, which says how it is built, and a table of them."""

    settings: Sequence[str]
    """The names of the settings under `model` that it takes. With `args`, it may take any of its own there."""


class ModelConfig(BaseConfig):
    kind: str
    args: Arguments = {}
    """Arguments for your own model."""
    inputs: Wiring = {}
    """What `forward` gets, by name or by position."""
    outputs: list[TensorName] = []
    """Names for what it returns, in order."""
    output: TensorName | None = None
    """The one that the task reads."""

    families: ClassVar[Mapping[str, ModelFamily]]
    """The built-in networks, by `kind`."""
    for_any_kind: ClassVar[tuple[str, ...]] = ("kind",)

    @property
    def is_built_in(self) -> bool:
        return self.kind in self.families

    @property
    def is_saved(self) -> bool:
        return self.kind.lower().endswith(SAVED_MODEL)

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if not self.is_built_in and not is_import_path(self.kind):
            choices = f"{', '.join(self.families)}, FILE.py:NAME or FILE{SAVED_MODEL}"
            raise config_error(f'there is no model "{self.kind}". Give {choices}.', "kind")
        for name, field in type(self).model_fields.items():
            if name in self.for_any_kind or getattr(self, name) == field.default:
                continue
            takers = [kind for kind, family in self.families.items() if name in family.settings]
            if self.is_built_in and not takers:
                raise config_error("this is for a model of your own. Name that in `kind`, or remove this.", name)
            if name == "args" and not self.is_built_in:
                continue
            if takers and not self.is_built_in:
                raise config_error("this is for the built-in models. Give your model's arguments under `args`.", name)
            if takers and self.kind not in takers:
                raise config_error(f"this is for {', '.join(takers)}. Change `kind`, or remove this.", name)
        if self.is_saved and self.args:
            raise config_error("a saved model takes no arguments. Remove them.", "args")
        if len(set(self.outputs)) < len(self.outputs):
            raise config_error("a name occurs twice. Give each output its own.", "outputs")
        return self


class LossConfig(BaseConfig):
    """Plain text in its place is its `kind`."""

    kind: str | None = None
    """The import path of a class or a function. Without one, it is the task's."""
    args: Arguments = {}
    """Arguments for your own loss."""
    inputs: Wiring = {}
    """What it gets, by name or by position."""

    shorthand = "kind"

    @model_validator(mode="after")
    def _is_importable(self) -> Self:
        if self.kind and not is_import_path(self.kind):
            raise config_error(
                f'there is no loss "{self.kind}". Give FILE.py:NAME or a path like torch.nn.L1Loss.', "kind"
            )
        if self.args and not self.kind:
            raise config_error("the task's loss takes no arguments. Name your own in `kind`.", "args")
        return self
