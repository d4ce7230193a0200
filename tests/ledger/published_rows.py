"""Published MFU figures with the inputs that give them. All count attention in full, as `mfu_palm` does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PublishedRow:
    name: str
    config: dict
    seq_len: int
    tokens: float  # per step, for the whole job
    step_s: float  # 1 where the source gives tokens a second
    devices: int
    peak_tflops: float
    mfu_percent: float


QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "mlp_only_layers": [],
    "sliding_window": None,
    "vocab_size": 151936,
}


def gpt(hidden, layers, heads, vocab=51200):
    return {"model_type": "gpt2", "n_embd": hidden, "n_layer": layers, "n_head": heads, "vocab_size": vocab}


def mpt(hidden, layers, heads):
    return {"model_type": "mpt", "d_model": hidden, "n_layers": layers, "n_heads": heads, "vocab_size": 50368}


# PaLM has a gated MLP and one key-value head, so Llama's keys describe its matmuls.
PALM = {
    "model_type": "llama",
    "hidden_size": 18432,
    "intermediate_size": 73728,
    "num_hidden_layers": 118,
    "num_attention_heads": 48,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "vocab_size": 256000,
}
GPT_530B = gpt(20480, 105, 128)

ROWS = [
    # Chowdhery et al. 2022, arxiv.org/abs/2204.02311. A length of 1 stands for "without attention".
    PublishedRow("palm", PALM, 2048, 238.3e3, 1, 6144, 275, 46.2),
    PublishedRow("palm-no-attention", PALM, 1, 238.3e3, 1, 6144, 275, 45.7),
    PublishedRow("mt-nlg", GPT_530B, 2048, 65.43e3, 1, 2240, 312, 30.2),
    PublishedRow("mt-nlg-no-attention", GPT_530B, 1, 65.43e3, 1, 2240, 312, 29.7),
    # Korthikanti et al. 2022, arxiv.org/abs/2205.05198, with selective recomputation.
    PublishedRow("selective-22b", gpt(6144, 48, 64), 2048, 4 * 2048, 1.10, 8, 312, 41.5),
    PublishedRow("selective-175b", gpt(12288, 96, 96), 2048, 64 * 2048, 13.75, 64, 312, 51.4),
    PublishedRow("selective-530b", GPT_530B, 2048, 280 * 2048, 37.83, 280, 312, 56.0),
    PublishedRow("selective-1t", gpt(25600, 128, 160), 2048, 512 * 2048, 71.49, 512, 312, 56.3),
    PublishedRow("selective-530b-dp8", GPT_530B, 2048, 2240 * 2048, 39.15, 2240, 312, 54.2),
    # github.com/mosaicml/llm-foundry, scripts/train/benchmarking/README.md.
    PublishedRow("llm-foundry-7b", mpt(4096, 32, 32), 2048, 85_144, 1, 8, 989.5, 46.44),
    PublishedRow("llm-foundry-30b", mpt(7168, 48, 56), 2048, 1_083_366, 1, 512, 989.5, 40.27),
    PublishedRow("llm-foundry-70b", mpt(8192, 80, 64), 2048, 515_636, 1, 512, 989.5, 41.25),
    # github.com/karpathy/nanoGPT, transformer_sizing.ipynb.
    PublishedRow("nanogpt", gpt(768, 12, 12, 50257), 1024, 100 * 1024, 0.755, 1, 312, 37.14),
]
