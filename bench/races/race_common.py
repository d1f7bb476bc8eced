"""What PyTorch's two scripts share. Each takes the data's path, a seed and a mode."""

import sys
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

import torch
from torch import Tensor

PATH, SEED, MODE = sys.argv[1], int(sys.argv[2]), sys.argv[3]
if MODE not in ("eager", "graph", "compile", "compile+graph"):
    sys.exit(f"unknown mode '{MODE}'; choose from eager, graph, compile and compile+graph")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Function = TypeVar("Function", bound=Callable[..., object])


def compiled(function: Function) -> Function:
    return cast(Function, torch.compile(function, dynamic=False)) if "compile" in MODE else function


def graphed(step: Callable[[], None]) -> Callable[[], None]:
    """In a graph mode, the first call warms up and captures, and later ones replay."""
    if "graph" not in MODE:
        return step
    graph, is_captured = torch.cuda.CUDAGraph(), False

    def run() -> None:
        nonlocal is_captured
        if is_captured:
            return graph.replay()
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        with torch.cuda.graph(graph, stream=side):
            step()
        is_captured = True

    return run


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False)


class Muon:
    """torch.optim.Muon's update. That one takes each matrix alone, and a graph cannot change its rate."""

    def __init__(self, matrices: Iterable[Tensor], momentum: float, weight_decay: float, ns_steps: int = 5):
        self.momentum, self.weight_decay, self.ns_steps = momentum, weight_decay, ns_steps
        self.lr = torch.zeros((), device=DEVICE)
        alike: dict[torch.Size, list[Tensor]] = {}
        for p in matrices:
            alike.setdefault(p.shape, []).append(p)
        self.groups = [(ps, torch.zeros(len(ps), *shape, device=DEVICE)) for shape, ps in alike.items()]
        self.step = compiled(self.update)

    @torch.no_grad()
    def update(self) -> None:
        for matrices, average in self.groups:
            rows, columns = matrices[0].shape
            grad = torch.stack([cast(Tensor, p.grad) for p in matrices])
            x = grad.lerp_(average.lerp_(grad, 1 - self.momentum), self.momentum).bfloat16()
            x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
            for _ in range(self.ns_steps):
                gram = x.mT @ x if rows > columns else x @ x.mT
                factor = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315)
                x = x.baddbmm(x, factor, beta=3.4445) if rows > columns else x.baddbmm(factor, x, beta=3.4445)
            torch._foreach_mul_(matrices, 1 - self.lr * self.weight_decay)
            torch._foreach_sub_(matrices, (x.float() * (self.lr * max(1, rows / columns) ** 0.5)).unbind())
