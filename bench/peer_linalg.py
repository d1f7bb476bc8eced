"""The eager PyTorch half of linalg.lua: `peer_linalg.py DEVICE [NAME COUNT ROWS]...` prints milliseconds."""

import sys
import time
from collections.abc import Callable

import torch

device = sys.argv[1]


def gaussian_process(x: torch.Tensor) -> Callable[[], object]:
    points, y, identity = x[:, :8], x[:, 8:9], torch.eye(len(x), device=device)
    gaps = (points[None] - points[:, None]).square().sum(2)
    logs = torch.full((2,), -1.0, device=device, requires_grad=True)

    def step() -> object:
        lower = torch.linalg.cholesky((gaps * -logs[0].exp()).exp() + logs[1].exp() * identity)
        return torch.autograd.grad(
            0.5 * (y * y.cholesky_solve(lower)).sum() + lower.diagonal().log().sum(), logs
        )

    return step


def work(name: str, count: int, n: int) -> Callable[[], object]:
    x = torch.randn(count, n, n, device=device).squeeze(0)
    if "process" in name:
        return gaussian_process(x)
    if name[0].isupper():
        parameters = [matrix.clone().requires_grad_() for matrix in x]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        step: Callable[[], object] = getattr(torch.optim, name)(parameters).step
        return step
    a = x @ x.mT / n + torch.eye(n, device=device) if name == "cholesky" else x / n**0.5
    arguments = (a, x[..., :1]) if name == "solve" else (a,)
    return lambda: getattr(torch.linalg, name)(*arguments)


def measure(function: Callable[[], object]) -> float:
    synchronize = torch.get_device_module(device).synchronize
    windows = []
    function()
    for _ in range(3):
        synchronize()
        start, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() < start + 0.02:
            function()
            synchronize()
            calls += 1
        windows.append((time.perf_counter() - start) / calls * 1e3)
    return min(windows)


for name, count, n in zip(sys.argv[2::3], sys.argv[3::3], sys.argv[4::3], strict=True):
    print(measure(work(name, int(count), int(n))))
