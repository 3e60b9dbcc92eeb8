"""The variables of the corpus: their random values, and the wordings of a value."""

import math
import random
import re
from dataclasses import dataclass

FIRST_NAMES = str.split("""
    Aisha Ben Carlos Dana Elif Farid Grace Hiro Ines Jonas Kavya Liam Mei Nadia Omar Priya Quinn Rosa
    Sam Tomas Uma Victor Wendy Yusuf Zoe Alex Bianca Chen Diego Emma Felix Hannah Ivan Julia Kofi Laura
    Marcus Nina Oliver Paula Ravi Sofia Theo Anna David Maria James Sarah Michael Leila Noah Chloe Mateo
    Ruth
""")
SURNAMES = str.split("""
    Okafor Lindqvist Patel Nguyen Garcia Smith Kowalski Haddad Tanaka Moreau Rossi Becker Silva Kim
    Johnson Novak Mensah Larsen Cohen Ibrahim Walsh Romero Fischer Chandra Brooks Petrov Adeyemi Hughes
    Sato Dubois Morgan Reyes Bennett Yilmaz Olsen Carter Mwangi Ferreira Zhang Turner
""")
CITIES = str.split("""
    Leeds Denver Lyon Osaka Porto Austin Nairobi Calgary Hamburg Perth Dublin Seville Boston Krakow Pune
    Oslo Chicago Madrid Turin Glasgow Seattle Toronto Vienna Lisbon Atlanta Bristol Munich Lima Auckland
    Geneva Phoenix Rotterdam Singapore Dallas Prague Manila
""")
COMPANIES = str.split("""
    Northvale Brightline Corvex Halden Ostrava Pinecrest Veridia Tallis Kestrel Lumora Ardent Bluefin
    Castellan Dunmore Elmway Fenwick Granby Harbin Ironwood Juniper Larkspur Meridian Novara Oakhill
    Quillon Redfern Solace Thornton Westmark Zephyr
""")
PRODUCTS = str.split("""
    Aero Nimbus Vega Orbit Pulse Atlas Terra Flux Echo Nova Summit Prism Comet Drift Helix Onyx
""")
MONTHS = str.split("""
    January February March April May June July August September October November December
""")
NUMBER_WORDS = str.split("""
    zero one two three four five six seven eight nine ten eleven twelve
""")
FILLERS = {
    "name": FIRST_NAMES,
    "person": [f"{first} {last}" for first in FIRST_NAMES for last in SURNAMES],
    "city": CITIES,
    "company": COMPANIES,
    "product": PRODUCTS,
    "month": MONTHS,
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"],
    "color": str.split("""
    red blue green black white yellow grey purple brown
"""),
    "country": str.split("""
    France Japan Brazil Kenya Canada Germany India Spain Mexico Norway Italy Chile Poland
"""),
    "id": [f"{prefix}{number}" for prefix in ("", "A", "KX-", "R-") for number in range(1042, 99999, 379)],
    "date": [(month, day) for month in range(1, 13) for day in range(1, 29)],
    "am": [(hour, minute) for hour in range(6, 12) for minute in (0, 0, 15, 30, 45)],
    "pm": [(hour, minute) for hour in range(13, 23) for minute in (0, 0, 15, 30, 45)],
}
PROPER_NOUNS = {*FIRST_NAMES, *CITIES, *COMPANIES, *PRODUCTS, *MONTHS, *FILLERS["day"], *FILLERS["country"]}
CONSTANT_FILLERS = {"name": "ABCD", "person": "PQ", "company": "OR", "city": "TU", "product": "X", "id": "N"}
NUMBER_RANGE = re.compile(r"([$£€]?)(\d+(?:\.\d+)?)\.\.(\d+(?:\.(\d+))?)(?:/(\d+))?(%?)")
NEGATION = re.compile(r"\b(not|no|never|cannot|none|nobody|nothing|neither|without)\b|n't", re.IGNORECASE)
UNITS = re.compile(
    r"(second|minute|hour|day|week|month|year|night|mile|kilomet(re|er)|met(re|er)|gram|kilogram|pound|ounce"
    r"|lit(re|er)|gallon|teaspoon|tablespoon|cup|million|billion|thousand|euro|dollar|acre|hectare|tonne"
    r"|milli\w+|centimetre|microgram)s?|feet|inches|[mk]?g|mcg|ml|[cmk]m|[KMGT]B|[MG]bps|°[CF]|psi|bar|ms"
)


@dataclass(frozen=True)
class Notation:
    """How one text writes numbers, dates and times. It is sampled separately for source and answer."""

    spell_numbers: bool = False
    date_format: str = "{name} {day}"
    time_format: str = "{hour12}{minutes} {period}"
    machine_readable: bool = False


RECORD_NOTATION = Notation(False, "2026-{month:02}-{day:02}", "{hour:02}:{minute:02}", machine_readable=True)


def sample_notation(rng: random.Random) -> Notation:
    return Notation(
        rng.random() < 0.25,
        rng.choice(["{name} {day}", "{name} {day}", "{day} {name}", "{name:.3} {day}"]),
        rng.choice(["{hour12}{minutes} {period}", "{hour12}{minutes}{period}", "{hour}:{minute:02}"]),
    )


def sample_constants(rng: random.Random, record_count: int) -> list[dict[str, str]]:
    """Return the values of @A, @B and so on for each record, all distinct."""
    constants = [{} for _ in range(record_count)]
    for filler, letters in CONSTANT_FILLERS.items():
        values = rng.sample(FILLERS[filler], len(letters) * record_count)
        for record in constants:
            record.update({letter: values.pop() for letter in letters})
    return constants


class Variable:
    """A choice (`a|b`), a number (`$10..90/5`) or a filler (`city`)."""

    def __init__(self, specification: str):
        self.specification = specification
        self.options = specification.split("|") if "|" in specification else []
        self.number = NUMBER_RANGE.fullmatch(specification)
        if self.options:
            self.domain = range(len(self.options))
        elif self.number:
            self.prefix, low, high, decimals, step, self.suffix = self.number.groups("")
            self.decimals = len(decimals)
            self.is_year = not (self.prefix or step) and float(low) >= 1000 and float(high) <= 2100
            low, high = (round(float(bound) * 10**self.decimals) for bound in (low, high))
            self.domain = range(low, high + 1, int(step or 1))
        elif specification in FILLERS:
            self.domain = FILLERS[specification]
        else:
            raise ValueError(f"unknown variable specification {specification!r}")

    def is_exchangeable(self, other: Variable) -> bool:
        """Whether the two variables can exchange values and both remain plausible."""
        if self.number and other.number:
            same_unit = (self.prefix, self.suffix, self.decimals) == (
                other.prefix,
                other.suffix,
                other.decimals,
            )
            return same_unit and self.domain[0] <= other.domain[-1] and other.domain[0] <= self.domain[-1]
        return not self.options and self.specification == other.specification

    def are_distinct(self, first, second) -> bool:
        """Whether the values differ by more than a rounding would."""
        if self.number and not self.is_year:
            return abs(first - second) > 0.06 * max(first, second)
        return first != second

    def classify_error(self, first, second) -> str:
        if not self.options:
            return "number" if self.number or self.specification in ("date", "am", "pm") else "entity"
        texts = self.options[first], self.options[second]
        if bool(NEGATION.search(texts[0])) != bool(NEGATION.search(texts[1])):
            return "negation"
        if all(UNITS.fullmatch(text) for text in texts):
            return "unit"
        if all(re.search(r"\d", text) for text in texts):
            return "number"
        return "direction" if len(self.options) == 2 else "entity"

    def format_value(self, value, notation: Notation) -> str:
        if self.options:
            return self.options[value]
        if self.number:
            if notation.spell_numbers and not (self.prefix or self.suffix or self.decimals) and value <= 12:
                return NUMBER_WORDS[value]
            separator = "" if self.is_year or notation.machine_readable else ","
            digits = f"{value / 10**self.decimals:{separator}.{self.decimals}f}"
            return digits if notation.machine_readable else self.prefix + digits + self.suffix
        if self.specification == "date":
            return notation.date_format.format(month=value[0], day=value[1], name=MONTHS[value[0] - 1])
        if self.specification in ("am", "pm"):
            hour, minute = value
            minutes = f":{minute:02}" if minute else ""
            return notation.time_format.format(
                hour=hour, hour12=hour % 12, minute=minute, minutes=minutes, period=self.specification
            )
        return value

    def format_approximations(self, first: int, second: int, rng: random.Random) -> list[str] | None:
        """Return a range, bound or rounding for each value that is false of the other, or None.

        With equal values, both results are the same true expression.
        """
        if first == second:
            other = rng.choice([first * 2 + 3, first // 2])
            texts = self.format_approximations(first, other, rng) if other != first else None
            return texts and [texts[0], texts[0]]
        low, high = sorted((first, second))
        step = max(1, 10 ** int(math.log10(max(low, 1))) // rng.choice([1, 2]))

        def format_number(value: int) -> str:
            return re.sub(r"\.0+\b", "", self.format_value(value, Notation()))

        form = rng.choice(["range", "range", "bound", "rounding"])
        if form == "bound":
            bounds = range((low // step + 1) * step, high, step)
            if not bounds:
                return None
            words = rng.choice([("less than", "more than"), ("under", "over"), ("below", "above")])
            bound = format_number(rng.choice(bounds))
            return [f"{words[value == high]} {bound}" for value in (first, second)]
        if form == "rounding":
            if high < 1.6 * low or low < 10:
                return None
            word = rng.choice(["about", "around", "roughly", "approximately"])
            rounded = [round(value, (2 if value > 100 else 1) - len(str(value))) for value in (first, second)]
            if any(abs(new - old) > 0.1 * old for new, old in zip(rounded, (first, second), strict=True)):
                return None
            return [f"{word} {format_number(value)}" for value in rounded]
        pattern = rng.choice(["between {} and {}", "between {} and {}", "{} to {}", "{}–{}"])
        texts = []
        for value, other in ((first, second), (second, first)):
            start, end = (value - 1) // step * step, (value // step + rng.choice([1, 1, 2])) * step
            if start <= 0 or start <= other <= end or (self.suffix and end > 100 * 10**self.decimals):
                return None
            texts.append(pattern.format(format_number(start), format_number(end)))
        return texts
