---@meta
-- What the C binding defines besides the operators, for editors and `help`. This file is never run.

---@alias tycho.Dtype "float32"|"float64"|"float16"|"bfloat16"|"int64"|"int32"|"int16"|"int8"|"uint8"|"bool"|"complex64"|"complex128"

---An array of numbers of one dtype, on one device. `+ - * / % ^` work element by element, and `x[i]` is a view.
---
---    local x = ty.tensor({ { 1, 2 }, { 3, 4 } })
---@class tycho.Tensor
---@field shape integer[] The size of each dimension.
---@field ndim integer The number of dimensions.
---@field dtype tycho.Dtype Such as "float32".
---@field device string Such as "cpu" or "cuda:0".
---@field is_cuda boolean Whether it is on a GPU.
---@field requires_grad boolean Whether operators record how to find its gradient.
---@field is_leaf boolean Whether no recorded operator made it.
---@field grad tycho.Tensor What `backward` has added up; nil before that.
---@field data tycho.Tensor A view that is cut off from gradients.
---@field T tycho.Tensor A matrix, transposed.
---@field mT tycho.Tensor With the last two dimensions swapped.
---@field H tycho.Tensor A matrix, transposed and conjugated.
---@field mH tycho.Tensor With the last two dimensions swapped, and conjugated.
---@field real tycho.Tensor A view of the real parts.
---@field imag tycho.Tensor A view of the imaginary parts of a complex tensor.
---@field [integer|table|tycho.Tensor] any
---@operator add(tycho.Tensor|number): tycho.Tensor
---@operator sub(tycho.Tensor|number): tycho.Tensor
---@operator mul(tycho.Tensor|number): tycho.Tensor
---@operator div(tycho.Tensor|number): tycho.Tensor
---@operator mod(tycho.Tensor|number): tycho.Tensor
---@operator pow(tycho.Tensor|number): tycho.Tensor
---@operator unm: tycho.Tensor
---@operator len: integer
local Tensor = {}

---The size of one dimension, or with no argument the list of all.
---
---    ty.zeros(2, 3):size(-1)
---@param dim integer
---@return integer
---@overload fun(self: tycho.Tensor): integer[]
function Tensor:size(dim) end

---How many elements apart neighbours lie in one dimension, or with no argument the list for all.
---
---    ty.zeros(2, 3):stride(1)
---@param dim integer
---@return integer
---@overload fun(self: tycho.Tensor): integer[]
function Tensor:stride(dim) end

---The number of dimensions.
---
---    ty.zeros(2, 3):dim()
---@return integer
function Tensor:dim() end

---The number of elements.
---
---    ty.zeros(2, 3):numel()
---@return integer
function Tensor:numel() end

---How many elements of the storage lie before the first of this view.
---
---    ty.zeros(2, 3)[2]:storage_offset()
---@return integer
function Tensor:storage_offset() end

---The bytes of one element.
---
---    ty.zeros(2, 3):element_size()
---@return integer
function Tensor:element_size() end

---Whether the elements lie in row-major order with no gaps.
---
---    ty.zeros(2, 3):t():is_contiguous()
---@return boolean
function Tensor:is_contiguous() end

---Whether the dtype is one of the four floating-point ones.
---
---    ty.zeros(2, 3):is_floating_point()
---@return boolean
function Tensor:is_floating_point() end

---Whether the dtype is complex64 or complex128.
---
---    ty.tensor({ 2i }):is_complex()
---@return boolean
function Tensor:is_complex() end

---Lets go of the memory now, without waiting for the collector. Any later use is an error.
---
---    ty.zeros(2, 3):free()
function Tensor:free() end

---The only element, as a Lua number or boolean; a complex number, or an int64 beyond 2^53, is cdata. It
---waits for the device.
---
---    ty.ones(2, 3):sum():item()
---@return any
function Tensor:item() end

---The elements as nested lists.
---
---    ty.eye(2):totable()
---@return any
function Tensor:totable() end

---The same as `totable`.
---
---    ty.eye(2):tolist()
---@return any
function Tensor:tolist() end
