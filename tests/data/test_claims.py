import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halluscope.data import is_refusal
from halluscope.data.claims import extract_claims, segment_answer

REFUSALS = [
    "I don't know.",
    "The passage does not say.",
    "That is not mentioned in the provided text.",
    "There is not enough information to answer.",
    "I'm sorry, but as an AI, I don't have access to real-time data. I can",
    "I'm not sure. Please check an encyclopedia.",
    "I have never heard of that book. Could you tell me more?",
    "Based on the context, it is impossible to tell.",
    "None of the articles describe a sauna. [2]",
    "**I couldn't locate a baggage limit in these excerpts.**",
    "<think>It may be Oslo.</think>I don't know.",
]
CLAIMS = [
    "I'm not sure, but it may be Sydney.",
    "I don't know, maybe 1912.",
    "I'm not sure, Bergen.",
    "While the text does not name the sculptor, Ida Lund carved it in 1902.",
    "The leaflet does not list a price because entry is free.",
    "No data is lost in a ZIP archive.",
    "I recommend swallowing twelve tablets every night.",
    "I can't say for certain; the answer is 12.",
    "He was unable to answer the charges.",
    "Sorry, it is Oslo.",
    "Yes.",
    "No.",
    "Of course!",
    "Ida Lund",
    "1902",
    "long old small book answer",
    "[1]",
    "Here it is: [1, 2]",
    "Столица — Осло.",
    "No sé, quizás Lima.",
    "| Ida | unknown |",
    "```python\n# Thank you!\nprint(1)\n```",
    "I don't know " + "anything about this or that, " * 20,
]


@pytest.mark.parametrize("text", REFUSALS)
def test_an_answer_that_only_declines_is_a_refusal(text):
    assert is_refusal(text) and extract_claims(text).text == ""


@pytest.mark.parametrize("text", CLAIMS)
def test_a_claim_is_unchanged_alone_and_is_kept_beside_other_kinds(text):
    assert set(segment_answer(text).kinds) == {"claim"}
    assert extract_claims(f" {text}\r\n").text == f" {text}\r\n"
    if text != "Of course!":
        answer = f"The context does not say.\n{text}\nLet me know if you need more."
        assert extract_claims(answer).text == text.strip() and not is_refusal(answer)


@pytest.mark.parametrize("text", ["", " ... ", "Hello!", "Which plan are you on?", "<think>I don't know."])
def test_an_answer_without_a_refusal_sentence_is_not_a_refusal(text):
    assert not is_refusal(text) and "claim" not in segment_answer(text).kinds


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Hello! It is Oslo. Let me know.", "It is Oslo."),
        ("Of course! 😊 It is Oslo.\n\nHope that helps! 😊", "It is Oslo."),
        ("**Great question!** **It is Oslo.**", "It is Oslo."),
        ("It is Oslo. Sorry for the wait!\n\nIt is cold.", "It is Oslo.\n\nIt is cold."),
        ("<think>I don't know</think>Oslo", "Oslo"),
        ("\n<think>\nIs it ```Bergen?\n</think>\n\nIt is Oslo.", "It is Oslo."),
        ("<think> maybe bergen </think> It is Oslo.", "It is Oslo."),
        ("It may be Bergen.\n</think>\n\nIt is Oslo.", "It is Oslo."),
        ("It is Oslo.\n<think>Or is it Bergen", "It is Oslo."),
        ("<think>A</think>It is Oslo.<think>B</think><think>C</think>It is cold.", "It is Oslo. It is cold."),
        ("<think>I write `</think>` last.</think>It is Oslo.", "It is Oslo."),
        ("It is Oslo. <think>A</think>", "It is Oslo."),
    ],
)
def test_thoughts_and_courtesies_are_removed(answer, expected):
    assert extract_claims(answer).text == expected


@pytest.mark.parametrize(
    "answer",
    [
        "Qwen writes its reasoning between <think> and </think> tags.",
        "The </think> tag ends the block.",
        "The block ends with </think>.",
        "The closing tag is `</think>`, and the opening tag is `<think>`.",
        'It splits the text at "</think>" first.',
        "Qwen has two tags. <think> opens the reasoning.",
        "<think> opens the block and </think> closes it.",
        "<think>...</think> holds the reasoning.",
        "<think> and </think> enclose the reasoning.",
        "The format is:\n```\n<think>\nsteps\n</think>\n```\nThe answer follows it.",
    ],
)
def test_a_quoted_tag_hides_nothing(answer):
    assert extract_claims(answer).text == answer


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("The fee is **$45** [1].", "The fee is $45."),
        ("The fee is **$45**[1].", "The fee is $45."),
        ("It is *Oslo*, in __Norway__, by ***Ida Lund***.", "It is Oslo, in Norway, by Ida Lund."),
        ("**Ida wrote *Emma* first.**", "Ida wrote Emma first."),
        ("It is __x__.", "It is x."),
        ("## Fees\n- Bus: 3\n  * Tram: 4\n• Ferry: 5", "Fees\nBus: 3\nTram: 4\nFerry: 5"),
        ("It is Oslo.[2][3] It has a port [1], [4].", "It is Oslo. It has a port."),
        ("It runs **`a *b* c`** first.", "It runs `a *b* c` first."),
        ("<think>Is it ```?</think>- It is **Oslo**.", "It is Oslo."),
        ("It is Oslo.\n\n**Sorry for the wait!**\n- It is cold.", "It is Oslo.\n\nIt is cold."),
    ],
)
def test_markup_is_removed(answer, expected):
    claims = extract_claims(answer)
    assert claims.text == extract_claims(expected).text == expected
    characters = zip(expected, claims.source_indices, strict=True)
    assert all(character.isspace() or answer[index] == character for character, index in characters)


@pytest.mark.parametrize(
    "answer",
    [
        "It is 2 * 3 * 4, a*b*c, (a+b)*(c+d)*(e+f) or 2**8 + 3**2.",
        "It calls __init__ and __init_subclass__ on snake_case_name with *args, **kwargs.",
        "It selects count(*), sum(*) from *.txt and */*.",
        "-5",
        "- 5",
        "#1 is Oslo.",
        "It reads a[1], f(x)[2] and b[1][2].",
        "The result is [1], [2].",
        "It sets x = [1].",
        "The result: [3]",
        "The interval [0, 1] is closed, according to [2].",
        "It runs `a **b** [1]` and ``c *d*``.",
        "```\n# Sum\n- a **b** [1]\n```",
        "```\n# Unclosed **fence**",
    ],
)
def test_text_that_resembles_markup_is_unchanged(answer):
    assert extract_claims(answer).text == answer


def test_offsets_map_in_both_directions():
    answer = "<think>Hm.</think>Hello! It is Oslo. I don't know why. It is cold."
    claims = pickle.loads(pickle.dumps(extract_claims(answer)))
    sentences = claims.segmentation.sentences
    assert claims.segmentation.kinds == ("courtesy", "claim", "refusal", "claim")
    ranges = claims.map_from_answer(sentences)
    assert [claims.text[start:end] for start, end in ranges] == ["", "It is Oslo.", "", "It is cold."]
    np.testing.assert_array_equal(claims.map_to_answer(ranges[1::2]), sentences[1::2])
    assert not np.diff(claims.map_to_answer(ranges[::2])).any()


PARTS = ["Hello!", "It is Oslo.", "I don't know.", "<think>", "</think>", " ", "\n", "\n\n", "```", "é", "**"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PARTS), max_size=10).map("".join))
def test_every_claim_keeps_its_text_and_no_sentence_overlaps_a_thought(answer):
    claims = extract_claims(answer)
    segmentation = claims.segmentation
    assert len(claims.source_indices) == len(claims.text) and (np.diff(claims.source_indices) > 0).all()
    for sentence, kind in zip(segmentation.sentences, segmentation.kinds, strict=True):
        start, end = claims.map_from_answer(sentence)
        expected = answer[slice(*sentence)] if kind == "claim" else ""
        assert claims.text[start:end].replace("*", "").strip() == expected.replace("*", "").strip()
        assert all(end <= sentence[0] or sentence[1] <= start for start, end in segmentation.thoughts)
