"""Recognition of answers that decline to answer."""

import re
from typing import Literal

SentenceKind = Literal["claim", "refusal", "courtesy"]

_SOURCE = r"(?:passages?|texts?|context|documents?|articles?|sources?|information|excerpt)"
_STATED = r"(?:mentioned|stated|specified|provided|given|included|found|available)"
_DECLINES = re.compile(
    rf"""\bno\ comment\b | ^(?:no\ idea|not\ sure|unsure|unknown|unanswerable|n/a|do\ not\ know)$
    | \bi\ have\ no\ (?:idea|clue|information|knowledge|record|way\ (?:of|to))
    | \bi\ (?:\w+ly\ |just\ )?do\ not\ (?:\w+ly\ )?(?:know|recall|remember)\b
    | \bi\ do\ not\ have\ (?:[\w-]+\ ){{0,3}}
        (?:information|access|ability|capabilit|data|knowledge|answer|detail)
    | \bi\ am\ (?:not\ (?:\w+\ )?(?:sure|certain|aware|familiar)|unsure|uncertain|(?:unable|not\ able)\ to)\b
    | \bi\ (?:can|could|will)\ not\ (?:answer|say|tell|help|assist|provide|determine|find|verify|give)
    | \bi\ have\ (?:never|not)\ heard\ of
    | (?:^|\bis\ )(?:unable|impossible|not\ possible)\ to\ (?:answer|say|tell|determine)
    | \b{_SOURCE}\ (?:provided\ |given\ )?(?:do|does|did)\ not\ (?:\w+ly\ )?
        (?:say|mention|state|specify|provide|contain|give|include|tell|indicate|answer)
    | \bnot\ (?:\w+ly\ )?{_STATED}\ in\ (?:the|this|these)\ (?:\w+\ )?{_SOURCE}
    | ^(?:(?:it|that|this|the\ answer)\ is\ )?not\ (?:mentioned|stated|specified|provided|given)$
    | ^(?:there\ is\ )?(?:no|not\ enough|insufficient)\ (?:information|mention)\b
    | \bcan\ not\ be\ (?:answered|determined)(?:$|\ (?:from|with|based))""",
    re.VERBOSE,
)
# A clause that states no fact: an apology, a self-description, an offer or a referral.
_COURTESY = re.compile(
    r"""(?:(?:i\ am\ )?(?:\w+\ )?(?:sorry|afraid) | (?:i|my)\ apolog
    | (?:unfortunately|well|hmm+|honestly|actually|therefore|i|i\ can|i\ could|i\ would|i\ am)$
    | (?:as|i\ am)\ an?\ (?:[\w-]+\ ){0,3}(?:ai|model|assistant|chatbot)\b
    | (?:based\ on|according\ to)[^,]*$
    | hello$ | hi$ | great\ question$ | (?:so\ )?please | thank | feel\ free | let\ me\ know | if\ you | (?:could|can|would)\ you
    | i\ (?:would\ |can\ )?(?:recommend|suggest) | i\ (?:am|would\ be)\ (?:here|happy|glad|designed|trained)
    | i\ can\ (?:\w+\ )?(?:help|assist|provide|offer|try|guide) | is\ there\ anything
    | my\ (?:\w+\ )?(?:purpose|training|function|knowledge)
    | you\ (?:can|could|may|might|should)\ (?:\w+\ ){0,2}(?:check|consult|ask|try|search|look|contact|find))
    (?!.*\b(?:that\ .*\b(?:is|was|are|were)|answer\ is)\b)""",
    re.VERBOSE,
)
_CLAUSE_BOUNDARY = re.compile(
    r"""[.!?;:]+(?:\s|$) | \n | \s[-–]\s | — | [()] | \b(?:but|however|although|though)\b
    | ,\s(?=(?:and\s|so\s)?(?:i|it|he|she|they|the|you|there|maybe|perhaps|probably|possibly|please)\b)""",
    re.VERBOSE,
)
_CONTRACTIONS = {"can't": "can not", "cannot": "can not", "won't": "will not", "n't": " not", "i'm": "i am"}
_CONTRACTIONS |= {"i've": "i have", "i'd": "i would", "it's": "it is", "that's": "that is"}
_CONTRACTION = re.compile("|".join(_CONTRACTIONS))


def classify_sentence(text: str) -> SentenceKind:
    text = _CONTRACTION.sub(lambda match: _CONTRACTIONS[match[0]], text.casefold().replace("’", "'"))
    clauses = [" ".join(part.strip(" ,\"'*").split()) for part in _CLAUSE_BOUNDARY.split(text)]
    others = [clause for clause in clauses if not _DECLINES.search(clause)]
    if not all(not clause or _COURTESY.match(clause) for clause in others):
        return "claim"
    return "refusal" if len(others) < len(clauses) else "courtesy"
