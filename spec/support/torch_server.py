"""The Python side of torch.lua: evaluates snippets with PyTorch until its input ends.

A value is a line holding a tag and its details, and then the raw bytes of a tensor or string, or the items
of a list. A dict is "field" lines, each followed by a key and a value, and then "end". A request is the list
of a snippet and its variables. A reply is a message or nil, and after nil the list of results.
"""

import ast
import ctypes
import math
import sys
import textwrap
import warnings
from typing import Any, BinaryIO

try:
    import torch
except ImportError:
    sys.exit(0)


def read_tensor(pipe: BinaryIO, dtype: str, requires_grad: str, *sizes: str) -> torch.Tensor:
    x = torch.empty([int(size) for size in sizes], dtype=getattr(torch, dtype))
    ctypes.memmove(x.data_ptr(), pipe.read(x.nbytes), x.nbytes)
    return x.requires_grad_(requires_grad == "true")


def read(pipe: BinaryIO) -> Any:
    tag, *details = pipe.readline().decode().split()
    if tag == "tensor":
        return read_tensor(pipe, *details)
    if tag == "number":
        number = float(details[0])
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    if tag == "complex":
        return complex(*map(float, details))
    if tag == "string":
        return pipe.read(int(details[0])).decode()
    if tag == "list":
        return [read(pipe) for _ in range(int(details[0]))]
    if tag == "field":
        fields = {read(pipe): read(pipe)}
        while pipe.readline() == b"field\n":
            fields.update({read(pipe): read(pipe)})
        return fields
    return {"true": True, "false": False, "nil": None}[tag]


def encode(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        x = value.detach().to_dense().resolve_conj().resolve_neg().contiguous()
        header = ["tensor", str(x.dtype).removeprefix("torch."), "false", *map(str, x.shape)]
        return " ".join(header).encode() + b"\n" + ctypes.string_at(x.data_ptr(), x.nbytes)
    if value is None or isinstance(value, bool):
        return {True: b"true\n", False: b"false\n", None: b"nil\n"}[value]
    if isinstance(value, (int, float)):
        return f"number {value}\n".encode()
    if isinstance(value, str):
        return b"string %d\n%s" % (len(value.encode()), value.encode())
    if isinstance(value, dict) and value:
        return b"".join(b"field\n" + encode(key) + encode(item) for key, item in value.items()) + b"end\n"
    items = list(value)
    return b"list %d\n" % len(items) + b"".join(map(encode, items))


def evaluate(code: str, scope: dict[str, Any]) -> Any:
    module = ast.parse(textwrap.dedent(code))
    last = module.body[-1]
    if isinstance(last, ast.Expr):
        module.body.pop()
    exec(compile(module, "<snippet>", "exec"), scope)
    return (
        eval(compile(ast.Expression(last.value), "<snippet>", "eval"), scope)
        if isinstance(last, ast.Expr)
        else ()
    )


def main() -> None:
    requests, replies = open(0, "rb"), sys.stdout.buffer
    sys.stdout = sys.stderr  # a snippet's prints must not reach the wire
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    common = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "math": math, "kept": {}}
    replies.write(b"ready\n")
    replies.flush()
    while requests.peek(1):
        code, variables = read(requests)
        try:
            result = evaluate(code, {**common, **dict(variables)})
            replies.write(encode(None) + encode(result if isinstance(result, tuple) else [result]))
        except Exception as error:
            replies.write(encode(f"{type(error).__name__}: {error}"))
        replies.flush()


if __name__ == "__main__":
    main()
