"""Evidence on numbered variables, as `--given` takes it."""

import re

from partita import bounds

NO_MODEL = "no assignment satisfies the file and the evidence, or their weights total zero"
_WORD = re.compile(r"([-+]?)x?([0-9]{1,18})(?:=([0-9]{1,18}|true|false))?")


def evidence(words: list[str], states: list[int]) -> dict[int, int]:
    """The state of each variable that is given, where variable i has `states[i - 1]`."""
    given: dict[int, int] = {}
    for word in re.sub(r"\s*=\s*", "=", " ".join(words)).replace(",", " ").split():
        match = _WORD.fullmatch(word.lower())
        if not match or (match[1] and match[3]):
            raise ValueError(f"--given takes literals such as 3 or -7, or values such as 7=0, got {word!r}")
        sign, number, value = match.groups()
        variable = bounds.between("a given variable", int(number), 1, len(states))
        state = int({None: sign != "-", "true": 1, "false": 0}.get(value, value))
        bounds.between(f"the value of variable {variable}", state, 0, states[variable - 1] - 1)
        if given.setdefault(variable, state) != state:
            raise ValueError(f"--given has two values for variable {variable}")
    return given
