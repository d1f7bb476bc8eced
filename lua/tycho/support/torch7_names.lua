---What to write for the names of Torch7 that Tycho lacks.
local check = require("tycho.check")

local names = {
  tensor = {
    apply = "operators on the whole tensor, or x:totable()",
    byte = 'x:to("uint8")',
    cdiv = "x:div_(y), or x / y",
    cfmod = "x:fmod_(y)",
    cinv = "x:reciprocal_()",
    cmax = "x:maximum(y)",
    cmin = "x:minimum(y)",
    cmul = "x:mul_(y), or x * y",
    copy = "x:copy_(y)",
    cpow = "x:pow_(y), or x ^ y",
    cremainder = "x:remainder_(y), or x % y",
    csub = "x:sub_(y), or x - y",
    expandAs = "x:expand_as(y)",
    fill = "x:fill_(value)",
    ger = "x:outer(y)",
    index = "x:index_select(dim, positions)",
    indexAdd = "x:index_add_(dim, positions, y)",
    indexCopy = "x:index_copy_(dim, positions, y)",
    indexFill = "x:index_fill_(dim, positions, value)",
    isContiguous = "x:is_contiguous()",
    isSameSizeAs = "x.shape == y.shape",
    maskedCopy = "x[mask] = y",
    maskedFill = "x:masked_fill_(mask, value)",
    maskedSelect = "x:masked_select(mask)",
    nDimension = "x:dim()",
    nElement = "x:numel()",
    normal = "x:normal_(mean, std)",
    repeatTensor = "x:tile(...)",
    resize = "x:reshape(...), or a new tensor",
    resizeAs = "ty.empty_like(y)",
    storageOffset = "x:storage_offset()",
    typeAs = "x:type_as(y)",
    uniform = "x:uniform_(from, to)",
    viewAs = "x:view_as(y)",
    zero = "x:zero_()",
  },
  ty = {
    ByteTensor = 'ty.tensor(values, { dtype = "uint8" })',
    CudaTensor = 'ty.tensor(values, { device = "cuda" })',
    DoubleTensor = 'ty.tensor(values, { dtype = "float64" })',
    FloatTensor = "ty.tensor(values), or ty.empty(sizes)",
    IntTensor = 'ty.tensor(values, { dtype = "int32" })',
    LongTensor = 'ty.tensor(values, { dtype = "int64" })',
    Tensor = "ty.tensor(values), or ty.empty(sizes)",
    Timer = "ty.timer()",
    cdiv = "x / y",
    class = 'nn.Module:extend("Net")',
    cmax = "ty.maximum(x, y)",
    cmin = "ty.minimum(x, y)",
    cmul = "x * y",
    cpow = "x ^ y",
    getnumthreads = "ty.get_num_threads()",
    isTensor = "ty.is_tensor(x)",
    manualSeed = "ty.manual_seed(seed)",
    repeatTensor = "x:tile(...)",
    setnumthreads = "ty.set_num_threads(n)",
  },
  nn = {
    AbsCriterion = "nn.L1Loss",
    BCECriterion = "nn.BCELoss",
    BatchNormalization = "nn.BatchNorm1d",
    CAddTable = "x + y in a module's forward",
    ClassNLLCriterion = "nn.NLLLoss",
    ConcatTable = "a module whose forward calls each branch",
    CrossEntropyCriterion = "nn.CrossEntropyLoss",
    JoinTable = "ty.cat in a module's forward",
    LogSoftMax = "nn.LogSoftmax",
    LookupTable = "nn.Embedding",
    MSECriterion = "nn.MSELoss",
    Reshape = "nn.Flatten or nn.Unflatten",
    SoftMax = "nn.Softmax",
    SoftPlus = "nn.Softplus",
    SpatialAveragePooling = "nn.AvgPool2d",
    SpatialBatchNormalization = "nn.BatchNorm2d",
    SpatialConvolution = "nn.Conv2d, which takes height before width",
    SpatialDropout = "nn.Dropout2d",
    SpatialFullConvolution = "nn.ConvTranspose2d",
    SpatialMaxPooling = "nn.MaxPool2d",
    TemporalConvolution = "nn.Conv1d",
    View = "nn.Flatten or nn.Unflatten",
    VolumetricConvolution = "nn.Conv3d",
  },
  module = {
    accGradParameters = "loss:backward()",
    clearState = "model:state_dict(), which holds no activations",
    evaluate = "model:eval()",
    getParameters = "model:parameters()",
    listModules = "model:modules()",
    updateGradInput = "loss:backward()",
    updateOutput = "model(x)",
    updateParameters = "an optimiser, such as optim.SGD",
    zeroGradParameters = "model:zero_grad()",
  },
}

local torch7_names = {}

---@alias tycho.Torch7Owner "tensor"|"ty"|"nn"|"module"

---@param owner tycho.Torch7Owner
---@param name any
---@return boolean
function torch7_names.has(owner, name)
  return names[owner][name] ~= nil
end

---For one of Torch7's names, a function that fails with what to write instead. Looking a name up never fails.
---@param owner tycho.Torch7Owner
---@param name any
---@return function?
function torch7_names.find(owner, name)
  local ours = names[owner][name]
  return ours and function()
    check.fail("%s is Torch7's name; use %s", name, ours)
  end
end

return torch7_names
