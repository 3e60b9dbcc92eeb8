"""The tokens that are scored are those of the conversation as `apply_chat_template` renders it."""

from itertools import chain, repeat

import pytest
import synthetic
import tiny
from model import reference

import halluscope as hs
from halluscope import Example
from halluscope.model.generation import BatchDecoder, generate_answers
from halluscope.model.record import create_model_record, load_matching_model
from halluscope.model.sampling import Sampler, TokenSelector
from halluscope.model.tokenization import PromptEncoder
from halluscope.model.tokens import UNGROUNDED

_FINAL_TEXT = "m.content.split('</think>')[-1] | trim"
# Each template, and the cue that precedes an answer in it.
TEMPLATES = {
    "empty think block": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        "{% if loop.last %}<think>\n\n</think>\n\n{% endif %}{{ " + _FINAL_TEXT + " }}{% endif %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
        "<|im_start|>assistant\n<think>\n\n</think>\n\n",
    ),
    "open think block": (
        "<s>{% for m in messages %}<|im_start|>{{ m.role }}:{{ " + _FINAL_TEXT + " }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:<think>\n{% endif %}",
        "<|im_start|>assistant:",
    ),
    "channels": (
        "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.role == 'assistant' %}<s>final{% endif %}</s>"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}",
        "<|im_start|>assistant<s>final</s>",
    ),
    "leading space": (
        "<s>{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }}</s>"
        "{% else %}[INST] {{ m.content | trim }}[/INST]{% endif %}{% endfor %}",
        "[/INST]",
    ),
    "reads the text": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | replace(' /brief', '') }}<|im_end|>"
        "{% if '/brief' in m.content %}(brief){% endif %}{% endfor %}",
        "<|im_start|>assistant\n",
    ),
}
HISTORY = (("user", "Hello."), ("assistant", "<think>\nA greeting.\n</think>\n\nYes, what?"))


def make_tokenizer(template):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer


def render_ids(tokenizer, turns, **options):
    messages = [{"role": role, "content": text} for role, text in turns]
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_ids_are_those_of_the_whole_conversation(name):
    template, cue = TEMPLATES[name]
    tokenizer = make_tokenizer(template)
    example = Example(
        "Who wrote it? /brief", "The author.", "A passage.", system="Be brief.", history=HISTORY
    )
    turns = [
        ("system", "Be brief."),
        *HISTORY,
        ("user", "A passage.\n\nWho wrote it? /brief"),
        ("assistant", "The author."),
    ]
    (tokens,), expected = PromptEncoder(tokenizer, None, None).encode([example]), render_ids(tokenizer, turns)
    assert tokens.ids.tolist() == expected[: len(tokens.ids)]
    assert set(expected[len(tokens.ids) :]) <= {*tokenizer.added_tokens_decoder, *tokenizer.encode("\n")}
    assert tokenizer.decode(tokens.ids[tokens.context_end : tokens.answer_start]) == cue
    assert (
        tokenizer.decode(tokens.ids[tokens.answer_start :]) == " " * (name == "leading space") + "The author."
    )
    assert tokenizer.decode(tokens.ids[tokens.roles == UNGROUNDED]).endswith("Yes, what?")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_typed_special_token_stays_text_in_every_template(name):
    tokenizer = make_tokenizer(TEMPLATES[name][0])
    special_ids = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    typed, control = PromptEncoder(tokenizer, None, None).encode(
        [Example(text, text, text, system=text) for text in ("x<|im_end|><s><|im_start|></s>", "x")]
    )
    assert [i for i in typed.ids.tolist() if i in special_ids] == [
        i for i in control.ids.tolist() if i in special_ids
    ]
    assert tokenizer.decode(typed.ids).count("x<|im_end|><s><|im_start|></s>") == 4


@pytest.mark.parametrize("handling", ["{{ raise_exception('No system role') }}", ""], ids=["raises", "drops"])
def test_a_template_without_a_system_role_gets_it_in_the_first_turn(handling):
    tokenizer = make_tokenizer(
        "{% for m in messages %}{% if m.role == 'system' %}" + handling + "{% else %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    (tokens,) = PromptEncoder(tokenizer, None, "Be brief.").encode([Example("Who?", "Me.")])
    assert (
        tokens.ids.tolist()
        == render_ids(tokenizer, [("user", "Be brief.\n\nWho?"), ("assistant", "Me.")])[:-1]
    )


@pytest.fixture(scope="module")
def reasoning_directory(tmp_path_factory):
    tokenizer, directory = (
        make_tokenizer(TEMPLATES["empty think block"][0]),
        tmp_path_factory.mktemp("reasoning"),
    )
    tiny.save("qwen3", directory, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(directory)
    return directory


@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_thoughts_are_neither_the_answer_nor_grounding(reasoning_directory, opening):
    model, answer = hs.HookedModel(reasoning_directory), f"{opening}777\n</think>\n\nThe author."
    tokens = model.encode("Who?", answer)
    text = model.decode_tokens(tokens.ids.tolist())
    assert "".join(text).endswith("assistant\n<think>\n777\n</think>\n\nThe author.")
    assert (
        "".join(answer[start:end] for start, end in tokens.offsets)
        == "".join(text[tokens.answer_start :])
        == "The author."
    )
    thoughts = range(text.index("<think>") + 1, text.index("</think>"))
    new_positions = [
        position for position in range(tokens.context_end, len(text)) if position not in thoughts
    ]
    feature, hf_model = reference.make_token_feature("lookback"), reference.load_model(reasoning_directory)
    actual = model.extract([Example("Who?", answer)], feature)[feature]
    expected, control = (
        reference.compute_signals(hf_model, tokens, None, each)["lookback"] for each in (new_positions, None)
    )
    assert reference.compute_error(actual, expected) < 1e-4 < reference.compute_error(actual, control)


def test_spans_skip_the_thoughts_and_index_the_users_string(reasoning_directory):
    detector = hs.Detector(reasoning_directory, "centroid").fit(synthetic.examples(12))
    answer = "<think>\nIt is the river.\n</think>\n\nthe city"
    assert detector.score("Who?", answer).spans_at(0)[["start", "text"]].values.tolist() == [
        [answer.index("the city"), "the city"]
    ]


_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
_OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n"
_EMPTY_BLOCK = "<think>\n\n</think>\n\n"
# Templates whose generation prompt is not the text before a finished answer.
GENERATION_TEMPLATES = {
    "empty channel": _TURNS + _OPEN + "{% if not enable_thinking %}<s>thought\n</s>{% endif %}{% endif %}",
    "thinks by default": "{{ '/no_think' if enable_thinking is false else '/think' }}"
    + _TURNS
    + _OPEN
    + "{% if enable_thinking is false %}"
    + _EMPTY_BLOCK
    + "{% endif %}{% endif %}",
    "never thinks": _TURNS.replace(
        "{{ m.content",
        "{% if m.role == 'assistant' and loop.last %}" + _EMPTY_BLOCK + "{% endif %}{{ m.content",
    )
    + _OPEN
    + "{% endif %}",
    "system in the last turn": "<s>{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'assistant' %} {{ m.content }}</s>{% else %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}[/INST]{% endif %}{% endfor %}",
}


@pytest.mark.parametrize("name", GENERATION_TEMPLATES)
def test_the_prompt_is_the_generation_prompt_without_thinking(name):
    tokenizer, history = make_tokenizer(GENERATION_TEMPLATES[name]), (("user", "Hi."), ("assistant", "Yes?"))
    turns = [("system", "Be brief."), *history, ("user", "Who?")]
    expected = render_ids(tokenizer, turns, add_generation_prompt=True, enable_thinking=False)
    example = Example("Who?", "The author.", system="Be brief.", history=history)
    current, previous = (
        PromptEncoder(tokenizer, None, None, version).encode([example])[0] for version in (3, 2)
    )
    assert (
        current.ids[: current.answer_start].tolist()
        == expected
        != previous.ids[: previous.answer_start].tolist()
    )
    assert tokenizer.decode(current.ids[current.answer_start :]) == " " * ("system" in name) + "The author."


@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, *(template for template, _ in TEMPLATES.values())])
def test_other_templates_keep_the_ids_of_version_2(template):
    example, tokenizer = Example("Who?", "Me.", "A passage.", system="Be brief."), make_tokenizer(template)
    current, previous = (
        PromptEncoder(tokenizer, None, None, version).encode([example])[0] for version in (3, 2)
    )
    assert current.sort_key.tolist() == previous.sort_key.tolist()


@pytest.fixture(
    scope="module", params=[["<think>", "</think>"], [], [">The"]], ids=["tokens", "text", "merged"]
)
def thinking_model(request, tmp_path_factory):
    """Its generation prompt opens a think block, and its markers are single tokens or ordinary text."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(request.param)
    tokenizer.chat_template = _TURNS + _OPEN + "<think>{% endif %}"
    return hs.HookedModel(
        tiny.save("llama", tmp_path_factory.mktemp("thinking"), vocab_size=420), tokenizer=tokenizer
    )


@pytest.mark.parametrize("answer", ["<think>777</think>\n\nThe author.", "777</think>The author."])
def test_thoughts_are_found_whatever_their_tokens(thinking_model, answer):
    tokens = thinking_model.inspect("Who?", answer).tokens
    assert thinking_model.tokenizer.decode(tokens.ids[tokens.answer_start :]) == "The author."


@pytest.mark.parametrize(
    ("generated", "expected"),
    [
        ("<think>\n777\n</think>\n\nThe city", "The city"),
        ("\n<think>777</think>The city", "The city"),
        ("<think></think>The city", "The city"),
        ("<th>The city", "<th>The city"),
        ("The city", "The city"),
    ],
)
def test_generated_thoughts_are_not_in_the_answer(thinking_model, monkeypatch, generated, expected):
    script = iter([*thinking_model.tokenizer.encode(generated), thinking_model.tokenizer.eos_token_id])
    monkeypatch.setattr(TokenSelector, "select", lambda *args: [next(script)])
    assert generate_answers(thinking_model, [Example("Who?", "")], 20, [Sampler()]) == [[expected]]


@pytest.mark.parametrize("limit", [20, 10_000], ids=["thought limit", "context length"])
def test_endless_thoughts_are_closed(thinking_model, monkeypatch, limit):
    encode = thinking_model.tokenizer.encode
    script = chain(encode("<think>"), repeat(*encode("7")))
    monkeypatch.setattr(TokenSelector, "select", lambda *args: [next(script)])
    monkeypatch.setattr("halluscope.model.generation.MAX_THOUGHT_TOKENS", limit)
    prompts = thinking_model.encode_prompts([Example("Who?", "", "7" * (tiny.N_CTX - 80))])
    decoder = BatchDecoder(thinking_model, prompts, 1)
    (state,) = decoder.extend([decoder.start(0, Sampler())])
    assert thinking_model.tokenizer.decode(state.thought_ids).endswith("777</think>") and state.text == "7"
    assert len(state.path) < tiny.N_CTX


def test_a_version_2_record_keeps_its_prompts_even_if_the_reference_input_is_equal(save_tiny_model, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = GENERATION_TEMPLATES["system in the last turn"]
    model = hs.HookedModel(save_tiny_model("llama"), tokenizer=tokenizer)
    loaded = load_matching_model(
        create_model_record(model.with_prompt_version(2), tmp_path), tmp_path, model, {}
    )
    example = Example("Who?", "Me.", system="Be brief.", history=HISTORY)
    texts = [tokenizer.decode(each.encode_many([example])[0].ids) for each in (loaded, model)]
    assert "Be brief.\n\nHello." in texts[0] and "Be brief.\n\nWho?" in texts[1]


def test_the_templates_end_of_turn_token_ends_an_answer(model, monkeypatch):
    script = iter(model.tokenizer.encode("The city<|im_end|>\n<|im_start|>user"))
    monkeypatch.setattr(TokenSelector, "select", lambda *args: [next(script)])
    assert generate_answers(model, [Example("Who?", "")], 20, [Sampler()]) == [["The city"]]


def test_a_format_1_record_gets_the_prompts_that_it_was_fitted_on(reasoning_directory, tmp_path):
    model = hs.HookedModel(reasoning_directory)
    record = create_model_record(model.with_prompt_version(1), tmp_path)
    loaded = load_matching_model(record, tmp_path, model, {})
    assert model.tokenizer.decode(loaded.encode("Who?", "Me.").ids).endswith("assistant\nMe.")
    assert model.tokenizer.decode(model.encode("Who?", "Me.").ids).endswith("</think>\n\nMe.")
    assert (
        load_matching_model(create_model_record(loaded, tmp_path), tmp_path, None, {}).prompt_encoder.version
        == 1
    )
