"""HookedModel: a frozen language model, its prompt template and its feature cache."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import torch

from halluscope import plots
from halluscope.data import Example, build_example, check_example, load_examples
from halluscope.errors import InputError
from halluscope.model.engine.backend import Backend
from halluscope.model.engine.cache import FeatureCache
from halluscope.model.engine.features import LOOKBACK, RESID_MEAN, Features, extract_features
from halluscope.model.engine.runners import PrefixCache
from halluscope.model.hooks import Hooks, create_steering
from halluscope.model.loading import load_model, load_tokenizer, resolve_commit
from halluscope.model.signals import Feature
from halluscope.model.tokenization import PromptEncoder
from halluscope.model.tokens import Tokens
from halluscope.model.view import AnswerAttention, Inspection, View
from halluscope.model.weights import describe_mutable_state, iterate_adapter_layers

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class HookedModel:
    """A frozen language model, with its prompt template and its feature cache.

    Args:
        model: A Hugging Face id, a directory with a model or a PEFT adapter, a `transformers` or PEFT model,
            a `TransformerBridge` or a `HookedTransformer`.
        dtype: "float32", "bfloat16" or "float16". The default is the checkpoint's, where it is native.
        device: The default is CUDA if it is available.
        tokenizer: Replaces the tokenizer that is stored with the model.
        template: "chat", "plain" or a format string. The default is the tokenizer's chat template, if any.
        system: The system prompt of the examples that have none.
        revision: A branch, tag or commit on the Hub.
        device_map: Spreads the model over devices, as in Accelerate.
        cache: A directory for features. Without it they are kept in memory.
        batch_tokens: The token count of one forward pass. The default depends on the device's free memory.
    """

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        *,
        tokenizer: Any = None,
        template: str | None = None,
        system: str | None = None,
        revision: str | None = None,
        device_map: Any = None,
        cache: str | Path | None = None,
        batch_tokens: int | None = None,
    ) -> None:
        if batch_tokens is not None and batch_tokens < 1:
            raise InputError(f"batch_tokens must be at least 1, got {batch_tokens}.")
        self._source: Any = None  # the user's `transformers` model, which may change after this call
        self._source_state: list = []
        self.is_reloadable = True  # whether `name` loads these weights
        if isinstance(model, str | Path):
            directory = Path(model).expanduser()
            name = str(directory.resolve() if directory.is_dir() else model)
            revision = resolve_commit(name, revision)
            model, tokenizer = load_model(name, dtype, device, revision, device_map, tokenizer)
            self._backend = Backend(model, tokenizer, name)
        elif (dtype, device, revision, device_map) != (None,) * 4:
            raise InputError("dtype, device, revision and device_map apply only to a model given by name.")
        elif hasattr(model, "hook_dict"):
            self._backend = Backend.from_lens(model)
        else:
            self._wrap_hf_model(model, tokenizer)
        self.name: str = self._backend.name
        self.tokenizer = tokenizer or self._backend.tokenizer
        self._backend.tokenizer = self._backend.tokenizer or tokenizer
        self.revision = revision
        self.cache, self.batch_tokens = cache, batch_tokens
        self.prompt_encoder = PromptEncoder(self.tokenizer, template, system)
        self.architecture = self._backend.architecture
        self.n_layers, self.n_heads = self.architecture.n_layers, self.architecture.n_heads
        self.d_model = self.architecture.d_model
        self._feature_cache: tuple[tuple, FeatureCache] | None = None
        self._prefix_cache: tuple[tuple, PrefixCache] | None = None

    @property
    def backend(self) -> Backend:
        """The backend, rebuilt if the user has since moved the model, or changed its adapters or hooks."""
        if self._source is not None:
            with self._backend.lock:
                if (state := describe_mutable_state(self._source)) != self._source_state:
                    if self._backend.has_lens_hooks():
                        raise InputError(
                            "The model's storage, hooks or adapters changed while model.lens had hooks. "
                            "Remove those hooks, or leave the steer or edit block."
                        )
                    self._backend = Backend(self._source, self.tokenizer, self.name)
                    self._source_state = state
        return self._backend

    @property
    def lens(self) -> Any:
        """The TransformerLens object, on which your own hooks run."""
        return self.backend.lens

    @property
    def template(self) -> str:
        """`chat`, `plain` or the format string."""
        return self.prompt_encoder.template

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights."""
        return self._backend.dtype

    @property
    def device(self) -> torch.device:
        """The device of the inputs."""
        return self._backend.device

    def __repr__(self) -> str:
        return (
            f"HookedModel({self.name!r}, {self.n_layers} layers, {self.n_heads} heads, "
            f"d_model={self.d_model}, {self.dtype} on {self.device}, template={self.template!r})"
        )

    def _repr_html_(self) -> str:
        facts = {
            "size": f"{self.n_layers} layers, {self.n_heads} heads, d_model {self.d_model}",
            "context length": f"{self.architecture.n_ctx:,} tokens",
            "dtype and device": f"{self.dtype} on {self.device}",
            "template": self.template,
            "feature cache": self.cache or "in memory",
        }
        return plots.render_facts(self.name, facts)

    def encode(self, question: str, answer: str, context: str | None = None) -> Tokens:
        """Return the token ids of one example, and where its context, cue and answer are."""
        return self.encode_many([build_example(question, answer, context)])[0]

    def encode_many(self, examples: Sequence[Example], *, allow_long_context: bool = False) -> list[Tokens]:
        """Encode examples. Nothing is truncated: a text that exceeds the context length raises an error.

        Args:
            examples: The examples to encode.
            allow_long_context: Skip that check for examples with a context, which the caller then splits.
        """
        for example in examples:
            check_example(example)
        texts = self.prompt_encoder.encode(examples)
        for example, text in zip(examples, texts, strict=True):
            if not (allow_long_context and example.context):
                self._check_length(example, text, 0)
            if not text.answer_length:
                raise InputError(f"The answer{_format_location(example)} has no tokens.")
        return texts

    def encode_prompts(self, examples: Sequence[Example], max_new_tokens: int = 0) -> list[Tokens]:
        """Encode the examples without their answers, and check that `max_new_tokens` more would fit."""
        for example in examples:
            check_example(example, answered=False)
        prompts = self.prompt_encoder.encode([copy.replace(e, answer="", spans=None) for e in examples])
        for example, prompt in zip(examples, prompts, strict=True):
            self._check_length(example, prompt, max_new_tokens)
        return prompts

    def decode_tokens(self, ids: Sequence[int]) -> list[str]:
        return [self.tokenizer.decode([token_id]) for token_id in ids]

    def inspect(
        self,
        question: str | Example,
        answer: str | None = None,
        context: str | None = None,
        *,
        layers: Sequence[int] | None = None,
    ) -> View:
        """Return one example's whole activations and patterns in `layers`, in float32 on the CPU."""
        example = build_example(question, answer, context)
        (text,) = self.encode_many([example])
        return Inspection(self.backend, example, text, self.batch_tokens).read_view(layers)

    def inspect_attention(self, example: Example, layers: Sequence[int] | None = None) -> AnswerAttention:
        """Return only the attention to the prompt, in the rows that predict the answer."""
        (text,), (_, prefixes) = self.encode_many([example]), self.get_caches(keep=False)
        return Inspection(self.backend, example, text, self.batch_tokens, prefixes).read_attention(layers)

    def extract(
        self,
        examples: Any,
        features: Feature | Sequence[Feature] = (RESID_MEAN, LOOKBACK),
        *,
        cache: str | Path | None = None,
        keep: bool = True,
    ) -> Features:
        """Compute the features that the cache lacks, and return those of every example.

        Args:
            examples: Anything that `load_examples` reads.
            cache: A directory to use in place of the model's cache.
            keep: With False, no cache is read or written.
        """
        texts = self.encode_many(load_examples(examples, labelled=False))
        if keep:
            self.get_weights_digest(verify=True)
        else:
            self._prefix_cache = None
        features = [features] if isinstance(features, Feature) else features
        return self.read(texts, features, cache=cache, keep=keep)

    def read(
        self,
        texts: Sequence[Tokens],
        features: Sequence[Feature],
        *,
        cache: str | Path | None = None,
        keep: bool = True,
    ) -> Features:
        """`extract`, for texts that are already encoded. A prompt alone has only "prompt_end" signals."""
        backend = self.backend
        with backend.lock:
            feature_cache, prefixes = self.get_caches(cache, keep=keep)
            return extract_features(backend, feature_cache, texts, features, self.batch_tokens, prefixes)

    def get_weights_digest(self, *, verify: bool = False) -> str:
        """Return a key that changes with the weights, the active adapter, the configuration and the dtype.

        It is equal in every process, and a repeated call reads only a sample of the weights.

        Args:
            verify: Checksum all weights, which also detects a write to a single value through `.data`.
        """
        return self.backend.get_weights_digest(verify)

    def get_caches(
        self, directory: str | Path | None = None, *, keep: bool = True
    ) -> tuple[FeatureCache, PrefixCache | None]:
        """Return the caches of the current weights. The feature cache is temporary unless `keep` is set.

        While hooks change the model, it is always temporary, and there is no prefix cache.
        """
        backend = self.backend
        with backend.lock:
            if backend.active_edits or backend.has_user_hooks():
                return FeatureCache(), None
            digest, device = backend.get_weights_digest(), backend.device
            if torch.is_autocast_enabled(device.type):
                digest += f"-{torch.get_autocast_dtype(device.type)}"
            if self._prefix_cache is None or self._prefix_cache[0] != (digest, device):
                self._prefix_cache = ((digest, device), PrefixCache())
            if not keep:
                return FeatureCache(), self._prefix_cache[1]
            key = (digest, directory or self.cache)
            if self._feature_cache is None or self._feature_cache[0] != key:
                self._feature_cache = (key, FeatureCache(*key))
            return self._feature_cache[1], self._prefix_cache[1]

    def forget(self) -> None:
        """Free the features, and the keys and values of recent prompts, that are held in memory."""
        self._feature_cache = self._prefix_cache = None

    def steer(self, vector: Any, layer: int | Sequence[int] | None = None) -> AbstractContextManager[None]:
        """Add `vector` to the `resid_post` of block `layer`, at every position, inside the `with` block.

        Args:
            vector: A vector, the `centroid` probe's truth direction, or that probe or the `steering` probe.
            layer: One layer for each vector. A probe and the truth direction need none.
        """
        return self.edit(create_steering(vector, layer, self.architecture).hooks)

    def edit(self, hooks: Hooks) -> AbstractContextManager[None]:
        """Apply `(hook name, function)` pairs to this thread's forward passes, inside the `with` block.

        Each function must treat every position alike. Prefixes are still shared, but nothing is cached.
        """
        return self.backend.edit(hooks)

    def with_prompt_version(self, version: int) -> Self:
        """Return a model with the same weights, which builds its prompts as that version did."""
        model, system = copy.copy(self), self.prompt_encoder.system
        model.prompt_encoder = PromptEncoder(self.tokenizer, self.template, system, version)
        return model

    def _wrap_hf_model(self, model: Any, tokenizer: Any) -> None:
        if hasattr(model, "get_base_model"):  # a PEFT model, whose adapter layers are inside the base model
            if (config := model.active_peft_config).is_prompt_learning:
                raise InputError(f"{config.peft_type} adapters are not supported. Use LoRA.")
            model = model.get_base_model()
        if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
            raise InputError(
                "model must be a name, a directory, a transformers or PEFT causal language model, a "
                f"TransformerBridge or a HookedTransformer, got a {type(model).__name__}."
            )
        path = Path(model.name_or_path)
        name = str(path.resolve()) if model.name_or_path and path.is_dir() else model.name_or_path
        try:
            tokenizer = tokenizer or load_tokenizer(name)
        except (OSError, ValueError) as error:
            raise InputError("The model has no tokenizer stored with it. Pass one as tokenizer=.") from error
        self.is_reloadable = bool(name) and not any(iterate_adapter_layers(model))
        self._source, self._source_state = model, describe_mutable_state(model)
        self._backend = Backend(model, tokenizer, name or type(model).__name__)

    def _check_length(self, example: Example, text: Tokens, max_new_tokens: int) -> None:
        if len(text.ids) + max_new_tokens > self.architecture.n_ctx:
            addition = f" and max_new_tokens={max_new_tokens}" if max_new_tokens else ""
            raise InputError(
                f"The text{_format_location(example)} is too long: it has {len(text.ids)} tokens{addition}, "
                f"and the model's context length is {self.architecture.n_ctx}. Shorten it, or use a model "
                "with a longer context."
            )


def _format_location(example: Example) -> str:
    return f" in {example.where}" if example.where else ""


def to_hooked_model(model: Any) -> HookedModel:
    return model if isinstance(model, HookedModel) else HookedModel(model)
