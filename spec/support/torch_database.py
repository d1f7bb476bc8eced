"""Turns the samples of PyTorch's own operator tests into calls for Tycho, and judges what comes back.

spec/operators/torch_database_spec.lua drives it. Where the two disagree, PyTorch's result in float64 decides:
Tycho must be close to that, or have an error of the same order as PyTorch's own.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database

# Seeding each call would hide that an operator draws.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPERATORS = [op for op in database.op_db if not re.match(r"_|torch\.|sparse\.|masked\.", op.name)]
RENAMED = {"repeat": "tile", "uniform": "uniform_", "fill": "fill_", "normal.in_place": "normal_"}
COUNTED_KINDS = {"dim", "newdim", "dims", "position", "positions"}
COUNTED_NAMES = {"index", "indices", "sorter", "offsets", "ignore_index", "targets"}
LABELS_AT = {"embedding": 0, "embedding_bag": 0, "one_hot": 0, "bincount": 0}
LABELS_AT |= {"cross_entropy": 1, "nll_loss": 1, "multi_margin_loss": 1, "linear_cross_entropy": 2}
PICKS_AMONG_TIES = {"topk", "kthvalue", "median", "nanmedian", "mode", "msort"}
# In half precision PyTorch's own gradients are off: at a grid's folds, and NaN for a count of 0.
ROUGH_GRADIENTS = {"nn.functional.grid_sample", "nn.functional.poisson_nll_loss"}
# PyTorch's complex gradient is not Hermitian. What it adds is 0 along every change that keeps the matrix so.
HERMITIAN_GRADIENTS = {"linalg.cholesky", "linalg.cholesky_ex"}
DEFAULTS = (torch.strided, torch.preserve_format)


def product_of_factors(u: torch.Tensor, s: torch.Tensor, v: torch.Tensor) -> Any:
    return (u * s.unsqueeze(-2)) @ v.mH, s


# Vectors are fixed only up to a sign, and beyond the shorter side not at all. These keep what is fixed.
WRAPPERS: dict[str, Callable[..., Any]] = {
    "linalg.eigh": lambda values, vectors: (values, vectors.abs()),
    "linalg.svd": lambda u, s, vh: (u[..., : s.size(-1)].abs(), s, vh[..., : s.size(-1), :].abs()),
    "svd_lowrank": product_of_factors,
    "pca_lowrank": product_of_factors,
}


class NoSpelling(Exception):
    """An argument that Lua cannot write."""


def names() -> list[list[str]]:
    """For each operator, its name, that with its variant's, and then where Tycho may keep it."""
    return [
        [
            op.name,
            variant := f"{op.name}.{op.variant_test_name}",
            RENAMED.get(variant, RENAMED.get(op.name, op.name)),
        ]
        + [alias.name for alias in op.aliases]
        for op in OPERATORS
    ]


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    return [mapped(change, item) for item in value] if isinstance(value, (list, tuple)) else change(value)


def flat(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from flat(item)
    elif value is not None:
        yield value


def is_inexact(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def from_one(value: Any) -> Any:
    is_whole = (
        type(value) is int or torch.is_tensor(value) and not is_inexact(value) and value.dtype != torch.bool
    )
    return value + (value >= 0) if is_whole else value


def respelled(name: str, args: list[Any], options: dict[str, Any]) -> None:
    """The differences of docs/pytorch-differences.md, and samples whose order is not the API's."""
    if name in ("einsum", "embedding", "embedding_bag", "where"):
        args[:2] = args[1::-1]
    elif name == "cdist":
        del args[3:]
    elif name == "arange" and len(args) == 1 and "end" not in options:
        args.insert(0, 0)
    elif name.startswith("randint"):
        low = int(name == "randint_like")
        args[low:low] = [0] * (3 - len(args))
        args[low + 1] -= 1
    elif name == "tensordot" and not isinstance(options["dims"], int):
        args += options.pop("dims")
    elif name == "fill":
        args[0] = args[0].clone()
    if options.get("is_causal"):
        options["causal_align"] = "start"
    if "end" in options:
        options["stop"] = options.pop("end")


def count_from_one(name: str, forms: list[Any], args: list[Any], options: dict[str, Any]) -> None:
    for key, value in [*enumerate(args), *options.items()]:
        parameters = [
            parameter
            for form in forms
            if sum("default" not in p for p in form) <= len(args) + len(options)
            for place, parameter in enumerate(form)
            if key in (place, parameter["name"])
        ]
        by_kind = not torch.is_tensor(value) and any(p["kind"] in COUNTED_KINDS for p in parameters)
        if by_kind or key == LABELS_AT.get(name) or any(p["name"] in COUNTED_NAMES for p in parameters):
            holder: Any = args if isinstance(key, int) else options
            holder[key] = mapped(from_one, value)


def spelled(value: Any, leaves: list[torch.Tensor]) -> Any:
    """A tensor travels as its whole storage and its strides."""
    if torch.is_tensor(value):
        if value.layout != torch.strided or value.numel() > 50_000:
            raise NoSpelling
        x = value.detach().resolve_conj().resolve_neg()
        leaf = next((i + 1 for i, other in enumerate(leaves) if other is value), False)
        storage = x.new_empty(0).set_(x.untyped_storage()).clone()
        return {
            "storage": storage,
            "size": x.shape,
            "stride": x.stride(),
            "offset": x.storage_offset(),
            "leaf": leaf,
        }
    if isinstance(value, (torch.dtype, torch.memory_format, torch.device)):
        return str(value).removeprefix("torch.")
    if value is None or isinstance(value, (str, float)) or isinstance(value, int) and abs(value) <= 2**53:
        return value
    raise NoSpelling


@dataclass
class Run:
    """One sample in PyTorch."""

    op: Any
    args: list[Any]
    options: dict[str, Any]
    seeds: dict[int, torch.Tensor] = field(default_factory=dict)
    results: list[Any] = field(default_factory=list)
    gradients: list[Any] = field(default_factory=list)
    draws: bool = False

    def leaves(self) -> list[torch.Tensor]:
        return [x for x in flat([self.args, self.options]) if torch.is_tensor(x) and x.requires_grad]

    def evaluate(self) -> None:
        state = torch.get_rng_state()
        results = list(flat(self.op(*self.args, **self.options)))
        self.draws = "empty" in self.op.name or not torch.equal(state, torch.get_rng_state())
        if self.op.name in WRAPPERS:
            results = list(WRAPPERS[self.op.name](*results))
            self.draws = self.options.get("M") is not None  # which raises the rank beyond what is found
        self.results = [y.detach().clone() if torch.is_tensor(y) else y for y in results]
        ends = {
            i + 1: y
            for i, y in enumerate(results)
            if torch.is_tensor(y) and y.requires_grad and not self.draws
        }
        self.seeds = {i: self.seeds.get(i, torch.randn_like(y)).to(y.dtype) for i, y in ends.items()}
        try:
            seeds = list(self.seeds.values())
            self.gradients = list(
                torch.autograd.grad(list(ends.values()), self.leaves(), seeds, materialize_grads=True)
            )
        except RuntimeError:
            self.seeds = {}

    def in_float64(self) -> "Run":
        def widened(x: Any) -> Any:
            if not is_inexact(x):
                return x
            return x.detach().to(torch.promote_types(x.dtype, torch.float64)).requires_grad_(x.requires_grad)

        exact = Run(self.op, mapped(widened, self.args), mapped(widened, self.options), self.seeds)
        exact.evaluate()
        return exact

    def __str__(self) -> str:
        def brief(x: Any) -> Any:
            return f"{str(x.dtype)[6:]}{list(x.shape)}" if torch.is_tensor(x) else x

        return f"{mapped(brief, self.args)} {mapped(brief, self.options) or ''}".replace("'", "")


def samples(op: Any, dtype: torch.dtype, limit: int, extremes: bool) -> list[Any]:
    if dtype not in op.supported_dtypes("cpu") or extremes and not op.reference_inputs_func:
        return []
    torch.manual_seed(0)
    has_fractions = dtype.is_floating_point or dtype.is_complex
    gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and has_fractions
    found = list(
        (op.reference_inputs if extremes else op.sample_inputs)("cpu", dtype, requires_grad=gradients)
    )
    return [found[i] for i in sorted(torch.randperm(len(found))[:limit].tolist())]


def prepare(
    number: int, forms: list[Any], dtype: str, limit: int, extremes: bool
) -> tuple[list[Run], list[Any]]:
    """Runs an operator's samples, and writes each as a call of a function with these lists of parameters."""
    op, runs, calls = OPERATORS[number - 1], [], []
    name = op.name.split(".")[-1]
    for sample in samples(op, getattr(torch, dtype), limit, extremes):
        sample = sample.transform(
            lambda x: x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
        )
        run = Run(op, [sample.input, *sample.args], sample.kwargs)
        args = list(run.args)
        options = {
            k: v for k, v in run.options.items() if v is not None and not any(v is d for d in DEFAULTS)
        }
        if any(isinstance(x, (list, tuple)) and any(item is None for item in x) for x in args):
            continue  # a Lua list cannot hold nil
        respelled(name, args, options)
        count_from_one(name, forms, args, options)
        leaves = run.leaves()
        try:
            call = mapped(lambda x: spelled(x, leaves), {"args": args, "options": options})  # noqa: B023
            run.evaluate()
        except Exception:  # PyTorch refuses some of its own samples
            continue
        runs.append(run)
        calls.append({**call, "seeds": run.seeds, "leaves": len(leaves)})
    return runs, calls


def is_close(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Sums cancel, so the error that is allowed follows the typical element too."""
    if not is_inexact(got):
        return got == wanted
    tolerance = max(4 * torch.finfo(got.dtype).eps, 1e-4)
    wide = torch.promote_types(got.dtype, torch.float64)
    got, wanted = got.to(wide), wanted.to(got.dtype).to(wide)
    typical = float(wanted.abs().nan_to_num(0, 0).median().clamp(0.5, 1e3))
    return torch.isclose(got, wanted, tolerance, tolerance * typical / 2, equal_nan=True)


def difference(got: Any, wanted: Any, exact: Callable[[], Any], values: bool = True) -> str:
    if not torch.is_tensor(got) or not torch.is_tensor(wanted):
        is_same = torch.is_tensor(got) == torch.is_tensor(wanted) and (
            got == wanted or got != got and wanted != wanted
        )
        return "" if is_same else f"{got}, not {wanted}"
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    if not values or torch.equal(got, wanted) or (close := is_close(got, wanted)).all():
        return ""
    if is_inexact(got):
        truth = exact()
        own_error = (wanted - truth).abs().nan_to_num(0, 0).max()
        close |= is_close(got, truth) | ((got - truth).abs() <= 4 * own_error)
    return "" if close.all() else f"{got[~close][:3].tolist()}, not {wanted[~close][:3].tolist()}"


def judge(run: Run, outcome: dict[str, Any], positions: list[bool]) -> str:
    """What is wrong with Tycho's results and gradients. `positions` says which results count from 1."""
    results, wanted, x = outcome["results"], run.results, run.args[0]
    if len(results) != len(wanted):
        return f"{len(results)} results, not {len(wanted)}"
    has_ties = run.op.name in PICKS_AMONG_TIES and x.unique().numel() < x.numel()
    if run.op.name.startswith("unique"):
        positions = [False, bool(run.options.get("return_inverse")), False]
    for i, (got, y) in enumerate(zip(results, wanted, strict=True)):
        counted = positions[min(i, len(positions) - 1)]
        values = not run.draws and not (counted and has_ties)
        y = from_one(y) if counted else y
        if fault := difference(got, y, lambda: run.in_float64().results[i], values):  # noqa: B023
            return f"result {i + 1}: {fault}"
    # PyTorch's own kernels disagree on gradients at NaN and infinity.
    if has_ties or not all(leaf.isfinite().all() for leaf in run.leaves()):
        return ""
    if run.op.name in ROUGH_GRADIENTS and x.dtype == torch.bfloat16:
        return ""
    for i, (got, grad) in enumerate(zip(outcome["gradients"], run.gradients, strict=False)):
        grad = (grad + grad.mH) / 2 if run.op.name in HERMITIAN_GRADIENTS else grad
        if fault := difference(got, grad, lambda: run.in_float64().gradients[i]):  # noqa: B023
            return f"gradient {i + 1}: {fault}"
    return ""
