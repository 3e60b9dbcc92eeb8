"""Scoring and feature extraction for files of any length, in one process or several."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from datetime import timedelta
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from halluscope.api import Detector
from halluscope.data import Example, Examples, InputRow, RowWriter
from halluscope.data.io.schema import SCORE_FILE_COLUMNS
from halluscope.detector.detector import FittedDetector
from halluscope.detector.result import Result
from halluscope.detector.risk_model import BOOLEAN_COLUMNS, ERROR_COLUMN, get_score_columns
from halluscope.detector.scoring import compute_results, map_recording_errors, score_recording_errors
from halluscope.errors import HalluscopeError
from halluscope.probes.registry import PROBE_REGISTRY
from halluscope.progress import show_activity, track_progress

type Row = dict[str, Any]

_BATCH_ROWS, _BATCH_CHARACTERS = 512, 40_000  # Per process, between two writes.
# A process may wait for as long as another's shard takes. A terminated process closes its socket.
_COLLECTIVE_TIMEOUT = timedelta(days=365)
_EXTRACTION_ROWS = 10_240
_SENTENCES_COLUMN = "sentences"
_SCORE_TEXT = re.compile(r"(-?\d+(\.\d+(e[+-]?\d+)?|e[+-]?\d+))?", re.IGNORECASE)
_ERROR_TEXT = re.compile(r"row \d+ of .*\.")
_RISK_TOLERANCE = 0.005  # Covers batching, and rounding to two decimals.
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_IMPLIED_VALUES = {  # By decision.
    "refusal": {"flagged": False},
    "out_of_distribution": {"familiar": False},
    "flagged": {"flagged": True, "familiar": True},
    "clear": {"flagged": False, "familiar": True},
}


class ScoringSummary(NamedTuple):
    """Counts of output rows. `row_count` and `error_count` include the resumed rows."""

    row_count: int
    error_count: int
    resumed_count: int


def score_rows(
    load_detector: Callable[[], Detector],
    rows: Iterator[InputRow],
    writer: RowWriter,
    input_options: str,
    with_sentences: bool = False,
) -> ScoringSummary:
    """Write each row with its scores or its error, after the rows that the output already holds.

    Args:
        load_detector: Called once the output is locked.
        rows: The input, from `read_rows`.
        writer: The output, which only the main process opens.
        input_options: The options that decide how `rows` are read. A resumed run must have the same ones.
        with_sentences: Add each answer's `Result.sentences`, as a list of records.
    """
    state = get_process_state()

    @show_activity("Checking the output file")
    def resume_output() -> tuple[int, int]:
        user_rows = (_select_user_columns(row, {}, result_columns) for row, _ in rows)
        row_count = error_count = 0
        # Whether these two are written depends on the result, so they are not compared with the input.
        ignored_columns = [*result_columns, "decision_original", "flagged_original"]
        for row in writer.resume(user_rows, identity, ignored_columns):
            row_count, error_count = row_count + 1, error_count + bool(row.get(ERROR_COLUMN))
        return row_count, error_count

    with ExitStack() as stack:
        _run_on_main_process(lambda: stack.enter_context(writer).path)
        detector = load_detector()
        extra_columns = [_SENTENCES_COLUMN] if with_sentences else []
        result_columns = [*get_score_columns(detector.probes), *extra_columns, ERROR_COLUMN]
        identity = " ".join([detector.identity, input_options, *extra_columns])
        resumed_count, error_count = _run_on_main_process(resume_output)
        if not state.is_main_process:
            deque(islice(rows, resumed_count), maxlen=0)
        row_count = resumed_count
        progress = stack.enter_context(track_progress(name="Scoring", unit="row"))
        for batch in _split_batches(rows, state.num_processes):
            examples = [example for _, example in _select_shard(batch)]
            results = gather_object(_score_examples(detector.fitted_detector, examples, with_sentences))
            if state.is_main_process:
                writer.write(
                    _select_user_columns(row, result, result_columns) | result
                    for (row, _), result in zip(batch, results, strict=True)
                )
            row_count += len(batch)
            error_count += sum(ERROR_COLUMN in result for result in results)
            progress.update(len(batch))
    return ScoringSummary(row_count, error_count, resumed_count)


def extract_features(detector: Detector, examples: Examples) -> None:
    """Fill the model's cache with the features that `fit` reads, and wait for the other processes."""
    features = detector.needs(examples)
    indices = _select_shard(np.argsort(examples.question_ids, kind="stable").tolist())
    for start in range(0, len(indices), _EXTRACTION_ROWS):
        detector.model.extract(examples[indices[start : start + _EXTRACTION_ROWS]], features)
    gather_object([])


def get_process_state() -> PartialState:
    """Return Accelerate's process state, which describes one process if there is no launcher."""
    # Only Python objects are exchanged, so the CPU backend serves GPU jobs too. Unlike the GPU backend,
    # it also reads MPI's environment variables.
    return PartialState(cpu=True, timeout=_COLLECTIVE_TIMEOUT)


def select_device(device: str | None) -> str | None:
    """Return this process's own GPU in a job of several processes, and otherwise `device`."""
    state = get_process_state()
    if state.num_processes == 1 or device == "cpu" or not torch.cuda.is_available():
        return device
    return f"cuda:{state.local_process_index % torch.cuda.device_count()}"


def _select_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return this process's slice of `items`. It is contiguous, because adjacent rows share prompts."""
    state = get_process_state()
    start, end = (len(items) * (state.process_index + i) // state.num_processes for i in (0, 1))
    return items[start:end]


def _run_on_main_process[T](function: Callable[[], T]) -> T:
    """Call `function` in the main process, and return its result or raise its error in every process."""
    outcomes: list[T | HalluscopeError] = []
    if get_process_state().is_main_process:
        try:
            outcomes.append(function())
        except HalluscopeError as error:
            outcomes.append(error)
    (outcome,) = gather_object(outcomes)
    if isinstance(outcome, HalluscopeError):
        raise outcome
    return outcome


def _split_batches(rows: Iterator[InputRow], process_count: int) -> Iterator[list[InputRow]]:
    batch, character_count, prompts = [], 0, set()
    for row, example in rows:
        batch.append((row, example))
        if isinstance(example, Example):
            history = "".join(text for _, text in example.history)
            prompt = example.question + (example.context or "") + history
            character_count += len(example.answer) + (0 if prompt in prompts else len(prompt))
            prompts.add(prompt)
        if len(batch) >= _BATCH_ROWS * process_count or character_count >= _BATCH_CHARACTERS * process_count:
            yield batch
            batch, character_count, prompts = [], 0, set()
    if batch:
        yield batch


def _score_examples(detector: FittedDetector, examples: list[Any], with_sentences: bool) -> list[Row]:
    """Return each example's result columns. Only a failed example has `ERROR_COLUMN`."""

    def format_examples(batch: Sequence[Example]) -> Iterator[Row]:
        return map(_format_result, compute_results(detector, batch))

    if with_sentences:
        rows = map_recording_errors(format_examples, examples)
        missing = dict.fromkeys(get_score_columns(detector.probes))
        return [row if isinstance(row, dict) else missing | {ERROR_COLUMN: str(row)} for row in rows]
    records: list[Any] = score_recording_errors(detector, examples, keep=False).to_dict("records")
    for record in records:
        if not isinstance(record[ERROR_COLUMN], str):
            del record[ERROR_COLUMN]
    return records


def _format_result(result: Result) -> Row:
    names, signals = get_score_columns(result.signals), result.signals
    row = {name: signals[name] if name in signals else getattr(result, name) for name in names}
    return row | {_SENTENCES_COLUMN: json.loads(result.sentences.to_json(orient="records"))}


def _select_user_columns(row: Row, result: Row, result_columns: Collection[str]) -> Row:
    """Drop the results of an earlier run, and rename the user's columns that collide with the new ones."""
    stale_columns = _find_stale_columns(row, result)
    selected = {}
    for name, value in row.items():
        if name not in stale_columns:
            new_name = name
            while new_name in result_columns or (new_name != name and new_name in row):
                new_name += "_original"
            selected[new_name] = value
    return selected


def _find_stale_columns(row: Row, result: Row) -> set[str]:
    """Return the columns that an earlier `score` added, unless a value shows that the user edited it."""
    if not row.keys() >= SCORE_FILE_COLUMNS:
        return set()
    cells = defaultdict(str, {name: str(value) for name, value in row.items() if value is not None})
    if not _SCORE_TEXT.fullmatch(cells["risk"]) and cells["risk"] not in ("0", "1"):
        return set()
    # The probes' columns lie between these two, unless another program has reordered the row.
    first, last = list(row).index("flagged"), list(row).index("familiar")
    probe_names = list(row)[first + 1 : last] if first < last else PROBE_REGISTRY
    stale_columns = {"risk", *(name for name in probe_names if _SCORE_TEXT.fullmatch(cells[name]))}
    stale_columns |= {name for name in get_score_columns() if not cells[name]}
    stale_columns |= {name for name in BOOLEAN_COLUMNS if cells[name].casefold() in _BOOLEANS}
    if decision := cells["decision"]:
        expected = _IMPLIED_VALUES.get(decision, {})
        conflicts = {name for name in expected if _BOOLEANS.get(cells[name].casefold()) != expected[name]}
        # The same risk with another decision reveals an edit that is consistent within its row.
        risk_change = abs(float(cells["risk"] or "nan") - (result.get("risk") or np.nan))
        if risk_change < _RISK_TOLERANCE and decision != result["decision"]:
            conflicts.add("flagged")
        stale_columns -= conflicts  # Of two conflicting columns, either may be the edited one.
        if expected and not conflicts:
            stale_columns.add("decision")
    if not cells[ERROR_COLUMN] or (not cells["risk"] and _ERROR_TEXT.fullmatch(cells[ERROR_COLUMN])):
        stale_columns.add(ERROR_COLUMN)
    if "evidence_start" in cells[_SENTENCES_COLUMN] or not (cells[_SENTENCES_COLUMN] or cells["risk"]):
        stale_columns.add(_SENTENCES_COLUMN)
    return stale_columns
