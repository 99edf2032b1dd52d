"""An ordinary CUDA training script: loader workers, pinned memory, AMP, clipping, a scheduler, events, resuming."""

import json
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
on_gpu = device.type == "cuda"
torch.manual_seed(0)
torch.cuda.manual_seed_all(0)
torch.backends.cudnn.benchmark = True
inputs = torch.randn(96, 8)
data = TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())
loader = DataLoader(data, 32, num_workers=1, pin_memory=on_gpu)


def build():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    return (
        model,
        optimizer,
        torch.optim.lr_scheduler.StepLR(optimizer, 2),
        torch.amp.GradScaler("cuda", 256.0, enabled=on_gpu),
    )


def train(model, optimizer, scheduler, scaler):
    for x, y in loader:
        x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
        optimizer.zero_grad(set_to_none=True)
        with torch.autocast(device.type, torch.float16, enabled=on_gpu):
            logits = model(x)
            loss = nn.functional.cross_entropy(logits, y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        report["losses"].append(loss.item())
    scheduler.step()
    report.update(device=str(logits.device), dtype=str(logits.dtype))


if __name__ == "__main__":  # on Windows and macOS, a worker imports this file
    report = {"losses": []}
    parts = build()
    train(*parts)
    torch.save([part.state_dict() for part in parts], sys.argv[1])
    parts = build()
    for part, state in zip(parts, torch.load(sys.argv[1], map_location=device)):
        part.load_state_dict(state)
    if on_gpu:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
    train(*parts)
    if on_gpu:
        end.record()
        torch.cuda.synchronize()
        report.update(ms=start.elapsed_time(end), peak=torch.cuda.max_memory_allocated(device))
    print(json.dumps(report))
