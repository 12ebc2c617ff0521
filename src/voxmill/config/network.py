"""The settings of the model and the loss."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from voxmill.config.imported import SAVED_MODEL, Arguments, TensorName, Wiring, is_import_path
from voxmill.settings import Auto, BaseConfig, PositiveInt, config_error

# These come from labels, which a prediction must do without.
FROM_LABELS = ("gt", "target", "weight")
Width = Annotated[PositiveInt, Field(le=1024)]
Depth = Auto[Annotated[PositiveInt, Field(le=8)]]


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

    built_in: ClassVar[dict[str, tuple[str, ...]]]
    """The settings that each built-in kind takes."""
    for_any_kind: ClassVar[tuple[str, ...]] = ("kind",)

    @property
    def is_built_in(self) -> bool:
        return self.kind in self.built_in

    @property
    def is_saved(self) -> bool:
        return self.kind.lower().endswith(SAVED_MODEL)

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if not self.is_built_in and not is_import_path(self.kind):
            choices = f"{', '.join(self.built_in)}, FILE.py:NAME or FILE{SAVED_MODEL}"
            raise config_error(f'there is no model "{self.kind}". Give {choices}.', "kind")
        for name, field in type(self).model_fields.items():
            if name in self.for_any_kind or getattr(self, name) == field.default:
                continue
            takers = [kind for kind, taken in self.built_in.items() if name in taken]
            if self.is_built_in and not takers:
                raise config_error("this is for a model of your own. Name that in `kind`, or remove this.", name)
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
