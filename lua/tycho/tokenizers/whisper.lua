---What Whisper's tokenizer adds to GPT-2's: the tokens that say what to do, and timestamps.
local fields = require("tycho.tokenizers.fields")
local streams = require("tycho.tokenizers.streams")

local whisper = {}

local LANGUAGES = [[
  afrikaans=af albanian=sq amharic=am arabic=ar armenian=hy assamese=as azerbaijani=az bashkir=ba basque=eu
  belarusian=be bengali=bn bosnian=bs breton=br bulgarian=bg burmese=my cantonese=yue castilian=es catalan=ca
  chinese=zh croatian=hr czech=cs danish=da dutch=nl english=en estonian=et faroese=fo finnish=fi flemish=nl
  french=fr galician=gl georgian=ka german=de greek=el gujarati=gu haitian=ht haitian_creole=ht hausa=ha
  hawaiian=haw hebrew=he hindi=hi hungarian=hu icelandic=is indonesian=id italian=it japanese=ja javanese=jw
  kannada=kn kazakh=kk khmer=km korean=ko lao=lo latin=la latvian=lv letzeburgesch=lb lingala=ln lithuanian=lt
  luxembourgish=lb macedonian=mk malagasy=mg malay=ms malayalam=ml maltese=mt mandarin=zh maori=mi marathi=mr
  moldavian=ro moldovan=ro mongolian=mn myanmar=my nepali=ne norwegian=no nynorsk=nn occitan=oc panjabi=pa
  pashto=ps persian=fa polish=pl portuguese=pt punjabi=pa pushto=ps romanian=ro russian=ru sanskrit=sa
  serbian=sr shona=sn sindhi=sd sinhala=si sinhalese=si slovak=sk slovenian=sl somali=so spanish=es
  sundanese=su swahili=sw swedish=sv tagalog=tl tajik=tg tamil=ta tatar=tt telugu=te thai=th tibetan=bo
  turkish=tr turkmen=tk ukrainian=uk urdu=ur uzbek=uz valencian=ca vietnamese=vi welsh=cy yiddish=yi yoruba=yo
]]

---"<|fr|>" for "fr" or "French".
---@param language string
---@return string
function whisper.language_token(language)
  local wanted = language:lower():gsub(" ", "_")
  for name, code in LANGUAGES:gmatch("(%S+)=(%S+)") do
    if name == wanted then
      return ("<|%s|>"):format(code)
    end
  end
  return ("<|%s|>"):format(wanted)
end

---@param tokens table<string, string>
---@param config table
---@return string[] single
---@return string[] pair
---@return integer second
function whisper.template(tokens, config)
  local language, task =
    fields.optional(config, "language", "string"), fields.optional(config, "task", "string")
  local single = { "<|startoftranscript|>" }
  single[#single + 1] = language and whisper.language_token(language)
  single[#single + 1] = task and ("<|%s|>"):format(task)
  single[#single + 1] = not fields.optional(config, "predict_timestamps", "boolean") and "<|notimestamps|>"
    or nil
  single[#single + 1] = "$A"
  local pair = { unpack(single) }
  single[#single + 1], pair[#pair + 1], pair[#pair + 2] = tokens.eos_token, "$B", tokens.eos_token
  return single, pair, #pair - 1
end

---Leaves out timestamps, such as <|1.50|>.
---@type tycho.tokenizers.Stage
function whisper.without_timestamps(emit)
  return streams.holding(emit, function(text)
    local at = text:find("<|?$") or text:find("<|%d[%d.|]*$") or #text + 1
    return text:sub(1, at - 1):gsub("<|%d+%.%d+|>", ""), text:sub(at)
  end)
end

return whisper
