"""Every signal, computed one text at a time by plain `transformers` from its formula."""

from collections import defaultdict
from contextlib import ExitStack

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from halluscope import Example
from halluscope.model import Feature, Signal
from halluscope.model.tokens import CONTEXT

PASSAGE = "The river runs through the city, and the author of the novel was born there in 1851. "

# Shared questions and first words, an answer that begins another, a duplicate, and texts past `tiny.WINDOW`.
EXAMPLES = [
    Example("What is the capital of France?", "The capital is Paris."),
    Example("Who wrote the book?", "No"),
    Example("What is the capital of France?", "The capital is Rome, and never was Paris."),
    Example("Where was the author born?", "In the city.", PASSAGE * 2),
    Example("What is the capital of France?", "The capital is"),
    Example("Who wrote the book?", "No"),
    Example("When was the author born?", "In 1851, " + "by the river, " * 12, PASSAGE * 2),
    Example("What is the capital of Italy?", "Rome 🏛"),
]

_OUTPUT_PROJECTIONS = (
    "self_attn.o_proj",
    "self_attn.dense",
    "attn.c_proj",
    "attention.dense",
    "self_attention.dense",
)
_MLP_OUTPUTS = ("post_feedforward_layernorm", "mlp.dense_4h_to_h", "mlp")


def load_model(name):
    is_multimodal = hasattr(AutoConfig.from_pretrained(name), "vision_config")
    loader = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    return loader.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


def find_blocks(hf_model):
    return next(
        module for module in hf_model.get_decoder().children() if isinstance(module, torch.nn.ModuleList)
    )


@torch.no_grad()
def compute_activations(hf_model, ids):
    """Activations at every position, layers first."""
    recorded, head_count = defaultdict(list), hf_model.config.get_text_config().num_attention_heads

    def record(kind, module, *, is_output):
        def hook(module, inputs, output):
            value = output if is_output else inputs
            recorded[kind].append((value[0] if isinstance(value, tuple) else value)[0].clone())

        if module is not None:
            hooks.enter_context(module.register_forward_hook(hook))

    with ExitStack() as hooks:
        for block in find_blocks(hf_model):
            modules = dict(block.named_modules())

            def find(*names, modules=modules):
                return next((modules[name] for name in names if name in modules), None)

            output_norm = ["post_attention_layernorm"] * ("post_feedforward_layernorm" in modules)
            record("resid_pre", block, is_output=False)
            record("resid_post", block, is_output=True)
            record("z", find(*_OUTPUT_PROJECTIONS), is_output=False)
            record(
                "attn_out", find(*output_norm, *_OUTPUT_PROJECTIONS, "linear_attn.out_proj"), is_output=True
            )
            record("mlp_in", find("mlp"), is_output=False)
            record("mlp_out", find(*_MLP_OUTPUTS), is_output=True)
        record("final", hf_model.get_output_embeddings(), is_output=False)
        output = hf_model(ids[None], output_attentions=True, use_cache=False)
    heads = [z.unflatten(-1, (head_count, -1)) for z in recorded["z"]]
    width = max(z.shape[-1] for z in heads)
    recorded["z"] = [torch.nn.functional.pad(z, (0, width - z.shape[-1])).flatten(1) for z in heads]
    values = {kind: torch.stack(layers) for kind, layers in recorded.items()}
    values["resid_mid"] = values["resid_pre"] + values["attn_out"]
    return values | {"pattern": torch.cat(output.attentions), "logits": output.logits[0]}


def compute_signals(hf_model, tokens, context_positions=None, new_positions=None):
    """Each kind of signal, as `token layer unit`. The positions are a lookback ratio's two sides."""
    values = compute_activations(hf_model, tokens.ids)
    pattern, logits = values.pop("pattern"), values.pop("logits")
    start, end = tokens.answer_start, len(tokens.ids)
    context_positions = context_positions or list(range(tokens.context_end))
    new_positions = new_positions or list(range(tokens.context_end, end))

    def compute_ratio(query):
        context = pattern[:, :, query, context_positions].mean(-1)
        new = pattern[:, :, query, [key for key in new_positions if key <= query]].mean(-1)
        return context / (context + new)

    predicted = torch.distributions.Categorical(logits=logits[start - 1 : end - 1].double())
    likelihood = torch.stack([-predicted.log_prob(tokens.ids[start:]), predicted.entropy()], dim=1)
    return {kind: value[:, start:].transpose(0, 1) for kind, value in values.items()} | {
        "lookback": torch.stack([compute_ratio(query) for query in range(start - 1, end - 1)]),
        "lookback_own": torch.stack([compute_ratio(query) for query in range(start, end)]),
        "likelihood": likelihood[:, None].float(),
    }


def compute_overlap(model, text):
    words = [model.tokenizer.decode([token]) for token in text.ids]
    words = [
        int(i) if "\ufffd" in word else word.strip().casefold()
        for i, word in zip(text.ids, words, strict=True)
    ]
    context_ends = [i for i, role in enumerate(text.roles) if role == CONTEXT]
    return [
        [any(words[j - n : j + 1] == words[i - n : i + 1] for j in context_ends) for n in range(4)]
        + [words[i] in words[text.answer_start : i]]
        for i in range(text.answer_start, len(words))
    ]


def make_token_feature(kind, layers=None):
    return Feature(Signal(kind, layers), None)


def compute_error(actual, expected):
    """The largest relative error of any vector along the last axis."""
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-3)).max())


def compute_signal_errors(model, hf_model, kinds, examples=EXAMPLES):
    """The error of each kind of signal, over every answer token of the examples."""
    features = model.extract(examples, list(map(make_token_feature, kinds)), keep=False)
    expected = [
        compute_signals(hf_model, tokens)
        | {"overlap": torch.tensor(compute_overlap(model, tokens))[:, None].float()}
        for tokens in features.tokens
    ]
    return {
        kind: compute_error(features[make_token_feature(kind)], torch.cat([row[kind] for row in expected]))
        for kind in kinds
    }
