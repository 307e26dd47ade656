"""Changes to a text, most of which keep its shape, and to bytes."""

import re

NUMBERS = ["0", "1", "2", "3", "-1", "-0", "+2", "007", "65", "70000", "1.0", "0.5", "1/3", "1e-3"]
NUMBERS += ["1e308", "-1e308"]
NUMBERS += ["1e-320", "1e-400", "1e999", "nan", "inf", "-inf", "1_0", "0x1", "\N{SUPERSCRIPT TWO}", "\u0663"]
NUMBERS += [str(2**31), str(2**32 + 1), "9" * 18, "-" + "9" * 18, str(2**64 + 1), "9" * 5000]
BLANKS = ["", " ", "\t", "\n", "\r", "\f", "\x1a", "\x1c", "\x85", "\xa0", "\u2028", "\ufeff"]
LONG = 300_000  # characters, which are too many for the oracles

_PIECES = re.compile(r"[-+.\w]+|.", re.DOTALL)


def damaged(rng, text, words):
    """After one to three changes, which may bring in the format's own `words`."""
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        change = rng.choice([_number, _number, _number, _piece, _piece, _line, _cut])
        text = change(rng, text, words) if text else text
    return pumped(rng, text) if rng.random() < 0.003 else text


def pumped(rng, text):
    """With a short stretch repeated so often that anything slower than linear time is too slow."""
    pieces = _PIECES.findall(text) or [""]
    at, size = rng.randrange(len(pieces)), rng.choice([1, 2, 3, 5, 10, 30])
    stretch = "".join(pieces[at : at + size])
    return "".join([*pieces[:at], stretch * (LONG // max(len(stretch), 1)), *pieces[at:]])


def corrupted(rng, data):
    """With a bit flipped, or a stretch lost, repeated or overwritten."""
    at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 8, len(data)])
    old = data[at : at + size]
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in old[:1]) + old[1:]
    new = rng.choice([flipped, flipped, b"", old * 2, b"\xff" * len(old), rng.randbytes(len(old))])
    return data[:at] + new + data[at + size :]


def _number(rng, text, _):
    if not (numbers := list(re.finditer(r"-?\d[-.\de]*", text))):
        return text
    old = rng.choice(numbers)
    new = rng.choice([rng.choice(numbers)[0], str(rng.randint(-3, 6)), rng.choice(NUMBERS)])
    return text[: old.start()] + new + text[old.end() :]


def _piece(rng, text, words):
    pieces = _PIECES.findall(text)
    at, new = rng.randrange(len(pieces)), rng.choice(rng.choice([pieces, words, words, BLANKS]))
    pieces[at] = rng.choice([new, f"{new} {pieces[at]}", pieces[at] + new])
    return "".join(pieces)


def _line(rng, text, _):
    """One is lost, moved or repeated."""
    lines = text.splitlines(keepends=True)
    at = rng.randrange(len(lines))
    line = lines.pop(at) if rng.random() < 0.7 else lines[at]
    lines.insert(rng.randint(0, len(lines)), line * (rng.random() < 0.6))
    return "".join(lines)


def _cut(rng, text, _):
    return text[: rng.randrange(len(text))]
