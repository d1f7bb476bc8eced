"""Time the reference workloads in PyTorch, one JSON line for each workload and mode.

    python peer_torch.py --device cuda mlp gpt2
    python peer_torch.py --device cpu --modes eager mlp

Modes: eager; graph (the eager step replayed as one CUDA graph); compile (torch.compile);
compile+graph (both); autotune+graph (the same with max-autotune: minutes to compile, so only on
request). README.md defines the workloads.
"""

import gc
import json
import time
from collections.abc import Callable
from itertools import cycle

import torch
import torch.nn.functional as F
from peer_architectures import Recommender, UNet, convnext, mobilenet
from peer_common import Scale, argument_parser, time_windows
from peer_hybrids import Mixer, Swin, Whisper
from peer_transformers import (
    Bert,
    Llama,
    LlamaBlock,
    LlamaShape,
    MixtureBlock,
    ViT,
    llama_shape,
    padded_batch,
)
from torch import Tensor, nn

Step = Callable[[], Tensor]
Task = tuple[nn.Module, Tensor, Tensor, bool]
Compiler = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]

COMPILERS: dict[str, Compiler] = {
    "compile": torch.compile,
    "autotune": lambda function: torch.compile(function, mode="max-autotune-no-cudagraphs"),
}
CLIPPED = {
    "llama",
    "lora",
    "bert",
    "vit",
    "moe",
    "ragged",
    "llama8b",
    "convnext",
    "mobilenet",
    "unet",
    "recommender",
    "mixer",
    "swin",
    "whisper",
}


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, cache: tuple[Tensor, ...] | None = None) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (
            self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        )
        if cache is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            keys, values, position, mask = cache
            keys.index_copy_(2, position, k)
            values.index_copy_(2, position, v)
            y = F.scaled_dot_product_attention(q, keys, values, attn_mask=mask)
        x = x + self.out(y.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, vocab: int, context: int, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(context, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return F.linear(self.norm(x), self.tokens.weight)


class CharLSTM(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(65, 128)
        self.lstm = nn.LSTM(128, hidden, 2, batch_first=True)
        self.head = nn.Linear(hidden, 65)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(ids))[0])


def convnet(width: Scale) -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]

    head = [nn.Flatten(), nn.Linear(width(64) * 7 * 7, width(128)), nn.ReLU(), nn.Linear(width(128), 10)]
    return nn.Sequential(*stage(1, width(32)), *stage(width(32), width(64)), *head)


def gpt2(heads: int) -> GPT:
    return GPT(50304, 1024, 12, 64 * heads, heads)


def inference_dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def language_task(sizes: LlamaShape, batch: int, device: str, mixture: bool = False) -> Task:
    with torch.device(device):
        model = Llama(sizes, MixtureBlock if mixture else LlamaBlock)
    for weight in model.parameters():
        if sizes.rank and not (weight.dim() == 2 and sizes.rank in weight.shape):
            weight.requires_grad_(False).data = weight.data.to(inference_dtype(device))
    shape = (batch, sizes.context)
    return model, torch.randint(sizes.vocab, shape), torch.randint(sizes.vocab, shape), True


def image_task(model: nn.Module, batch: int, side: int) -> Task:
    return model, torch.randn(batch, 3, side, side), torch.randint(1000, (batch,)), True


def small_task(name: str, device: str, batch: Scale, width: Scale) -> Task:
    if name in ("llama-cpu", "moe-cpu"):
        return language_task(llama_shape(name, width, 256), batch(4), device, name == "moe-cpu")
    if name == "lora-cpu":
        return language_task(llama_shape(name, width, 256, rank=16), batch(2), device)
    if name == "bert-cpu":
        return Bert(4, width(4), 64), *padded_batch(batch(8), 128), True
    if name == "vit-cpu":
        return image_task(ViT(4, width(3), 32, 4), batch(16), 32)
    if name == "convnext-cpu":
        return image_task(convnext(8 * width(6)), batch(8), 96)
    if name == "mobilenet-cpu":
        return image_task(mobilenet(width), batch(16), 96)
    if name == "unet-cpu":
        return (
            UNet(8 * width(4)),
            torch.randn(batch(8), 3, 32, 32),
            torch.randint(16, (batch(8), 32, 32)),
            True,
        )
    if name == "recommender-cpu":
        ids = torch.randint(width(5000), (batch(512), 24))
        return Recommender(24, width(5000)), ids, torch.randint(2, (batch(512),)), True
    raise SystemExit(f"unknown workload {name!r}")


def training_task(name: str, device: str, batch: Scale, width: Scale) -> Task:
    """Return the model, one batch, its labels, and whether a GPU runs it under bf16 autocast."""
    if name == "mlp":
        hidden = width(512)
        model = nn.Sequential(
            nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 10)
        )
        return model, torch.randn(batch(128), 784), torch.randint(10, (batch(128),)), False
    if name == "convnet":
        return convnet(width), torch.randn(batch(128), 1, 28, 28), torch.randint(10, (batch(128),)), False
    if name == "resnet50":
        import torchvision

        model = torchvision.models.resnet50(width_per_group=width(64))
        return model, torch.randn(batch(256), 3, 224, 224), torch.randint(1000, (batch(256),)), True
    if name == "lstm":
        shape = (batch(64), 128)
        return CharLSTM(width(512)), torch.randint(65, shape), torch.randint(65, shape), False
    if name == "minigpt":
        shape = (batch(12), 64)
        return (
            GPT(65, 64, 4, 32 * width(4), width(4)),
            torch.randint(65, shape),
            torch.randint(65, shape),
            True,
        )
    if name == "gpt2":
        shape = (batch(16), 1024)
        return gpt2(width(12)), torch.randint(50257, shape), torch.randint(50257, shape), True
    if name in ("llama", "moe"):
        return language_task(llama_shape(name, width, 2048), batch(4), device, name == "moe")
    if name == "lora":
        return language_task(llama_shape("1b", width, 512, rank=16), batch(4), device)
    if name.endswith("-cpu"):
        return small_task(name, device, batch, width)
    if name == "llama8b":
        sizes = llama_shape("8b", width, 2048)
        with torch.device(device):
            model = Llama(sizes).bfloat16()
        shape = (batch(1), sizes.context)
        return model, torch.randint(sizes.vocab, shape), torch.randint(sizes.vocab, shape), True
    if name == "bert":
        return Bert(12, width(12), 64), *padded_batch(batch(32), 128), True
    if name == "ragged":
        return Bert(6, width(12), 32), *padded_batch(batch(16), 119), True
    if name == "convnext":
        return image_task(convnext(8 * width(12)), batch(64), 224)
    if name == "mobilenet":
        return image_task(mobilenet(width), batch(128), 224)
    if name == "unet":
        return (
            UNet(8 * width(16)),
            torch.randn(batch(32), 3, 64, 64),
            torch.randint(16, (batch(32), 64, 64)),
            True,
        )
    if name == "mixer":
        return image_task(Mixer(64 * width(8)), batch(128), 224)
    if name == "swin":
        return image_task(Swin(32 * width(3)), batch(64), 224)
    if name == "whisper":
        shape = (batch(32), 100)
        model = Whisper(64 * width(8), torch.randint(5001, shape))
        return model, torch.randn(batch(32), 80, 1500), torch.randint(5001, shape), True
    if name == "recommender":
        ids = torch.randint(width(100000), (batch(4096), 24))
        return Recommender(24, width(100000)), ids, torch.randint(2, (batch(4096),)), True
    if name == "vit":
        return image_task(ViT(12, width(6), 224, 16), batch(128), 224)
    raise SystemExit(f"unknown workload {name!r}")


def training_step(
    name: str, device: str, compiler: Compiler, graphed: bool, batch: Scale, width: Scale
) -> Step:
    model, x, y, mixed = training_task(name, device, batch, width)
    model, x, y = model.to(device), x.to(device), y.to(device)
    if x.dim() == 4:
        model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if name == "resnet50":
        optimizer = torch.optim.SGD(trained, 0.01, momentum=0.9, weight_decay=1e-4, fused=True)
    else:
        optimizer = torch.optim.AdamW(trained, 1e-4, fused=True, capturable=graphed)

    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(
            device, torch.bfloat16, enabled=mixed and device == "cuda", cache_enabled=not graphed
        ):
            return F.cross_entropy(model(x).flatten(0, -2), y.flatten())

    forward = compiler(loss_of)
    batches = cycle(
        [x[:, : 20 + i * 37 % 100].contiguous() for i in range(1, 101)] if name == "ragged" else [x]
    )

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = forward(next(batches), y)
        loss.backward()
        if name.removesuffix("-cpu") in CLIPPED:
            nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return loss.detach()

    return step


def decode_step(device: str, compiler: Compiler, batch: int, heads: int) -> Step:
    dtype = inference_dtype(device)
    model = gpt2(heads).to(device, dtype).requires_grad_(False)
    caches = [
        [torch.randn(batch, heads, 256, 64, device=device, dtype=dtype) for _ in "kv"] for _ in model.blocks
    ]
    token = torch.zeros(batch, 1, dtype=torch.long, device=device)
    position = torch.tensor([255], device=device)
    slots = torch.arange(256, device=device)

    def step() -> Tensor:
        mask = (slots <= position).view(1, 1, 1, -1)
        x = model.tokens(token) + model.positions(position)
        for block, (keys, values) in zip(model.blocks, caches, strict=True):
            x = block(x, (keys, values, position, mask))
        return token.copy_(F.linear(model.norm(x), model.tokens.weight).argmax(-1))

    return compiler(step)


def chat_step(size: str, device: str, compiler: Compiler, batch: int, width: Scale) -> Step:
    shape, dtype = llama_shape(size, width, 1024), inference_dtype(device)
    with torch.device(device):
        model = Llama(shape).to(dtype).requires_grad_(False)
        cache_size = (batch, shape.kv_heads, shape.context, shape.head_width)
        caches = [[torch.randn(cache_size, dtype=dtype) for _ in "kv"] for _ in model.blocks]
        token, position = torch.zeros(batch, 1, dtype=torch.long), torch.tensor([shape.context - 1])
    return compiler(lambda: token.copy_(model(token, caches, position).argmax(-1)))


def logits_step(device: str, compiler: Compiler, tokens: int, width: Scale) -> Step:
    with torch.device(device):
        h = torch.randn(tokens, 64 * width(36), dtype=torch.bfloat16, requires_grad=True)
        w = torch.empty(64 * width(4000), h.shape[1], dtype=torch.bfloat16).normal_(0, 0.02).requires_grad_()
        y = torch.randint(len(w), (tokens,))
    loss_of = compiler(lambda: F.cross_entropy(F.linear(h, w), y))

    def step() -> Tensor:
        h.grad, w.grad = None, None
        loss = loss_of()
        loss.backward()
        return loss.detach()

    return step


def per_sample_step(device: str, compiler: Compiler, batch: Scale, width: Scale) -> Step:
    model, x, y, _ = training_task("convnet", device, batch, width)
    model, x, y = model.to(device).eval(), x.to(device), y.to(device)
    parameters = {name: weight.detach() for name, weight in model.named_parameters()}

    def loss_of(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, weights, x.unsqueeze(0)), y.unsqueeze(0))

    gradients = compiler(torch.func.vmap(torch.func.grad(loss_of), in_dims=(None, 0, 0)))
    return lambda: gradients(parameters, x, y)


def make_step(name: str, device: str, compiler: Compiler, graphed: bool, batch: Scale, width: Scale) -> Step:
    if name == "dispatch":
        a, b = torch.randn(batch(16), device=device), torch.randn(batch(16), device=device)
        return lambda: a + b
    if name == "persample":
        return per_sample_step(device, compiler, batch, width)
    if name == "decode":
        return decode_step(device, compiler, batch(1), width(12))
    if name == "logits":
        return logits_step(device, compiler, batch(8192), width)
    if name in ("chat", "chat8b"):
        return chat_step("1b" if name == "chat" else "8b", device, compiler, batch(1), width)
    return training_step(name, device, compiler, graphed, batch, width)


def as_graph(step: Step) -> Callable[[], None]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def measure(name: str, device: str, mode: str, batch: Scale, width: Scale) -> dict[str, object]:
    on_gpu = device == "cuda"
    compiler = COMPILERS.get(mode.split("+")[0], lambda function: function)
    step = make_step(name, device, compiler, "graph" in mode, batch, width)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()

    def seconds_for(run: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            run()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    row: dict[str, object] = {"workload": name, "device": device, "mode": mode}
    if name == "ragged":
        passes = [seconds_for(step, 100) / 100 * 1e6 for _ in range(3)]
        row |= {
            "us": sum(passes) / 3,
            "min_us": min(passes),
            "max_us": max(passes),
            "later_us": sum(passes[1:]) / 2,
        }
    else:
        start = time.perf_counter()
        run = as_graph(step) if "graph" in mode else step
        seconds_for(run, 1)
        row["first_step_s"] = round(time.perf_counter() - start, 2)
        row |= time_windows(lambda count: seconds_for(run, count))
    if on_gpu:
        row["peak_mib"] = torch.cuda.max_memory_allocated() >> 20
    return {**row, "system": "pytorch"}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--modes", default="eager,graph,compile,compile+graph")
    args = parser.parse_args()
    torch.set_float32_matmul_precision("high" if args.device == "cuda" else "highest")
    torch.backends.cudnn.benchmark = True
    for name in args.workloads:
        for mode in args.modes.split(","):
            if "graph" in mode and (args.device == "cpu" or name == "ragged"):  # a graph has one shape
                continue
            if (name == "dispatch" and mode != "eager") or (
                name == "lstm" and mode not in ("eager", "graph")
            ):
                continue
            if name == "moe-cpu" and args.device == "cpu" and mode != "eager":
                continue  # grouped_mm compiles only for bfloat16
            torch.manual_seed(1)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
            print(json.dumps(measure(name, args.device, mode, args.batch, args.width)), flush=True)


if __name__ == "__main__":
    main()
