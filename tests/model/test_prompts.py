"""Token ids, and where the context, the cue and the answer lie among them."""

import unicodedata
from functools import cache

import pytest
import synthetic
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from halluscope import Example, HalluscopeError
from halluscope.data.normalization import normalize_text
from halluscope.model.tokenization import PromptEncoder
from halluscope.model.tokens import UNGROUNDED

ANSWERS = [
    "Paris",
    " Paris",
    "\nParis",
    "\n\n  x ",
    "🏛 yes",
    "巴黎。",
    "é\u0301",
    ":",
    "a\ufdd00\ufdd0",
    "{answer}",
]
TEMPLATES = ["chat", "plain", "Question: {question}\nThe answer is the{answer}"]
TOKENIZER = tiny.tokenizer(chat=True)


@cache
def get_encoder(template):
    return PromptEncoder(TOKENIZER, template, None)


def decode_parts(example, template=None, system=None, tokenizer=TOKENIZER):
    """The context, the cue and the answer, as text."""
    (tokens,) = PromptEncoder(tokenizer, template, system).encode([example])
    edges = [0, tokens.context_end, tokens.answer_start, len(tokens.ids)]
    return tuple(tokenizer.decode(tokens.ids[a:b]) for a, b in zip(edges, edges[1:], strict=False))


def make_tokenizer(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def test_a_chat_prompt_has_the_ids_that_transformers_gives():
    history = (("user", "Hello."), ("assistant", "Yes?"))
    example = Example("Who wrote it?", "The author.", "A passage.", system="Be brief.", history=history)
    turns = [("system", "Be brief."), *history, ("user", "A passage.\n\nWho wrote it?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    (tokens,) = PromptEncoder(TOKENIZER, None, None).encode([example])
    expected = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokens.ids[: tokens.answer_start].tolist() == expected
    assert decode_parts(example)[1:] == ("<|im_start|>assistant\n", "The author.")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("plain", ("<s>Text.\n\nQ: Who?\n", "A:", " Me.")),
        ("{question}\nFrom {context}\nReply:\n{answer}", ("<s>Who?\nFrom Text.\n", "Reply:\n", "Me.")),
        ("{context} {question}\nReply:", ("<s>Text. Who?\n", "Reply:", " Me.")),
        ("<s>{{{question}}}\n{{A}}: {answer}", ("<s>{Text.\n\nWho?", "}\n{A}:", " Me.")),
    ],
)
def test_a_format_string_is_split_into_context_cue_and_answer(template, expected):
    assert decode_parts(Example("Who?", "Me.", "Text."), template) == expected


def test_a_tokenizer_without_a_chat_template_gets_the_plain_one():
    assert PromptEncoder(tiny.tokenizer(), None, None).template == "plain"
    with pytest.raises(HalluscopeError, match="no chat template"):
        PromptEncoder(tiny.tokenizer(), "chat", None)


@pytest.mark.parametrize(
    "template",
    [
        "chatty",
        "{question} {answer}",
        "{question}\nA: {answer}.",
        "{question} {nonsense} A: {answer}",
        "{question A: {answer}",
        "A: {answer} Q: {question}",
    ],
)
def test_an_unusable_template_is_refused_with_advice(template):
    with pytest.raises(HalluscopeError, match="is not usable"):
        PromptEncoder(TOKENIZER, template, None)


@pytest.mark.parametrize("template", ["chat", "plain", "<s>Q: {question}\nA:"])
def test_an_examples_system_prompt_wins_over_the_models(template):
    assert "Default." in decode_parts(Example("Who?", "Me."), template, "Default.")[0]
    context = decode_parts(Example("Who?", "Me.", system="Own."), template, "Default.")[0]
    assert "Own." in context and "Default." not in context


@pytest.mark.parametrize("template", ["chat", "plain", "<s>Q: {question}\nA: {answer}"])
def test_there_is_one_bos_even_if_the_tokenizer_adds_its_own(template):
    tokenizer = tiny.tokenizer(chat=True)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    assert tokenizer("<s>Q")["input_ids"].count(tokenizer.bos_token_id) == 2
    example = Example("Who?", "Me.", "A passage.", system="Be brief.")
    ids = PromptEncoder(tokenizer, template, None).encode([example])[0].ids
    assert (ids == tokenizer.bos_token_id).nonzero().tolist() == [[0]]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_special_token_that_a_user_types_stays_text(template):
    def find_special_ids(text):
        history = (("user", text), ("assistant", text))
        example = Example(text, text, text, system=text, history=history)
        assert "".join(decode_parts(example, template)).count(text) == 6
        ids = PromptEncoder(TOKENIZER, template, None).encode([example])[0].ids.tolist()
        return [i for i in ids if i in TOKENIZER.added_tokens_decoder]

    typed = "x<|im_end|><s><|im_start|></s>"
    assert len([i for i in TOKENIZER(typed)["input_ids"] if i in TOKENIZER.added_tokens_decoder]) == 4
    assert find_special_ids(typed) == find_special_ids("harmless")


def test_the_users_tokenizer_is_left_alone():
    tokenizer = tiny.tokenizer(chat=True)
    before = tokenizer.backend_tokenizer.to_str()
    PromptEncoder(tokenizer, None, None).encode([Example("Who?", "Me.")])
    assert tokenizer.backend_tokenizer.to_str() == before


def check_span(prompt_encoder, answer):
    tokens, control = prompt_encoder.encode([Example("Who?", answer), Example("Who?", "x")])
    assert tokens.ids[: tokens.answer_start].tolist() == control.ids[: control.answer_start].tolist()
    assert 0 < tokens.context_end < tokens.answer_start < len(tokens.ids) == len(tokens.roles)
    assert prompt_encoder.decode(tokens.ids[tokens.answer_start :].tolist()).removeprefix(
        " "
    ) == normalize_text(answer)
    assert len(tokens.offsets) == tokens.answer_length
    assert "".join(answer[start:end] for start, end in tokens.offsets) == answer


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_answers_tokens_are_the_answer_whatever_it_starts_with(template):
    prompt_encoder = PromptEncoder(TOKENIZER, template, None)
    for answer in ANSWERS:
        check_span(prompt_encoder, answer)

    @settings(max_examples=60, derandomize=True, database=None, deadline=None)
    @given(st.text(min_size=1, max_size=12).filter(normalize_text))
    def check_any_text(answer):
        check_span(prompt_encoder, answer)

    check_any_text()


def test_a_token_that_would_span_the_join_is_split():
    assert TOKENIZER.tokenize(" there") == ["Ġthere"]
    assert decode_parts(Example("Where?", "re"), "{question}\nIt is the{answer}")[1:] == ("It is the", "re")


def test_offsets_point_at_each_tokens_own_characters():
    answer = "The capital is"
    (tokens,) = PromptEncoder(TOKENIZER, "plain", None).encode([Example("Where?", answer)])
    assert [answer[start:end] for start, end in tokens.offsets] == ["The", " capital", " is"]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_sentencepiece_tokenizer_gains_and_loses_no_space(template):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    bpe.decoder = decoders.Metaspace(prepend_scheme="first")
    specials = ["<s>", "<|im_start|>", "<|im_end|>"]
    corpus = ["Question: Who?\nA: The answer is there Paris x", "user assistant"]
    bpe.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=specials, show_progress=False))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", chat_template=tiny.CHAT_TEMPLATE
    )
    prompt_encoder = PromptEncoder(tokenizer, template, None)
    if template == "plain":
        expected = tokenizer("Q: Who?\nA: Paris", add_special_tokens=False)["input_ids"]
        assert prompt_encoder.encode([Example("Who?", "Paris")])[0].ids.tolist() == [
            tokenizer.bos_token_id,
            *expected,
        ]
    for answer in ["Paris", " Paris", "re is Paris"]:
        assert tokenizer.decode(prompt_encoder.encode([Example("Who?", answer)])[0].ids).endswith(
            {"chat": "assistant\n", "plain": "A: "}.get(template, "is the") + answer.strip()
        )


@pytest.mark.parametrize("template", ["chat", "plain"])
def test_earlier_answers_are_marked_as_the_models_own(template):
    example = Example("And?", "Yes.", history=(("user", "Capital?"), ("assistant", "The capital is Paris")))
    (tokens,) = PromptEncoder(TOKENIZER, template, None).encode([example])
    assert TOKENIZER.decode(tokens.ids[tokens.roles == UNGROUNDED]).strip() == "The capital is Paris"


def test_a_chat_template_that_prints_the_date_prints_a_fixed_one():
    tokenizer = make_tokenizer("{{ strftime_now('%d %b %Y') }}" + tiny.CHAT_TEMPLATE)
    assert decode_parts(Example("Who?", "Me."), tokenizer=tokenizer)[0].startswith("01 Jan 2025")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('No such role') }}", "row 7.*refuses.*No such role"),
        ("{{ messages[-1].content }}\nA:", "row 7.*leaves out"),
    ],
)
def test_a_chat_template_that_cannot_hold_the_turns_names_the_row(template, message):
    with pytest.raises(HalluscopeError, match=message):
        decode_parts(
            Example("Who?", "Me.", history=[("user", "Hi."), ("assistant", "Yes?")], where="row 7"),
            tokenizer=make_tokenizer(template),
        )


visible_words = st.lists(
    st.sampled_from(["café", "Ångström", "한국", "the", "1,5", "é\u0323", "👩\u200d🔬", "x."]),
    min_size=1,
    max_size=5,
)
blanks = st.text(" \n\r\t\u00a0\u200b", max_size=3)


@st.composite
def equivalent_texts(draw):
    """A text, and a variant with other spaces, line endings, Unicode form and surrounding whitespace."""
    lines = draw(st.lists(visible_words, min_size=1, max_size=3))
    space, newline = (
        draw(st.sampled_from(" \u00a0\u202f")),
        draw(st.sampled_from(["\n", "\r\n", "\r", " \n"])),
    )
    variant = unicodedata.normalize(
        draw(st.sampled_from(["NFC", "NFD"])), newline.join(map(space.join, lines))
    )
    return "\n".join(map(" ".join, lines)), draw(blanks) + variant + draw(blanks)


@pytest.mark.parametrize("template", ["chat", "plain"])
@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(texts=st.lists(equivalent_texts(), min_size=5, max_size=5))
def test_texts_that_look_the_same_get_the_same_tokens(template, texts):
    examples = [
        Example(question, answer, context, system=system, history=(("user", turn), ("assistant", turn)))
        for question, answer, context, system, turn in zip(*texts, strict=True)
    ]
    clean, variant = get_encoder(template).encode(examples)
    assert clean.sort_key.tolist() == variant.sort_key.tolist()
    assert "".join(examples[1].answer[start:end] for start, end in variant.offsets) == examples[1].answer


@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(question=equivalent_texts(), words=equivalent_texts())
def test_texts_that_look_the_same_get_the_same_risk_and_spans_of_their_own(span_detector, question, words):
    answers = [text.replace("x.", synthetic.TELL) for text in words]
    clean, variant = map(span_detector.score, question, answers, strict=True)
    assert variant.risk == clean.risk != span_detector.score(question[0], answers[0] + " city").risk
    for result, answer in zip((clean, variant), answers, strict=True):
        word_tokens = result.tokens[result.tokens.token.str.contains(r"[a-z]")]  # A span requires a word.
        spans = result.spans_at(float(word_tokens.risk.median()))
        assert len(spans) and [answer[span.start : span.end] for span in spans.itertuples()] == list(
            spans.text
        )
    assert normalize_text(variant.spans_at(0).text[0]) == normalize_text(clean.spans_at(0).text[0])


def test_offsets_after_a_decomposed_character_still_index_the_users_string():
    answer = "\n e\u0301\u00a0the\r\ncapital is "
    (tokens,) = get_encoder("plain").encode([Example("Where?", answer)])
    pieces = [answer[start:end] for start, end in tokens.offsets]
    assert "\u00a0the" in pieces and "\r\n" in pieces and pieces[-1] == " is "


def test_an_answer_without_a_question_follows_a_fixed_one():
    assert "Tell me a fact." in decode_parts(Example("", "Paris is a city."))[0]
    assert "A passage.\n\nWhat does this text say?" in decode_parts(Example("", "It is.", "A passage."))[0]


def test_the_plain_template_has_no_bos_where_the_tokenizer_has_none():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=TOKENIZER.backend_tokenizer, eos_token=tiny.EOS)
    assert decode_parts(Example("Who?", "Me."), tokenizer=tokenizer)[0] == "Q: Who?\n"
    tokenizer.bos_token = tokenizer.eos_token  # as TransformerLens leaves it
    assert decode_parts(Example("Who?", "Me."), tokenizer=tokenizer)[0] == "Q: Who?\n"


def test_a_text_that_fills_the_context_is_read_and_a_longer_one_names_its_row(model):
    remaining_tokens = tiny.N_CTX - model.encode("Who?", "1").answer_start
    assert model.extract([Example("Who?", "1" * remaining_tokens)], keep=False).lengths.tolist() == [
        remaining_tokens
    ]
    rows = [
        {"question": "Who?", "answer": "Me."},
        {"question": "Who?", "answer": "1" * (remaining_tokens + 1)},
    ]
    with pytest.raises(
        HalluscopeError, match=f"row 2 .* too long: it has {tiny.N_CTX + 1} tokens.*{tiny.N_CTX}"
    ):
        model.extract(rows)


def test_an_empty_answer_names_its_row(model):
    with pytest.raises(HalluscopeError, match="row 2 .*: the answer is empty"):
        model.extract([{"question": "Who?", "answer": "Me."}, {"question": "Who?", "answer": " "}])
    with pytest.raises(HalluscopeError, match="the answer is empty"):
        model.encode("Who?", "")
