"""A short CUDA program with torchvision and an optimizer. It gives the same figures on the CPU."""

import json

import torch
from torchvision import io, models, ops
from torchvision.transforms import v2

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
files = io.encode_jpeg(list(torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8).to(device)))
images = torch.stack(io.decode_jpeg([file.cpu() for file in files], device=device))
assert images.device == files[0].device == io.decode_jpeg(files[0].cpu(), "GRAY", device).device
images = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)])(images)

model = torch.nn.Sequential(
    ops.Conv2dNormActivation(3, 4, stride=2), models.resnet.BasicBlock(4, 4), torch.nn.Flatten(), ops.MLP(256, [4])
).to(device)
optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
for _ in range(3):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images), torch.arange(4, device=device))
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(json.dumps({"device": str(images.device), "losses": losses}))
