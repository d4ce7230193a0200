"""The calls in which a job saves a checkpoint or blocks on its peers, as targets for `observe`.

They nest (a framework's save calls torch.save) and may run on any thread.
"""

from mfu_audit.collect.patching import ALWAYS, Observer, Switch, observe

CHECKPOINT_SAVES = (
    "torch.serialization:save",
    "torch.distributed.checkpoint.state_dict_saver:save",
    "torch.distributed.checkpoint.state_dict_saver:async_save",
    "torch.distributed.checkpoint.state_dict_saver:save_state_dict",
    "safetensors.torch:save_file",
    "accelerate.accelerator:Accelerator.save_state",
    "transformers.trainer:Trainer._save_checkpoint",
    "lightning.pytorch.trainer.trainer:Trainer.save_checkpoint",
    "pytorch_lightning.trainer.trainer:Trainer.save_checkpoint",
    "deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint",
    "megatron.training.checkpointing:save_checkpoint",
)

# DDP and functional collectives wait in C++, out of sight. Under NCCL, a wait only orders streams.
COLLECTIVE_WAITS = ("torch.distributed:Work.wait",)


def observe_checkpoint_saves(observer: Observer, when: Switch = ALWAYS) -> None:
    for target in CHECKPOINT_SAVES:
        observe(target, observer, when)


def observe_collective_waits(observer: Observer, when: Switch = ALWAYS) -> None:
    for target in COLLECTIVE_WAITS:
        observe(target, observer, when)
