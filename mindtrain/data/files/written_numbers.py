"""Numbers that may be wanted as text, where `1.50` is not `1.5`."""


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
    """Marks a number that another reader parsed from text. It can be sorted by, but not trained on."""


class ParsedFloat(SpellingLost, float):
    pass


class ParsedInteger(SpellingLost, int):
    pass
