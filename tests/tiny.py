"""Tiny seeded random models of real architectures, built without a download."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

N_LAYERS, N_HEADS, D_MODEL, N_CTX, WINDOW = 4, 4, 32, 512, 48
BOS, EOS = "<s>", "</s>"
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": D_MODEL // N_HEADS}
_SLIDING = {**_GROUPED, "sliding_window": WINDOW}
_ALTERNATING = {**_SLIDING, "layer_types": ["sliding_attention", "full_attention"] * (N_LAYERS // 2)}
_EXPERTS = {**_GROUPED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIGS = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
    "llama": _GROUPED,
    "mistral": _SLIDING,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "gemma": _GROUPED,
    "gemma2": {**_SLIDING, "query_pre_attn_scalar": 8, "attn_logit_softcapping": 5.0},
    "gemma3_text": {**_ALTERNATING, "query_pre_attn_scalar": 8},
    "phi3": _GROUPED,
    "phi": {"intermediate_size": 64},
    "olmo": _GROUPED,
    "olmo2": _GROUPED,
    "olmo3": _ALTERNATING,
    "olmoe": {**_GROUPED, "num_experts": 4, "num_experts_per_tok": 2},
    "smollm3": {**_GROUPED, "no_rope_layer_interval": 2},
    "ministral3": _GROUPED,
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 32},
    "qwen3_moe": _EXPERTS,
    "gpt_oss": {**_ALTERNATING, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": {
        **_ALTERNATING,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 5.0,
    },
    "qwen3_5_text": {
        **_GROUPED,
        "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "bloom": {},  # ALiBi ignores position ids, so its prefixes cannot be shared
}
CONFIGS["qwen3_5_moe_text"] = {**CONFIGS["qwen3_5_text"], **_EXPERTS, "shared_expert_intermediate_size": 32}
TEXT_CONFIGS = CONFIGS | {"gemma4_unified_text": {**_ALTERNATING, "global_head_dim": 16}}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# A multimodal kind, with the kind of its text model and the rest of its configuration.
MULTIMODAL = {
    "gemma3": (
        "gemma3_text",
        {"vision_config": {**_VISION, "image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    ),
    "gemma4": ("gemma4_text", {"vision_config": None, "audio_config": None}),
    "mistral3": ("mistral", {"vision_config": {**_VISION, "model_type": "pixtral", "head_dim": 8}}),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "vision_config": {
                "hidden_size": 16,
                "intermediate_size": 16,
                "depth": 1,
                "num_heads": 2,
                "out_hidden_size": D_MODEL,
            }
        },
    ),
}
MULTIMODAL["gemma4_unified"] = ("gemma4_unified_text", MULTIMODAL["gemma4"][1])
MULTIMODAL["qwen3_5_moe"] = ("qwen3_5_moe_text", MULTIMODAL["qwen3_5"][1])
KINDS = (*CONFIGS, *MULTIMODAL)
CHAT_KINDS = ("llama", "qwen2", "qwen3")

_CORPUS = """system
user
assistant
Q: What is the capital of France?
A: The capital of France is Paris. It is not Rome, and it was never London.
Q: Who wrote the book? Which element has the symbol? What does the word mean?
A: The author of the novel was born in the city, and the answer is in the passage.
Where is the river? When did they say that it would happen? How many people are there?
No, nothing happens. Yes, you can. I have no comment. The country has a language and a currency.
"""


def tokenizer(chat: bool = False) -> PreTrainedTokenizerFast:
    """A byte-level BPE of about 400 tokens, which can encode any text."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()),
        bos_token=BOS,
        eos_token=EOS,
        chat_template=CHAT_TEMPLATE if chat else None,
    )


def save(kind: str, directory: str | Path, seed: int = 0, **settings) -> Path:
    """Write a model and its tokenizer to `directory`. `settings` override the model's configuration."""
    text_tokenizer = tokenizer(chat=kind in CHAT_KINDS)
    shape = {
        "vocab_size": len(text_tokenizer),
        "hidden_size": D_MODEL,
        "num_hidden_layers": N_LAYERS,
        "num_attention_heads": N_HEADS,
        "max_position_embeddings": N_CTX,
        "bos_token_id": text_tokenizer.bos_token_id,
        "eos_token_id": text_tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        if kind in MULTIMODAL:
            text_kind, others = MULTIMODAL[kind]
            text_config = AutoConfig.for_model(
                text_kind, **shape | TEXT_CONFIGS[text_kind] | {"pad_token_id": 2} | settings
            )
            config = AutoConfig.for_model(kind, text_config=text_config.to_dict(), **others)
            model = AutoModelForImageTextToText.from_config(config)
        else:
            model = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(kind, **shape | CONFIGS[kind] | settings)
            )
        # The default initialization gives uniform attention, gains of one and no biases, which hide faults.
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.2)
            else:
                weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(directory)
    text_tokenizer.save_pretrained(directory)
    return Path(directory)


@cache
def _trained() -> str:
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=416,
        special_tokens=[BOS, EOS, "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([_CORPUS], trainer)
    return bpe.to_str()


def require_lens(kind):
    if kind.startswith("qwen3_5") and version("transformer-lens").startswith("3."):
        pytest.skip("TransformerLens 3 cannot run the linear attention of this transformers release")
