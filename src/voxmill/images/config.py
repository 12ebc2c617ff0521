"""The settings of augmentation. Any of them can be combined. Lengths are in world units."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    SerializeAsAny,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from voxmill.config.experiment import Experiment
from voxmill.config.model import Depth, ModelConfig, Width
from voxmill.config.training import OptimizerConfig, Precision, TrainingConfig
from voxmill.errors import UserError, format_value
from voxmill.images.dataset_config import TAKEN_NAMES, ImageDataset, Unit, VoxelSize
from voxmill.images.families import FAMILIES
from voxmill.images.family import ImageModelFamily
from voxmill.sampling.augment import Augmentation, Intensity, Warping, movable_axes
from voxmill.settings import (
    Auto,
    BaseConfig,
    Int,
    Name,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    SchemaAlternative,
    Share,
    Sides,
    Switch,
    Unkeyed,
    config_error,
    parse_switch,
    world_length,
)
from voxmill.tasks import ImageTask
from voxmill.volumes.flip_transpose import AxisGroups
from voxmill.volumes.geometry import Geometry

# In the finest voxels: the least, the default and the most.
SPACING = (4, 32, 4096)
MISALIGNMENT = (1, 8, 256)
BLUR = (0.3, 1, 16)
OF_SECTIONS = ("intensity_per_section", "missing_sections", "faint_sections", "misaligned_sections")
STRENGTHS = ("scale", "intensity_scale", "intensity_shift", "gamma", "noise", "blur", "colour", "hot_pixels")


def _all_or_some_axes(given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Read a lone `y` or `t` as that axis, and not as "yes" or "true"."""
    try:
        return handler([given] if given in ("t", "z", "y", "x") else given)
    except ValidationError:
        raise config_error(f"{format_value(given)} is not allowed. Give true, false, or axes such as [y, x].") from None


class Elastic(BaseConfig):
    """`true` in its place takes the defaults."""

    spacing: Auto[PositiveFloat] = None
    """Between the control points of a smooth random warp; by default 32 voxels."""
    jitter: Auto[PositiveFloat] = None
    """The standard deviation of their movement; by default an eighth of the spacing."""


class Augment(BaseConfig):
    """`false` in its place turns all off."""

    mirror: Auto[Annotated[bool | list[Literal["t", "z", "y", "x"]], WrapValidator(_all_or_some_axes)]] = None
    """Mirror all axes, or those in a list, each half of the time. By default, the labels decide which."""
    swap: Auto[bool] = None
    """Swap axes of equal voxel size."""
    rotate: Annotated[float, Field(ge=0, le=180)] = 0
    """By up to this many degrees, either way; 180 gives any angle."""
    scale: Auto[Share] = None
    """Magnify or reduce by up to 1 + this."""
    elastic: Switch[Elastic] = None
    """Bend the patch smoothly."""
    warp_share: Share = 0.5
    """The share of the patches that `rotate`, `scale` and `elastic` act on."""
    intensity_scale: Auto[Share] = None
    """Contrast changes by up to this share."""
    intensity_shift: Auto[Annotated[float, Field(ge=0)]] = None
    """Brightness changes by up to this many standard deviations."""
    intensity_per_section: bool = False
    """Draw those two for each section."""
    gamma: Auto[Share] = None
    """The exponent, or its inverse, is up to 1 + this."""
    noise: Auto[Annotated[float, Field(ge=0, le=3)]] = None
    """Gaussian, of up to this many standard deviations."""
    blur: Auto[Annotated[float, Field(ge=0)]] = None
    """Gaussian, with a standard deviation of up to this length."""
    colour: Auto[Share] = None
    """Each channel gains or loses up to this share of each other channel."""
    intensity_share: Auto[Share] = None
    """The chance for a patch to get each of `gamma`, `noise`, `blur` and `colour`."""
    hot_pixels: Auto[Share] = None
    """The chance for a patch to get a few hot or dead pixels."""
    missing_sections: Share = 0
    """The chance for each section to be blank."""
    faint_sections: Share = 0
    """The chance for each to have a tenth of its contrast."""
    misaligned_sections: Share = 0
    """The chance for each to slip sideways, alone or with all that follow."""
    misalignment: Auto[PositiveFloat] = None
    """The longest slip; by default 8 voxels."""
    frame_stride: OneOrMore[Annotated[PositiveInt, Field(le=64)]] = [1]
    """A clip takes every frame, every second, and so on. With several values, each clip draws one."""

    @model_validator(mode="before")
    @classmethod
    def _switched_off(cls, given: Any) -> Any:
        nothing = {"mirror": False, "swap": False} | dict.fromkeys(STRENGTHS, 0)
        return nothing if parse_switch(given) is None else parse_switch(given)

    @property
    def warps(self) -> bool:
        bends = self.warp_share and (self.rotate or self.scale or self.elastic)
        return bool(self.misaligned_sections or bends or max(self.frame_stride) > 1)

    def mirrored_axes(self, geometry: Geometry) -> list[str]:
        if not isinstance(self.mirror, list):
            return list(geometry.axes) if self.mirror else []
        for axis in self.mirror:
            if axis not in geometry.axes:
                raise UserError(
                    f"the data have no axis {axis}. Choose from {', '.join(geometry.axes)}.",
                    key="training.augment.mirror",
                )
        return list(self.mirror)

    def on(self, geometry: Geometry, swappable: AxisGroups) -> Augmentation:
        """Return the augmentation for such data, in which settings that are still `auto` are off.

        Raises a `UserError` if the settings do not fit the data.
        """
        for name in OF_SECTIONS:
            if getattr(self, name) and geometry.ndim == 2:
                raise UserError("these data are 2D, and have no sections. Remove it.", key=f"training.augment.{name}")
        if max(self.frame_stride) > 1 and "t" not in geometry.axes:
            raise UserError(
                "these data have no time. Remove it, or give `axes: tyx`.", key="training.augment.frame_stride"
            )
        voxel = min(geometry.spacing)
        blur = world_length("training.augment.blur", self.blur, voxel, BLUR) if self.blur else 0
        intensity = Intensity(
            scale=self.intensity_scale or 0,
            shift=self.intensity_shift or 0,
            per_section=self.intensity_per_section,
            gamma=self.gamma or 0,
            noise=self.noise or 0,
            blur=[along * blur / size for along, size in zip(movable_axes(geometry), geometry.spacing)],
            missing=self.missing_sections,
            faint=self.faint_sections,
            colour=self.colour or 0,
            hot_pixels=self.hot_pixels or 0,
            share=1 if self.intensity_share is None else self.intensity_share,
        )
        slips = (
            self.misaligned_sections,
            world_length("training.augment.misalignment", self.misalignment, voxel, MISALIGNMENT),
        )
        warping = Warping(geometry, self.warp_share, self.rotate, self.scale or 0, *self._bending(voxel), *slips)
        mirrored = [axis in self.mirrored_axes(geometry) for axis in geometry.axes]
        turns = mirrored, swappable if self.swap else []
        return Augmentation(*turns, intensity, warping if self.warps else None, self.frame_stride)

    def _bending(self, voxel: float) -> tuple[float, float]:
        if not self.elastic:
            return math.inf, 0
        spacing = world_length("training.augment.elastic.spacing", self.elastic.spacing, voxel, SPACING)
        if (jitter := self.elastic.jitter or spacing / 8) > spacing / 2:
            raise UserError(
                f"{jitter:g} would fold the image, at a spacing of {spacing:g}. Give at most half of that.",
                key="training.augment.elastic.jitter",
            )
        return spacing, jitter


# What images add to an experiment, its model and its training.


class ImageModelConfig(ModelConfig):
    kind: str = "unet"
    """`unet`, `resnet18`, `resnet34`, `resnet50`, `resnet101`, an import path, or a file that torch.export saved."""
    width: Auto[Width] = None
    """The feature maps at the top level of the U-Net, or of a ResNet's decoder; they double with each level."""
    depth: Depth = None
    """The U-Net's number of levels, or how many of a ResNet's four stages are used."""
    pooling: Auto[Annotated[list[Sides], Field(max_length=7)]] = None
    """The U-Net's factor along each axis from each level to the next."""
    stride: Auto[Sides] = None
    """The U-Net takes this many voxels along each axis into one at its top level, and still predicts each."""
    per_section: Auto[bool] = None
    """The network sees each section or frame on its own."""
    pretrained: Annotated[str | None, Unkeyed] = None
    """A ResNet's encoder starts from this file, or this model on the Hugging Face hub. Keys hold its content."""
    activated: bool = False
    """That output is the prediction itself: the model ends in its own sigmoid."""
    output_voxel_size: Auto[list[PositiveFloat]] = None
    """Of your model's output, in world units, if a trial cannot show it."""
    step: Sides | None = None
    """Inputs may grow by multiples of this."""
    context: list[NonNegativeInt] | None = None
    """How far an output can be from an input that it depends on."""

    families: ClassVar[Mapping[str, ImageModelFamily]] = FAMILIES
    for_any_kind = ("kind", "inputs")

    @property
    def further_inputs(self) -> list[str]:
        """The further arrays that a built-in network takes as more channels, after raw's."""
        return list(self.inputs.values())[1:] if self.is_built_in else []

    @model_validator(mode="after")
    def _suits_its_family(self) -> Self:
        if self.is_built_in:
            self.families[self.kind].check(self)
        return self

    @model_validator(mode="after")
    def _takes_arrays_as_channels(self) -> Self:
        if not self.is_built_in or not self.inputs:
            return self
        is_list = list(self.inputs) == [str(place) for place in range(len(self.inputs))]
        are_arrays = all(isinstance(name, str) and name not in TAKEN_NAMES for name in self.further_inputs)
        if not is_list or self.inputs["0"] != "raw" or not are_arrays:
            raise config_error(
                "a built-in network takes raw, and then any of a dataset's `arrays`: [raw, prior].", "inputs"
            )
        if self.pretrained and self.further_inputs:
            raise config_error(
                "pretrained weights are for raw alone. Remove either them or the further arrays.", "inputs"
            )
        return self


class Normalise(BaseConfig):
    """The network gets (raw - mean) / std."""

    mean: float
    """The network gets (raw − mean) / std."""
    std: PositiveFloat
    """In the units of raw."""


def _mode_or_values(given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Check the one form that was meant, so that a message names its fault alone."""
    if not isinstance(given, str):
        return Normalise.model_validate(given)
    if given not in ("image", "dataset"):
        raise config_error(f'"{given}" is no way to normalise. Give auto, image, dataset, or {{mean: ..., std: ...}}.')
    return handler(given)


class ImageOptimizerConfig(OptimizerConfig):
    """Plain text in its place is its `kind`."""

    lr: Auto[PositiveFloat] = None  # type: ignore[assignment]
    """The learning rate: by default 0.01 for a small built-in network with SOAP, and otherwise 0.003."""


class ImageTrainingConfig(TrainingConfig):
    optimizer: ImageOptimizerConfig = ImageOptimizerConfig()
    patch: Auto[Sides] = None
    """The input, in voxels along (z,) y, x, and for a video first a clip's frames."""
    budget_mib: Annotated[PositiveInt, Field(le=2**20)] = 80
    """The memory for a step's activations, which an `auto` width, patch and batch size are fitted to."""
    normalise: Auto[Annotated[Literal["image", "dataset"] | Normalise, WrapValidator(_mode_or_values)]] = None
    """`image` scales each image by its own range. `dataset`, or a mean and std, treat all alike, as CT needs."""
    favour_rare: Auto[Share] = None
    """This share of the patches is drawn around a voxel of some class, each class as often as any other."""
    augment: Annotated[Augment, SchemaAlternative('{"type": "boolean"}')] = Augment()
    """Random changes to each patch; `false` turns all off. Lengths are in world units."""


class PredictionConfig(BaseConfig):
    block: Annotated[Auto[Sides], Unkeyed] = None
    """Voxels predicted at once, by default about 1024² or 128³. It changes memory and speed, not the result."""
    segment_block: Auto[Sides] = None
    """Voxels segmented at once. The blocks' objects are joined, nearly as one block would have them."""
    mirrors: bool = False
    """Average the predictions on the mirror images that training used."""
    precision: Precision = "fp32"
    """As in training."""
    zarr_format: Annotated[Int, Field(ge=2, le=3)] = 3
    """2 gives OME-Zarr 0.4, for older viewers."""
    export: OneOrMore[Literal["tiff", "hdf5", "nifti", "ctc"]] | None = None
    """Also write the results in these formats. By default, NIfTI inputs get NIfTI results."""


class ImageExperiment(Experiment):
    datasets: Annotated[dict[Name, ImageDataset], Field(min_length=1), Unkeyed]
    voxel_size: Annotated[Auto[VoxelSize], Unkeyed] = None
    """Along (z,) y, x. All datasets are resampled to it; by default it is that of most training data."""
    unit: Annotated[Unit | None, Unkeyed] = None
    """Of that voxel size, and of all lengths in the config."""
    task: SerializeAsAny[ImageTask]
    model: ImageModelConfig = ImageModelConfig()
    training: ImageTrainingConfig = ImageTrainingConfig()
    prediction: Annotated[PredictionConfig, Unkeyed] = PredictionConfig()

    @property
    def stated_directional(self) -> dict[str, bool]:
        """For each further array of which a dataset says so, whether it is directional. One `true` suffices."""
        stated = [(name, own.directional) for dataset in self.datasets.values() for name, own in dataset.arrays.items()]
        return {name: (name, True) in stated for name, directional in stated if directional is not None}
