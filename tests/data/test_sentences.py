import pytest

from halluscope.data import sentences
from halluscope.data.sentences import find_sentences


def get_texts(text, boundaries=()):
    return [text[start:end] for start, end in find_sentences(text, boundaries)]


@pytest.mark.parametrize(
    "expected",
    [
        ["**One.**", "**Two.**"],
        ["*One!*", "_Two._", "~~Three.~~", "Four."],
        ["One.", "**Two** is next."],
        ["Hello! 😊", "It is 3."],
        ["1. **Mix it.**", "2. **Bake it.**"],
    ],
)
def test_closing_markup_stays_with_its_sentence(expected):
    assert get_texts(" ".join(expected)) == expected


def test_boundaries_may_repeat_or_be_at_the_end():
    assert get_texts("one two", [0, 4, 4, 7]) == ["one", "two"]


def test_a_long_line_is_segmented_in_bounded_windows_with_the_same_result(monkeypatch):
    expected = [f"Dr. Li said 'go' {index} times." for index in range(2000)]
    lengths, segment = [], sentences.get_sentence_boundaries

    def record_length(language, text):
        lengths.append(len(text))
        return segment(language, text)

    monkeypatch.setattr(sentences, "get_sentence_boundaries", record_length)
    text = " ".join(expected)
    assert get_texts(text) == expected
    assert max(lengths) < len(text) / 2 and sum(lengths) < 1.1 * len(text)


@pytest.mark.parametrize("character", ".\n *")
def test_a_long_run_of_one_character_loses_no_word(character):
    assert "".join(filter(str.isalnum, "".join(get_texts("x" + character * 50_000 + "5")))) == "x5"
