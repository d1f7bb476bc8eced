"""PyTorch's half of sweep.lua: for each line COUNT|INPUTS|EXPRESSION|PYTHON, prints seconds and a size."""

import functools
import re
import sys
import time
from collections.abc import Callable

import torch

DEVICE = sys.argv[1]


def respell(lua: str) -> str:
    text = re.sub(r"\{ (\w+ = .*) \}\)$", r"\1)", lua)
    for old, new in {":": ".", "{": "[", "}": "]", "^": "**", "ty.": "torch."}.items():
        text = text.replace(old, new)
    return text.replace("true", "True").replace("false", "False")


def make_input(description: str) -> torch.Tensor:
    sizes, *words = description.split(":")
    x = torch.randn([int(size) for size in sizes.split("x")], device=DEVICE)
    for word in words:
        if word.isdigit():
            x = torch.randint(int(word), x.shape, device=DEVICE)
        elif word == "t":
            x = x.mT.contiguous().mT
        elif word == "last":
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        elif word == "mask":
            x = x > 0
        elif word == "unit":
            x.uniform_()
        elif word == "sorted":
            x = x.sort().values
        elif word == "definite":
            x = x @ x.mT / x.shape[-1] + torch.eye(x.shape[-1], device=DEVICE)
        else:
            x = x.requires_grad_() if word == "grad" else x.to(getattr(torch, word))
    return x


@functools.lru_cache(1)
def make_step(descriptions: str, expression: str) -> Callable[[], object]:
    inputs = [make_input(description) for description in descriptions.split()]
    names = {"torch": torch, "F": torch.nn.functional, **dict(zip("abcde", inputs, strict=False))}
    forward: Callable[[], torch.Tensor] = eval("lambda: " + expression, names)
    leaves = [x for x in inputs if x.requires_grad]
    if not leaves:
        return forward
    seed = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, seed)


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(step: Callable[[], object], count: int) -> tuple[float, int]:
    start = now()
    for _ in range(count):
        result = step()
    seconds = now() - start
    first = result[0] if isinstance(result, tuple) else result
    return seconds, first.numel() if isinstance(first, torch.Tensor) else 1


def main() -> None:
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    for line in sys.stdin:
        count, inputs, lua, python = line.rstrip("\n").split("|")
        try:
            print(*timed(make_step(inputs, python or respell(lua)), int(count)), flush=True)
        except (RuntimeError, ValueError, TypeError, IndexError):
            print(-1, -1, flush=True)


if __name__ == "__main__":
    main()
