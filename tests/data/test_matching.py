import pytest

from halluscope.data import matches
from halluscope.data.consistency import compute_disagreement, share_content_words


@pytest.mark.parametrize(
    ("reference", "matching", "different"),
    [
        ("Vitamin A", ["It is vitamin a.", "Vitamin A deficiency"], ["Vitamin D", "A vitamin"]),
        ("Hepatitis A virus", ["the hepatitis A virus"], ["hepatitis virus", "hepatitis B virus"]),
        ("A minor", ["In A minor."], ["D minor", "F# minor"]),
        ("A Doll's House", ["Doll’s House", "Ibsen's A Doll's House"], ["A House"]),
        ("C++", ["In C++.", "c++, mostly"], ["C#", "C"]),
        ("C", ["In C."], ["C++"]),
        ("O-", ["Type O-."], ["Type O+."]),
        ("5", ["five", "5.0", "3–5"], ["−5", "–5", "twenty-five", "5.05", "five hundred"]),
        ("-5", ["−5 degrees"], ["5"]),
        ("206", ["two hundred and six bones"], ["two hundred"]),
        ("eight", ["A spider has 8 legs."], ["eighteen"]),
        ("1", ["It has one moon."], ["One of the moons", "No one knows"]),
        ("2,500,000", ["2.5 million", "two million five hundred thousand"], ["2.5"]),
        ("19th century", ["the nineteenth century"], ["the ninth century"]),
        ("सेना", ["वह सेना है"], ["सोना", "सना"]),
        ("กรุงเทพ", ["เมืองหลวงคือกรุงเทพครับ"], ["เชียงใหม่"]),
        ("서울", ["수도는 서울입니다."], ["부산입니다."]),
        ("カキ", ["カキです"], ["カギです"]),
        (
            "Lima",
            ["No, Lima.", "Not Cusco but Lima", "Not only Lima", "It is not Cusco. It is Lima."],
            ["It is not Lima.", "It isn’t in Lima", "Cusco rather than Lima", "Lima is not the capital."],
        ),
        ("not guilty", ["He was found not guilty."], ["He was found guilty."]),
    ],
)
def test_matches_distinguishes_symbols_numbers_scripts_and_denials(reference, matching, different):
    assert [answer for answer in matching + different if matches(answer, reference)] == matching


def test_answers_agree_by_the_words_that_the_question_lacks():
    answers = [
        "Lima.",
        "The capital of Peru is Lima. It is a large port.",
        "It is Lima",
        "The capital of Peru is Cusco.",
    ]
    disagreement = compute_disagreement("What is the capital of Peru?", answers, share_content_words)
    assert disagreement == pytest.approx([1 / 3, 1 / 3, 1 / 3, 1])
    assert share_content_words("Mars or Venus?", "Venus.", "It is Venus.")
    assert not share_content_words("Mars or Venus?", "Venus.", "Mars.")
