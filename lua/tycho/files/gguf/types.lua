---GGUF's numbers for the types of tensors and of metadata.
local native = require("tycho.native")
local Source = require("tycho.files.source")

local types = {}

types.ALIGNMENT = 32

---By number. Those in capitals are known only so that they can be refused by name.
---@type table<integer, string>
types.tensor = {}
for number, name in
  ([[0:float32 1:float16 2:q4_0 3:q4_1 6:q5_0 7:q5_1 8:q8_0 9:Q8_1 10:Q2_K 11:Q3_K 12:q4_k 13:q5_k 14:q6_k 15:Q8_K
  16:IQ2_XXS 17:IQ2_XS 18:IQ3_XXS 19:IQ1_S 20:IQ4_NL 21:IQ3_S 22:IQ2_S 23:IQ4_XS 24:int8 25:int16 26:int32 27:int64
  28:float64 29:IQ1_M 30:bfloat16 34:TQ1_0 35:TQ2_0 39:MXFP4 40:NVFP4]]):gmatch("(%d+):(%S+)")
do
  types.tensor[tonumber(number) or 0] = name
end

---@type table<integer, string>
types.value = {}
for i, name in ipairs({
  "uint8",
  "int8",
  "uint16",
  "int16",
  "uint32",
  "int32",
  "float32",
  "bool",
  "string",
  "array",
  "uint64",
  "int64",
  "float64",
}) do
  types.value[i - 1] = name
end

---The `length` and `bytes` of a block, which for a plain dtype is one element. Nil for a type that Tycho lacks.
---@param dtype? string
---@return { length: integer, bytes: integer }?
function types.block_of(dtype)
  return native.block_formats[dtype] or Source.widths[dtype] and { length = 1, bytes = Source.widths[dtype] }
end

return types
