"""Examples to token ids, with the role of every token."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from tokenizers import AddedToken, Tokenizer

from halluscope.data import Example
from halluscope.data.normalization import map_normalized_offsets, normalize_text
from halluscope.data.sentences import find_thoughts
from halluscope.errors import InputError
from halluscope.model.templates import PLAIN_TEMPLATE, THINK_END, THINK_START, ChatTemplate, FormatTemplate
from halluscope.model.tokens import ANSWER, CUE, PROMPT_END, Tokens
from halluscope.progress import track_progress

PROMPT_VERSION = 3  # saved detectors record it: increase it when any model's prompt changes
# What an answer without a question responds to, without and with a context.
_DEFAULT_QUESTIONS = ("Tell me a fact.", "What does this text say?")
# A shorter system prompt or passage is not worth the separate forward pass that caching it takes.
_MIN_SYSTEM_TOKENS, _MIN_PASSAGE_TOKENS = 16, 128


@dataclass(frozen=True)
class _EncodedPrompt:
    ids: Int[np.ndarray, " pos"]
    roles: Int[np.ndarray, " pos"]
    cue: str
    cue_ids: list[int]
    separator: str
    prefix_ends: tuple[int, ...]


class PromptEncoder:
    """Fills a template with users' text, in which a typed special token stays text.

    Args:
        template: "chat", "plain" or a format string. None is "chat" if the tokenizer has a chat template.
        system: The system prompt of the examples that have none.
        version: The version of the prompts, as a saved detector records it.
    """

    def __init__(
        self, tokenizer: Any, template: str | None, system: str | None, version: int = PROMPT_VERSION
    ) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("The model needs a fast Hugging Face tokenizer. Pass one as tokenizer=.")
        self.tokenizer, self.system, self.version = tokenizer, system, version
        self.template = template or ("chat" if tokenizer.chat_template else "plain")
        self._tokenizer = _EscapingTokenizer(tokenizer)
        self._bos_text, self._bos_ids = "", []
        self._renderer: ChatTemplate | FormatTemplate
        if self.template == "chat":
            self._renderer = ChatTemplate(tokenizer, version)
        else:
            # TransformerLens gives a tokenizer without a BOS token its EOS token as one.
            has_bos = tokenizer.bos_token != tokenizer.eos_token or tokenizer.init_kwargs.get("bos_token")
            bos_token = (tokenizer.bos_token or "") if has_bos else ""
            if version == 1:
                bos_token = tokenizer.bos_token or tokenizer.eos_token or ""
            source = PLAIN_TEMPLATE if self.template == "plain" else self.template
            self._renderer = FormatTemplate(source, bos_token)
            if bos_token and not self._renderer.starts_with_bos:
                if version == 1:
                    self._bos_text = bos_token
                else:  # as an id, so that SentencePiece still sees the start of the text
                    self._bos_ids = [tokenizer.bos_token_id]
        has_marker = tokenizer.backend_tokenizer.token_to_id(THINK_END) is not None
        self.has_thoughts = has_marker or "think>" in str(tokenizer.chat_template)  # a reasoning model

    def encode(self, examples: Sequence[Example]) -> list[Tokens]:
        """Each distinct prompt is tokenized once, and no token spans the prompt and the answer."""
        prompts: dict[tuple, _EncodedPrompt] = {}
        encoded, splits_thoughts = [], self.has_thoughts and self.version > 1
        for example in track_progress(examples, name="Tokenizing", unit="answer"):
            answer = normalize_text(example.answer)
            thoughts, answer_offset = _split_thoughts(answer) if splits_thoughts else ("", 0)
            history = tuple(map(tuple, example.history))
            key = (example.question, example.context, example.system, history, thoughts)
            if key not in prompts:
                prompts[key] = self._encode_prompt(example, thoughts)
            prompt = prompts[key]
            answer_ids, ends = self._encode_answer(prompt, answer[answer_offset:])
            edges = map_normalized_offsets(example.answer, np.r_[0, ends] + answer_offset)
            edges[-1] = len(example.answer)  # the last token includes trailing whitespace
            ids = torch.from_numpy(np.concatenate([prompt.ids, np.array(answer_ids, dtype=np.int64)]))
            roles = np.concatenate([prompt.roles, np.full(len(answer_ids), ANSWER, dtype=np.int8)])
            offsets, context_end = np.c_[edges[:-1], edges[1:]], int((prompt.roles >= CUE).argmax())
            encoded.append(Tokens(ids, roles, offsets, context_end, len(prompt.ids), prompt.prefix_ends))
        return encoded

    def find_token_ends(self, text: str) -> Int[np.ndarray, " token"]:
        """Return the end offset in `text` of each of its tokens, when it is encoded on its own."""
        return map_normalized_offsets(text, self._tokenizer.encode(normalize_text(text))[1])

    def tokenize(self, text: str) -> list[int]:
        """Return the ids of the model's own text as a continuation, with its special tokens active."""
        ids, _ = self._tokenizer.encode(self._tokenizer.barrier + self._tokenizer.activate_specials(text))
        return ids[1:]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.backend.decode(list(ids), skip_special_tokens=False)

    def _encode_prompt(self, example: Example, thoughts: str) -> _EncodedPrompt:
        def prepare(text: str | None, role: str = "user") -> str:
            # A template must recognize the think block of an earlier answer.
            exempt = (THINK_START, THINK_END) if role == "assistant" else ()
            return self._tokenizer.escape(normalize_text(text or ""), exempt)

        context = prepare(example.context)
        question = prepare(example.question) or _DEFAULT_QUESTIONS[bool(context)]
        system = prepare(example.system if example.system is not None else self.system)
        history = [(role, prepare(text, role)) for role, text in example.history]
        try:
            prompt = self._renderer.render(question, context, system, history)
        except InputError as error:
            raise InputError(f"{example.where}: {error}" if example.where else str(error)) from None
        if thoughts:
            prompt = prompt.insert_thoughts(self._tokenizer.escape(thoughts))
        texts = [self._tokenizer.activate_specials(text) for text, _ in prompt.parts]
        texts[0] = self._tokenizer.activate_specials(self._bos_text) + texts[0]
        ids, token_ends = self._tokenizer.encode("".join(texts))
        ids, token_ends = self._bos_ids + ids, np.pad(token_ends, (len(self._bos_ids), 0))
        part_indices = np.cumsum(list(map(len, texts))).searchsorted(token_ends - 1, "right")
        roles = np.array([role for _, role in prompt.parts], dtype=np.int8)[part_indices]
        roles[-1] = PROMPT_END
        cue_ids, _ = self._tokenizer.encode(texts[-1])
        prefix_ends = _find_prefix_ends(example, "".join(texts[:-1]), token_ends)
        return _EncodedPrompt(np.array(ids), roles, texts[-1], cue_ids, prompt.separator, prefix_ends)

    def _encode_answer(self, prompt: _EncodedPrompt, answer: str) -> tuple[list, Int[np.ndarray, " pos"]]:
        """Return the ids, and the end of each token. Of tokens that share a character, the first holds it."""
        if not answer:
            return [], np.zeros(0, dtype=np.int64)
        prefix, prefix_count = prompt.cue + prompt.separator, len(prompt.cue_ids)
        ids, ends = self._tokenizer.encode(prefix + answer)
        if ids[:prefix_count] != prompt.cue_ids:  # a token spans the join
            prefix, prefix_count = self._tokenizer.barrier + prompt.separator, 1
            ids, ends = self._tokenizer.encode(prefix + answer)
        return ids[prefix_count:], np.maximum.accumulate((ends[prefix_count:] - len(prefix)).clip(0))


def find_turn_end_id(tokenizer: Any) -> int | None:
    """Return the added token that follows the assistant's text in the chat template, if there is one."""
    suffix = ChatTemplate(tokenizer, PROMPT_VERSION).turn_end.lstrip() if tokenizer.chat_template else ""
    return next((i for token, i in tokenizer.get_added_vocab().items() if suffix.startswith(token)), None)


def _split_thoughts(answer: str) -> tuple[str, int]:
    """Return the text of the thought blocks that precede the answer's text, and the offset of that text."""
    thoughts, offset = [], 0
    for start, end in find_thoughts(answer):
        if start > offset or end == len(answer):
            break
        thoughts.append(answer[start:end].removeprefix(THINK_START).removesuffix(THINK_END).strip())
        offset = len(answer) - len(answer[end:].lstrip())
    return "\n".join(filter(None, thoughts)), offset


def _find_prefix_ends(example: Example, prompt: str, token_ends: Int[np.ndarray, " pos"]) -> tuple[int, ...]:
    """Return the token counts up to the end of the system prompt and of the passage, where each is long."""
    context = normalize_text(example.context or "")
    start = max(0, prompt.rfind(context or normalize_text(example.question or "")))
    system_end, passage_end = token_ends[:-1].searchsorted([start, start + len(context)], "right").tolist()
    ends = [system_end] if system_end >= _MIN_SYSTEM_TOKENS else []
    return (*ends, passage_end) if passage_end - system_end >= _MIN_PASSAGE_TOKENS else tuple(ends)


class _EscapingTokenizer:
    """A private copy that reads every special token as text, and knows each by an unguessable alias."""

    def __init__(self, tokenizer: Any) -> None:
        self.backend: Any = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        secret = secrets.token_hex(8)
        specials = {i: token for i, token in self.backend.get_added_tokens_decoder().items() if token.special}
        self._aliases = {token.content: f"\ufdd1{secret}{i}\ufdd1" for i, token in specials.items()}
        # No token spans the barrier, and text after it gets no leading space from SentencePiece.
        self.barrier, self._escape_mark = f"\ufdd1{secret}\ufdd1", f"\ufdd2{secret}\ufdd2"
        aliases = [
            AddedToken(self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            for t in specials.values()
        ]
        self.backend.add_tokens([*aliases, AddedToken(self.barrier, normalized=False)])
        alias_ids = [self.backend.token_to_id(alias.content) for alias in aliases]
        self._special_ids = dict(zip(alias_ids, specials, strict=True))
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def escape(self, text: str, exempt: Sequence[str] = ()) -> str:
        """Mark the special tokens in a user's text, so that `activate_specials` leaves them as text."""
        return self._special_pattern.sub(
            lambda match: match[0] if match[0] in exempt else self._escape_mark.join([*match[0], ""]), text
        )

    def activate_specials(self, text: str) -> str:
        """Replace the unescaped special tokens by their aliases, and remove the escapes."""
        activated = self._special_pattern.sub(lambda match: self._aliases[match[0]], text)
        return activated.replace(self._escape_mark, "")

    def encode(self, text: str) -> tuple[list[int], Int[np.ndarray, " pos"]]:
        """Return the ids, and the end offset of each token."""
        encoding = self.backend.encode(text, add_special_tokens=False)
        ends = np.array([end for _, end in encoding.offsets], dtype=np.int64)
        return [self._special_ids.get(i, i) for i in encoding.ids], ends
