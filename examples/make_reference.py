"""Write docs/api.md from the signatures and docstrings: python examples/make_reference.py"""

import inspect
import re
from annotationlib import Format
from functools import cached_property
from pathlib import Path

import halluscope as hs
from halluscope import data, plots
from halluscope.detector.live import Live
from halluscope.detector.monitor import Step
from halluscope.detector.result import Result
from halluscope.evaluation.evaluation import Evaluation
from halluscope.model import Features, Steering
from halluscope.model.view import View
from halluscope.probes import TrainingSet
from halluscope.red_flags import Latent, Ranking

PATH = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# Python API

Every public name, with its parameters. `help(name)` describes each parameter, and the
[reference](reference.md) has the command line. Invalid input raises `HalluscopeError`. An `examples`
parameter accepts any source of `load_examples`, and a `model` parameter accepts a model's name.
`python examples/make_reference.py` writes this page.
"""
WITH_MEMBERS = [
    hs.Detector,
    Result,
    Step,
    Evaluation,
    hs.Examples,
    hs.Example,
    hs.HookedModel,
    Features,
    View,
]
WITH_MEMBERS += [Ranking, Latent, hs.Probe, TrainingSet]
MODULES = {
    "`import halluscope as hs`": [getattr(hs, name) for name in hs.__all__],
    "`halluscope.data`": [data.matches, data.read_rows, data.RowWriter],
    "`halluscope.model`": [Steering],
    "`halluscope.detector.live`": [Live],
    "`halluscope.plots`": [getattr(plots, name) for name in plots.__all__],
}


# Names that only the package's own modules use.
INTERNAL = [
    "fitted_detector",
    "assign_training_folds",
    "backend",
    "read",
    "get_caches",
    "from_fitted",
    "build_display_tokens",
    "with_prompt_version",
    "encode_prompts",
    "split_batches",
    "locate_passage",
    "attach_examples",
    "TableResult",
]


class Default(str):
    """A default value, as the reference shows it."""

    __repr__ = str.__str__


def simplify_parameter(parameter):
    default = parameter.default
    if inspect.isfunction(default) or len(repr(default)) > 80 or repr(default) == "<factory>":
        default = Default("...")
    return parameter.replace(annotation=parameter.empty, default=default)


def format_row(name, value, description=None):
    if isinstance(value, property | cached_property):
        value = value.fget if isinstance(value, property) else value.func
    elif callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
        parameters = inspect.signature(value, annotation_format=Format.STRING).parameters.values()
        unannotated = [simplify_parameter(p) for p in parameters if p.name != "self"]
        name += str(inspect.Signature(unannotated)).replace("'", '"')
    summary = " ".join((description or inspect.getdoc(value) or "").split("\n\n")[0].split())
    return f"| `{name}` | {summary} |"


def format_members(cls):
    section = (inspect.getdoc(cls).partition("\nAttributes:\n")[2]).split("\n\n")[0]
    attributes = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE))
    members = {
        name: value
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("halluscope")
        for name, value in vars(base).items()
        if isinstance(value, property | cached_property | classmethod) or inspect.isfunction(value)
    }
    return [format_row(name, None, text) for name, text in attributes.items()] + [
        format_row(name, getattr(cls, name))
        for name, value in members.items()
        if name[0] != "_" and name not in (*attributes, *INTERNAL) and value.__doc__
    ]


def format_reference():
    tables = {
        title: [
            format_row(value.__name__, value)
            for value in values
            if callable(value) and not value.__name__.startswith(("render_", *INTERNAL))
        ]
        for title, values in MODULES.items()
    }
    tables |= {cls.__name__: format_members(cls) for cls in WITH_MEMBERS}
    header = "| Name | Description |\n| --- | --- |\n"
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n{header}{'\n'.join(rows)}\n" for title, rows in tables.items()
    )


if __name__ == "__main__":
    PATH.write_text(format_reference(), "utf-8")
