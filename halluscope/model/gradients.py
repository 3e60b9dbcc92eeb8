"""Forward passes with gradients: to a steering vector, and to activations."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from halluscope.model.engine.backend import TREE_LAYOUTS, Backend, Layout
from halluscope.model.engine.batching import Indices, get_pass_budget, plan_batches, retry_with_half_budget
from halluscope.model.engine.prefix_tree import ROOT, PrefixTree, sort_depth_first
from halluscope.model.engine.runners import Capture, create_runner
from halluscope.model.engine.session import Session
from halluscope.model.hooked_model import HookedModel
from halluscope.model.hooks import HOOK_NAMES, Hooks, add_vector
from halluscope.model.signals import Signal, group_by_intervention
from halluscope.model.tokens import Tokens

Vector = Float[Tensor, " d_model"]
_SAVED_VALUES_PER_UNIT = 32  # what autograd keeps for a token in one layer, in multiples of d_model


@dataclass(frozen=True)
class ActivationGradients:
    """Activations at every position of a batch, and the gradient of a metric to them.

    A prefix that texts share has one row, whose gradient is the sum over those texts.

    Attributes:
        text_rows: For each text of the batch, the row of each of its positions.
        log_probs: Each text's mean log-probability per answer token.
    """

    text_rows: list[Int[np.ndarray, " pos"]]
    log_probs: Float[Tensor, " text"]
    activations: dict[Capture, Float[Tensor, "row unit"]]
    gradients: dict[Capture, Float[Tensor, "row unit"]]


class GradientBatch:
    """Some texts in one forward pass, with their shared prefixes once where the layout allows it.

    Args:
        rows: The index of each text among those that were batched.
        layers: Where a steering vector may be added. The blocks up to there run once, and are then replayed.
    """

    def __init__(
        self, backend: Backend, layout: Layout, texts: list[Tokens], rows: list[int], layers: Sequence[int]
    ) -> None:
        self.texts, self.rows, self.layers = texts, rows, layers
        self._backend, self._layout = backend, layout
        self._block_outputs: dict[int, Any] = {}
        self._max_texts = len(texts)  # in one pass
        self._final: Capture = ("final", backend.architecture.n_layers - 1)
        tree, path, self._paths = PrefixTree(), ROOT, [ROOT] * len(texts)
        for index, shared_length in zip(*sort_depth_first(texts), strict=True):
            prefix = path[:shared_length] if layout in TREE_LAYOUTS else ROOT
            path = self._paths[index] = tree.add_text(prefix, texts[index])
        self._batch = tree.take_batch()

    @torch.no_grad()
    def get_residual(self, layer: int) -> Float[Tensor, "row d_model"]:
        """Return the unsteered `resid_post` at the answers' tokens and at the ends of their prompts."""
        return self._run_in_parts(lambda batch: batch._run(("resid_post", layer)).float())

    def select_layer(self, layer: int) -> None:
        """Free the recorded outputs of every other layer."""
        self.layers = [layer]
        self._block_outputs = {key: output for key, output in self._block_outputs.items() if key == layer}

    def compute_final_states(self, layer: int, vector: Vector) -> Float[Tensor, "text d_model"]:
        """Return each last token's state after the final norm, with a gradient to the added vector."""
        return self._run_in_parts(lambda batch: batch._compute_final_states(layer, vector))

    def _run_in_parts(self, compute: Callable[[GradientBatch], Tensor]) -> Tensor:
        """After an out-of-memory error, split the batch. The backward pass recomputes one part at a time."""

        def run(count: int) -> Tensor:
            self._max_texts = count
            if count == len(self.texts):
                return compute(self)
            self._block_outputs = {}
            parts = [self.texts[start : start + count] for start in range(0, len(self.texts), count)]
            batches = (GradientBatch(self._backend, self._layout, part, [], self.layers) for part in parts)
            return torch.cat([checkpoint(compute, batch, use_reentrant=False) for batch in batches])

        return retry_with_half_budget(run, self._max_texts)

    def _compute_final_states(self, layer: int, vector: Vector) -> Float[Tensor, "text d_model"]:
        config = self._backend.config and self._backend.config.get_text_config()
        if getattr(config, "num_kv_shared_layers", 0):
            # Later blocks read the keys and values of earlier ones, which therefore cannot be skipped.
            hook_name = HOOK_NAMES["resid_post"].format(layer)
            final = self._run(self._final, [(hook_name, partial(add_vector, vector))])
        else:
            output = self._get_block_output(layer)
            is_tuple = isinstance(output, tuple)
            output = (add_vector(vector, output[0]), *output[1:]) if is_tuple else add_vector(vector, output)
            blocks = self._backend.get_blocks(self._layout)[: layer + 1]
            with self._backend.lock, _replay_output(blocks, output):
                final = self._run(self._final)
        return final[self._find_read_rows([path[-1:] for path in self._paths])].float().cpu()

    def compute_activation_gradients(
        self, sites: Sequence[Capture], weights: Float[np.ndarray, " text"]
    ) -> ActivationGradients:
        """Differentiate Σ weight × (a text's mean log-probability per answer token), in one backward pass.

        Each of `sites` is a kind and a layer, such as `("resid_post", 18)`.
        """
        recorded: dict[Capture, Tensor] = {}

        def record(site: Capture, activation: Tensor) -> Tensor:
            recorded[site] = activation if activation.requires_grad else activation.detach().requires_grad_()
            return recorded[site]

        def flatten(tensors: dict[Capture, Tensor]) -> dict[Capture, Float[Tensor, "row unit"]]:
            return {site: tensor.detach().flatten(0, 1).flatten(1) for site, tensor in tensors.items()}

        edits = [(HOOK_NAMES[kind].format(layer), partial(record, (kind, layer))) for kind, layer in sites]
        with torch.enable_grad():
            log_probs = self._compute_log_probs(self._run(self._final, edits))
            metric = log_probs @ torch.as_tensor(weights).to(log_probs)
            gradients = dict(zip(recorded, torch.autograd.grad(metric, [*recorded.values()]), strict=True))
        text_rows = self._paths
        if self._layout not in TREE_LAYOUTS:  # each text has a padded row of its own
            width = self._batch.path_lengths.max()
            text_rows = [self._batch.segments[path] * width + np.arange(len(path)) for path in self._paths]
        return ActivationGradients(text_rows, log_probs.detach().cpu(), flatten(recorded), flatten(gradients))

    def _compute_log_probs(self, final: Float[Tensor, "read_row d_model"]) -> Float[Tensor, " text"]:
        targets = [text.ids[text.answer_start :] for text in self.texts]
        predicting = [path[-len(ids) - 1 : -1] for ids, path in zip(targets, self._paths, strict=True)]
        rows, inverse = np.unique(self._find_read_rows(predicting), return_inverse=True)
        logits = self._backend.compute_logits(final[rows.tolist()], self._layout == "fused")
        log_probs = logits.log_softmax(-1, dtype=torch.float32)[inverse, torch.cat(targets)]
        return torch.stack([answer.mean() for answer in log_probs.split(list(map(len, targets)))])

    def _find_read_rows(self, nodes: Sequence[Indices]) -> Indices:
        return self._batch.read_rows.searchsorted(np.concatenate(nodes))

    def _run(self, capture: Capture, edits: Hooks = ()) -> Float[Tensor, "read_row unit"]:
        return create_runner(self._backend, self._layout, [capture], edits).run(self._batch)[capture]

    @torch.no_grad()
    def _get_block_output(self, layer: int) -> Any:
        def record(index: int, block: Any, inputs: Any, output: Any) -> None:
            # Some blocks also return their attention pattern, which is not worth its memory.
            is_tuple = isinstance(output, tuple)
            self._block_outputs[index] = (output[0], *[None] * len(output[1:])) if is_tuple else output

        if layer not in self._block_outputs:
            blocks, next_layer = self._backend.get_blocks(self._layout), max(self.layers) + 1
            with self._backend.lock, ExitStack() as stack:
                for index in self.layers:
                    stack.enter_context(blocks[index].register_forward_hook(partial(record, index)))
                self._run(self._final if next_layer == len(blocks) else ("resid_pre", next_layer))
        return self._block_outputs[layer]


def build_gradient_batches(
    model: HookedModel, texts: Sequence[Tokens], layers: Sequence[int] = (), seed: int = 0
) -> list[GradientBatch]:
    """Batch the texts in a random order that keeps the answers to one prompt together."""
    backend, rows_by_prompt = model.backend, defaultdict(list)
    for row, text in enumerate(texts):
        rows_by_prompt[text.sort_key[: text.answer_start].tobytes()].append(row)
    groups = list(rows_by_prompt.values())
    order = np.concatenate([groups[index] for index in np.random.default_rng(seed).permutation(len(groups))])
    lengths, answer_lengths = np.array([(len(texts[row].ids), texts[row].answer_length) for row in order]).T
    is_first_answer = np.isin(order, [group[0] for group in groups])
    bytes_per_token = _SAVED_VALUES_PER_UNIT * model.n_layers * model.d_model * model.dtype.itemsize
    budget = model.batch_tokens or get_pass_budget(model.device, bytes_per_token)
    layouts = backend.select_layout(set(lengths))
    batches = []
    for layout in sorted(set(layouts.values())):
        members = np.flatnonzero([layouts[length] == layout for length in lengths])
        sizes = np.where(is_first_answer | (layout == "padded"), lengths, answer_lengths)[members]
        for indices in plan_batches(sizes, 1 if layout == "single" else budget, lengths[members]):
            rows = order[members[indices]].tolist()
            batches.append(GradientBatch(backend, layout, [texts[row] for row in rows], rows, layers))
    return batches


def compute_differentiable_signals(
    model: HookedModel, text: Tokens, signals: Sequence[Signal], hooks: Hooks
) -> dict[Signal, Float[Tensor, "token layer unit"]]:
    """Read signals at one text's answer tokens, with gradients to whatever `hooks` add.

    The text runs alone and whole, so a hook may index by position. Call it inside `freeze_parameters`.
    """
    backend, values = model.backend, {}
    for intervention, group in group_by_intervention(signals).items():
        edits = [*(intervention.hooks if intervention else ()), *hooks]
        (layout,) = backend.select_layout([len(text.ids)], edits).values()
        session = Session(backend, group, layout, edits)
        path = session.tree.add_text(ROOT, text)
        session.run(with_gradients=True)
        prompt_ends = np.full(text.answer_length, path[text.answer_start - 1])
        for signal in group:
            nodes = prompt_ends if signal.position == "prompt_end" else path[text.answer_start :]
            values[signal] = session.gather(signal, nodes).float().cpu()
    return values


@contextmanager
def freeze_parameters(model: HookedModel) -> Iterator[None]:
    """Enable gradients for everything but the weights, so that autograd keeps no activation for those."""
    with ExitStack() as stack, torch.enable_grad():
        for weight in model.backend.get_lens_parameters():
            if weight.requires_grad:
                stack.callback(weight.requires_grad_, True)
                weight.requires_grad_(False)
        yield


@contextmanager
def _replay_output(blocks: Sequence[torch.nn.Module], output: Any) -> Iterator[None]:
    """Make the blocks return `output` without computing. A `forward` that `device_map` set is restored."""
    overrides = [vars(block).get("forward") for block in blocks]
    try:
        for block in blocks:
            vars(block)["forward"] = lambda *args, **kwargs: output
        yield
    finally:
        for block, forward in zip(blocks, overrides, strict=True):
            vars(block).pop("forward", None)
            if forward:
                vars(block)["forward"] = forward
