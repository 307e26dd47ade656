import decimal
import gzip
import itertools
import math
import os
import pickle
import random

import pytest
import torch
from formulas import read_text
from suite.oracle import close

import partita
from partita import FormatError, Vtree
from partita.formats.decimals import reals, word_starts
from partita.formats.text import real

pytestmark = pytest.mark.host

# The logic circuits are all (x1 and x2) or (not x1 and x3), over four variables.
C2D = "c a comment\nnnf 7 6 4\nL 1\nL 2\nL -1\nL 3\nA 2 0 1\nA 2 2 3\nO 1 2 4 5\n"
D4 = "o 1 0\no 2 0\nt 3 0\nf 4 0\n2 3 2 0\n2 4 -2 0\n1 2 1 0\n1 3 -1 3 0\n"
VTREE = "vtree 7\nL 0 1\nL 2 2\nL 4 3\nL 6 4\nI 5 4 6\nI 3 2 5\nI 1 0 3\n"
SDD = "sdd 5\nL 1 0 1\nL 2 2 2\nL 3 0 -1\nL 4 4 3\nD 0 1 2 1 2 3 4\n"
CNF = "p cnf 4 2\n-1 2 0\n1 3 0\n"
PSDD = f"""psdd 5
L 0 0 1
L 1 0 -1
T 2 2 2 {math.log(0.9)}
L 3 2 -2
D 4 1 2 0 2 {math.log(0.4)} 1 3 {math.log(0.6)}
"""
JPC = f"""jpc 7
C 0 0 1 {math.log(0.5)} {math.log(0.25)} {math.log(0.25)}
I 1 0 1 2
B 2 0 2 2 {math.log(0.1)}
L 3 0 2
P 4 0 2 0 2
P 5 0 2 3 1
S 6 0 2 4 {math.log(0.8)} 5 {math.log(0.2)}
"""
SAMPLES = {
    "a.nnf": C2D,
    "d4.nnf": D4,
    "a.sdd": SDD,
    "a.vtree": VTREE,
    "a.cnf": CNF,
    "a.psdd": PSDD,
    "a.jpc": JPC,
}
AS_SAVED = {
    "crlf with a mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "blank lines and tabs": lambda text: "\n" + text.replace(" ", " \t").replace("\n", " \n\n  "),
    "no-break spaces and form feeds": lambda text: text.replace(" ", "\xa0\f") + "\x1a",
    "upper case": str.upper,
    "title": lambda text: "My model, version 2\n20 variables\nw is the width\n\n" + text,
    "comments": lambda text: text.replace("\n", "\ncc caf\xe9 1 0\n").encode("latin-1"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def read(folder, name, text):
    return read_text(folder, text, name, **({"num_vars": 4} if name in ("d4.nnf", "a.sdd") else {}))


def meaning(model):
    if isinstance(model, partita.LogicCircuit):
        return model.literal_counts()
    if isinstance(model, partita.ProbabilisticCircuit):
        return model.marginals().tolist()
    return (model.num_vars, model.clauses) if isinstance(model, partita.CNF) else model


@pytest.mark.parametrize("name", ["a.nnf", "d4.nnf", "a.sdd"])
def test_logic_formats(tmp_path, name):
    assert meaning(read(tmp_path, name, SAMPLES[name])) == {
        1: 4,
        -1: 4,
        2: 6,
        -2: 2,
        3: 6,
        -3: 2,
        4: 4,
        -4: 4,
    }


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("saved", AS_SAVED)
def test_files_as_people_save_them(tmp_path, name, saved):
    assert meaning(read(tmp_path, name, AS_SAVED[saved](SAMPLES[name]))) == meaning(
        read(tmp_path, name, SAMPLES[name])
    )


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_cut_after_any_line_is_refused(tmp_path, name):
    lines = SAMPLES[name].splitlines(keepends=True)
    for end in range(
        len(lines) - (name == "d4.nnf")
    ):  # nothing shows that d4's root lacks an arc to a constant
        with pytest.raises(ValueError, match=name):
            read(tmp_path, name, "".join(lines[:end]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("c only this\n", "empty"),
        ("hello\nworld", "line 1: expected a header"),
        (pickle.dumps(list(range(9))), "binary data"),
        (gzip.compress(C2D.encode(), mtime=0)[:-9], "cut short"),
        ("nnf 1 1\nL 1", "line 1: expected 'nnf NODES EDGES VARIABLES'"),
        ("nnf 1 1 999999999999\nL 1", "past the limit"),
        (C2D.replace("L 3", "L 5"), "line 6: variable 5 is not between 1 and 4"),
        (C2D.replace("L 3", "L 3.0"), "line 6: the literal must be an integer"),
        (C2D.replace("A 2 0 1", "A 2 0 5"), "line 7: node 5 is not defined on an earlier line"),
        (C2D.replace("A 2 0 1", "A 3 0 1"), "line 7: expected 3 children"),
        (C2D.replace("nnf 7", "nnf 9"), "line 9: the file ends after 7 of the 9 nodes"),
        ("nnf 13 2 12\n" + "L 1\n" * 11 + "L 2\nA 1 1", "line 14: .*nothing uses node 10"),
        (PSDD[:-17], "line 6: the weights do not sum to one"),
        ("o 1 1 0", "line 1: .*certified"),
        ("1 2x 0 0\no 1 0\nt 2 0\n1 2 -3 0\n", "line 1: "),
        (D4.replace("2 4 -2 0", "2 1 -2 0"), "cycle"),
        (D4.replace("2 4 -2 0", "2 9 -2 0"), "line 6: node 9 is not defined"),
        (D4.replace("1 3 -1 3 0", "1 3 -1 3"), "line 8: expected 'PARENT CHILD"),
        (D4.replace("f 4", "f 3"), "line 4: this id is already taken"),
        (VTREE.replace("L 6 4", "L 6 3"), "line 4: this variable stands at more than one leaf"),
        (CNF.replace("1 3 0\n", "1 3"), "line 3: the last clause has no closing 0"),
        (CNF + "0\n", "line 4: this 0 would be an empty clause"),
        ("p wcnf 2 1 9\n5 1 2 0", "MaxSAT"),
        ("p wcnf 2 1\n2 1 2 0", "MaxSAT"),
        (CNF + "c p weight 1 0.3 0", "line 4: literal -1 has no weight"),
        (CNF + "c p weight 9 0.3 0", "line 4: '9' is not a literal"),
        (CNF + "c p weight 1 0,3 0", "line 4: '0,3' is not a number"),
        (CNF + "c p weight 1 1e-400 0", "does not fit"),
        (CNF + "w 1 1/0", "not a number"),
        (CNF + "w 1 0_1", "not a number"),
        (CNF + "w 1 1e-9999999/2", "fits in a float64"),
        (CNF + "c weights \N{MINUS SIGN}1" + " 1" * 7, "not a number"),
        (CNF + "c weights nan" + " 1" * 7, "not a number"),
        (CNF + "w 1 3", "Cachet"),
        (CNF + "w 1 0.5\nw 1 0.4", "line 5: literal 1 already has another weight"),
        (CNF + "c weights 1 2 3", "expected 8 weights, got 3"),
        (PSDD.replace("T 2 2 2 -", "T 2 2 2 "), "line 4: a log-probability cannot be above 0"),
        (JPC.replace("L 3 0 2", "G 3 0 2 0.0 1.0"), "line 5: Gaussian"),
    ],
)
def test_malformed_files(tmp_path, text, message):
    with pytest.raises(FormatError, match=f"model.nnf.*{message}"):
        read_text(tmp_path, text, num_vars=4 if str(text).startswith("o ") else None)


@pytest.mark.parametrize("lines", ["w\f1 1/3", "c\xa0p\xa0weight 1 1/3 0\nc p\vweight -1 2/3 0"])
def test_weights_depend_on_no_kind_of_blank_and_no_decimal_context(tmp_path, lines):
    with decimal.localcontext(prec=2):
        weights = read_text(tmp_path, CNF + lines)._formula.weights
    assert weights[:, 0].tolist() == [1 / 3, 2 / 3]


def test_decimals_are_rounded_as_python_rounds_them():
    rng = random.Random(0)
    floats = [rng.uniform(-1, 1) * 10.0 ** rng.randint(-70, 70) for _ in range(2000)]
    with decimal.localcontext(prec=400):
        ties = [(decimal.Decimal(x) + decimal.Decimal(math.nextafter(x, 0))) / 2 for x in floats]
    words = [f"{x:.{rng.randint(0, 24)}{rng.choice('eEf')}}" for x in floats + ties] + [
        *map(str, floats + ties)
    ]
    words += [
        "9007199254740993",
        "-0.0",
        "+.5",
        "5.",
        "1e23",
        "1e-400",
        "1e400",
        "-inf",
        "0e99999999999999999999",
    ]
    words += [".", "-", "e5", "1e", "1e+", "1.2.3", "1_0", "0x1", "1,5", "--1", "\u0661", "1e5.0", "7"]
    text = " ".join(words).encode()
    assert [*map(repr, reals(text, word_starts(text)).tolist())] == [repr(real(word)) for word in words]


def test_headers_are_hints(tmp_path):
    assert read_text(tmp_path, "./tool -j 2" + C2D.split("\n", 1)[1].replace("7 6", "6 99")).count() == 8
    assert read_text(tmp_path, PSDD.split("\n", 1)[1], "headless.psdd").num_vars == 2


def test_an_sdd_finds_its_vtree(tmp_path):
    with pytest.raises(ValueError, match=r"there is no m\.vtree beside it"):
        read_text(tmp_path, SDD, "m.sdd.gz")
    (tmp_path / "m.vtree").write_text(VTREE)
    f = read_text(tmp_path, SDD, "m.sdd.gz")
    assert (f.vtree, f.is_structured, f.count()) == (Vtree.right_linear(4), True, 8)
    with pytest.raises(ValueError, match="does not respect this vtree"):
        read_text(tmp_path, SDD + "L 5 6 4\nD 6 0 1 0 5\n", vtree=Vtree.balanced(4))
    with pytest.raises(ValueError, match="the vtree has 4"):
        partita.read(tmp_path / "m.sdd.gz", num_vars=5)


@pytest.mark.parametrize("vtree", [Vtree.balanced(1), Vtree.balanced([4, 2, 5, 1, 3]), Vtree.right_linear(6)])
def test_written_vtrees_are_read_by_libsdd(tmp_path, vtree):
    sdd = pytest.importorskip("pysdd.sdd")
    partita.write(vtree, tmp_path / "ours.vtree")
    sdd.Vtree.from_file(bytes(tmp_path / "ours.vtree")).save(bytes(tmp_path / "theirs.vtree"))
    assert partita.read(tmp_path / "theirs.vtree") == vtree != Vtree.balanced(6)


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/fd and links")
def test_reading_a_pipe_and_writing_through_a_link(tmp_path):
    source, sink = os.pipe()
    os.write(sink, C2D.encode())
    os.close(sink)
    (tmp_path / "link.nnf").symlink_to("target.nnf")
    partita.write(partita.read(f"/dev/fd/{source}"), tmp_path / "link.nnf")
    os.close(source)
    assert partita.read(tmp_path / "target.nnf").count() == 8


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    f = read_text(tmp_path, C2D)
    with pytest.raises(ValueError, match=r"written as \.nnf"):
        partita.write(f, tmp_path / "model.sdd")
    monkeypatch.setattr("pathlib.Path.replace", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        partita.write(f.smooth(), tmp_path / "model.nnf")
    assert [path.read_text() for path in tmp_path.iterdir()] == [C2D]


@pytest.mark.usefixtures("backend")
class TestProbabilisticCircuits:
    @pytest.fixture(params=["psdd", "jpc", "unnormalized"])
    def case(self, request, tmp_path):
        if request.param == "psdd":
            return read_text(tmp_path, PSDD), torch.tensor([[0.6, 0], [0.04, 0.36]], dtype=torch.float64)
        table = 0.8 * torch.outer(*torch.tensor([[0.5, 0.25, 0.25], [0.81, 0.18, 0.01]], dtype=torch.float64))
        table[2, 1] += 0.2
        return read_text(tmp_path, JPC + "S 7 0 1 6 3.0\n" * (request.param == "unnormalized")), table

    def test_log_prob_and_marginals(self, case):
        model, table = case
        x = torch.tensor(list(itertools.product(range(len(table)), repeat=2)))
        close(model.log_prob(x).exp(), table.flatten())
        close(model.log_prob(x, torch.tensor([False, True])).exp(), table.sum(0)[x[:, 1]])
        per_row = model.log_prob([[1, math.nan], [-9, 0]], torch.tensor([[True, False], [False, True]]))
        close(per_row.exp(), torch.stack([table[1].sum(), table[:, 0].sum()]))
        close(model.marginals(), torch.stack([table.sum(1), table.sum(0)]))
        close(model.marginals([0, 0], torch.tensor([False, True]))[0], table[:, 0] / table[:, 0].sum())

    def test_samples(self, case):
        model, table = case
        x = model.sample((20_000,))
        seen = (x[:, 0] * len(table) + x[:, 1]).bincount().view_as(table).double() / 20_000
        close(seen, table, 0.015)
        x = model.sample(20_000, given=torch.tensor([[1, 0]]), observed=torch.tensor([True, False]))
        assert (x.shape, x[..., 0].unique().tolist()) == ((20_000, 1, 2), [1])
        assert (x[..., 1] == 0).double().mean().item() == pytest.approx(
            float(table[1, 0] / table[1].sum()), abs=0.015
        )

    @pytest.mark.parametrize("value", [-1, 3, 0.5, math.nan])
    def test_a_state_that_does_not_exist(self, case, value):
        with pytest.raises(ValueError, match=f"x must hold a state from 0 to . in column 1, got {value}"):
            case[0].log_prob([[0, 0], [0, value]])
        with pytest.raises(ValueError, match="x must hold a state"):
            torch.vmap(case[0].log_prob)(torch.tensor([[0, 0], [0, value]]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("jpc 3\nL 0 0 1\nL 1 0 -1\nP 2 0 2 0 1", "line 4: two factors share variable 1"),
        ("jpc 3\nL 0 0 1\nL 1 0 2\nS 2 0 2 0 -0.7 1 -0.7", "line 4: a term lacks variable 2"),
        ("jpc 3\nL 0 0 2\nL 1 0 3\nP 2 0 2 0 1", "does not mention variable 1"),
    ],
)
def test_probabilistic_circuits_must_be_smooth_and_decomposable(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, text)
