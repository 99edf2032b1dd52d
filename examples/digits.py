"""Trains a small convolutional network on scikit-learn's handwritten digits, and tests it on images it has not seen."""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import torch_keel  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="keel")
parser.add_argument("--epochs", type=int, default=6)
args = parser.parse_args()

digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
parts = train_test_split(images, torch.tensor(digits.target), test_size=0.2, random_state=0, stratify=digits.target)
train_images, test_images, train_labels, test_labels = parts

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
).to(args.device)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(train_images, train_labels), 64, shuffle=True)
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=args.epochs * len(loader))

for epoch in range(1, args.epochs + 1):
    model.train()
    for batch, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch.to(args.device)), labels.to(args.device))
        loss.backward()
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.no_grad():
        guesses = model(test_images.to(args.device)).argmax(1).cpu()
    print(f"epoch {epoch}: loss {loss.item():.4f}, held-out accuracy {(guesses == test_labels).float().mean():.1%}")
