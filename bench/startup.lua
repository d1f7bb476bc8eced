---One training step of a linear model on the device `arg[1]`; tool/bench times the process up to the print.
local ty = require("tycho")

local device = arg[1]
local model = ty.nn.Linear(784, 10):to(device)
local optimizer = ty.optim.SGD(model:parameters(), { lr = 0.01 })
local x, y = ty.randn(128, 784):to(device), ty.randint(1, 10, { 128 }):to(device)
local loss = ty.nn.functional.cross_entropy(model(x), y)
loss:backward()
optimizer:step()
print(loss:item())
io.stdout:flush()
