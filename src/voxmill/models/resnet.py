"""A ResNet (He et al., CVPR 2016) that sees each frame or section alone, and a decoder that sees them together."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from voxmill.errors import UserError, format_shape
from voxmill.models.levels import CONVOLUTIONS_PER_LEVEL, RESNETS, resnet_step
from voxmill.models.unet import LAYERS, convolutions

# The channels of the first convolution.
STEM = 64


class Block(nn.Module):
    """A residual block of two convolutions, or a bottleneck of three."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        # Each layer is given by its input channels, output channels, kernel size and stride.
        if bottleneck:
            layers = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            layers = [(inputs, width, 3, stride), (width, width, 3, 1)]
        for number, layer in enumerate(layers, start=1):
            self.add_module(f"conv{number}", _convolution(*layer))
            self.add_module(f"bn{number}", nn.BatchNorm2d(layer[1]))
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != self.outputs:
            self.downsample.extend([_convolution(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs)])

    def forward(self, features: Tensor) -> Tensor:
        """Return the rectified sum of the residual and the shortcut."""
        *layers, last, last_norm, downsample = self.children()
        residual = features
        for convolution, norm in zip(layers[::2], layers[1::2]):
            residual = norm(convolution(residual)).relu_()
        return (last_norm(last(residual)) + downsample(features)).relu_()


class Encoder(nn.Module):
    """The stem and the first `depth` stages. Its parts have the names that timm and torchvision give them."""

    def __init__(self, kind: str, inputs: int, depth: int) -> None:
        super().__init__()
        self.kind = kind
        counts, bottleneck = RESNETS[kind]
        self.conv1 = _convolution(inputs, STEM, 7, 2)
        self.bn1 = nn.BatchNorm2d(STEM)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.widths = [STEM]
        for stage, count in enumerate(counts[:depth]):
            blocks = [Block(self.widths[-1], STEM * 2**stage, 2 if stage else 1, bottleneck)]
            blocks += [Block(blocks[0].outputs, STEM * 2**stage, 1, bottleneck) for _ in range(count - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            self.widths.append(blocks[0].outputs)

    @property
    def reach(self) -> int:
        """The distance that the encoder's last features reach on each side, in voxels of the input."""
        reach = 0
        scale = 1
        for name, part in self.named_modules():
            if isinstance(part, nn.Conv2d | nn.MaxPool2d) and "downsample" not in name:
                padding, stride = (torch.tensor(value).max().item() for value in (part.padding, part.stride))
                reach = reach + int(padding) * scale
                scale = scale * int(stride)
        return reach

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the features of the stem and of each stage, at a half, a quarter, ... of the images' size."""
        first, norm, pool, *stages = self.children()
        features = [norm(first(images)).relu_()]
        for stage in stages:
            features.append(stage(features[-1] if len(features) > 1 else pool(features[0])))
        return features

    def take_pretrained(self, offered: Mapping[str, Tensor]) -> None:
        """Load pretrained weights, or raise a `UserError` if they are of another network.

        Weights for another number of input channels are spread evenly, so that a grey image gives the same features.
        """
        state = self.state_dict()
        offered = dict(offered)
        first = offered.get("conv1.weight")
        channels = self.conv1.in_channels
        if first is not None and first.ndim == 4 and first.shape[1] != channels:
            offered["conv1.weight"] = first.float().sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
        stages = tuple(f"{name}." for name, _ in self.named_children())
        wanted = [name for name in state if not name.endswith("num_batches_tracked")]
        faults = [f"they lack {name}" for name in wanted if name not in offered]
        faults += [f"they have a {name}" for name in offered if name.startswith(stages) and name not in state]
        faults += [
            f"their {name} is {format_shape(offered[name].shape)}, not {format_shape(state[name].shape)}"
            for name in wanted
            if name in offered and offered[name].shape != state[name].shape
        ]
        if faults:
            raise UserError(
                f"these are not the weights of a {self.kind} as timm and torchvision name them: {faults[0]}. "
                f"Check model.kind, or give others, such as timm/{self.kind}.a1_in1k."
            )
        self.load_state_dict({name: offered[name] for name in wanted}, strict=False)


class UpsamplingDecoder(nn.Module):
    """A decoder that upsamples the encoder's features, from the coarsest to the input's grid.

    The width doubles with each level down. The top level's kernels are flat, so they see one section.
    """

    def __init__(self, encoder_widths: list[int], outputs: int, width: int, ndim: int, per_section: bool) -> None:
        super().__init__()
        convolution, _, _, transposed, *_ = LAYERS[ndim]
        widths = [width * 2**level for level in range(len(encoder_widths))]
        double = (1, 2, 2)[-ndim:]
        self.kernels = [(3 if level and not per_section else 1, 3, 3)[-ndim:] for level in range(len(encoder_widths))]
        self.lateral = nn.ModuleList(
            convolution(incoming, outgoing, 1) for incoming, outgoing in zip(encoder_widths, widths)
        )
        self.unpool = nn.ModuleList(transposed(2 * channels, channels, double, double) for channels in widths[:-1])
        self.up = nn.ModuleList(map(convolutions, widths, widths, self.kernels))
        self.head = transposed(width, outputs, double, double)

    def forward(self, levels: list[Tensor]) -> Tensor:
        """Return logits from the encoder's features, which are listed from the finest to the coarsest."""
        features = self.up[-1](self.lateral[-1](levels[-1]))
        for level in reversed(range(len(self.unpool))):
            features = self.up[level](self.lateral[level](levels[level]) + self.unpool[level](features))
        return self.head(features)


class ResNet(nn.Module):
    """A ResNet encoder with an upsampling decoder, which gives logits on the input's grid."""

    def __init__(
        self, kind: str, inputs: int, outputs: int, ndim: int, width: int, depth: int, per_section: bool = False
    ) -> None:
        super().__init__()
        self.encoder = Encoder(kind, inputs, depth)
        self.decoder = UpsamplingDecoder(self.encoder.widths, outputs, width, ndim, per_section)
        self.step = resnet_step(depth, ndim)
        across = sum(CONVOLUTIONS_PER_LEVEL * (kernel[0] // 2) for kernel in self.decoder.kernels)
        within = self.encoder.reach + CONVOLUTIONS_PER_LEVEL * (2 * self.step[-1] - 2) + self.step[-1] - 1
        self.context = (across, within, within)[-ndim:]

        self.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        layout = torch.channels_last_3d if ndim == 3 else torch.channels_last
        self.decoder.to(memory_format=layout)  # type: ignore[call-overload]

    def forward(self, raw: Tensor) -> Tensor:
        """Return logits of shape `(batch, outputs, *space)`. In 3D, the encoder takes the sections as one batch."""
        if raw.ndim == 4:
            return self.decoder(self.encoder(raw.contiguous(memory_format=torch.channels_last)))
        images = raw.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last)
        return self.decoder([level.unflatten(0, (len(raw), -1)).transpose(1, 2) for level in self.encoder(images)])


def _convolution(inputs: int, outputs: int, side: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
