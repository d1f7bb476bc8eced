"""with_pytorch.py LIBRARY DEVICE: passes tensors from PyTorch to Tycho's C API and back, with no copy."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_double, c_int, c_void_p, py_object

import numpy as np
import torch
from torch.utils import dlpack

tycho, python, device = ctypes.CDLL(sys.argv[1]), ctypes.pythonapi, sys.argv[2]
tycho.ty_error_message.restype = c_char_p
python.PyCapsule_GetPointer.restype = c_void_p
python.PyCapsule_New.restype = py_object
FRESH, USED = c_char_p(b"dltensor"), c_char_p(b"used_dltensor")
FRESH_VERSIONED, USED_VERSIONED = c_char_p(b"dltensor_versioned"), c_char_p(b"used_dltensor_versioned")


class TensorValue(ctypes.Structure):
    _fields_ = (("kind", c_int), ("count", c_int), ("tensor", c_void_p))


def succeed(status: int) -> None:
    assert status == 0, tycho.ty_error_message()


def to_tycho(x: torch.Tensor) -> c_void_p:
    capsule, tensor = py_object(dlpack.to_dlpack(x)), c_void_p()
    succeed(tycho.ty_tensor_from_dlpack(c_void_p(python.PyCapsule_GetPointer(capsule, FRESH)), byref(tensor)))
    python.PyCapsule_SetName(capsule, USED)
    return tensor


def to_torch(tensor: c_void_p) -> torch.Tensor:
    managed = c_void_p()
    succeed(tycho.ty_tensor_to_dlpack(tensor, byref(managed)))
    tycho.ty_release(tensor)
    return dlpack.from_dlpack(python.PyCapsule_New(managed, FRESH, None))


def to_tycho_versioned(x: torch.Tensor | np.ndarray) -> c_void_p:
    capsule, tensor = py_object(x.__dlpack__(max_version=(1, 0))), c_void_p()
    managed = c_void_p(python.PyCapsule_GetPointer(capsule, FRESH_VERSIONED))
    succeed(tycho.ty_tensor_from_dlpack_versioned(managed, byref(tensor)))
    python.PyCapsule_SetName(capsule, USED_VERSIONED)
    return tensor


class Producer:
    def __init__(self, tensor: c_void_p) -> None:
        self.managed = c_void_p()
        succeed(tycho.ty_tensor_to_dlpack_versioned(tensor, byref(self.managed)))
        tycho.ty_release(tensor)

    def __dlpack__(self, **_: object) -> object:
        return python.PyCapsule_New(self.managed, FRESH_VERSIONED, None)


def call(name: bytes, tensor: c_void_p) -> c_void_p:
    result = c_void_p()
    succeed(tycho.ty_call(name, byref(TensorValue(1, 0, tensor)), 1, byref(result), 1))
    tycho.ty_release(tensor)
    return result


if device != "cpu" and not torch.cuda.is_available():
    sys.exit("PyTorch has no CUDA")

for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split():
    x = torch.arange(24, device=device).reshape(4, 6).to(getattr(torch, name)).t()[1:, ::2]
    back = to_torch(to_tycho(x))
    assert (back.data_ptr(), back.stride(), back.dtype) == (x.data_ptr(), x.stride(), x.dtype), name

x = torch.arange(24.0, device=device).reshape(4, 6).t()[1:, ::2]
back = dlpack.from_dlpack(Producer(to_tycho_versioned(x)).__dlpack__())
assert (back.data_ptr(), back.stride(), back.dtype) == (x.data_ptr(), x.stride(), x.dtype)
if device == "cpu":  # NumPy reads and writes the flag for read-only memory
    frozen = np.frombuffer(b"abcd", dtype=np.uint8)
    again = np.from_dlpack(Producer(to_tycho_versioned(frozen)))
    assert again.ctypes.data == frozen.ctypes.data and not again.flags.writeable
    assert np.from_dlpack(Producer(to_tycho_versioned(frozen.copy()))).flags.writeable

x = torch.linspace(-1, 1, 1 << 20, device=device)[1:] * 2
assert torch.allclose(to_torch(call(b"exp", to_tycho(x))), x.exp())
before = x.clone()
assert torch.equal(to_torch(call(b"neg_", to_tycho(x))), -before) and torch.equal(x, -before)
total = c_double()
succeed(tycho.ty_tensor_item(call(b"sum", to_tycho(torch.ones(1000, device=device))), byref(total)))
assert total.value == 1000
