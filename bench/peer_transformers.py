"""The models of transformers.lua, in PyTorch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from peer_common import Scale
from torch import Tensor, nn


@dataclass
class LlamaShape:
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    hidden: int
    vocab: int
    context: int
    rank: int = 0


SHAPES = {
    "llama": (12, 16, 4, 64, 2816, 32000),
    "moe": (8, 16, 4, 64, 1024, 32000),
    "llama-cpu": (4, 4, 2, 64, 704, 4096),
    "lora-cpu": (4, 8, 2, 64, 1408, 4096),
    "moe-cpu": (4, 4, 2, 64, 256, 4096),
    "1b": (16, 32, 8, 64, 8192, 128256),
    "8b": (32, 32, 8, 128, 14336, 128256),
}


def llama_shape(name: str, width: Scale, context: int, rank: int = 0) -> LlamaShape:
    layers, heads, kv_heads, head_width, hidden, vocab = SHAPES[name]
    return LlamaShape(
        layers,
        width(kv_heads) * heads // kv_heads,
        width(kv_heads),
        head_width,
        64 * width(hidden // 64),
        64 * width(vocab // 64),
        context,
        rank,
    )


class Lora(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False)
        self.down, self.up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x)) * 2


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class LlamaBlock(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()

        def linear(inputs: int, outputs: int) -> nn.Module:
            return Lora(inputs, outputs, shape.rank) if shape.rank else nn.Linear(inputs, outputs, bias=False)

        width, kv_width = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
        self.head_width = shape.head_width
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.k, self.v = linear(width, width), linear(width, kv_width), linear(width, kv_width)
        self.out, self.down = linear(width, width), linear(shape.hidden, width)
        self.gate, self.up = linear(width, shape.hidden), linear(width, shape.hidden)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: tuple[Tensor, ...] | None) -> Tensor:
        h = self.norm1(x)
        q, k, v = (
            layer(h).view(*x.shape[:2], -1, self.head_width).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        cos, sin = cos.to(q.dtype), sin.to(q.dtype)
        q, k, mask = rotate(q, cos, sin), rotate(k, cos, sin), None
        if cache is not None:
            keys, values, position, mask = cache
            k, v = keys.index_copy_(2, position, k), values.index_copy_(2, position, v)
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=cache is None, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.feed_forward(self.norm2(x))

    def feed_forward(self, h: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(h)) * self.up(h))


EXPERTS, CHOSEN = 16, 2


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """PyTorch's autocast leaves grouped_mm alone, so this does its casts."""
    dtype = torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else x.dtype
    return F.grouped_mm(x.to(dtype), weights.to(dtype).mT, offs=ends)


class MixtureBlock(LlamaBlock):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__(shape)
        width = shape.heads * shape.head_width
        del self.gate, self.up, self.down
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.gates_ups = nn.Parameter(torch.randn(EXPERTS, 2 * shape.hidden, width) * 0.02)
        self.downs = nn.Parameter(torch.randn(EXPERTS, width, shape.hidden) * 0.02)

    def feed_forward(self, h: Tensor) -> Tensor:
        tokens = h.flatten(0, 1)
        shares, chosen = self.router(tokens).softmax(-1).topk(CHOSEN)
        experts, order = chosen.flatten().sort()
        ends = (experts <= torch.arange(EXPERTS, device=h.device).unsqueeze(1)).sum(1, dtype=torch.int32)
        gate, up = grouped_linear(tokens[order // CHOSEN], self.gates_ups, ends).chunk(2, -1)
        y = grouped_linear(F.silu(gate) * up, self.downs, ends)
        places = torch.zeros_like(order).scatter_(0, order, torch.arange(len(order), device=h.device))
        return (y[places].unflatten(0, chosen.shape) * shares.unsqueeze(2)).sum(1).view_as(h)


class Llama(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, shape: LlamaShape, block: type[LlamaBlock] = LlamaBlock) -> None:
        super().__init__()
        width = shape.heads * shape.head_width
        self.tokens = nn.Embedding(shape.vocab, width)
        self.blocks = nn.ModuleList(block(shape) for _ in range(shape.layers))
        self.norm, self.head = nn.RMSNorm(width, 1e-5), nn.Linear(width, shape.vocab, bias=False)
        rates = 10000 ** (torch.arange(0, shape.head_width, 2) / -shape.head_width)
        angles = torch.arange(shape.context).float().outer(torch.cat([rates, rates]))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(
        self, ids: Tensor, caches: list[list[Tensor]] | None = None, position: Tensor | None = None
    ) -> Tensor:
        x, cos, sin, mask = self.tokens(ids), self.cos, self.sin, None
        if position is not None:
            cos, sin = cos.index_select(0, position), sin.index_select(0, position)
            mask = (torch.arange(len(self.cos), device=ids.device) <= position).view(1, 1, 1, -1)
        for i, block in enumerate(self.blocks):
            x = block(x, cos, sin, (*caches[i], position, mask) if caches else None)
        return self.head(self.norm(x))


class EncoderBlock(nn.Module):
    def __init__(self, heads: int, head_width: int, dropout: float) -> None:
        super().__init__()
        width = heads * head_width
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def attend(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (
            layer(x).view(*x.shape[:2], self.heads, -1).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        y = F.scaled_dot_product_attention(q, k, v, mask, self.dropout.p)
        return self.dropout(self.out(y.transpose(1, 2).flatten(2)))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.down(F.gelu(self.up(x))))


class BertBlock(EncoderBlock):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.norm1(x + self.attend(x, mask))
        return self.norm2(x + self.feed_forward(x))


class Bert(nn.Module):
    def __init__(self, layers: int, heads: int, head_width: int) -> None:
        super().__init__()
        width = heads * head_width
        self.tokens, self.positions = nn.Embedding(30522, width), nn.Embedding(512, width)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        self.blocks = nn.ModuleList(BertBlock(heads, head_width, 0.1) for _ in range(layers))
        self.head = nn.Linear(width, 2)

    def forward(self, ids: Tensor) -> Tensor:
        mask = (ids != 0).view(len(ids), 1, 1, -1)
        x = self.dropout(self.norm(self.tokens(ids) + self.positions.weight[: ids.shape[1]]))
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x[:, 0])


def padded_batch(batch: int, length: int) -> tuple[Tensor, Tensor]:
    is_padding = torch.arange(length) >= torch.randint((length + 1) // 2, length + 1, (batch, 1))
    return torch.randint(1, 30522, (batch, length)).masked_fill(is_padding, 0), torch.randint(2, (batch,))


class ViTBlock(EncoderBlock):
    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.norm1(x))
        return x + self.feed_forward(self.norm2(x))


class ViT(nn.Module):
    def __init__(self, layers: int, heads: int, side: int, patch: int) -> None:
        super().__init__()
        width = 64 * heads
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, (side // patch) ** 2 + 1, width) * 0.02)
        self.blocks = nn.Sequential(*(ViTBlock(heads, 64, 0) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], 1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])
