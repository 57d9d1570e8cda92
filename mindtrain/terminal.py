"""Showing text that comes from outside the program."""


def printable(text: str) -> str:
    """Write out control characters, so that the text cannot send the terminal a command. Lines and tabs stay."""
    return "".join(repr(char)[1:-1] if _is_control(char) else char for char in text)


def _is_control(char: str) -> bool:
    return (char < " " and char not in "\n\t") or "\x7f" <= char <= "\x9f"
