"""The same work in plain `transformers`, as a careful user would write it. `speed.py` times these."""

from contextlib import ExitStack

import torch
from torch.nn.utils.rnn import pad_sequence


def find_blocks(hf_model):
    return next(
        module for module in hf_model.base_model.children() if isinstance(module, torch.nn.ModuleList)
    )


def split_by_length(lengths, batch_size):
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


@torch.inference_mode()
def extract_in_batches(hf_model, texts, batch_size):
    """Each layer's answer mean and each head's mean lookback ratio, from length-sorted batches.

    Whole batches are reduced inside hooks, with no logits and no KV cache. The patterns need eager attention.
    """
    hf_model.set_attn_implementation("eager")
    batches = split_by_length([len(text.ids) for text in texts], batch_size)
    results = [_extract_batch(hf_model, [texts[index] for index in batch]) for batch in batches]
    inverse = torch.tensor([*batch for batch in batches]).argsort()
    return [torch.cat(parts)[inverse].cpu() for parts in zip(*results, strict=True)]


def _extract_batch(hf_model, texts):
    ids = pad_sequence([text.ids for text in texts], batch_first=True).to(hf_model.device)
    bounds = torch.tensor(
        [[text.context_end, text.answer_start, len(text.ids)] for text in texts], device=ids.device
    )
    context_end, start, end = bounds.T[..., None]
    positions, first_row = (
        torch.arange(ids.shape[1], device=ids.device),
        min(t.answer_start for t in texts) - 1,
    )
    answer_weights = ((positions >= start) & (positions < end)) / (end - start)
    row_weights = answer_weights.roll(-1, 1)[:, None, first_row:]
    sides = torch.stack([positions < context_end, positions >= context_end], dim=1).float()
    new_counts = (positions[first_row:] + 1 - context_end).clamp(min=1)
    means, ratios = [], []

    def on_block(module, inputs, output):
        means.append(
            (answer_weights[:, None] @ (output[0] if isinstance(output, tuple) else output).float())[:, 0]
        )

    def on_attention(module, inputs, output):
        sums = sides[:, None] @ output[1][:, :, first_row:].float().mT
        context, new = sums[:, :, 0] / context_end[:, None], sums[:, :, 1] / new_counts[:, None]
        ratios.append((row_weights * context / (context + new).clamp(min=1e-30)).sum(-1))

    with ExitStack() as hooks:
        for block in find_blocks(hf_model):
            attention = next(child for child in block.children() if "Attention" in type(child).__name__)
            hooks.enter_context(block.register_forward_hook(on_block))
            hooks.enter_context(attention.register_forward_hook(on_attention))
        hf_model.base_model(ids, use_cache=False)  # padding on the right needs no mask
    return torch.stack(means, dim=1), torch.stack(ratios, dim=1)


def generate_in_batches(hf_model, prompts, end_ids, max_new_tokens, sample_count, batch_size):
    """One greedy and `sample_count` sampled answers to each prompt, in batches of `batch_size` rows."""
    hf_model.set_attn_implementation("sdpa")
    sampling = {
        "do_sample": True,
        "temperature": 0.9,
        "top_p": 0.95,
        "top_k": 0,
        "num_return_sequences": sample_count,
    }
    for options, question_count in (
        ({"do_sample": False}, batch_size),
        (sampling, batch_size // sample_count),
    ):
        for batch in split_by_length([len(prompt.ids) for prompt in prompts], question_count):
            rows = [prompts[index].ids for index in batch]
            ids, mask = (
                pad_sequence(tensors, batch_first=True, padding_side="left").to(hf_model.device)
                for tensors in (rows, list(map(torch.ones_like, rows)))
            )
            hf_model.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=max_new_tokens,
                eos_token_id=end_ids,
                pad_token_id=0,
                **options,
            ).cpu()


def generate_one(hf_model, prompt, token_count):
    hf_model.set_attn_implementation("sdpa")
    ids = prompt.ids[None].to(hf_model.device)
    limits = {"min_new_tokens": token_count, "max_new_tokens": token_count}
    hf_model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **limits
    ).cpu()


@torch.inference_mode()
def run_forward_pass(hf_model, text):
    """One pass through the blocks, with no logits, no KV cache and no feature."""
    hf_model.set_attn_implementation("sdpa")
    hf_model.base_model(text.ids[None].to(hf_model.device), use_cache=False).last_hidden_state[0, -1].cpu()
