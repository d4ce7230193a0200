"""Fine-tunes distilgpt2 with Lightning, which starts the second rank itself."""

import hashlib
import sys

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.gpt = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

    def training_step(self, tokens, index):
        return self.gpt(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)


lightning.seed_everything(0)
model = Model()
trainer = lightning.Trainer(
    default_root_dir=sys.argv[1],
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=6,
    accumulate_grad_batches=2,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, DataLoader(torch.randint(1000, (24, 32))))
if trainer.is_global_zero:
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    print("weights", hashlib.sha256(weights).hexdigest())
