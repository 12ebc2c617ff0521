"""The settings of the model and the loss."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from voxmill.config.imported import SAVED_MODEL, Arguments, TensorName, Wiring, is_import_path
from voxmill.models.levels import RESNET_STAGES, RESNETS
from voxmill.settings import Auto, Count, Length, Positive, Section, Sides, Unkeyed, problem

OF_BOTH = ("width", "depth", "per_section")
BUILT_IN = {"unet": (*OF_BOTH, "pooling"), **dict.fromkeys(RESNETS, (*OF_BOTH, "pretrained"))}


class Model(Section):
    kind: str = "unet"
    """`unet`, `resnet18`, `resnet34`, `resnet50`, `resnet101`, an import path, or a file that torch.export saved."""
    width: Annotated[Positive, Field(le=1024)] = 8
    """The feature maps at the top level of the U-Net, or of a ResNet's decoder; they double with each level."""
    depth: Auto[Annotated[Positive, Field(le=8)]] = None
    """The U-Net's number of levels, or how many of a ResNet's four stages are used."""
    pooling: Auto[Annotated[list[Sides], Field(max_length=7)]] = None
    """The U-Net's factor along each axis from each level to the next."""
    per_section: bool = False
    """The network sees each section or frame on its own."""
    pretrained: Annotated[str | None, Unkeyed] = None
    """A ResNet's encoder starts from this file, or this model on the Hugging Face hub. Keys hold its content."""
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
    def is_built_in(self) -> bool:
        return self.kind in BUILT_IN

    @property
    def is_resnet(self) -> bool:
        return self.kind in RESNETS

    @property
    def is_saved(self) -> bool:
        return self.kind.lower().endswith(SAVED_MODEL)

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if not self.is_built_in and not is_import_path(self.kind):
            choices = f"{', '.join(BUILT_IN)}, FILE.py:NAME or FILE{SAVED_MODEL}"
            raise problem(f'there is no model "{self.kind}". Give {choices}.', "kind")
        for name in sorted({*self.keyed(), *["pretrained"] * bool(self.pretrained)} - {"kind"}):
            takers = [kind for kind, taken in BUILT_IN.items() if name in taken]
            if self.is_built_in and not takers:
                raise problem("this is for a model of your own. Name that in `kind`, or remove this.", name)
            if takers and not self.is_built_in:
                raise problem("this is for the built-in models. Give your model's arguments under `args`.", name)
            if takers and self.kind not in takers:
                raise problem(f"this is for {', '.join(takers)}. Change `kind`, or remove this.", name)
        if self.is_resnet and (self.depth or 0) > RESNET_STAGES:
            raise problem(f"a ResNet has {RESNET_STAGES} stages. Give at most that.", "depth")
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
