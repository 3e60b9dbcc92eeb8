"""The arguments and options that several commands share, and their parsers."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from halluscope.errors import HalluscopeError

DetectorDirectory = Annotated[Path, Argument(metavar="DIR", help="A saved detector.")]
Data = Annotated[
    str,
    Argument(
        metavar="DATA", help='A file, a dataset directory, a Hub dataset id, "truthfulqa" or "starter".'
    ),
]
Model = Annotated[
    str | None, Option(help="A Hugging Face id or a directory.  [default: SmolLM2-360M-Instruct]")
]
ModelOverride = Annotated[
    str | None, Option("--model", help="The detector's model, if its location has changed.")
]
Probes = Annotated[str | None, Option(help='Comma-separated probe names, or "all".')]
Saes = Annotated[list[str] | None, Option(help="A SAE-Lens directory or RELEASE:ID. May be repeated.")]
Template = Annotated[str | None, Option(help='"chat", "plain" or a format string.')]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1.")]
DeviceMap = Annotated[str | None, Option(help='"auto" distributes a large model over the devices.')]
Cache = Annotated[Path | None, Option(help="A directory that stores features between runs.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Columns = Annotated[
    list[str] | None,
    Option(
        metavar="FIELD=COLUMN", help="Such as answer=reply, or answer=reply.choices.0.text. May be repeated."
    ),
]
LabelMeans = Annotated[
    str | None, Option(help='What 1 means in a column named label: "hallucinated" or "truthful".')
]
LabelMap = Annotated[
    list[str] | None,
    Option(metavar="WORD=LABEL", help="LABEL is hallucinated, truthful or none. May be repeated."),
]
Encoding = Annotated[str | None, Option(help="The encoding of text files, such as cp1252.  [default: utf-8]")]
Config = Annotated[str | None, Option(help="The configuration of a Hub dataset.")]
Split = Annotated[str | None, Option(help="The split of a dataset, or the sheet of a workbook.")]

_LABELS = {"hallucinated": True, "true": True, "truthful": False, "false": False, "none": None, "": None}


def parse_columns(pairs: list[str] | None) -> dict[str, str | None]:
    """Convert `--column` options to the `columns` argument of `load_examples`."""
    if not all("=" in pair for pair in pairs or ()):
        raise HalluscopeError("--column takes FIELD=COLUMN, such as --column answer=reply.")
    return {field: column or None for field, column in (pair.split("=", 1) for pair in pairs or ())}


def parse_label_map(pairs: list[str] | None) -> dict[str, bool | None]:
    """Convert `--label-map` options to the `label_map` argument of `load_examples`."""
    label_map = {}
    for pair in pairs or ():
        word, separator, label = pair.rpartition("=")
        if not separator or "=" in word or label.casefold() not in _LABELS:
            raise HalluscopeError(
                f"--label-map takes one of WORD=hallucinated, WORD=truthful and WORD=none, got {pair!r}."
            )
        label_map[word] = _LABELS[label.casefold()]
    return label_map
