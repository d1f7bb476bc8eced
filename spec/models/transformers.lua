-- transformers as a reference, beside PyTorch.
local torch = require("spec.support.torch")

local transformers = {}

function transformers.has(module)
  return torch.available()
    and torch.eval("import importlib.util; bool(importlib.util.find_spec(name))", { name = module })
end

-- Makes what spec/models/NAME.py defines available to snippets as kept[NAME].
function transformers.import(name)
  torch.eval(
    "import runpy, types\nkept[name] = types.SimpleNamespace(**runpy.run_path(f'spec/models/{name}.py'))",
    { name = name }
  )
end

return transformers
