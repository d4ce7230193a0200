"""Four linear layers under ZeRO 1, with two micro-batches a step."""

import hashlib

import deepspeed
import torch

CONFIG = {
    "train_micro_batch_size_per_gpu": 64,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 1},
}

torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=CONFIG)
for _ in range(16):
    engine.backward(engine(torch.randn(64, 512)).square().mean())
    engine.step()
weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
print(f"weights {hashlib.sha256(weights).hexdigest()}")
