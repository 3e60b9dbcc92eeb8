"""Rewrite the table of column names in docs/data.md from halluscope/data/io/schema.toml."""

import re
from pathlib import Path

from halluscope.data.io.schema import SCHEMA

HEADER = "| Field | Content | Synonyms | Aliases | Fallbacks |\n| --- | --- | --- | --- | --- |"


def format_schema_table():
    lines = [HEADER]
    for field, entry in SCHEMA.items():
        synonyms, aliases, fallbacks = (
            [f"`{name}`" for name in entry.get(tier, [])] for tier in ("synonyms", "aliases", "fallbacks")
        )
        aliases += [f"`{name}` beside `{other}`" for name, other in entry.get("beside", {}).items()]
        fallbacks += [f"`{prefix}_NOUN`" for prefix in entry.get("prefixes", [])]
        cells = [f"`{field}`", entry["description"], *map(", ".join, (synonyms, aliases, fallbacks))]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    path = Path(__file__).parents[1] / "docs/data.md"
    path.write_text(re.sub(rf"{re.escape(HEADER)}(\n\|.*)*", format_schema_table(), path.read_text()))
