---Rows of results: their JSON lines, their ratios, and the comparison of two runs.
local json = require("cjson.safe")

local results = {}

---@class tycho.bench.Row
---@field workload string
---@field device string
---@field mode string
---@field us number The median time of a step.
---@field min_us number
---@field max_us number
---@field first_step_s? number
---@field peak_mib? integer
---@field weights_gb_s? integer Of a decoding step: the bytes of its linear layers over its time.
---@field later_us? number Of `ragged`: the mean step after the first pass.
---@field alone_us? number The same for steps that are compiled for one length.
---@field alone_mib? integer The peak of one compiled for the longest.
---@field system? string "tycho", "pytorch", "jax" or "llama.cpp"
---@field batch_scale? number
---@field width_scale? number
---@field avx2? boolean
---@field ranks? integer Each has a whole batch.
---@field sharded? boolean
---@field limit_mib? number

local FIELDS = "workload device mode us min_us max_us first_step_s peak_mib weights_gb_s later_us "
  .. "alone_us alone_mib system batch_scale width_scale avx2 ranks sharded limit_mib"

---@param workload string
---@param device string
---@param mode string
---@param times number[] An odd number of them, in microseconds.
---@return tycho.bench.Row
function results.row(workload, device, mode, times)
  table.sort(times)
  local median = times[math.ceil(#times / 2)]
  return {
    workload = workload,
    device = device,
    mode = mode,
    us = median,
    min_us = times[1],
    max_us = times[#times],
  }
end

---@param row tycho.bench.Row
---@return string
function results.encode(row)
  local parts = {}
  for name in FIELDS:gmatch("%S+") do
    local value = row[name]
    if value then
      value = type(value) == "number" and math.floor(value * 1000 + 0.5) / 1000 or value
      parts[#parts + 1] = ('"%s": %s'):format(name, json.encode(value))
    end
  end
  return "{" .. table.concat(parts, ", ") .. "}"
end

---@param line string
---@return tycho.bench.Row? row Nothing for a line that is not a row.
function results.decode(line)
  local row = json.decode(line)
  if
    type(row) == "table"
    and row.workload
    and row.device
    and row.mode
    and tonumber(row.us)
    and row.min_us
  then
    return row
  end
end

---Reads the rows of a file and passes over its other lines, so that a whole log will do.
---@param path string
---@return tycho.bench.Row[]?
---@return string? message
function results.read(path)
  local file, message = io.open(path)
  if not file then
    return nil, message
  end
  local rows = {}
  for line in (file:read("*a") or ""):gmatch("{[^\n]*}") do
    rows[#rows + 1] = results.decode(line)
  end
  file:close()
  if #rows == 0 then
    return nil, path .. " holds no results of tool/bench"
  end
  return rows
end

---What was measured, whoever ran it.
---@param row tycho.bench.Row
---@return string
local function work_of(row)
  local batch = row.batch_scale and (", batch x%g"):format(row.batch_scale) or ""
  local width = row.width_scale and (", width x%g"):format(row.width_scale) or ""
  local ranks = row.ranks and (", %d%s ranks"):format(row.ranks, row.sharded and " sharded" or "") or ""
  return ("%s on %s%s%s%s%s"):format(
    row.workload,
    row.device,
    row.avx2 and " with AVX2" or "",
    batch,
    width,
    ranks
  )
end

---@param row tycho.bench.Row
---@return string
local function runner_of(row)
  return ("%s %s"):format(row.system or "tycho", row.mode)
end

---@param us number
---@return string
local function format_us(us)
  return (us < 10 and "%.3f" or us < 1000 and "%.1f" or "%.0f"):format(us)
end

---@param lines string[][] The first is the heading.
---@return string
local function markdown_table(lines)
  local widths, rule, text = {}, {}, {}
  for column in ipairs(lines[1]) do
    for _, line in ipairs(lines) do
      widths[column] = math.max(widths[column] or 3, #line[column])
    end
    rule[column] = ("-"):rep(widths[column])
  end
  table.insert(lines, 2, rule)
  for i, line in ipairs(lines) do
    for column, cell in ipairs(line) do
      line[column] = cell .. (" "):rep(widths[column] - #cell)
    end
    text[i] = "| " .. table.concat(line, " | ") .. " |\n"
  end
  return table.concat(text)
end

---Tycho's figure and that of PyTorch in the same mode, side by side.
---@param format string
---@param ours? number
---@param theirs? number
---@return string
local function side_by_side(format, ours, theirs)
  return ours and format:format(ours) .. (theirs and " / " .. format:format(theirs) or "") or ""
end

---A table of the peers' times over Tycho's.
---@param rows tycho.bench.Row[]
---@return string
function results.ratios(rows)
  local fastest, peers = {}, {}
  for _, row in ipairs(rows) do
    local work = work_of(row)
    if (row.system or "tycho") ~= "tycho" then
      fastest[work] = fastest[work] and fastest[work].us <= row.us and fastest[work] or row
      peers[work .. row.mode] = row
    end
  end
  local heading = { "Workload", "Mode", "Tycho us", "Fastest peer", "Its us", "Ratio", "To eager PyTorch" }
  heading[8], heading[9] = "First step s / PyTorch", "Peak MiB / PyTorch"
  local lines = { heading }
  for _, row in ipairs(rows) do
    local work = work_of(row)
    local peer, eager, alike = fastest[work], peers[work .. "eager"], peers[work .. row.mode] or {}
    if peer and (row.system or "tycho") == "tycho" then
      lines[#lines + 1] = {
        work,
        row.mode,
        format_us(row.us),
        runner_of(peer),
        format_us(peer.us),
        ("%.2f"):format(peer.us / row.us),
        eager and ("%.2f"):format(eager.us / row.us) or "",
        side_by_side("%.2f", row.first_step_s, alike.first_step_s),
        side_by_side("%d", row.peak_mib, alike.peak_mib),
      }
    end
  end
  return markdown_table(lines)
end

---A row is slower when its median grew by more than `tolerance` and even its best window is slower than the
---old median, which one noisy window cannot cause.
---@param before tycho.bench.Row[]
---@param after tycho.bench.Row[]
---@param tolerance number
---@return string table
---@return boolean ok Whether no row is slower or missing.
function results.compare(before, after, tolerance)
  local newer, ok = {}, true
  for _, row in ipairs(after) do
    newer[work_of(row) .. runner_of(row)] = row
  end
  local lines = { { "Workload", "Mode", "Before us", "After us", "Change", "Verdict" } }
  for _, old in ipairs(before) do
    local new = newer[work_of(old) .. runner_of(old)]
    local slower = new and new.us > old.us * (1 + tolerance) and new.min_us > old.us
    local verdict = not new and "MISSING" or slower and "SLOWER" or "ok"
    ok = ok and verdict == "ok"
    lines[#lines + 1] = {
      work_of(old),
      runner_of(old),
      format_us(old.us),
      new and format_us(new.us) or "",
      new and ("%+.1f%%"):format((new.us / old.us - 1) * 100) or "",
      verdict,
    }
  end
  return markdown_table(lines), ok
end

return results
