---The environment variables of Hugging Face's tools, with the meanings that they have there.
local check = require("tycho.check")

local settings = {}

---The first of the variables that is set and not empty, and its name.
---@param ... string
---@return string?, string?
function settings.variable(...)
  for _, name in ipairs({ ... }) do
    local value = (os.getenv(name) or ""):match("^%s*(.*%S)")
    if value then
      return value, name
    end
  end
end

local TRUE = { ["1"] = true, on = true, yes = true, ["true"] = true }

---@param ... string A variable, and then its older names.
---@return string? name The one that switches it on.
function settings.flag(...)
  local value, name = settings.variable(...)
  return value and TRUE[value:lower()] and name or nil
end

---@param name string
---@param default number
---@return integer
function settings.seconds(name, default)
  local seconds = tonumber(settings.variable(name) or "")
  return seconds and seconds > 0 and math.ceil(math.min(seconds, 1e6)) or default
end

local function user_folder()
  return settings.variable("HOME") or "."
end

---Files such as .env and a service's unit leave "~" and "$NAME" for the program to expand.
local function path_variable(...)
  local path = settings.variable(...)
  if not path then
    return nil
  end
  path = (path == "~" or path:find("^~/")) and user_folder() .. path:sub(2) or path
  return (path:gsub("%$([%w_]+)", os.getenv):gsub("%${([%w_]+)}", os.getenv))
end

local function home()
  return path_variable("HF_HOME")
    or (path_variable("XDG_CACHE_HOME") or user_folder() .. "/.cache") .. "/huggingface"
end

---The folder of all repositories.
---@return string
function settings.cache_folder()
  return path_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or home() .. "/hub"
end

---@return string
function settings.endpoint()
  local endpoint = (settings.variable("HF_ENDPOINT") or "https://huggingface.co"):gsub("/+$", "")
  local wanted = "an address that starts with https:// or http://"
  check.that(endpoint:find("^https?://[^/]"), "HF_ENDPOINT", wanted, endpoint)
  return endpoint
end

---The first word of a small file, if there is such a file.
---@param path string
---@return string?
function settings.first_word(path)
  local file = io.open(path, "rb")
  local word = file and (file:read(4096) or ""):match("%S+")
  if file then
    file:close()
  end
  return word
end

---The token to send.
---@param choice? string|boolean A token, true to insist on the stored one, or false for none.
---@return string?
function settings.token(choice)
  if choice == false or choice == nil and settings.flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") then
    return nil
  end
  local token = type(choice) == "string" and choice
    or settings.variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
    or settings.first_word(path_variable("HF_TOKEN_PATH") or home() .. "/token")
  if choice and not token then
    check.fail("ty.hub: token is true, but none is stored; set HF_TOKEN")
  elseif token and token:find("[^!-~]") then
    local source = token == choice and "token" or "HF_TOKEN"
    check.fail("ty.hub: %s holds a space or a character that no token has; set it again", source)
  end
  return token
end

return settings
