"""fashion.lua's recipe in PyTorch."""

import gzip

import torch
import torch.nn.functional as F
from race_common import DEVICE, PATH, SEED, Muon, autocast, compiled, graphed
from torch import Tensor, nn

EPOCHS, BATCH, WIDTHS = 5, 500, (32, 64, 128, 256)


class Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, 9 * inputs) * (0.5 / (9 * inputs) ** 0.5))
        self.norm, self.widens = nn.BatchNorm2d(outputs, momentum=0.4), outputs > inputs

    def forward(self, x: Tensor) -> Tensor:
        y = F.conv2d(x, self.weight.view(len(self.weight), 3, 3, -1).permute(0, 3, 1, 2), padding=1)
        return F.gelu(self.norm(F.max_pool2d(y, 2))) if self.widens else x + F.gelu(self.norm(y))


def read(part: str) -> tuple[Tensor, Tensor]:
    def content(name: str, header: int) -> Tensor:
        with gzip.open(f"{PATH}/{part}-{name}-ubyte.gz") as file:
            return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8, offset=header).to(DEVICE)

    return content("images-idx3", 16).view(-1, 1, 28, 28) / 255, content("labels-idx1", 8).long()


torch.manual_seed(SEED)
model = nn.Sequential(nn.Conv2d(1, WIDTHS[0], 3, padding=1), nn.GELU())
for inputs, outputs in zip(WIDTHS, WIDTHS[1:], strict=False):
    model.extend([Conv(inputs, outputs), Conv(outputs, outputs)])
model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], 10, bias=False)])
model.to(DEVICE, memory_format=torch.channels_last)
muon = Muon((p for p in model.parameters() if p.dim() == 2 and len(p) > 10), 0.6, 0.05, ns_steps=3)
others = [p for p in model.parameters() if p.dim() != 2 or len(p) <= 10]
adam_lr = torch.zeros((), device=DEVICE)
adam = torch.optim.AdamW(others, adam_lr, fused=True, capturable=True)

images, labels = read("train")
crops = F.pad(images.squeeze(1), (1, 1, 1, 1)).unfold(1, 28, 1).unfold(2, 28, 1)
rows = torch.zeros(BATCH, dtype=torch.int64, device=DEVICE)


def logits_of(x: Tensor) -> Tensor:
    with autocast():
        logits: Tensor = model(((x - 0.286) / 0.353).to(memory_format=torch.channels_last))
    return logits.float()


@compiled
def loss_on(x: Tensor, y: Tensor) -> Tensor:
    x = torch.where(torch.rand(BATCH, 1, 1, 1, device=DEVICE) < 0.5, x.flip(3), x)
    return F.cross_entropy(logits_of(x), y, label_smoothing=0.1)


@graphed
def step() -> None:
    shifts = torch.randint(3, (2, BATCH), device=DEVICE)
    model.zero_grad()
    loss_on(crops[rows, shifts[0], shifts[1]].unsqueeze(1), labels[rows]).backward()
    muon.step()
    adam.step()


count, steps = 0, EPOCHS * len(labels) / BATCH
for _ in range(EPOCHS):
    for chosen in torch.randperm(len(labels), device=DEVICE).split(BATCH):
        rate = min((count + 1) / steps / 0.05, (1 - count / steps) / 0.95)
        muon.lr.fill_(0.03 * rate)
        adam_lr.fill_(0.03 * rate)
        rows.copy_(chosen)
        step()
        count += 1

images, labels = read("t10k")
model.eval()
with torch.no_grad():
    guesses = torch.cat([(logits_of(x) + logits_of(x.flip(3))).argmax(1) for x in images.split(BATCH)])
print((guesses == labels).float().mean().item(), flush=True)
