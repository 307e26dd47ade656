import gzip
import random
import re

import pytest
import tag_and_parse
from treebank import read

from partita.cli import main
from partita.cli.demo import grammar

pytestmark = pytest.mark.host

SAMPLE = """\
# text = Don't go
1-2	Don't	_	_	_	_	_	_	_	_
1	Do	do	AUX	_	_	3	aux	_	_
2	n't	not	PART	_	_	3	advmod	_	_
3	go	go	VERB	_	_	0	root	_	_
3.1	went	go	VERB	_	_	_	_	3:conj	_

1	#	#	SYM	_	_	0	root	_	_
"""


def test_the_demo_learns_and_shows_the_ambiguity(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert all(float(share) > 90 for share in re.findall(r"([\d.]+)% of (?:tags|heads)", output))
    assert "((the old duck) saw (a man) (with the telescope))" in output
    assert "((the old duck) saw (a man (with the telescope)))" in output
    assert f"arrives in {4**40 - 3**40:,} of" in output
    assert f"with probability {1 - (1 - 0.3**2) * (1 - 0.05**2) ** 39:.3f}." in output
    assert "-3.40 is the best. It has -3.40." in output


def test_the_example_learns_a_small_treebank(tmp_path):
    rng = random.Random(0)
    for name in ("train", "test"):
        with (tmp_path / name).open("w") as file:
            for _ in range(200):
                for i, (word, tag, head) in enumerate(zip(*grammar.sentence(rng), strict=True), 1):
                    print(
                        i,
                        grammar.WORDS[word],
                        "_",
                        grammar.TAGS[tag],
                        "_",
                        "_",
                        head,
                        *"___",
                        sep="\t",
                        file=file,
                    )
                print(file=file)
    tags, heads = tag_and_parse.main([str(tmp_path / "train"), str(tmp_path / "test"), "--epochs", "12"])
    assert (tags > 0.9, heads > 0.85) == (True, True)


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE,
        "\ufeff" + SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\t", "  "),
        "\n" + SAMPLE.replace("\n", " \n\n").replace("AUX", "aux"),
        SAMPLE.replace("\n\n", "\n").rstrip(),
    ],
)
def test_the_treebank_reader(tmp_path, saved):
    (tmp_path / "plain.conllu").write_bytes(saved.encode())
    (tmp_path / "packed.GZ").write_bytes(gzip.compress(saved.encode()))
    for path in tmp_path.iterdir():
        assert [sentence[:3] for sentence in read(path)] == [
            (["Do", "n't", "go"], ["AUX", "PART", "VERB"], [3, 3, 0]),
            (["#"], ["SYM"], [0]),
        ]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (SAMPLE.replace("3\taux", "_\taux"), "line 3: expected 10 columns"),
        (SAMPLE.replace("2\tn't", "4\tn't"), "line 4: word 4 is out of order"),
        (SAMPLE.replace("3\taux", "9\taux"), "line 3: a head lies past the end"),
        ("# nothing\n", "no sentences"),
    ],
)
def test_a_malformed_treebank(tmp_path, saved, message):
    (tmp_path / "bad.conllu").write_text(saved)
    with pytest.raises(ValueError, match=f"bad.conllu.*{message}"):
        read(tmp_path / "bad.conllu")
