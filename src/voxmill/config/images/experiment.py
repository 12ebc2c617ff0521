"""What images add to an experiment, its model and its training."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializeAsAny, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from voxmill.config.images.augment import Augment
from voxmill.config.images.datasets import TAKEN_NAMES, ImageDataset, Unit, VoxelSize
from voxmill.config.network import Depth, ModelConfig, Width
from voxmill.config.schema import Experiment
from voxmill.config.training import OptimizerConfig, Precision, TrainingConfig
from voxmill.models.levels import RESNET_STAGES, RESNETS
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
    Unkeyed,
    config_error,
)
from voxmill.tasks import ImageTask

OF_BOTH = ("width", "depth", "per_section")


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

    built_in = {"unet": (*OF_BOTH, "pooling", "stride"), **dict.fromkeys(RESNETS, (*OF_BOTH, "pretrained"))}
    for_any_kind = ("kind", "inputs")

    @property
    def further_inputs(self) -> list[str]:
        """The further arrays that a built-in network takes as more channels, after raw's."""
        return list(self.inputs.values())[1:] if self.is_built_in else []

    @property
    def is_resnet(self) -> bool:
        return self.kind in RESNETS

    @model_validator(mode="after")
    def _has_those_stages(self) -> Self:
        if self.is_resnet and (self.depth or 0) > RESNET_STAGES:
            raise config_error(f"a ResNet has {RESNET_STAGES} stages. Give at most that.", "depth")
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
