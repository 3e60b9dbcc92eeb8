"""The tokens that are scored are those of the conversation as `apply_chat_template` renders it."""

import pytest
import synthetic
import tiny
from model import reference

import halluscope as hs
from halluscope import Example
from halluscope.model.record import create_model_record, load_matching_model
from halluscope.model.tokenization import PromptEncoder
from halluscope.model.tokens import UNGROUNDED

_FINAL_TEXT = "m.content.split('</think>')[-1] | trim"
# Each template, and the cue that precedes an answer in it.
TEMPLATES = {
    "empty think block": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        "{% if loop.last %}<think>\n\n</think>\n\n{% endif %}{{ " + _FINAL_TEXT + " }}{% endif %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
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


def render_ids(tokenizer, turns):
    return tokenizer.apply_chat_template([{"role": role, "content": text} for role, text in turns])[
        "input_ids"
    ]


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


def test_generated_thoughts_are_not_streamed_and_score_as_offline(reasoning_directory, monkeypatch):
    model = hs.HookedModel(reasoning_directory)
    model.tokenizer.chat_template = TEMPLATES["open think block"][0]
    model = hs.HookedModel(model.lens)
    detector = hs.Detector(model, "centroid,lookback,likelihood").fit(synthetic.examples(12))
    generated = "<think>\n777\n</think>\n\nthe city"
    script = iter([*model.encode("Who?", generated).ids[len(model.encode("Who?", "x").ids) - 1 :], 1])
    monkeypatch.setattr("halluscope.model.sampling.TokenSelector.select", lambda *args: [int(next(script))])
    result = detector.generate("Who?")
    assert result.answer == "the city"
    assert result.risk == pytest.approx(detector.score("Who?", generated).risk, abs=1e-4)
    assert result.risk != pytest.approx(detector.score("Who?", "the city").risk, abs=1e-4)


def test_a_format_1_record_gets_the_prompts_that_it_was_fitted_on(reasoning_directory, tmp_path):
    model = hs.HookedModel(reasoning_directory)
    record = create_model_record(model.with_prompt_version(1), tmp_path)
    del record["prompt_version"]
    loaded = load_matching_model(record, tmp_path, model, {})
    assert model.tokenizer.decode(loaded.encode("Who?", "Me.").ids).endswith("assistant\nMe.")
    assert model.tokenizer.decode(model.encode("Who?", "Me.").ids).endswith("</think>\n\nMe.")
    assert (
        load_matching_model(create_model_record(loaded, tmp_path), tmp_path, None, {}).prompt_encoder.version
        == 1
    )
