"""The built-in data sets, which are model-written and model-labelled. docs/data.md describes them."""

import tomllib
from pathlib import Path

_DIRECTORY = Path(__file__).parent
STARTER_PATH = _DIRECTORY / "starter.jsonl"


def load_evidence_documents() -> list[tuple[str, list[list[str]]]]:
    """Return each document's question and its `[claim, source sentence]` pairs."""
    documents = tomllib.loads((_DIRECTORY / "evidence.toml").read_text("utf-8"))["documents"]
    return [(document["question"], document["pairs"]) for document in documents]
