"""Trains a small convolutional network for two epochs, and prints the seconds that each took."""

import time

import torch
from torch import nn

torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(10, (4096,)))
layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3), nn.Flatten()]
model = nn.Sequential(*layers, nn.Linear(32 * 13 * 13, 10))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    started = time.monotonic()
    for images, labels in torch.utils.data.DataLoader(data, batch_size=64, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    print(time.monotonic() - started)
