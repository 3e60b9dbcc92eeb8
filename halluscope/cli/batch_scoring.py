"""Scoring and feature extraction for files of any length, in one process or several."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from accelerate.utils import gather_object

from halluscope.api import Detector
from halluscope.cli.distributed import get_process_state, run_on_main_process, select_shard
from halluscope.data import Example, Examples, InputRow, RowWriter
from halluscope.data.io.schema import SCORE_FILE_COLUMNS
from halluscope.detector.columns import ERROR_COLUMN, get_score_columns
from halluscope.detector.result import Result
from halluscope.detector.scoring import compute_results
from halluscope.errors import HalluscopeError
from halluscope.probes.registry import PROBE_REGISTRY
from halluscope.progress import show_activity, track_progress

_BATCH_ROWS, _BATCH_CHARACTERS = 512, 40_000  # Per process, between two writes.
_EXTRACTION_ROWS = 10_240
_SENTENCES_COLUMN = "sentences"
_SCORE_TEXT = re.compile(r"(-?\d+(\.\d+(e[+-]?\d+)?|e[+-]?\d+))?", re.IGNORECASE)
_ERROR_TEXT = re.compile(r"row \d+ of .*\.")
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

    def open_output() -> None:
        stack.enter_context(writer)

    @show_activity("Checking the output file")
    def resume_output() -> tuple[int, int]:
        user_rows = (_select_user_columns(row, result_columns) for row, _ in rows)
        row_count = error_count = 0
        for row in writer.resume(user_rows, identity, result_columns):
            row_count, error_count = row_count + 1, error_count + bool(row.get(ERROR_COLUMN))
        return row_count, error_count

    with ExitStack() as stack:
        run_on_main_process(open_output)
        detector = load_detector()
        extra_columns = [_SENTENCES_COLUMN] if with_sentences else []
        result_columns = [*get_score_columns(detector.probes), *extra_columns, ERROR_COLUMN]
        identity = " ".join([detector.identity, input_options, *extra_columns])
        resumed_count, error_count = run_on_main_process(resume_output)
        if not state.is_main_process:
            deque(islice(rows, resumed_count), maxlen=0)
        row_count, score = resumed_count, _score_with_sentences if with_sentences else _score_examples
        progress = stack.enter_context(track_progress(name="Scoring", unit="row"))
        for batch in _split_batches(rows, state.num_processes):
            examples = [example for _, example in select_shard(batch)]
            results = gather_object(score(detector, examples) if examples else [])
            if state.is_main_process:
                user_rows = (_select_user_columns(row, result_columns) for row, _ in batch)
                writer.write(row | result for row, result in zip(user_rows, results, strict=True))
            row_count += len(batch)
            error_count += sum(ERROR_COLUMN in result for result in results)
            progress.update(len(batch))
    return ScoringSummary(row_count, error_count, resumed_count)


def extract_features(detector: Detector, examples: Examples) -> None:
    """Fill the model's cache with the features that `fit` reads, and wait for the other processes."""
    features = detector.needs(examples)
    indices = select_shard(np.argsort(examples.question_ids, kind="stable").tolist())
    for start in range(0, len(indices), _EXTRACTION_ROWS):
        detector.model.extract(examples[indices[start : start + _EXTRACTION_ROWS]], features)
    gather_object([])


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


def _score_examples(detector: Detector, examples: list[Any]) -> list[dict[str, Any]]:
    """Return each example's result columns. Only a failed example has `ERROR_COLUMN`."""
    rows = detector.score_many(examples, errors="record", keep=False).to_dict("records")
    for row in rows:
        if not isinstance(row[ERROR_COLUMN], str):
            del row[ERROR_COLUMN]
    return rows


def _score_with_sentences(detector: Detector, examples: list[Any]) -> list[dict[str, Any]]:
    """`_score_examples` with the sentences. One invalid example fails its batch, so bisect to isolate it."""
    with suppress(HalluscopeError):
        if all(isinstance(example, Example) for example in examples):
            return list(map(_format_result, compute_results(detector.fitted_detector, examples)))
    if middle := len(examples) // 2:
        return [*_score_with_sentences(detector, half) for half in (examples[:middle], examples[middle:])]
    return _score_examples(detector, examples)


def _format_result(result: Result) -> dict[str, Any]:
    values = vars(result) | result.signals
    sentences = json.loads(result.sentences.to_json(orient="records"))
    return {name: values[name] for name in get_score_columns(result.signals)} | {_SENTENCES_COLUMN: sentences}


def _select_user_columns(row: dict[str, Any], result_columns: Collection[str]) -> dict[str, Any]:
    """Drop the results of an earlier run, and rename the user's columns that collide with the new ones."""
    stale_columns = _find_stale_columns(row)
    selected = {}
    for name, value in row.items():
        if name not in stale_columns:
            new_name = name
            while new_name in result_columns or (new_name != name and new_name in row):
                new_name += "_original"
            selected[new_name] = value
    return selected


def _find_stale_columns(row: dict[str, Any]) -> set[str]:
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
    stale_columns |= {name for name in get_score_columns() if cells[name].casefold() in ("", *_BOOLEANS)}
    if cells["decision"]:
        stale_columns.discard("decision")
    if implied := _IMPLIED_VALUES.get(cells["decision"]):
        conflicts = {name for name in implied if _BOOLEANS.get(cells[name].casefold()) != implied[name]}
        # If two columns conflict, either may be the edited one.
        stale_columns = stale_columns - conflicts if conflicts else stale_columns | {"decision"}
    if not cells[ERROR_COLUMN] or (not cells["risk"] and _ERROR_TEXT.fullmatch(cells[ERROR_COLUMN])):
        stale_columns.add(ERROR_COLUMN)
    if "evidence_start" in cells[_SENTENCES_COLUMN] or not (cells[_SENTENCES_COLUMN] or cells["risk"]):
        stale_columns.add(_SENTENCES_COLUMN)
    return stale_columns
