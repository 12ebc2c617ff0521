"""The settings of the model and the loss, which may name the user's own code and the values passed to it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from voxmill.config.reading import UnquotedText
from voxmill.settings import Auto, BaseConfig, PositiveInt, SchemaAlternative, Unkeyed, config_error

SAVED_MODEL = ".pt2"
# These tensors come from labels, which a prediction must do without.
FROM_LABELS = ("gt", "target", "weight")
Width = Annotated[PositiveInt, Field(le=1024)]
Depth = Auto[Annotated[PositiveInt, Field(le=8)]]


def is_import_path(kind: str) -> bool:
    """Tell whether a `kind` names code or a file, rather than something built in."""
    return "." in kind or ":" in kind


def _typed(value: Any) -> Any:
    """Convert unquoted text in a value as YAML 1.2 reads it, since no schema gives the types of the user's arguments.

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
    """Check the `inputs` of a model or loss, and return them by the parameter's name or position."""
    sources = _typed(dict(enumerate(given)) if isinstance(given, list) else given)
    if not isinstance(sources, dict):
        return sources
    for name, source in sources.items():
        if isinstance(source, dict) and list(source) != ["constant"]:
            raise config_error("give a name, a number, a list of numbers, or {constant: VALUE}.", key=name)
        if isinstance(source, list) and not _is_numeric(source):
            raise config_error("a list here becomes a tensor, so give numbers, or write {constant: [...]}.", key=name)
    return sources


def _is_numeric(values: Any) -> bool:
    return all(map(_is_numeric, values)) if isinstance(values, list) else isinstance(values, int | float)


def _tensor_name(name: str) -> str:
    if not re.fullmatch(r"\w+([.-]\w+)*", name):
        raise config_error(f'"{name}" cannot name a tensor. Use letters, digits and underscores.')
    return name


Arguments = Annotated[dict[str, Any], BeforeValidator(_typed)]
Wiring = Annotated[dict[str, Any], BeforeValidator(_by_parameter), SchemaAlternative('{"type": "array"}')]
TensorName = Annotated[str, AfterValidator(_tensor_name)]


@dataclass(frozen=True)
class ModelFamily:
    """A kind of built-in network. Each kind of data has a subclass, which says how it is built, and a table of them."""

    settings: Sequence[str]
    """The names of the settings under `model` that it takes. With `args`, it may take any of its own there."""


class ModelConfig(BaseConfig):
    """The settings of the model, whatever the kind of data."""

    kind: str
    source: Annotated[str | None, Field(alias="from"), Unkeyed] = None
    """A finished model to apply, so that nothing is trained: results/NAME/model, a run's folder, or a model.pt."""
    trust_code: Annotated[bool, Unkeyed] = False
    """Whether that finished model may run code of its own."""
    args: Arguments = {}
    """The keyword arguments that your own model is built with."""
    inputs: Wiring = {}
    """The inputs that the model's `forward` gets, by name or by position."""
    outputs: list[TensorName] = []
    """The names for what your own model returns, in order."""
    output: TensorName | None = None
    """The name of the model's output that the task reads."""

    families: ClassVar[Mapping[str, ModelFamily]]
    """The built-in networks, by `kind`."""
    for_any_kind: ClassVar[tuple[str, ...]] = ("kind",)

    @property
    def is_built_in(self) -> bool:
        """Whether `kind` names a built-in network."""
        return self.kind in self.families

    @property
    def is_saved(self) -> bool:
        """Whether `kind` names a file that torch.export saved."""
        return self.kind.lower().endswith(SAVED_MODEL)

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.source:
            if stated := sorted(self.keyed()):
                raise config_error("a finished model brings its own settings. Remove this, or `from`.", stated[0])
            return self
        if self.trust_code:
            raise config_error("this is for a finished model. Name that in `from`, or remove this.", "trust_code")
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
    """The settings of the loss. Plain text in their place is its `kind`."""

    kind: str | None = None
    """The import path of your own loss, a class or a function. Without one, the task's loss is used."""
    args: Arguments = {}
    """The keyword arguments for your own loss."""
    inputs: Wiring = {}
    """The inputs that the loss gets, by name or by position."""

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
