"""Formatting a workbook's numbers as Excel shows them. A date, a percentage and `007` are all stored as plain numbers.

Only the common formats are supported. Any other is refused, because the stored number is not what the user saw.
"""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal

from mindtrain.data.fields import BadRecord

_DIGITS_KEPT = 15
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|y+|m+|d+|h+|s+|[#0][#0,]*(?:\.[#0]*)?|.', re.I | re.S)
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]", re.IGNORECASE)
_CURRENCY_OR_LOCALE = re.compile(r"\[\$([^-\]]*)(-[\w-]+)?\]")
_FOLLOWS_THE_COMPUTER = {"f800": "yyyy-mm-dd", "x-sysdate": "yyyy-mm-dd", "f400": "h:mm:ss", "x-systime": "h:mm:ss"}
_MONTHS = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September", "October", "November",
    "December",
)  # fmt: skip


class _Unknown(ValueError):
    """The format has a part that is not known here."""


def shown(number: float, code: str, epoch: datetime.datetime) -> str:
    """Return the text of `number` under the format `code`. Dates count days from `epoch`."""
    value = Decimal(f"{number:.{_DIGITS_KEPT}g}")
    if not abs(number) < 10**_DIGITS_KEPT:
        raise BadRecord(
            f"it holds the number {value}, of which Excel keeps only {_DIGITS_KEPT} digits. "
            "Format the column as Text, and enter it again"
        )
    plain = next((plain for mark, plain in _FOLLOWS_THE_COMPUTER.items() if f"[$-{mark}]" in code.lower()), code)
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall("General" if plain == "@" else plain):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    # The sections are for positive numbers, negative ones, zero and text.
    sections = [tokens for tokens in sections if "@" not in tokens] or [["General"]]
    which = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    try:
        if any(token[0] == "[" and token[1] in "<>=" for tokens in sections for token in tokens if token[1:]):
            raise _Unknown
        if any(token[0].lower() in "ymdhs" for token in sections[which]):
            return _date(number, sections[which], epoch)
        text = _number(abs(value), sections[which])
    except (_Unknown, OverflowError):
        raise BadRecord(
            f"it holds the number {value:f} in the format {code}, which is not read. Enter what it should say as text"
        ) from None
    return "-" * (value < 0 and not which and bool(re.search("[1-9]", text))) + text


def _literal(token: str) -> str:
    if token[0] in '"\\':
        return token[1:-1] if token[0] == '"' else token[1:]
    if token[0] in "_*?" or _COLOUR.fullmatch(token):
        return ""  # These only align or colour the text.
    if currency := _CURRENCY_OR_LOCALE.fullmatch(token):
        return currency[1]
    if token[0] in "[#0" or (token.isascii() and token.isalpha()):
        raise _Unknown
    return token


def _number(value: Decimal, tokens: list[str]) -> str:
    patterns = [token for token in tokens if token[0] in "#0"]
    if len(patterns) > 1 or {"/", "."} & set(tokens) or (patterns and "?" in tokens):
        raise _Unknown
    value = value.scaleb(2 * tokens.count("%"))
    parts = (
        f"{value:f}" if token.lower() == "general" else _digits(value, token) if token in patterns else _literal(token)
        for token in tokens
    )
    return "".join(parts).strip()


def _digits(value: Decimal, pattern: str) -> str:
    before, point, after = pattern.partition(".")
    if before.endswith(","):
        raise _Unknown
    rounded = value.quantize(Decimal(1).scaleb(-len(after)), ROUND_HALF_UP, Context(prec=999))
    whole, _, fraction = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(before.count("0"))
    if "," in before:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    return whole + point + fraction.rstrip("0").ljust(after.count("0"), "0")


def _date(number: float, tokens: list[str], epoch: datetime.datetime) -> str:
    from openpyxl.utils.datetime import from_excel

    if number < 0:
        raise _Unknown
    days, seconds = divmod(round(number * 86_400), 86_400)
    day = (from_excel(days, epoch) if days else epoch) + datetime.timedelta(seconds=seconds)
    codes = [token.lower() for token in tokens]
    hour = (day.hour - 1) % 12 + 1 if "am/pm" in codes else day.hour
    texts = {"yy": f"{day.year % 100:02}", "yyyy": str(day.year), "am/pm": "AM" if day.hour < 12 else "PM"}
    texts |= {"mmm": _MONTHS[day.month - 1][:3], "mmmm": _MONTHS[day.month - 1]}
    units = {index: code[0] for index, code in enumerate(codes) if code[0] in "ymdhs"}
    if not days and {"y", "d"} & set(units.values()):
        raise _Unknown
    parts = []
    for index, (token, code) in enumerate(zip(tokens, codes)):
        if code in texts:
            parts.append(texts[code])
        elif index in units and len(code) <= 2 and code != "y":
            earlier = [unit for at, unit in units.items() if at < index]
            later = [unit for at, unit in units.items() if at > index]
            # The letter m means minutes beside hours or seconds, and the month anywhere else.
            month_or_minute = day.minute if earlier[-1:] == ["h"] or later[:1] == ["s"] else day.month
            amount = {"m": month_or_minute, "d": day.day, "h": hour, "s": day.second}[code[0]]
            parts.append(str(amount).zfill(len(code)))
        elif index in units:
            raise _Unknown
        else:
            parts.append(_literal(token))
    return "".join(parts).strip()
