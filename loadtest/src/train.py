"""The workload: import torch, and take one SGD step."""

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loss = model(torch.randn(32, 64)).square().mean()
loss.backward()
optimizer.step()
print("trained a step")
