"""shakespeare.lua's recipe in PyTorch."""

from pathlib import Path

import torch
import torch.nn.functional as F
from race_common import DEVICE, PATH, SEED, Muon, autocast, compiled, graphed
from torch import Tensor, nn

STEPS, BATCH, CONTEXT = 700, 64, 256
LAYERS, WIDTH, HEAD_WIDTH, SYMBOLS, DROPOUT = 4, 256, 64, 128, 0.1

angles = torch.arange(CONTEXT).float().outer(1000 ** (torch.arange(0, HEAD_WIDTH, 2) / -HEAD_WIDTH))
cos, sin = angles.cos().bfloat16().to(DEVICE), angles.sin().bfloat16().to(DEVICE)


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:])


def rotate(x: Tensor) -> Tensor:
    a, b = norm(x).to(x.dtype).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def dense(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = dense(WIDTH, 3 * WIDTH), dense(WIDTH, WIDTH)
        self.up, self.down, self.drop = dense(WIDTH, 4 * WIDTH), dense(4 * WIDTH, WIDTH), nn.Dropout(DROPOUT)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(norm(x)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        dropout = DROPOUT if self.training else 0
        y = F.scaled_dot_product_attention(rotate(q), rotate(k), v, dropout_p=dropout, is_causal=True)
        x = x + self.drop(self.out(y.transpose(1, 2).flatten(2)))
        h = F.relu(self.up(norm(x)))
        return x + self.drop(self.down(h * h))  # autocast would take square() to float32


torch.manual_seed(SEED)
tokens, head = nn.Embedding(SYMBOLS, WIDTH), dense(WIDTH, SYMBOLS)
blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
model = nn.Sequential(tokens, blocks, nn.RMSNorm(WIDTH, elementwise_affine=False), head)
model.to(DEVICE)
muon, adam_lr = Muon(blocks.parameters(), 0.9, 0.1), torch.zeros((), device=DEVICE)
adam = torch.optim.AdamW(
    [tokens.weight, head.weight], adam_lr, (0.9, 0.95), weight_decay=0.1, fused=True, capturable=True
)


def loss_on(passages: Tensor) -> Tensor:
    with autocast():
        logits = model(passages[:, :-1]).float()
    return F.cross_entropy(logits.flatten(0, 1), passages[:, 1:].flatten())


ids = torch.frombuffer(bytearray(Path(PATH).read_bytes()), dtype=torch.uint8).to(DEVICE).long()
held = len(ids) // 10
training, training_loss = ids[:-held].unfold(0, CONTEXT + 1, 1), compiled(loss_on)


@graphed
def step() -> None:
    model.zero_grad()
    training_loss(training[torch.randint(len(training), (BATCH,), device=DEVICE)]).backward()
    muon.step()
    adam.step()


for count in range(STEPS):
    rate = min((count + 1) / 20, 1, (1 - count / STEPS) / 0.5)
    muon.lr.fill_(0.06 * rate)
    adam_lr.fill_(0.01 * rate)
    step()

model.eval()
with torch.no_grad():
    print(loss_on(ids[-held:].unfold(0, CONTEXT + 1, CONTEXT)).item(), flush=True)
