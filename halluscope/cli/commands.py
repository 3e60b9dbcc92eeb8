"""The command line, a thin layer over the Python interface. Lazy imports keep `--help` fast."""

import gc
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
lazy import pandas as pd

from halluscope.cli import options
from halluscope.errors import HalluscopeError, InputError
from halluscope.progress import clear_progress, show_activity
lazy from halluscope.cli.batch_scoring import extract_features, get_process_state, score_rows, select_device
lazy from halluscope.cli.checking import DEMO_EXAMPLES, check_answers
lazy from halluscope.data import Examples, RowWriter, build_example, check_example, read_rows
lazy from halluscope.data.builtin.general import split_general_source
lazy from halluscope.data.contradictions import create_contradictions
lazy from halluscope.data.io.files import read_documents, read_text
lazy from halluscope.detector.detector import check_rates
lazy from halluscope.detector.monitor import Step, check_generation_options
lazy from halluscope.detector.persistence import load_red_flags
lazy from halluscope.plots.text import format_latent_names
lazy from halluscope.probes import resolve_probes
lazy from halluscope.serialization.checkpoint import check_checkpoint, check_destination
lazy from halluscope.serialization.hub import locate_checkpoint

app = typer.Typer(
    help="Detect hallucinations from a language model's internals, and see why.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
@options.expand_option_groups
def check(
    file: Annotated[str | None, Argument(help="A file of answers, or - for stdin.")] = None,
    *,
    question: Annotated[str | None, Option(help="The question of one answer.")] = None,
    answer: Annotated[str | None, Option(help="One answer, in place of FILE.")] = None,
    context: options.Context = None,
    html: Annotated[Path | None, Option(help="Also write the results to this .html file.")] = None,
    saved_detector: options.DefaultDetectorOptions,
    input_options: options.InputOptions,
) -> None:
    """Show each answer's decision, marked words, evidence and red flags. The default is four examples."""
    rows: Iterable[Any] = DEMO_EXAMPLES
    if html and (html.suffix.lower() != ".html" or (context and context.resolve() == html.resolve())):
        raise InputError(f"--html must name an .html file that is not an input, got {html}.")
    if file is None and answer is not None:
        passage = read_text(context, input_options.encoding) if context else None
        rows = [example := build_example(question, answer, passage)]
        check_example(example)
    elif (question, answer, context) != (None, None, None):
        raise InputError("Pass either FILE, or --answer with an optional --question and --context.")
    elif file is not None:
        rows = (row for _, row in read_rows(file, **input_options.to_arguments()))
    error_count = check_answers(saved_detector.load_detector().fitted_detector, rows, html)
    if html:
        _print_message(f"Open {html} for the page.")
    if error_count:
        _print_message(f"{error_count:,} of the rows could not be checked.")
        raise typer.Exit(1)


@app.command()
@options.expand_option_groups
def fit(
    data: Annotated[
        list[str] | None,
        Argument(help='Files, Hub dataset ids, "truthfulqa", "starter" or "general" (the default).'),
    ] = None,
    *,
    new_detector: options.NewDetectorOptions,
    input_options: options.LabelledInputOptions,
    documents: Annotated[
        Path | None, Option(help="Also fit on edited sentences of the .txt and .md files in this directory.")
    ] = None,
    force_sae: Annotated[bool, Option("--force-sae", help="Accept a poorly reconstructing SAE.")] = False,
    test_size: Annotated[
        float,
        Option(help="The fraction of questions held out. May be 0. The general set is cross-validated."),
    ] = 0.2,
    seed: Annotated[int, Option(help="The seed of the split and of the training.")] = 0,
    false_alarm_rate: Annotated[float, Option(help="The fraction of truthful answers to flag.")] = 0.1,
    base_rate: Annotated[float | None, Option(help="The fraction of hallucinations expected in use.")] = None,
    cache: options.Cache = None,
    out: Annotated[Path, Option(help="The detector's directory.")] = Path("runs/detector"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing detector.")] = False,
    include_examples: Annotated[
        bool, Option("--include-examples", help="Save the red flags' examples, which quote training data.")
    ] = False,
) -> None:
    """Fit a detector, evaluate it on held-out questions, save it, and write OUT-report.html."""
    out = check_destination(out, overwrite)
    has_general, sources = split_general_source(data or "general")
    train = test = Examples()
    if sources:
        train, test = input_options.load_examples(*sources).split(test_size, seed)
    if documents:
        train += create_contradictions(read_documents(documents, input_options.encoding), seed=seed)
    if not has_general:
        train.assign_training_folds(seed)
    if len(test) and not {0, 1} <= set(test.labels):
        raise InputError("Too few questions: the held-out ones lack a class. Add more, or use --test-size 0.")
    rates: dict[str, Any] = {"false_alarm_rate": false_alarm_rate, "base_rate": base_rate}
    with show_activity("Importing"):
        check_rates(**rates)
        resolve_probes(new_detector.probes, new_detector.sae or None)
    detector = new_detector.create_detector(cache, force_sae=force_sae, seed=seed, **rates)
    detector.model.encode_many(test)  # An invalid test row must fail before the fit, not after it.
    training_sets: list[Any] = ["general"] if has_general else []
    if train:
        training_sets.append(train)
    _print_message(f"Fitting on {' and '.join(map(str, training_sets))} with {detector.model.name}")
    detector.fit(training_sets if has_general else train)
    detector.save(out, overwrite=overwrite, include_examples=include_examples)
    for name in ("metrics.json", "report.html"):  # They describe the replaced detector.
        (out / name).unlink(missing_ok=True)
    evaluation = detector.evaluate(test) if len(test) else detector.validation
    if evaluation:
        held_out = "questions" if len(test) else "domains"
        print(f"Fitted on {detector.fitted_detector.state.provenance.describe()}. On held-out {held_out}:")
        (out / "metrics.json").write_text(json.dumps(evaluation.to_dict(), indent=2) + "\n")
        print(evaluation, end="\n\n")
    if "sae" in detector.probes:
        print(f"Red flags, from the training questions:\n{_format_red_flags(detector.red_flags(10))}")
    # The report quotes training text, so it stays out of the directory that users share.
    report_path = Path(f"{os.path.abspath(out)}-report.html")
    detector.report(evaluation, report_path)
    _print_message(f"Saved the detector to {out}. Open {report_path} for the report.")


@app.command()
@options.expand_option_groups
def evaluate(
    saved_detector: options.SavedDetectorOptions,
    data: options.Data,
    input_options: options.LabelledInputOptions,
    as_json: options.Json = False,
    cache: options.Cache = None,
) -> None:
    """Compare a detector with the baselines on labelled answers."""
    examples = input_options.load_examples(data).select_labelled()
    evaluation = saved_detector.load_detector(cache).evaluate(examples)
    print(json.dumps(evaluation.to_dict(), indent=2) if as_json else evaluation)


@app.command()
@options.expand_option_groups
def score(
    saved_detector: options.SavedDetectorOptions,
    data: options.Data,
    input_options: options.InputOptions,
    out: Annotated[
        Path | None, Option(help="A .jsonl, .json, .csv or .tsv file. An unfinished one is resumed.")
    ] = None,
    sentences: Annotated[
        bool, Option("--sentences", help="Add each sentence's risk and evidence, at two more forward passes.")
    ] = False,
) -> None:
    """Print each row with its risk, as JSON Lines. Exits with 1 if any row could not be scored."""
    check_checkpoint(locate_checkpoint(saved_detector.detector, saved_detector.model))
    if data == "-" and get_process_state().num_processes > 1:
        raise InputError("Several processes cannot share the standard input. Pass a file as DATA.")
    arguments = input_options.to_arguments()
    rows, writer, input_path = read_rows(data, **arguments), RowWriter(out), Path(data).expanduser()
    if writer.path and writer.path.exists() and input_path.exists() and writer.path.samefile(input_path):
        raise InputError(f"{out} is the input. Write the results to another file.")
    with show_activity("Importing"):
        saved_detector.device = select_device(saved_detector.device)
    mapping = json.dumps(arguments["columns"], sort_keys=True)
    summary = score_rows(saved_detector.load_detector, rows, writer, mapping, sentences)
    if not get_process_state().is_main_process:
        return
    if summary.resumed_count:
        _print_message(f"Resumed after the {summary.resumed_count:,} rows that were already in {out}.")
    if summary.error_count:
        _print_message(f"{summary.error_count:,} of {summary.row_count:,} rows have an `error` and no risk.")
        raise typer.Exit(1)


@app.command("red-flags")
def list_red_flags(
    detector: options.DetectorSource,
    model: options.DetectorModel = None,
    top: Annotated[int, Option(help="The number of latents.")] = 20,
    direction: Annotated[
        str, Option(help='"hallucinated", or "truthful" for latents correlated with correct answers.')
    ] = "hallucinated",
    by: Annotated[str, Option(help="effect, raw_effect, firing_rate, welch or mean_difference.")] = "effect",
    as_json: options.Json = False,
) -> None:
    """List the SAE latents that are correlated with errors."""
    check_checkpoint(directory := locate_checkpoint(detector, model))
    with show_activity("Importing"):
        flags = load_red_flags(directory, top, direction, by)  # type: ignore[arg-type]
    if as_json:
        print(flags.to_json(orient="records", indent=2, double_precision=15))
    else:
        print(_format_red_flags(flags))


@app.command()
@options.expand_option_groups
def generate(
    saved_detector: options.SavedDetectorOptions,
    question: str,
    context: options.Context = None,
    encoding: options.Encoding = None,
    on_risk: Annotated[str, Option(help="flag, stop, resample or abstain.")] = "flag",
    max_new_tokens: Annotated[int, Option(help="The maximum length of the answer.")] = 64,
    temperature: Annotated[float | None, Option(help="The sampling temperature. 0 is greedy.")] = None,
    seed: Annotated[int, Option(help="The seed of the sampling.")] = 0,
) -> None:
    """Answer a question, with each token colored by its risk."""
    passage = read_text(context, encoding) if context else None
    with show_activity("Importing"):
        check_generation_options(on_risk)
    detector = saved_detector.load_detector()
    settings: dict[str, Any] = {"on_risk": on_risk, "temperature": temperature, "seed": seed}
    result = detector.generate(question, passage, max_new_tokens, on_step=_print_token, **settings)
    if result.abstained:
        print(result.answer, end="")
    print(f"\n\n{result.headline}. {result.reason}".rstrip())
    for span in result.spans.itertuples():
        print(f"  [{span.start}, {span.end}) risk {span.risk:.2f}, from {result.token_source}: {span.text!r}")
    for sentence in result.sentences.dropna(subset="evidence").itertuples():
        print(f"  risk {sentence.risk:.2f}: {sentence.text!r}\n    evidence: {sentence.evidence!r}")
    if not result.familiar:
        print(f"{result.ood_reason} Do not rely on the risk.")


@app.command()
@options.expand_option_groups
def extract(
    data: options.Data,
    cache: Annotated[Path, Option(help="The directory for the features.")],
    new_detector: options.NewDetectorOptions,
    input_options: options.LabelledInputOptions,
) -> None:
    """Compute the features that `fit --cache` will read. An interrupted run resumes."""
    examples = input_options.load_examples(data)
    with show_activity("Importing"):
        new_detector.device = select_device(new_detector.device)
    extract_features(new_detector.create_detector(cache), examples)
    if get_process_state().is_main_process:
        _print_message(f"The features of {len(examples):,} examples are in {cache}.")


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_message(record.getMessage())


def main() -> None:
    """Run the command line. An error in the input exits with status 2."""
    gc.set_threshold(100_000)  # Collecting while the libraries load would slow down every command.
    warnings.formatwarning = lambda message, category, *_: f"{category.__name__}: {message}\n"  # type: ignore[assignment]
    logger = logging.getLogger("halluscope")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler := _MessageHandler())
    try:
        app(prog_name="halluscope")
    except (HalluscopeError, OSError) as error:
        _print_message(f"Error: {error}")
        sys.exit(2)
    finally:
        logger.removeHandler(handler)


def _format_red_flags(flags: pd.DataFrame) -> str:
    table = flags[["label_score", "effect", "q_value", "auroc"]].assign(shortcut=flags.explained_by)
    table.insert(0, "latent", format_latent_names(flags.to_dict("records")))
    return table.to_string(index=False, float_format="{:.3g}".format, na_rep="") if len(table) else "None."


def _print_token(step: Step) -> None:
    color = "red" if step.token_risk > 0.8 else "yellow" if step.token_risk > 0.5 else None
    typer.secho("".join(c for c in step.text if c.isprintable() or c.isspace()), fg=color, nl=False)


def _print_message(message: str) -> None:
    clear_progress()
    print(message, file=sys.stderr)
