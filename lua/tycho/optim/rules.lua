---An optimiser's arithmetic, as formulas of the core (core/autograd/formula.h). Terms that a group's options switch
---off are left out of its formula, so they cost nothing.

---What one step does, given a group's options.
---@class tycho.optim.Rule
---@field state string[] The tensors kept for each parameter, which `body` changes.
---@field state_dtype? string Theirs, for parameters of float32 or less.
---@field start? number Their first value; 0 if absent.
---@field numbers table<string, number> They reach the formulas through device memory.
---@field tick? string Sets the algorithm's hands, such as `rate`, for each parameter from its `step`, in float64.
---@field body string Changes `p` and the state, from `grad`, the numbers, the hands and `reads`.
---@field stage? tycho.optim.Stage Work on whole parameters, which comes before `body`.
---@field staged_state? fun(p: tycho.Tensor): string[] The state that the stage keeps, in place of `state`.
---@field reads? string[] The stacks that `body` takes from the stage.
---@field terms? string With a stage: a text that changes whenever the work does, other than by the numbers.

---A formula that runs on several parameters as one kernel. Besides the numbers, the hands and `grad`, it may use
---`p`, the state and stacks, which it names here.
---@class tycho.optim.Step
---@field title string
---@field body string
---@field writes string[]
---@field reads? string[]

---It gets parameters of one shape, dtype and device, and returns stacks: tensors with a slice for each of them.
---@alias tycho.optim.Stage fun(params: tycho.Tensor[], run: fun(step: tycho.optim.Step, stacks: table), numbers: table<string, tycho.Tensor>): table<string, tycho.Tensor>

local rules = {}

---@param condition any
---@param text string
---@return string
function rules.when(condition, text)
  return condition and text or ""
end

---Sets `g`, the direction to descend against, and applies the weight decay.
---@param options table
---@param decoupled? boolean
---@return string
function rules.gradient(options, decoupled)
  local decays = options.weight_decay ~= 0
  return rules.direction(options)
    .. rules.when(decays and decoupled, "p = p * retention; ")
    .. rules.when(decays and not decoupled, "g = g + weight_decay * p; ")
end

---Only sets `g`.
---@param options table
---@return string
function rules.direction(options)
  return options.maximize and "g = -grad; " or "g = grad; "
end

return rules
