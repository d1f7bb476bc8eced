-- small_fashion_mnist.lua FOLDER: writes a few hundred easy images in Fashion-MNIST's files, for short runs
-- of the example. Class k is a bright band at the k-th height.
local folder = assert(arg[1], "name a folder")
os.execute(("mkdir -p '%s'"):format(folder))

local function write_idx(name, sizes, body)
  local file = assert(io.open(folder .. "/" .. name, "wb"))
  file:write(string.char(0, 0, 8, #sizes))
  for _, size in ipairs(sizes) do
    file:write(string.char(0, 0, math.floor(size / 256), size % 256))
  end
  file:write(table.concat(body))
  file:close()
end

for prefix, count in pairs({ train = 500, t10k = 100 }) do
  local images, labels = {}, {}
  for i = 1, count do
    local class = i % 10
    labels[i] = string.char(class)
    images[i] = ("\0"):rep(56 * class)
      .. string.char(128 + i % 127):rep(56)
      .. ("\0"):rep(28 * 26 - 56 * class)
  end
  write_idx(prefix .. "-images-idx3-ubyte", { count, 28, 28 }, images)
  write_idx(prefix .. "-labels-idx1-ubyte", { count }, labels)
end
