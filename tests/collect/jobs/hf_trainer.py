"""Fine-tunes distilgpt2 with the Hugging Face Trainer."""

import hashlib
import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
arguments = TrainingArguments(
    output_dir=sys.argv[1],
    use_cpu=True,
    max_steps=6,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    save_steps=4,
    save_only_model=True,
    report_to=[],
    disable_tqdm=True,
)
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (12, 32))]
Trainer(model=model, args=arguments, train_dataset=data).train()
print(
    "weights", hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()
)
