"""Numbers that keep their written form, for fields that are used as text, in which `1.50` differs from `1.5`."""


class WrittenNumber(float):
    """A number that prints as it was written."""

    text: str

    def __str__(self) -> str:
        return self.text


def as_written(text: str) -> float:
    if repr(value := float(text)) == text:
        return value
    number = WrittenNumber(value)
    number.text = text
    return number


class SpellingLost:
    """Marks a number whose written form another reader has lost.

    Records can be sorted by it, but it cannot be used as text.
    """


class ParsedFloat(SpellingLost, float):
    pass


class ParsedInteger(SpellingLost, int):
    pass
