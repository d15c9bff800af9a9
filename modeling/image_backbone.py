"""A ResNet or Swin-T under a feature pyramid, of which only the stride-4 level is finished.

No layer uses batch statistics, so an image's features do not depend on its batch.
"""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torchvision.models import swin_t
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FrozenBatchNorm2d, StochasticDepth

from modeling import exported
from modeling.backbone_weights import check_all_used, check_architecture, torchvision_name
from modeling.batch_norm import recomputed
from modeling.host_values import to_device
from modeling.window_attention import SwinBlock, WindowAttention
from trainyard.errors import UserError

STRIDE = 4
Kind = Literal["resnet_tiny", "resnet18", "resnet34", "resnet50", "swin_t"]
_RESNETS: dict[str, tuple[Any, int, tuple[int, ...]]] = {
    "resnet_tiny": (BasicBlock, 16, (1, 1, 1, 1)),
    "resnet18": (BasicBlock, 64, (2, 2, 2, 2)),
    "resnet34": (BasicBlock, 64, (3, 4, 6, 3)),
    "resnet50": (Bottleneck, 64, (3, 4, 6, 3)),
}
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@dataclass
class BackboneConfig:
    kind: Kind
    channels: int
    """Of the pyramid."""
    stages: int = 4
    pretrained: bool = False
    """A ResNet then keeps its batch norms frozen, and its first stage too. Otherwise it has group norms."""

    @property
    def has_frozen_weights(self) -> bool:
        return self.pretrained and self.kind in _RESNETS


class FrozenNorm(FrozenBatchNorm2d):
    """One kernel that keeps 16-bit activations 16-bit. torchvision's takes seven, and widens them to fp32."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return nn.functional.batch_norm(
            values, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


class ResNet(nn.Module):
    """Under torchvision's names, which timm shares."""

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        block, width, depths = _RESNETS[config.kind]
        norm: Any = FrozenNorm if config.pretrained else partial(nn.GroupNorm, 8)
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), norm(width)
        self.widths, inputs = [], width
        for stage, depth in enumerate(depths[: config.stages]):
            planes, stride = width * 2**stage, 2 if stage else 1
            outputs, shortcut = planes * block.expansion, None
            if stride > 1 or inputs != outputs:
                shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs))
            rest = [block(outputs, planes, norm_layer=norm) for _ in range(depth - 1)]
            self.add_module(
                f"layer{stage + 1}", nn.Sequential(block(inputs, planes, stride, shortcut, norm_layer=norm), *rest)
            )
            self.widths.append(inputs := outputs)
        if config.pretrained:
            for name in ("conv1", "layer1"):
                self.get_submodule(name).requires_grad_(False)

    def forward(self, images: torch.Tensor, recompute: bool) -> list[torch.Tensor]:
        levels = [nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)]
        for stage in range(len(self.widths)):
            layer = self.get_submodule(f"layer{stage + 1}")
            levels.append(recomputed(layer, levels[-1]) if recompute else layer(levels[-1]))
        return levels[1:]


class Swin(nn.Module):
    def __init__(self, config: BackboneConfig, drop_path: float) -> None:
        super().__init__()
        self.features = swin_t(block=partial(SwinBlock, attn_layer=WindowAttention)).features[: 2 * config.stages]
        for module in self.modules():
            if isinstance(module, StochasticDepth):
                module.p *= drop_path / 0.2  # torchvision's rates rise to 0.2
        self.widths = [96 * 2**stage for stage in range(config.stages)]
        self.level_norms = nn.ModuleList(map(nn.LayerNorm, self.widths))

    def forward(self, images: torch.Tensor, recompute: bool) -> list[torch.Tensor]:
        levels = []
        states = images
        for stage, norm in enumerate(self.level_norms):
            states = self.features[2 * stage](states)
            for block in self.features[2 * stage + 1]:
                layout = block.layout_for(states)
                states = recomputed(block, states, layout) if recompute else block(states, layout)
            levels.append(norm(states).permute(0, 3, 1, 2))
        return levels


class Smoothing(nn.Conv2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)

    def forward(self, level: torch.Tensor, boxes: torch.Tensor | None = None) -> torch.Tensor:
        """With `boxes`, only the output's mean over each. Both steps are linear, so the cheap one can come first."""
        if boxes is None:
            return super().forward(level)
        images, channels, rows, columns = level.shape
        count = boxes.shape[0]  # `len` would fix the number in an ONNX graph.
        # A batched product wants groups of one size and one image each. The list of boxes is cut at each multiple of
        # the mean count and at each new image. That at most doubles the work, however uneven the counts are.
        group_size = max((count + images - 1) // images, 1)
        groups = 2 * images - 1
        index = torch.arange(count, device=boxes.device)
        group_of_box = index // group_size + boxes[:, 0]
        slots = index + boxes[:, 0] * group_size
        image_of_group = boxes.new_zeros(groups).scatter_(0, group_of_box, boxes[:, 0])

        def in_groups(shares: torch.Tensor) -> torch.Tensor:
            empty = level.new_zeros(groups * group_size, *shares.shape[1:])
            return empty.index_copy_(0, slots, shares.to(level.dtype))

        down = in_groups(_shares(boxes[:, 2::2], rows)).view(groups, group_size * 3, rows)
        across = in_groups(_shares(boxes[:, 1::2], columns))  # [slots, 3, columns]
        cells = level.permute(0, 2, 3, 1).flatten(2).index_select(0, image_of_group)
        strips = (down @ cells).view(groups * group_size, 3, columns, channels)
        means = (across[:, None] @ strips).index_select(0, slots)  # [boxes, 3, 3, channels]
        return nn.functional.linear(means.permute(0, 3, 1, 2).flatten(1), self.weight.flatten(1), self.bias)


def _shares(spans: torch.Tensor, size: int) -> torch.Tensor:
    """[spans, 3, size]: each cell's weight in the mean over a span, as the three taps of a kernel see it."""
    starts, ends = spans.T[..., None, None]
    cells = torch.arange(size, device=spans.device) - torch.arange(-1, 2, device=spans.device)[:, None]
    return ((starts <= cells) & (cells < ends)) / (ends - starts)


def _doubled(level: torch.Tensor) -> torch.Tensor:
    """Nearest-neighbour upsampling, channels last. CUDA's autocast would run `interpolate` in fp32."""
    images, channels, rows, columns = level.shape
    repeated = level.permute(0, 2, 3, 1)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
    return repeated.reshape(images, 2 * rows, 2 * columns, channels).permute(0, 3, 1, 2)


class ImageBackbone(nn.Module):
    def __init__(self, config: BackboneConfig, drop_path: float = 0.0) -> None:
        super().__init__()
        self.body = Swin(config, drop_path) if config.kind == "swin_t" else ResNet(config)
        self.laterals = nn.ModuleList(nn.Conv2d(width, config.channels, 1) for width in self.body.widths)
        self.output = Smoothing(config.channels)
        self.recompute = False

    def forward(self, images: torch.Tensor, boxes: torch.Tensor | None = None) -> list[torch.Tensor]:
        """From RGB bytes as [images, height, width, 3] to levels as [images, channels, rows, columns], finest first.

        `boxes` are rows of (image, x1, y1, x2, y2) in cells, image by image. They turn the first level into
        [boxes, channels].
        """
        mean, deviation = to_device([_IMAGENET_MEAN, _IMAGENET_DEVIATION], images.device)
        pixels = ((images - mean) / deviation).permute(0, 3, 1, 2)
        levels = self.body(pixels, self.recompute and torch.is_grad_enabled())
        merged = [self.laterals[-1](levels[-1])]
        for level, lateral in zip(levels[-2::-1], list(self.laterals)[-2::-1], strict=True):
            above = _doubled(merged[0])[..., : level.shape[2], : level.shape[3]]
            merged.insert(0, lateral(level) + above)
        return [self.output(merged[0], boxes), *merged[1:]]

    def blocks(self) -> list[nn.Module]:
        """The repeated modules, which are worth compiling."""
        return [module for module in self.modules() if isinstance(module, BasicBlock | Bottleneck | SwinBlock)]

    def load_imagenet(self, file: Path) -> None:
        fresh = self.body.state_dict()
        own = [name for name in fresh if not re.search("level_norms|relative_position_index", name)]
        stored = {torchvision_name(name): tensor for name, tensor in exported.read_weights(file).items()}
        for name in own:
            if name not in stored or stored[name].shape != fresh[name].shape:
                raise UserError(f"--backbone_weights: {file} is not for this --backbone: it has no fitting {name}")
        self.body.load_state_dict({name: stored[name] for name in own}, strict=False)


def check_imagenet_file(config: BackboneConfig, file: Path) -> None:
    """Refuses the weights of a related network, which would load and give other features. It reads no tensor."""
    check_architecture(file, config.kind)
    with torch.device("meta"):
        whole = ImageBackbone(replace(config, stages=4))
    check_all_used(file, config.kind, whole.body.state_dict().keys())
