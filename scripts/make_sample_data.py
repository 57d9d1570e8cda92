"""Writes configs/data: small instruction sets and a corpus from model-written templates, and a vocabulary."""

import io
import json
import random
from pathlib import Path

import sentencepiece

from mindtrain.data.tokenizers.pangu import spaced_words

FOLDER = Path(__file__).parent.parent / "configs" / "data"
WORDS = [
    "apple",
    "river",
    "stone",
    "cloud",
    "tiger",
    "piano",
    "green",
    "table",
    "light",
    "mouse",
    "bread",
    "chair",
    "ocean",
    "plant",
    "smile",
    "train",
    "paper",
    "night",
    "candle",
    "garden",
    "window",
    "silver",
    "rocket",
    "forest",
    "bottle",
    "pencil",
    "orange",
    "winter",
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
CHINESE_DAYS = "一二三四五六日"
SEASONS = [("春天", "暖和"), ("夏天", "炎热"), ("秋天", "凉爽"), ("冬天", "寒冷")]
ANIMALS = [("熊猫", "竹子"), ("兔子", "萝卜"), ("猴子", "香蕉"), ("小猫", "鱼"), ("松鼠", "坚果"), ("山羊", "青草")]


def record(rng: random.Random) -> dict[str, str]:
    a, b, word, day = rng.randint(1, 49), rng.randint(1, 49), rng.choice(WORDS), rng.randrange(7)
    few = rng.sample(WORDS, 3)
    forms = [
        (f"Add {a} and {b}.", "", f"The sum of {a} and {b} is {a + b}."),
        (f"Which is larger, {a} or {a + b}?", "", f"The larger number is {a + b}."),
        ("Write the word in capitals.", word, f"In capitals it is {word.upper()}."),
        ("Count the letters in the word.", word, f"The word {word} has {len(word)} letters."),
        ("Sort the words.", ", ".join(few), f"In order they are {', '.join(sorted(few))}."),
        (f"Which day follows {DAYS[day]}?", "", f"The day after {DAYS[day]} is {DAYS[(day + 1) % 7]}."),
    ]
    return dict(zip(("instruction", "input", "output"), rng.choice(forms)))


def paragraph(rng: random.Random) -> str:
    a, b, day, count = rng.randint(1, 9), rng.randint(1, 9), rng.randrange(7), rng.randint(2, 3)
    if rng.random() < 0.5:
        first, second = rng.sample(WORDS, 2)
        sentences = [
            f"Today is {DAYS[day]}, so tomorrow is {DAYS[(day + 1) % 7]}.",
            f"The word {first} has {len(first)} letters.",
            f"The sum of {a} and {b} is {a + b}.",
            f"In a dictionary, {min(first, second)} comes before {max(first, second)}.",
        ]
        return rng.choice(" \n").join(rng.sample(sentences, count))
    (season, weather), (animal, food) = rng.choice(SEASONS), rng.choice(ANIMALS)
    sentences = [
        f"今天是星期{CHINESE_DAYS[day]}，明天是星期{CHINESE_DAYS[(day + 1) % 7]}。",
        f"{season}到了，天气很{weather}。",
        f"{animal}喜欢吃{food}。",
        f"{a}加{b}等于{a + b}。",
    ]
    return rng.choice(["", "\n"]).join(rng.sample(sentences, count))


def vocabulary(paragraphs: list[str]) -> bytes:
    """Return a SentencePiece model whose first ten ids are PanGu-alpha's. What it lacks is spelled in bytes."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=map(spaced_words, paragraphs),
        model_writer=model,
        model_type="bpe",
        vocab_size=640,
        user_defined_symbols=["\u2583", "\u2582", "<sep>", "<pad>", "<mask>", "<eod>", "<eot>"],
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def main() -> None:
    rng, seen = random.Random(0), set()
    for name, count in (("eval", 48), ("train", 720)):
        lines: list[str] = []
        while len(lines) < count:
            if (line := json.dumps(record(rng))) not in seen:
                seen.add(line)
                lines.append(line)
        (FOLDER / f"{name}.jsonl").write_text("\n".join(lines) + "\n")
    paragraphs = [paragraph(rng) for _ in range(300)]
    (FOLDER / "corpus.txt").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
    (FOLDER / "vocab.model").write_bytes(vocabulary(paragraphs))


if __name__ == "__main__":
    main()
