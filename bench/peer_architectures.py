"""The models of architectures.lua, in PyTorch."""

import torch
import torch.nn.functional as F
from peer_common import Scale
from torch import Tensor, nn


class NextBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 7, padding=3, groups=width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.scale = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(self.conv(x).permute(0, 2, 3, 1))
        return x + (self.down(F.gelu(self.up(h))) * self.scale).permute(0, 3, 1, 2)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext(width: int) -> nn.Module:
    layers = [nn.Conv2d(3, width, 4, stride=4), ChannelNorm(width)]
    for stage, depth in enumerate((3, 3, 9, 3)):
        if stage > 0:
            layers += [ChannelNorm(width), nn.Conv2d(width, 2 * width, 2, stride=2)]
            width *= 2
        layers += [NextBlock(width) for _ in range(depth)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(width), nn.Linear(width, 1000)]
    return nn.Sequential(*layers, *head)


def normed_conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.expand = normed_conv(inputs, hidden, 1) if expansion > 1 else None
        self.filter = normed_conv(hidden, hidden, 3, stride, hidden)
        self.project = normed_conv(hidden, outputs, 1)
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(F.relu6(self.filter(F.relu6(self.expand(x)) if self.expand else x)))
        return x + y if self.is_residual else y


# Expansion, channels in eights, blocks, stride.
MOBILE_STAGES = [
    (1, 2, 1, 1),
    (6, 3, 2, 2),
    (6, 4, 3, 2),
    (6, 8, 4, 2),
    (6, 12, 3, 1),
    (6, 20, 3, 2),
    (6, 40, 1, 1),
]


def mobilenet(width: Scale) -> nn.Module:
    channels, last = 8 * width(4), 8 * width(160)
    layers = [normed_conv(3, channels, 3, 2), nn.ReLU6()]
    for expansion, eights, blocks, stride in MOBILE_STAGES:
        for i in range(blocks):
            layers.append(InvertedResidual(channels, 8 * width(eights), expansion, 1 if i else stride))
            channels = 8 * width(eights)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(last, 1000)]
    return nn.Sequential(*layers, normed_conv(channels, last, 1), nn.ReLU6(), *head)


class UBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(8, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(8, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.condition = nn.Linear(64, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x))) + self.condition(condition).view(len(x), -1, 1, 1)
        return self.skip(x) + self.conv2(F.silu(self.norm2(h)))


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem, self.condition = nn.Conv2d(3, width, 3, padding=1), nn.Linear(3, 64)
        self.downs = nn.ModuleList(UBlock(a * width, b * width) for a, b in ((1, 1), (1, 2), (2, 4)))
        self.middle = UBlock(4 * width, 4 * width)
        self.ups = nn.ModuleList(UBlock(a * width, b * width) for a, b in ((8, 2), (4, 1), (2, 1)))
        self.norm, self.head = nn.GroupNorm(8, width), nn.Conv2d(width, 16, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        x, condition, skips = self.stem(images), F.silu(self.condition(images.mean((2, 3)))), []
        for block in self.downs:
            skips.append(block(x, condition))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.middle(x, condition)
        for block in self.ups:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1), condition)
        return self.head(F.silu(self.norm(x))).permute(0, 2, 3, 1)


class Recommender(nn.Module):
    def __init__(self, fields: int, ids: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ids, 64) for _ in range(fields))
        self.top = nn.Sequential(
            nn.Linear(fields * (64 + fields), 512),
            nn.ReLU(),
            nn.Linear(512, 256),
            nn.ReLU(),
            nn.Linear(256, 2),
        )

    def forward(self, ids: Tensor) -> Tensor:
        x = torch.stack([embedding(ids[:, i]) for i, embedding in enumerate(self.tables)], 1)
        return self.top(torch.cat([x.flatten(1), x.bmm(x.mT).flatten(1)], 1))
