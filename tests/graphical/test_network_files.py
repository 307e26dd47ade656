import gzip
import json
import math
import re
import tracemalloc

import pytest
import torch
from formulas import read_text
from networks import sprinkler
from suite.oracle import close
from test_real_files import EXPECTED, MODELS, files

import partita
from partita.cli import main

BIF = """network garden {
}
variable rain {
  type discrete [ 2 ] { no, yes };
}
variable sprinkler {
  type discrete [ 2 ] { off, on };
}
variable grass {
  type discrete [ 3 ] { dry, damp, wet };
}
probability ( rain ) {
  table 0.8, 0.2;
}
probability ( sprinkler | rain ) {
  (yes) 1.0, 0.0;
  (no) 0.6, 4e-1;
}
probability ( grass | rain, sprinkler ) {
  (no, off) 1.0, 0.0, 0.0;
  (yes, off) 0.2, 0.3, 0.5;
  (no, on) 0.1, 0.3, 0.6;
  (yes, on) 0.0, 0.1, 0.9;
}
"""
JAVABAYES = """// variable old { 3 variables
network "the garden" { // with a comment
  property "source = http://example.org; {none}" ;
}
variable "rain" { type discrete[2] { "no" "yes" }; property position = (1, 2) ; }
variable "sprinkler" { /* over
  two lines */ type discrete[2] { "off" "on" }; }
probability ( "grass" "rain" "sprinkler" ) {
  table 1 0.1 0.2 0  0 0.3 0.3 0.1  0 0.6 0.5 0.9 ;
}
variable "grass" { type discrete[3] { "dry" "damp" "wet" }; }
probability ( "rain" ) { table 0.8 // no
  0.2; }
probability ( "sprinkler" "rain" ) { default 0.6 0.4; ("yes") 1 0; }
"""
UAI = """BAYES
3
2 2 3
3
1 0
3 0 1 2
2 0 1

2 0.8 0.2
12
1 0 0 0.1 0.3 0.6
0.2 0.3 0.5 0 1e-1 0.9
4 0.6 0.4 1 0
"""
ROWS = [[0, 0, 0], [0, 1, 1], [1, 0, 2], [-1, -1, 2], [-1, 1, 0]]


@pytest.mark.parametrize("text", [BIF, JAVABAYES, UAI, UAI.replace("BAYES", "# a comment\nMARKOV")])
@pytest.mark.parametrize(
    "change",
    [
        str,
        str.upper,
        str.lower,
        lambda t: "\ufeffMy model\n\n" + t.replace("\n", " \r\n\r\n").replace(" ", "\t"),
    ],
)
def test_dialects_as_people_save_them(tmp_path, text, change):
    (tmp_path / "model.gz").write_bytes(gzip.compress(change(text).encode()))
    network = partita.read(tmp_path / "model.gz")
    assert isinstance(network, partita.BayesianNetwork) == ("MARKOV" not in text)
    close(network.given(ROWS).log_partition, sprinkler().given(ROWS).log_partition)


@pytest.mark.parametrize(
    "name", ["<5", ">=7.5", "Asy/Patch", "12+", "None", "very wet", "a(b)", "é雨", "property"]
)
def test_odd_names_of_states(tmp_path, name):
    network = read_text(tmp_path, BIF.replace("off", name))
    assert network.states["sprinkler"] == (name, "on")
    close(network.table("grass"), sprinkler().table("grass"))


def test_a_bayes_file_with_evidence_folded_in_is_a_markov_network(tmp_path):
    network = read_text(tmp_path, UAI.replace("0.8 0.2", "0 0.2"))
    assert type(network) is partita.MarkovNetwork
    assert network.given().log_partition.exp().item() == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (
            BIF,
            "[ 3 ]",
            "[ 999999999999 ]",
            "line 10: 'grass' is said to have 999999999999 states, but lists 3",
        ),
        (BIF, "damp, wet", "dry, wet", "lists a state twice"),
        (BIF, "discrete [ 3 ]", "continuous", "line 10: expected 'type discrete"),
        (BIF, "variable grass", "variable rain", "line 9: the variable 'rain' is declared twice"),
        (BIF, "| rain )", "| rian )", "line 15: there is no variable 'rian': they are 'rain'"),
        (BIF, "(yes, on)", "(yes, no)", "line 23: there is no state of 'sprinkler' called 'no'"),
        (BIF, "(yes, on)", "(yes)", "line 23: expected a state for each of the parents"),
        (BIF, "(yes, on)", "(no, on)", "line 23: this row of 'grass' is given twice"),
        (BIF, "  (yes) 1.0, 0.0;\n", "", r"line 15: 'sprinkler' has no row for \(yes\)"),
        (BIF, "0.8, 0.2", "0,8, 0,2", "line 13: expected 2 numbers for 'rain', got 4"),
        (BIF, "0.8, 0.2", "0.8, 0.3", "line 13: the probabilities of 'rain' must sum to 1, got 1.1"),
        (BIF, "0.8, 0.2", "1.2, -0.2", "line 13: expected a number .* got '-0.2'"),
        (BIF, "( rain ) {\n  table", "( rain | grass ) {\n  default", "cycle"),
        (BIF, "( rain ) {", "( sprinkler ) {", "second probability block"),
        (UAI, "3\n2 2 3", "4000000\n2 2 3", "line 13: the file ends before"),
        (UAI, "2 2 3", "2 2 300000000000", "line 3: 300,000,000,004 states in all are past the limit"),
        (UAI, "2 2 3\n3", "2 2 3\n999999999999", "line 9: expected an integer"),
        (UAI, "3 0 1 2", "3 1 2 3", "line 6: expected an integer from 0 to 2 .* got '3'"),
        (UAI, "3 0 1 2", "3 0 1 1", "line 6: table 1 names a variable twice"),
        (UAI, "\n12\n", "\n8\n", "line 10: table 1 must have 12 entries, got 8"),
        (UAI, "1e-1", "1e-400", "line 12: expected a number .* got '1e-400'"),
        (UAI, "1e-1", "0_1", "line 12: expected a number"),
        (UAI, "1e-1", "nan", "line 12: expected a number"),
        (UAI, "0.4 1 0", "0.4 1 0 1", "line 13: expected the end of the file"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_files(tmp_path, text, old, new, message):
    with pytest.raises(partita.FormatError, match=message):
        read_text(tmp_path, text.replace(old, new))


def test_an_open_network_block_swallows_no_variable(tmp_path):
    first, second = (
        f"variable {name} {{ type discrete [1] {{ on }}; }}\nprobability ( {name} ) {{ table 1; }}\n"
        for name in "ab"
    )
    with pytest.raises(partita.FormatError, match="line 1: the network block is not closed"):
        read_text(tmp_path, "network n {\nvariable a { }\n}\n" + second)
    with pytest.raises(partita.FormatError, match="line 1: "):
        read_text(tmp_path, "network n {\n" + first + "}\n" + second)


def test_a_few_lines_cannot_ask_for_a_huge_table(tmp_path):
    names = [f"v{i}" for i in range(50)]
    variables = "".join(f"variable {name} {{ type discrete [2] {{a, b}}; }}\n" for name in names)
    for body in ("default 1, 0;", "table 1, 0;", ""):
        with pytest.raises(partita.FormatError, match="more than the file holds"):
            read_text(tmp_path, f"{variables}probability ({' '.join(names)}) {{ {body} }}")
    with pytest.raises(partita.FormatError, match="the file ends"):
        read_text(tmp_path, f"MARKOV 50 {'2 ' * 50} 1 50 {' '.join(map(str, range(50)))} {2**50} 1 1")


def test_a_name_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(partita.FormatError, match=r"line 6: .* not UTF-8"):
        read_text(tmp_path, BIF.replace("off", "arr\xeat").encode("latin-1"))


@pytest.mark.parametrize(
    "text",
    [
        "MARKOV 1 16000000 0",
        "jpc 1\nB 0 0 1 60000000 -0.5\n",
        "jpc 1\nI 0 0 1 60000000\n",
        "psdd 1\nL 0 0 4000000\n",
    ],
)
def test_a_few_digits_cannot_ask_for_millions_of_states(tmp_path, text):
    with pytest.raises(partita.FormatError, match=r"limit of 1,0|at most 1,0|too few nodes"):
        read_text(tmp_path, text)


def test_a_small_file_reserves_little_memory(tmp_path):
    tracemalloc.start()
    try:
        assert read_text(tmp_path, "0 # 雨", "a.evid") == {}
        assert tracemalloc.get_traced_memory()[1] < 1 << 22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("text", [BIF, UAI], ids=["bif", "uai"])
def test_every_cut_is_noticed(tmp_path, text):
    for end in range(len(text.rstrip())):
        with pytest.raises(partita.FormatError):
            read_text(tmp_path, text[:end])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0", {}),
        ("", "the file is empty"),
        ("2 2 1\r\n0 0", {2: 1, 0: 0}),
        ("2\n1 0\n2 1\n", {1: 0, 2: 1}),
        ("1\n2 2 1 0 0\n", {2: 1, 0: 0}),
        ("1\n0\n", {}),
        ("2\n1 0 1\n0\n", [{0: 1}, {}]),
        ("2\n1 0 1\n1 2 2\n", [{0: 1}, {2: 2}]),
        ("2 0 1 2", "the file ends before"),
        ("2 0 1 0 0", "given two states"),
        ("1 rain yes", "expected an integer"),
    ],
)
def test_evidence_files(tmp_path, text, expected):
    if isinstance(expected, str):
        with pytest.raises(partita.FormatError, match=expected):
            read_text(tmp_path, text, "a.uai.evid")
    else:
        assert read_text(tmp_path, text, "a.uai.evid") == expected


def test_answers_that_cannot_be_written(tmp_path):
    for evidence, name, message in [
        ({}, "a.txt", ".MAR or .PR"),
        ([{}, {}], "a.PR", "one row"),
        ({"rain": "yes", "sprinkler": "on"}, "a.MAR", "impossible"),
    ]:
        with pytest.raises(ValueError, match=message):
            partita.write(sprinkler().given(evidence), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    texts = {"a.bif": BIF.replace("wet", ">=7.5"), "a.uai": UAI, "a.uai.evid": "1 2 2", "a.cnf": "p cnf 1 0"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)

    def run(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in line else out

    return run


@pytest.mark.host
def test_commands(command, tmp_path):
    assert command("info a.bif --json").items() >= {"kind": "Bayesian network", "entries": 18}.items()
    assert command("count a.bif --given grass=>=7.5,rain=yes --json")["probability"] == pytest.approx(0.1)
    assert "evidence: impossible" in command("count a.bif --given rain=yes sprinkler=on")
    assert command("marginals a.bif --given rain=no --variables sprinkler") == "sprinkler\toff=0.6\ton=0.4\n"
    assert command("mpe a.uai --evidence a.uai.evid --given 0=1") == "0\t1\n1\t0\n2\t2\n"
    assert command("sample a.bif --given grass=>=7.5 rain=no") == "rain\tsprinkler\tgrass\nno\ton\t>=7.5\n"
    estimate = command("marginals a.bif --approximate 100 --seed 1 --json")
    assert (estimate["approximate"], estimate["marginals"]["rain"]) == (True, pytest.approx([0.8, 0.2]))
    command("marginals a.uai --given 0=1 -o a.MAR")
    assert (tmp_path / "a.MAR").read_text() == "MAR\n3 2 0 1 2 1 0 3 0.2 0.3 0.5\n"
    command("count a.uai --evidence a.uai.evid -o a.PR")
    title, log10_z = (tmp_path / "a.PR").read_text().split()
    assert (title, float(log10_z)) == ("PR", pytest.approx(math.log10(0.292)))


@pytest.mark.host
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("marginals a.bif --given rain=yes sprinkler=on", "the evidence is impossible"),
        ("marginals a.bif --given rain", "VARIABLE=STATE"),
        ("marginals a.bif --variables gras", "no variable 'gras'"),
        ("count a.uai --evidence a.uai.evid --given 2=0", "two states for 2"),
        ("count a.uai -o a.MAR", r"writes a \.PR file"),
        ("count a.uai.evid", "is evidence"),
        ("smooth a.bif -o a.nnf", "only logic circuits"),
        ("mpe a.cnf", "mpe is for BIF and UAI"),
        ("count a.cnf -o a.PR", "--output is for BIF and UAI"),
    ],
)
def test_errors_of_commands(command, line, message):
    assert re.search(message, command(line, status=1))


@files("bif", "uai")
def test_real_networks(name):
    network, expected = partita.read(MODELS / name), EXPECTED[name]
    evidence, marginals = expected["evidence"], expected.get("marginals", {})
    marginals = marginals if isinstance(marginals, dict) else dict(enumerate(marginals))
    if (MODELS / f"{name}.evid").exists():
        evidence = partita.read(MODELS / f"{name}.evid")
    posterior = network.given(evidence)
    close({v: posterior.marginals[v].tolist() for v in marginals}, marginals, 1e-6)
    log_z = expected.get("log_p_evidence_own_ve", expected.get("log10_z_own_ve", 0) * math.log(10))
    assert posterior.log_partition.item() == pytest.approx(log_z, abs=1e-9 if evidence else 2e-6)
    assert network.num_vars == expected["n_vars"]


@pytest.mark.skipif(not EXPECTED, reason="PARTITA_MODELS names no folder of reference files")
def test_collapsed_sampling_converges_on_segmentation():
    name = "uai/Segmentation_11.uai"
    network, published = partita.read(MODELS / name), torch.tensor(EXPECTED[name]["marginals"])
    for samples, tolerance in ((300, 0.1), (3000, 0.005)):
        estimate = network.approximate(max_products=10_000, samples=samples)
        assert len(estimate.sampled) > 20
        assert (torch.stack([*estimate.marginals.values()]) - published).abs().max() < tolerance
