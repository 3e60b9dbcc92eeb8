"""The groups of options that several commands share. Each group loads what it describes."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from halluscope.errors import InputError
lazy from halluscope.api import Detector
lazy from halluscope.data import Examples, load_examples
lazy from halluscope.model import DEFAULT_MODEL, HookedModel

DETECTOR_HELP = 'A saved detector, a Hub id, or "general" for the shipped one.'
DetectorSource = Annotated[str, Argument(metavar="DETECTOR", help=DETECTOR_HELP)]
DetectorModel = Annotated[str | None, Option(help="The detector's model, if it is not the default one.")]
Context = Annotated[Path | None, Option(metavar="FILE", help="A text file with a passage.")]
Data = Annotated[
    str, Argument(metavar="DATA", help="A file, a dataset directory or id, a built-in set, or - for stdin.")
]
Cache = Annotated[Path | None, Option(help="A directory that stores features between runs.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Encoding = Annotated[str | None, Option(help="The encoding of text files, such as cp1252.  [default: utf-8]")]

_LABELS = {"hallucinated": True, "true": True, "truthful": False, "false": False, "none": None, "": None}


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Present each dataclass parameter of `command` to Typer as one parameter for each of its fields."""
    groups, parameters = {}, list[Parameter]()
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(group := parameter.annotation) and isinstance(group, type):
            groups[name] = group
            parameters += signature(group).parameters.values()
        else:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        command(**arguments)

    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run_command


@dataclass(kw_only=True)
class InputOptions:
    column: Annotated[
        list[str] | None,
        Option(metavar="FIELD=COLUMN", help="Such as answer=reply or answer=reply.0.text. May be repeated."),
    ] = None
    encoding: Encoding = None
    config: Annotated[str | None, Option(help="The configuration of a Hub dataset.")] = None
    split: Annotated[str | None, Option(help="The split of a dataset, or the sheet of a workbook.")] = None

    def to_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for `read_rows`."""
        pairs = [pair.split("=", 1) for pair in self.column or ()]
        if any(len(pair) < 2 for pair in pairs):
            raise InputError("--column takes FIELD=COLUMN, such as --column answer=reply.")
        columns = {field: column or None for field, column in pairs}
        return {"columns": columns, "encoding": self.encoding, "config": self.config, "split": self.split}


@dataclass(kw_only=True)
class LabelledInputOptions(InputOptions):
    label_means: Annotated[
        str | None, Option(help='What 1 means in a column named label: "hallucinated" or "truthful".')
    ] = None
    label_map: Annotated[
        list[str] | None,
        Option(metavar="WORD=LABEL", help="LABEL is hallucinated, truthful or none. May be repeated."),
    ] = None

    def load_examples(self, *sources: str) -> Examples:
        label_map = {}
        for pair in self.label_map or ():
            word, separator, label = pair.rpartition("=")
            if not separator or "=" in word or label.casefold() not in _LABELS:
                raise InputError(
                    f"--label-map takes one of WORD=hallucinated, WORD=truthful and WORD=none, got {pair!r}."
                )
            label_map[word] = _LABELS[label.casefold()]
        arguments = self.to_arguments()
        arguments |= {"label_means": self.label_means, "label_map": label_map}
        return load_examples(sources[0] if len(sources) == 1 else sources, **arguments)


@dataclass(kw_only=True)
class DeviceOptions:
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16.")] = None
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1.")] = None
    device_map: Annotated[str | None, Option(help='"auto" spreads a large model over the devices.')] = None

    @property
    def device_settings(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "device": self.device, "device_map": self.device_map}


@dataclass(kw_only=True)
class SavedDetectorOptions(DeviceOptions):
    detector: DetectorSource
    model: DetectorModel = None

    def load_detector(self, cache: Path | None = None) -> Detector:
        with redirect_stdout(sys.stderr):  # TransformerLens prints while it loads.
            return Detector.load(self.detector, self.model, cache=cache, **self.device_settings)


@dataclass(kw_only=True)
class DefaultDetectorOptions(SavedDetectorOptions):
    detector: Annotated[str, Option(help=DETECTOR_HELP)] = "general"


@dataclass(kw_only=True)
class NewDetectorOptions(DeviceOptions):
    model: Annotated[
        str | None, Option(help="A Hugging Face id or a directory.  [default: SmolLM2-360M-Instruct]")
    ] = None
    probes: Annotated[str | None, Option(help='Comma-separated probe names, or "all".')] = None
    sae: Annotated[
        list[str] | None, Option(help='"general", a SAE-Lens directory or RELEASE:ID. May be repeated.')
    ] = None
    template: Annotated[str | None, Option(help='"chat", "plain" or a format string.')] = None

    def create_detector(self, cache: Path | None, **settings: Any) -> Detector:
        options: dict[str, Any] = self.device_settings | {"template": self.template, "cache": cache}
        with redirect_stdout(sys.stderr):
            model = HookedModel(self.model or DEFAULT_MODEL, **options)
        return Detector(model, self.probes, sae=self.sae or None, **settings)
