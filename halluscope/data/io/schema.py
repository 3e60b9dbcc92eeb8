"""Resolution of a row's columns to fields, by the table in schema.toml."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import product
from pathlib import Path
from typing import Any

from halluscope.data.io.cells import parse_literal
from halluscope.errors import InputError

SCHEMA: dict[str, dict[str, Any]] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
LABEL_FIELDS = ("hallucinated", "truthful", "label")  # In order of precedence.
PAIR_FIELDS = ("right_answer", "hallucinated_answer")
# The columns that identify an output file of `halluscope score`.
SCORE_FILE_COLUMNS = frozenset({"risk", "flagged", "familiar"})


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Return a column name without case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


_FIELD_RANKS = {normalize_name(field): (field, 0) for field in SCHEMA} | {
    normalize_name(name): (field, rank)
    for field, entry in SCHEMA.items()
    for rank, tier in enumerate(["synonyms", "aliases", "fallbacks"])
    for name in entry.get(tier, [])
}


def get_field(name: str) -> str | None:
    """Return the field that `SCHEMA` lists the column name under, if any."""
    return _FIELD_RANKS.get(normalize_name(name), (None, 0))[0]


class Columns:
    """Resolves fields to a row's columns: by the user's mapping first, and otherwise by `SCHEMA`.

    `mapping` has a column name or a dotted path for each field, or None or "" if the field has no column.
    `requires_question` is whether a row without a question column is an error.
    """

    def __init__(self, mapping: Mapping[str, str | None] | None = None) -> None:
        if not isinstance(mapping, Mapping | None):
            raise InputError('columns must map fields to column names, such as {"answer": "reply"}.')
        self.mapping: dict[str, str] = {}
        for name, column in (mapping or {}).items():
            if (field := get_field(str(name))) is None:
                raise InputError(
                    f"Cannot map {name!r}. A mapping is FIELD=COLUMN, and the fields are {', '.join(SCHEMA)}."
                )
            self.mapping[field] = "" if column is None else str(column)
        self.requires_question = False
        self._paths = [column for column in self.mapping.values() if "." in column]
        self._mapped_keys = {normalize_name(column) for column in self.mapping.values() if column}
        self._mapped_keys |= {normalize_name(path.partition(".")[0]) for path in self._paths}
        self._mapped_fields = set(self.mapping)
        if any(self.mapping.get(field) for field in LABEL_FIELDS):
            self._mapped_fields.update(LABEL_FIELDS)
        self.resolve = lru_cache(maxsize=256)(self._resolve)

    def restrict(self, names: Iterable[str]) -> Columns:
        """Return the part of the mapping that applies to a source with the columns `names`."""
        keys = {"", *map(normalize_name, names)}
        return Columns({field: name for field, name in self.mapping.items() if normalize_name(name) in keys})

    def read_paths(self, cells: dict[str, Any]) -> dict[str, Any]:
        """Return the value at each mapped path that exists in `cells`."""
        values = {}
        for path in self._paths:
            with suppress(LookupError, TypeError, ValueError, InputError):
                values[path] = reduce(_get_item, path.split("."), cells)
        return {path: value for path, value in values.items() if path not in cells}

    def is_known(self, name: str) -> bool:
        """Return whether a column of this name is mapped or listed in `SCHEMA`."""
        return get_field(name) is not None or normalize_name(name) in self._mapped_keys

    def score_header(self, names: Iterable[str]) -> int:
        """Return the number of known columns among `names`, or 0 if they cannot be a header."""
        short_names = tuple(name for name in names if len(name) <= 200)
        fields = self._resolve(short_names)
        keys = {normalize_name(name) for name in short_names if self.is_known(name)}
        has_text = fields.keys() & {"question", "answer", "messages"} or fields.keys() >= set(PAIR_FIELDS)
        return max(len(keys), len(fields)) if has_text or keys & self._mapped_keys else 0

    def deduplicate_header(self, header: Iterable[Any], source: str) -> list[str]:
        """Return a distinct name for each column."""
        names: list[str] = []
        for number, cell in enumerate(header, 1):
            name = "" if cell is None else str(cell).strip()
            if name in names and self.is_known(name):
                raise InputError(f"{source} has two columns named {name!r}. Rename or remove one.")
            names.append(name if name and name not in names else f"{name} column {number}".strip())
        return names

    def _resolve(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """Return each field's candidate columns. Several candidates are an ambiguity."""
        keys = {name: normalize_name(name) for name in names}
        unmapped = {name: key for name, key in keys.items() if key not in self._mapped_keys}
        ranks = {name: _FIELD_RANKS[key] for name, key in unmapped.items() if key in _FIELD_RANKS}
        for name, key in unmapped.items():
            for field, entry in SCHEMA.items():
                if entry.get("beside", {}).get(key) in keys.values():
                    # It takes the rank of the field's other columns, so that two are ambiguous.
                    ranks[name] = field, min((rank for f, rank in ranks.values() if f == field), default=0)
        ranks = _find_paired_columns(unmapped) | ranks

        candidates: dict[str, list[str]] = {}
        for name, (field, rank) in ranks.items():
            if field not in self._mapped_fields and rank == min(r for f, r in ranks.values() if f == field):
                candidates.setdefault(field, []).append(name)
        for field, column in self.mapping.items():
            similar = [name for name, key in keys.items() if key == normalize_name(column)]
            if column and similar:
                candidates[field] = [column] if column in keys else similar
        return candidates


def _get_item(value: Any, key: str) -> Any:
    value = parse_literal(value)
    return value[int(key) if isinstance(value, list) else key]


def _find_paired_columns(keys: dict[str, str]) -> dict[str, tuple[str, int]]:
    """Return the field and rank of columns such as `right_summary` and `hallucinated_summary`."""
    nouns: dict[str, dict[str, str]] = {field: {} for field in PAIR_FIELDS}
    for field, (name, key) in product(PAIR_FIELDS, keys.items()):
        for prefix in SCHEMA[field]["prefixes"]:
            if key.startswith(prefix) and key != prefix:
                nouns[field][key.removeprefix(prefix)] = name
    truthful, hallucinated = nouns.values()
    return {nouns[field][noun]: (field, 2) for noun in truthful if noun in hallucinated for field in nouns}


def format_mapping(field: str, column: str = "NAME") -> str:
    """Return the option that maps a column, in both interfaces, for error messages."""
    argument = f"{field}={column}" if re.fullmatch(r"[\w.]*", column) else f'"{field}={column}"'
    value = f'"{column}"' if column else None
    return f'--column {argument} (in Python, columns={{"{field}": {value}}})'
