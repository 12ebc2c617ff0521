"""The settings of the model and the loss."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from voxmill.config.imported import SAVED_MODEL, Arguments, TensorName, Wiring, is_import_path
from voxmill.settings import Auto, Count, Length, Positive, Section, Sides, problem

OF_THE_UNET = ("width", "depth", "pooling", "per_section")


class Model(Section):
    kind: str = "unet"
    """`unet`, the import path of a class or factory, or a file that torch.export saved."""
    width: Annotated[Positive, Field(le=1024)] = 8
    """The U-Net's feature maps at the top level; they double with each level."""
    depth: Auto[Annotated[Positive, Field(le=8)]] = None
    """The U-Net's number of levels."""
    pooling: Auto[Annotated[list[Sides], Field(max_length=7)]] = None
    """The U-Net's factor along each axis from each level to the next."""
    per_section: bool = False
    """The U-Net sees each section or frame on its own."""
    args: Arguments = {}
    inputs: Wiring = {}
    """What `forward` gets, by name or by position."""
    outputs: list[TensorName] = []
    """Names for what it returns, in order."""
    output: TensorName | None = None
    """The one that the task reads."""
    activated: bool = False
    """That output is the prediction itself: the model ends in its own sigmoid."""
    output_voxel_size: Auto[list[Length]] = None
    step: Sides | None = None
    """Inputs may grow by multiples of this."""
    context: list[Count] | None = None
    """How far an output can be from an input that it depends on."""

    @property
    def is_unet(self) -> bool:
        return self.kind == "unet"

    @property
    def is_saved(self) -> bool:
        return self.kind.lower().endswith(SAVED_MODEL)

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if not self.is_unet and not is_import_path(self.kind):
            raise problem(f'there is no model "{self.kind}". Give unet, FILE.py:NAME or FILE{SAVED_MODEL}.', "kind")
        for name in self.keyed().keys() - {"kind"}:
            if self.is_unet and name not in OF_THE_UNET:
                raise problem("this is for a model of your own. Name that in `kind`, or remove this.", name)
            if not self.is_unet and name in OF_THE_UNET:
                raise problem("this is for the built-in U-Net. Give your model's arguments under `args`.", name)
        if self.is_saved and self.args:
            raise problem("a saved model takes no arguments. Remove them.", "args")
        if len(set(self.outputs)) < len(self.outputs):
            raise problem("a name occurs twice. Give each output its own.", "outputs")
        return self


class Loss(Section):
    """Plain text in its place is its `kind`."""

    kind: str | None = None
    """The import path of a class or a function. Without one, it is the task's."""
    args: Arguments = {}
    inputs: Wiring = {}

    shorthand = "kind"

    @model_validator(mode="after")
    def _is_importable(self) -> Self:
        if self.kind and not is_import_path(self.kind):
            raise problem(f'there is no loss "{self.kind}". Give FILE.py:NAME or a path like torch.nn.L1Loss.', "kind")
        if self.args and not self.kind:
            raise problem("the task's loss takes no arguments. Name your own in `kind`.", "args")
        return self
