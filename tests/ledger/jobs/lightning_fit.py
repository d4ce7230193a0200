"""One linear layer under Lightning's own profiler, whose steps end inside the optimizer's closure."""

import sys

import lightning
import torch
from lightning.pytorch.profilers import PyTorchProfiler


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(256, 128, bias=False)

    def training_step(self, batch, index):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(
    default_root_dir=sys.argv[1],
    accelerator="cpu",
    max_steps=8,
    profiler=PyTorchProfiler(record_shapes=True),
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(512, 256), 64))
