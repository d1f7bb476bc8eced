---`tycho doctor`: what this installation has, whether it computes correctly, and the remedy for each fault.
local native = require("tycho.native")
local text = require("tycho.support.text")
local ty = require("tycho")

---@class tycho.doctor.Finding
---@field name string
---@field text string
---@field state "ok"|"missing"|"FAULT" What is missing only costs speed or a feature.

---Small calculations with known answers, one for each library that does the work.
---@type { name: string, answer: number, run: fun(options: table): tycho.Tensor }[]
local TRIALS = {
  {
    name = "kernels",
    answer = 2 * 5050,
    run = function(options)
      local x = ty.range(1, 100):to(options.device):float():requires_grad_();
      (x * x):sum():backward()
      return x.grad:sum()
    end,
  },
  {
    name = "matmul",
    answer = 96 * 80 * 64,
    run = function(options)
      return ty.ones({ 96, 80 }, options):matmul(ty.ones({ 80, 64 }, options)):sum()
    end,
  },
  {
    name = "convolution",
    answer = (2 * 16 * 6 * 6) * (8 * 3 * 3),
    run = function(options)
      return ty.nn.functional
        .conv2d(ty.ones({ 2, 8, 8, 8 }, options), ty.ones({ 16, 8, 3, 3 }, options))
        :sum()
    end,
  },
}

---@alias tycho.doctor.Note fun(name: string, text: string, state?: string)

---@param device string
---@param note tycho.doctor.Note
local function examine_device(device, note)
  local found, facts = pcall(ty.device_info, device)
  if not found then
    return note(device, tostring(facts), "FAULT")
  end
  note(device, ("%s, %s free of %s"):format(facts.name, text.bytes(facts.free), text.bytes(facts.total)))
  for _, trial in ipairs(TRIALS) do
    local ok, result = pcall(function()
      return trial.run({ device = device }):item()
    end)
    local name = ("%s %s"):format(device, trial.name)
    if result == trial.answer then
      note(name, "correct")
    elseif ok then
      note(
        name,
        ("gave %s instead of %s; reinstall the libraries above"):format(result, trial.answer),
        "FAULT"
      )
    else
      note(name, tostring(result):gsub("^%S+:%d+: ", ""), "FAULT")
    end
  end
end

---@param report string Lines of "name<TAB>text", marked with ! where something is wrong, or ? if it is optional.
---@param state string What a line with ! amounts to.
---@param note tycho.doctor.Note
local function read_report(report, state, note)
  for mark, name, line in report:gmatch("([!?]?)([^\t\n]+)\t([^\n]*)") do
    note(name, line, mark == "!" and state or mark == "?" and "missing" or nil)
  end
end

---Libraries that are opened when a feature is first used: the feature, the Debian package, and the files to try.
local OPTIONAL = {
  { "REPL editing", "libedit2", "libedit.so.2", "libedit.so.0" },
  { "Notebooks", "libzmq5", "libzmq.so.5" },
  { "OpenSSL", "libssl3", "libcrypto.so.3", "libcrypto.so.1.1", "libcrypto-bundled.so" },
  { "WebP images", "libwebpdemux2", "libwebpdemux.so.2" },
  { "PNG plots", "libcairo2", "libcairo.so.2" },
  { "Sound files", "libsndfile1", "libsndfile.so.1" },
  { "MP3", "libmpg123-0", "libmpg123.so.0" },
  { "Resampling", "libsoxr0", "libsoxr.so.0" },
  { "Downloads", "libcurl4", "libcurl.so.4", "libcurl-gnutls.so.4" },
  { "Tokenizers", "libpcre2-8-0", "libpcre2-8.so.0" },
  { "Unicode", "libutf8proc-dev", "libutf8proc.so.3", "libutf8proc.so.2" },
}

local function encoding(format)
  return function()
    ty.image.encode(ty.zeros({ 1, 8, 8 }, { dtype = "uint8" }), format)
  end
end

---Libraries that are chosen when Tycho is built: the feature, and a use of it whose error has the remedy.
local BUILT_IN = {
  { "JPEG images", encoding("jpeg") },
  { "PNG images", encoding("png") },
  {
    "ONNX files",
    function()
      native.decode_onnx("Model", "")
    end,
  },
  {
    "DLPack",
    function()
      ty.from_dlpack(ty.to_dlpack(ty.zeros(1)))
    end,
  },
}

---@param note tycho.doctor.Note
local function examine_features(note)
  for _, feature in ipairs(OPTIONAL) do
    if require("tycho.support.foreign").open({ unpack(feature, 3) }, "") then
      note(feature[1], "available")
    else
      note(feature[1], ("to get it, install %s (Debian: %s)"):format(feature[3], feature[2]), "missing")
    end
  end
  if pcall(require, "lpeg") then
    note("Chat templates", "available")
  else
    note("Chat templates", "to get them, install the lpeg rock (Debian: lua-lpeg)", "missing")
  end
  for _, feature in ipairs(BUILT_IN) do
    local ok, message = pcall(feature[2])
    note(
      feature[1],
      ok and "available" or tostring(message):gsub("^%S+:%d+: ", ""),
      not ok and "missing" or nil
    )
  end
end

---Prints the report.
---@return boolean healthy
return function()
  local faults = 0
  local function note(name, line, state)
    faults = faults + (state == "FAULT" and 1 or 0)
    print(("%-7s  %-22s  %s"):format(state or "ok", name, line))
    io.stdout:flush()
  end
  note("Tycho", ("%s, %s"):format(ty.version, package.searchpath("tycho.native", package.cpath)))
  note("Lua", ("%s on %s %s"):format(jit.version, jit.os, jit.arch))
  examine_features(note)
  read_report(native.cpu_report(), "missing", note)
  -- Without NVIDIA's kernel module there is no GPU to miss.
  local module = io.open("/proc/driver/nvidia/version")
  local devices = ty.devices()
  read_report(native.cuda_report(), (module or #devices > 1) and "FAULT" or "missing", note)
  if module then
    module:close()
  end
  read_report(native.dist_report(), "missing", note)
  for _, device in ipairs(devices) do
    examine_device(device, note)
  end
  print(faults == 0 and "\nNo faults found." or ("\nFaults found: %d."):format(faults))
  return faults == 0
end
