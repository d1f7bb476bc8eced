"""One training step of a linear model on the device argv[1]; tool/bench times the process up to the print."""

import sys

import torch

device = sys.argv[1]
model = torch.nn.Linear(784, 10).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(128, 784).to(device), torch.randint(10, (128,)).to(device)
loss = torch.nn.functional.cross_entropy(model(x), y)
loss.backward()
optimizer.step()
print(loss.item(), flush=True)
