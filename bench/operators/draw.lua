---Cases drawn at random from templates.txt. No code can have been tuned to those of a new seed.
local folder = debug.getinfo(1, "S").source:match("^@(.*)/")

-- stylua: ignore
local SIZES = {
  2, 3, 4, 5, 7, 8, 12, 16, 24, 33, 48, 64, 77, 100, 128, 197, 300, 384, 512, 777, 1024, 4096, 20000, 50000, 200000,
}
local DTYPES = { ":float64", ":bfloat16", ":float16", ":100", ":100:int32", ":100:uint8" }

---@generic T
---@param list T[]
---@return T
local function one_of(list)
  return list[math.random(#list)]
end

---@return { inputs: string, expression: string }[]
local function read_templates()
  local templates = {}
  for line in io.lines(folder .. "/templates.txt") do
    local inputs, expressions = line:match("^([^#|]*)| (.*)$")
    for expression in (expressions or ""):gmatch(" ?([^;]+)") do
      templates[#templates + 1] = { inputs = inputs, expression = expression }
    end
  end
  return templates
end

---Most have about a megabyte of floats, and one in ten a hundredth of that.
---@return integer[]
local function draw_shape()
  local rank, wanted = one_of({ 1, 2, 2, 2, 3, 3, 4, 4, 4 }), math.random(10) == 1 and 3000 or 300000
  while true do
    local shape, count = {}, 1
    for d = 1, rank do
      shape[d] = d == 4 and shape[3] or one_of(SIZES)
      count = count * shape[d]
    end
    if count > wanted / 3 and count < wanted * 3 then
      return shape
    end
  end
end

---@param shape integer[]
---@param size_at fun(dim: integer, size: integer): integer?
---@return string
local function spelled(shape, size_at)
  local sizes = {}
  for dim, size in ipairs(shape) do
    sizes[#sizes + 1] = size_at(dim, size)
  end
  return table.concat(sizes, "x")
end

---What the letters of a template stand for, and the description of its first input.
---@param scale integer Of the first size.
---@return table<string, string|integer>, string
local function draw_letters(scale)
  local shape = draw_shape()
  shape[1] = shape[1] * scale
  local rank, dim = #shape, math.random(#shape)
  local dtype = math.random(3) == 1 and one_of(DTYPES) or ""
  local letters =
    { a = table.concat(shape, "x"), d = dim - rank - 1, n = shape[dim], c = shape[2] or 1, w = shape[rank] }
  letters.m, letters.k = math.ceil(shape[dim] / one_of({ 1, 3, 1e9 })), one_of({ 1, 3, 10, 64, 200 })
  letters.t, letters.g = dtype, dtype .. (math.random(4) == 1 and ":grad" or "")
  letters.b = spelled(shape, function(_, size)
    return math.random(5) <= 3 and size or 1
  end)
  letters.i = spelled(shape, function(at, size)
    return at == dim and letters.m --[[@as integer]] or size
  end)
  letters.l = spelled(shape, function(at, size)
    return at ~= 2 and size or nil
  end)
  local layout = rank == 4 and one_of({ "", ":last" }) or rank > 1 and one_of({ "", "", "", ":t" }) or ""
  return letters, letters.a .. layout .. letters.g
end

---Many make no sense, such as the gradient of integers. The caller leaves those out.
---@param device string
---@param seed integer
---@return fun(): tycho.bench.Case
return function(device, seed)
  local templates = read_templates()
  math.randomseed(seed)
  return function()
    local template, letters, first = one_of(templates), draw_letters(device == "cpu" and 1 or 16)
    local inputs = (first .. " " .. template.inputs:gsub("%$(%a)", letters)):gsub(" $", "")
    local expression = template.expression:gsub("%$(%a)", letters)
    return { name = inputs .. " | " .. expression, inputs = inputs, expression = expression, python = "" }
  end
end
