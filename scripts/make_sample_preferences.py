"""Writes configs/data/preferences: model-written templates with a planted preference.

Both answers of a pair are right. The chosen one says how to check the result, and the rejected one adds small talk.
The held-out pairs ask other kinds of question, and word both the check and the small talk differently.
"""

import json
import random
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "configs" / "data" / "preferences"
CHECKS = {
    "train": ["To check, {}.", "You can confirm it: {}.", "As a test, {}."],
    "eval": ["For proof, {}.", "Verify it so: {}.", "If in doubt, {}."],
}
SMALL_TALK = {
    "train": ["I hope that this helps you!", "Let me know if you need more.", "Thanks for the great question!"],
    "eval": [
        "Feel free to ask me anything else!",
        "Have a wonderful rest of the day!",
        "I am always happy to help you.",
    ],
}


def question(part: str, rng: random.Random) -> tuple[str, str, str]:
    """Return a question, its answer, and a way to check that."""
    a, b = rng.randint(11, 49), rng.randint(2, 9)
    kinds = {
        "train": [
            (f"Add {a} and {b}.", f"It is {a + b}.", f"take {b} from {a + b}"),
            (f"Take {b} from {a}.", f"It is {a - b}.", f"add {b} to {a - b}"),
            (f"Double {a}.", f"It is {2 * a}.", f"halve {2 * a}"),
        ],
        "eval": [
            (f"What is {a} times {b}?", f"That makes {a * b}.", f"divide {a * b} by {b}"),
            (f"Divide {a * b} by {b}.", f"That makes {a}.", f"multiply {a} by {b}"),
        ],
    }
    return rng.choice(kinds[part])


def main() -> None:
    rng = random.Random(0)
    FOLDER.mkdir(exist_ok=True)
    for part, count in (("train", 96), ("eval", 48)):
        records: dict[str, dict[str, str]] = {}
        while len(records) < count:
            prompt, answer, check = question(part, rng)
            chosen, rejected = rng.choice(CHECKS[part]).format(check), rng.choice(SMALL_TALK[part])
            records[prompt] = {"prompt": prompt, "chosen": f"{answer} {chosen}", "rejected": f"{answer} {rejected}"}
        (FOLDER / f"{part}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records.values()))


if __name__ == "__main__":
    main()
