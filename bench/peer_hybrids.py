"""The models of hybrids.lua, in PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class MixerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.tokens = nn.LayerNorm(width), mlp(196, width // 2)
        self.norm2, self.channels = nn.LayerNorm(width), mlp(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.tokens(self.norm1(x).mT).mT
        return x + self.channels(self.norm2(x))


class Mixer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        self.blocks = nn.Sequential(*(MixerBlock(width) for _ in range(3)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 1000)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(images).flatten(2).mT).mean(1))


def to_windows(x: Tensor) -> Tensor:
    across, channels = x.shape[1] // 7, x.shape[3]
    return x.view(-1, across, 7, across, 7, channels).transpose(2, 3).reshape(-1, 49, channels)


def differences(x: Tensor) -> Tensor:
    return x.unsqueeze(-1) - x.unsqueeze(-2)


class SwinBlock(nn.Module):
    def __init__(self, width: int, side: int, shift: int) -> None:
        super().__init__()
        self.heads, self.shift = width // 32, shift
        self.norm1, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.norm2, self.mlp = nn.LayerNorm(width), mlp(width, 4 * width)
        self.biases = nn.Parameter(torch.randn(169, self.heads) * 0.02)
        token, wrapped = torch.arange(49), (torch.arange(side) >= side - shift).float()
        self.offsets = nn.Buffer(differences(token // 7 * 13 + token % 7).flatten() + 84)
        region = to_windows(2 * wrapped.view(1, side, 1, 1) + wrapped.view(1, 1, side, 1)).squeeze(2)
        self.mask = nn.Buffer((differences(region) != 0).float().unsqueeze(1) * -100)

    def attend(self, windows: Tensor) -> Tensor:
        q, k, v = self.qkv(windows).view(-1, 49, 3, self.heads, 32).permute(2, 0, 3, 1, 4).unbind(0)
        bias = self.biases[self.offsets].view(49, 49, -1).permute(2, 0, 1).contiguous()
        scores = (q * 32**-0.5) @ k.mT + bias
        if self.shift > 0:
            scores = (scores.view(-1, len(self.mask), self.heads, 49, 49) + self.mask).flatten(0, 1)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        h, across, shift = self.norm1(x), x.shape[1] // 7, self.shift
        h = self.attend(to_windows(h.roll((-shift, -shift), (1, 2)) if shift else h))
        h = h.view(len(x), across, across, 7, 7, -1).transpose(2, 3).reshape(x.shape)
        x = x + (h.roll((shift, shift), (1, 2)) if shift else h)
        return x + self.mlp(self.norm2(x))


class Merge(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.reduce = nn.LayerNorm(4 * width), nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.reduce(self.norm(torch.cat([x[:, i % 2 :: 2, i // 2 :: 2] for i in range(4)], -1)))


class Swin(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, width, 4, stride=4), nn.Linear(4 * width, 1000)
        self.stages = nn.Sequential(
            nn.LayerNorm(width),
            SwinBlock(width, 56, 3),
            Merge(width),
            SwinBlock(2 * width, 28, 0),
            Merge(2 * width),
            SwinBlock(4 * width, 14, 3),
            nn.LayerNorm(4 * width),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(self.patches(images).permute(0, 2, 3, 1)).mean((1, 2)))


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        centered = x - x.mean(-1, True)
        return self.gain * centered / (centered.pow(2).mean(-1, True) + 1e-5).sqrt() + self.shift


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.q, self.k = Norm(width), nn.Linear(width, width), nn.Linear(width, width)
        self.v, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor, memory: Tensor | None = None, hidden: Tensor | None = None) -> Tensor:
        def heads(y: Tensor) -> Tensor:
            return y.view(len(y), y.shape[1], -1, 64).transpose(1, 2)

        h = self.norm(x)
        source = h if memory is None else memory
        scores = heads(self.q(h)) @ heads(self.k(source)).mT / 8
        weights = (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(-1)
        return x + self.out((weights @ heads(self.v(source))).transpose(1, 2).flatten(2))


class Whisper(nn.Module):
    def __init__(self, width: int, ids: Tensor) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(80, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, padding=1, stride=2)
        self.positions, self.tokens = nn.Parameter(torch.randn(750, width) * 0.02), nn.Embedding(5001, width)
        self.listen, self.recall, self.consult = Attention(width), Attention(width), Attention(width)
        self.encode = nn.Sequential(Norm(width), mlp(width, 4 * width))
        self.decode = nn.Sequential(Norm(width), mlp(width, 4 * width))
        self.norm, self.head = Norm(width), nn.Sequential(Norm(width), nn.Linear(width, 5001))
        self.ids, self.future = nn.Buffer(ids), nn.Buffer(torch.ones(100, 100).triu(1).bool())

    def forward(self, spectrogram: Tensor) -> Tensor:
        sound = F.gelu(self.conv2(F.gelu(self.conv1(spectrogram)))).mT
        sound = self.listen(sound + self.positions)
        x = self.recall(self.tokens(self.ids), None, self.future)
        x = self.consult(x, self.norm(sound + self.encode(sound)))
        return self.head(x + self.decode(x))
