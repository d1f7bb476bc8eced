local samples = {
  hamming_window = { { 8 }, { 7, false, 0.6, 0.3, dtype = "float64" }, { 1 } },
  kaiser_window = { { 8 }, { 7, false, 5, dtype = "float64" }, { 1 } },
}

for _, name in ipairs({ "hann", "blackman", "bartlett" }) do
  samples[name .. "_window"] = { { 8 }, { 7, false, dtype = "float64" }, { 1 }, { 0 } }
end

for name, options in pairs({
  bartlett = {},
  blackman = {},
  cosine = {},
  exponential = { tau = 3 },
  gaussian = { std = 1.5 },
  general_cosine = { a = { 0.3, 0.25, 0.2, 0.15, 0.1 } },
  general_hamming = { alpha = 0.6 },
  hamming = {},
  hann = {},
  kaiser = { beta = 4 },
  nuttall = {},
}) do
  local cases = { { 7 }, { 6, sym = false, dtype = "float64" }, { 1, sym = false } }
  for _, case in ipairs(cases) do
    for key, value in pairs(options) do
      case[key] = value
    end
  end
  samples["signal.windows." .. name] = cases
end
table.insert(samples["signal.windows.exponential"], { 6, center = 1, sym = false })

return samples
