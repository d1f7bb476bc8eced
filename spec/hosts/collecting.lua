-- For a host to run. Gives "collected" if dead tensors are freed at once beside a large heap, and live ones never,
-- while `pause` lets the host do its own work.
local ty = require("tycho")

local MiB = 2 ^ 20

return function(pause)
  local samples, kept = {}, {}
  for i = 1, 5e4 do
    samples[i] = { label = i }
  end
  collectgarbage()
  ty.empty_cache("cpu")
  ty.reset_peak_memory_stats("cpu")
  local before = ty.memory_stats("cpu").live
  for step = 1, 200 do
    local small, large = ty.full({ 2 }, step), ty.empty({ MiB })
    if step % 10 == 0 then
      pause()
    end
    samples[step].x, kept[step] = small, function()
      return small
    end
    assert(large:numel() == MiB)
  end
  for step, get in ipairs(kept) do
    assert((get() + samples[step].x):sum():item() == 4 * step)
  end
  local peak = (ty.memory_stats("cpu").peak - before) / (4 * MiB)
  return peak <= 4 and "collected" or ("%.1f tensors were held at once"):format(peak)
end
