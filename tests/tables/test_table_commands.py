"""Tables as people save them, and the commands on them."""

import contextlib
import gzip
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import partita
from partita import FormatError, extras
from partita.cli import main
from partita.formats import frames

pytestmark = pytest.mark.host

CLEAN = 'pet,kg,walks\ncat,3.5,0\n"dog; big, brown",1020.25,\n,4,2\n'
SEMICOLONS = 'pet;kg;walks\ncat;3,5;0\n"dog; big, brown";1020,25;\n;4;2\n'
FORMS = {
    "semicolons": SEMICOLONS,
    "grouped": SEMICOLONS.replace("1020", "1.020"),
    "quoted commas": CLEAN.replace("3.5", '"3,5"').replace("1020.25", '"1 020,25"'),
    "tabs": "pet\tkg\twalks\ncat\t3.5\t0\ndog; big, brown\t1020.25\t\n\t4\t2",
    "excel": "\ufeffsep=;\r\n" + SEMICOLONS.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "words": CLEAN.replace(",\n,", ",NA\n?,"),
    "failed formulas": CLEAN.replace(",\n,", ",#DIV/0!\n#REF!,"),
    "dash": CLEAN.replace(",\n,", ",-\nN/A,"),
    "blank rows": "\n" + CLEAN.replace("0\n", "0\n\n,,\n  \n") + ",,\n\n",
    "title": "Pets, as counted\n\n" + SEMICOLONS,
    "padded title": "Pets,,\nin 2024,,\n" + CLEAN + ",,\nSource: the vet,,\n",
    "comment": "# name, weight\n" + CLEAN + "Exported today\n",
    "spaces": 'pet, kg, walks\ncat , 3.5, 0\n "dog; big, brown", 1020.25, \n , 4, 2\n',
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("0\n", "0\npet,kg,walks\n"),
    "units and a total": CLEAN.replace("walks\n", "walks\n-,kilos,a day\n") + "Total,1027.75,2\n",
    "utf-16": SEMICOLONS.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


def sheet(folder, content, **dialect):
    (folder / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return frames.read(folder / "t.csv", frames.Dialect(**dialect))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike_and_can_be_filled(tmp_path, form):
    expected = pd.DataFrame(
        {"pet": ["cat", "dog; big, brown", None], "kg": [3.5, 1020.25, 4], "walks": [0, None, 2]}
    )
    own = sheet(tmp_path, FORMS[form])
    pd.testing.assert_frame_equal(own.frame({}), expected)
    text = own.filled([(0, np.array([2]), pd.Index(['a "b";\t,c'])), (2, np.array([1]), pd.Index([1.5]))])
    expected.loc[2, "pet"], expected.loc[1, "walks"] = 'a "b";\t,c', 1.5
    pd.testing.assert_frame_equal(sheet(tmp_path, text).frame({}), expected)


@pytest.mark.parametrize(
    ("content", "dialect", "expected"),
    [
        ("x\n1,5\n\n2,25\n", {}, {"x": [1.5, 2.25]}),
        ("a,b\r\r\nc,d\r\r\ne,f\r\r\ng h,\r\r\n", {}, {"a": ["c", "e", "g h"], "b": ["d", "f", ANY]}),
        ("zip,n\n01234,1\n20000,2\n", {}, {"zip": ["01234", "20000"], "n": [1, 2]}),
        (",a\n0,x\n", {}, {"column 1": [0], "a": ["x"]}),
        ('a|b|c\n"x;y"|"two\nlines"|"x;y"', {}, {"a": ["x;y"], "b": ["two\nlines"], "c": ["x;y"]}),
        ("2023,2024\n5,4\n", {}, {"2023": [5], "2024": [4]}),
        ("a;b\n1.234;1\n", {"decimal": ","}, {"a": [1234], "b": [1]}),
        ("a;b\n1.234;0.5\n", {}, {"a": [1.234], "b": [0.5]}),
        ("land,n\nNA,1\n", {"missing": ["?"]}, {"land": ["NA"], "n": [1]}),
        ("a,b\nc,d\ne,1\n", {"skip": 1}, {"c": ["e"], "d": [1]}),
        ('a,b\n"two\nlines",1\n', {}, {"a": ["two\nlines"], "b": [1]}),
        ("a\né\n".encode("cp1252"), {"encoding": "cp1252"}, {"a": ["é"]}),
    ],
)
def test_particular_files(tmp_path, content, dialect, expected):
    assert sheet(tmp_path, content, **dialect).frame({}).to_dict("list") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "holds no table"),
        ("a;b\n1;2\n1.234;1\n", "line 3, column 'a': pass --decimal"),
        ("a,b,c\n1,2,3\n1,2\n1,2,3\n", "line 3: expected 3 cells"),
        ("a,b\n1,2\n1,2,3\n1,2\n", "line 3: expected 2 cells"),
        ('a,b\n1,2\n"1,2\n3,4\n', "line 3: a cell's quotes"),
        ("cat,3.5\ndog,4.5\n", "line 1: expected the names"),
        ("39,clerk,7751,13\n50,cook,8331,9\n", "line 1: expected the names"),
        ("a,b\n01/02/2024,1\n", "line 2, column 'a': pass --date-order"),
        ("a,a\n1,2\n", "two columns have the name 'a'"),
        ("a\né\n".encode("cp1252"), "line 2: this is not utf-8 text"),
        (b"a\0,b\n1,2\n3,4", "binary data"),
        (b"PK\x03\x04", "workbook"),
        (b"PAR1\x15\x04", "Parquet data is damaged"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "gzip data is damaged"),
    ],
)
def test_faults_name_the_line(tmp_path, content, message):
    with pytest.raises(FormatError, match=message):
        sheet(tmp_path, content).frame({})


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    (folder / "pets.csv").write_text("pet,kg,code\n" + "cat,3.5,007\n=dog(),20.5,12\n" * 40)
    assert main(["fit", str(folder / "pets.csv"), "-o", str(folder / "pets.partita")]) == 0
    return folder


@pytest.fixture
def command(fitted, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for file in fitted.iterdir():
        Path(file.name).write_bytes(file.read_bytes())

    def run(line, status=0):
        capsys.readouterr()
        assert main(shlex.split(line)) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in line else out

    return run


def test_queries(command):
    model = partita.load("pets.partita")
    chances = command("query pets.partita pet --given 'kg>4' --given code=12 --json")["probabilities"]
    assert chances == model.query("pet", ["kg>4", "code=12"]).to_dict()
    assert (
        command("query pets.partita pet=cat 'kg<9'")
        == f"probability\t{model.probability(['pet=cat', 'kg<9']):.10g}\n"
    )
    assert command("query pets.partita kg --json")["summary"]["mean"] == pytest.approx(12, abs=0.1)
    assert command("query pets.partita kg").startswith("3.5\t0.")
    assert command("info pets.partita --json")["columns"] == {
        "pet": "category",
        "kg": "number",
        "code": "category",
    }


def test_days_are_read_and_written_as_days(command):
    Path("days.csv").write_text("day,price\n" + "2024-01-05,$1\n2024-01-05,$2\n" * 9 + ",$3\n")
    result = command("fit days.csv -o m --json --category price")
    assert result["columns"] == {"day": "date", "price": "category"}
    assert "'$1' are not plain numbers" in result["notes"][0]
    assert command("impute m days.csv").endswith("\n2024-01-05,$3\n")
    assert command("query m day --json")["summary"]["50%"].startswith("2024-01-05")


@pytest.mark.parametrize(
    ("text", "order", "moment"),
    [
        ("31/01/2024", None, "2024-01-31"),
        ("01/31/2024 18:30", None, "2024-01-31 18:30"),
        ("01/02/2024", "dmy", "2024-02-01"),
        ("01/02/2024", "mdy", "2024-01-02"),
        ("01.02.2024", None, "2024-02-01"),
        ("01/31/2024 06:30 PM", None, "2024-01-31 18:30"),
        ("14 Mar 2021", None, "2021-03-14"),
        ("2024-01-31T18:30:05", None, "2024-01-31 18:30:05"),
    ],
)
def test_dates_are_filled_in_the_file_s_own_form(tmp_path, text, order, moment):
    own = sheet(tmp_path, f"day,n\n{text},1\n,2\n", date_order=order)
    assert own.frame({}).day.tolist() == [pd.Timestamp(moment), pd.NaT]
    assert own.filled([(0, np.array([1]), pd.DatetimeIndex([moment]))]).decode().endswith(f"\n{text},2\n")


@pytest.mark.parametrize(
    ("cells", "numbers", "filling"),
    [
        (["$1,200", "-$3", "4", "$ -"], [1200, -3, 4, 0], "-$2.5"),
        (["1.200,50 €", "-3 €", "-"], [1200.5, -3, None], "-2,5 €"),
        (["($1,200.00)", "$ (3.00)", "$4.50", "$5"], [-1200, -3, 4.5, 5], "($2.5)"),
        (["12.5%", "0", "-3%"], [12.5, 0, -3], "-2.5%"),
        (["70kg", "65.5 kg", "3kg"], [70, 65.5, 3], "-2.5kg"),
        (["36 months", "1e2 months"], [36, 100], "-2.5 months"),
        (["12.5-", "3"], [-12.5, 3], "2.5-"),
        (["\uff11\uff12", "3"], [12, 3], "-2.5"),
        (["(7)", "3"], [-7, 3], "(2.5)"),
    ],
)
def test_numbers_are_read_and_filled_in_their_style(tmp_path, cells, numbers, filling):
    own = sheet(tmp_path, "n\tx\n" + "".join(f"1\t{cell}\n" for cell in [*cells, ""]))
    np.testing.assert_array_equal(own.frame({}).x, np.array([*numbers, None], float))
    assert own.filled([(1, np.array([len(cells)]), pd.Index([-2.5]))]).decode().endswith(f"\t{filling}\n")


@pytest.mark.parametrize(
    "cells",
    [
        "3 kg|400 g",
        "$3|€4",
        "12%|0.5",
        "(1)|(2)",
        "12B|14B",
        "5k|7k",
        "10-20|30-40",
        "(-3)|4",
        "(555) 123|(555) 124",
    ],
)
def test_numbers_in_no_one_unit_stay_text(tmp_path, cells):
    own = sheet(tmp_path, "n\tx\n" + "".join(f"1\t{cell}\n" for cell in cells.split("|")))
    assert own.frame({}).x.tolist() == cells.split("|")


def test_a_model_keeps_its_units(command):
    Path("prices.csv").write_text("pet,price\n" + "cat,$3\ndog,$20\n" * 20 + "dog,\n")
    assert command("fit prices.csv -o m --json")["columns"]["price"] == "number"
    assert command("impute m prices.csv").endswith("\ndog,$20\n")
    assert command("query m 'price>$10'") == command("query m 'price>10'")
    Path("other.csv").write_text("pet,Price\ncat,3 €\n")
    assert "'price' is in '€', but the model was fitted on '$'" in command("score m other.csv", status=1)
    Path("other.csv").write_text("pet,price\ncat,$3\ncat,$4\ncat,3 €\n")
    assert "line 4, column 'price': expected a number of '$'" in command("score m other.csv", status=1)


def test_dates_that_are_not_read_get_a_note(command):
    Path("days.csv").write_text("day,n\n" + "1/5/24,1\n1/6/24,2\n1/7/24,3\n" * 9)
    assert command("fit days.csv -o m --json")["notes"] == [
        "'day' is taken as text, not as dates, for values such as '1/5/24'"
    ]


def test_a_printed_label_stays_one_cell_of_text(command):
    Path("odd.csv").write_text("x,n\n" + '"=a\tb\n\x1b[2J",1\n' * 9)
    command("fit odd.csv -o m")
    assert command("query m x") == "'=a\\tb\\n\\x1b[2J\t1\n"


def test_times_keep_their_zone(command):
    Path("times.csv").write_text("at,n\n" + "2024-01-05T10:00:00+02:00,1\n" * 9 + ",1\n")
    command("fit times.csv -o m --date at")
    assert command("impute m times.csv").endswith("\n2024-01-05 10:00:00+02:00,1\n")


def test_a_negative_number_can_mark_missing_cells(command):
    Path("holes.csv").write_text("pet,kg\ncat,-999\n")
    assert command("impute pets.partita holes.csv --missing -999") == "pet,kg\ncat,3.5\n"


def test_another_format_keeps_every_cell(command):
    key = 2**62 + 1
    Path("holes.csv").write_text(f"Pet,key\n,{key}\ncat,\n")
    table = pd.DataFrame({"Pet": [None, "cat"], "key": pd.array([key, None], "Int64")})
    table.set_index("Pet").to_parquet("indexed.parquet")
    parquet.write_table(pa.table({"Pet": [None, "cat"], "key": [key, None]}), "plain.parquet")
    for source in ("holes.csv", "indexed.parquet", "plain.parquet"):
        command(f"impute pets.partita {source} -o filled.tsv")
        header, first, second = Path("filled.tsv").read_text().splitlines()
        assert (header, first.split("\t")[1], second) == ("Pet\tkey", str(key), "cat\t")


def test_a_model_is_drawn_with_the_names_of_its_columns(command):
    Path("pets.partita").rename("model")
    command("draw model -o model.svg")
    assert ">kg</text>" in Path("model.svg").read_text()


def test_fit_takes_kinds(command):
    kinds = command("fit pets.csv -o m --category KG --number code --ignore pet --json")["columns"]
    assert kinds == {"pet": "ignored", "kg": "category", "code": "number"}
    assert command("sample m --given kg=3.5 code=7") == "kg,code\n3.5,7\n"


def test_impute_changes_only_the_missing_cells(command):
    template = '\ufeffMy pets\r\n\r\ncode;"kg";pet;note\r\n007; {};"cat";"a\nb"\r\n;;;\r\n12;20,50;{};NA\r\n{};3,5;cat;'
    Path("holes.csv").write_bytes(template.format("NA", "", '"?"').encode())
    result = command("impute pets.partita holes.csv -o filled.csv --json")
    assert result["filled"] == {"code": 1, "kg": 1, "pet": 1}
    assert Path("filled.csv").read_bytes() == template.format("3,5", "'=dog()", '"007"').encode()
    rows = command("impute pets.partita filled.csv --json")["table"]
    assert rows[0] == {"code": "007", "kg": 3.5, "pet": "cat", "note": "a\nb"}


def test_a_formula_is_written_only_where_the_file_has_it_already(command):
    Path("holes.csv").write_text("pet,kg\n=dog(),20.5\n,20.5\n")
    assert command("impute pets.partita holes.csv") == "pet,kg\n" + "=dog(),20.5\n" * 2
    assert command("sample pets.partita --given pet!=cat kg=20.5 code=12").endswith("\n'=dog(),20.5,12\n")


def test_parquet_keeps_its_types(command):
    columns = {
        "pet": pa.array(["cat", None]).dictionary_encode(),
        "kg": pa.array([None, 20.5], pa.float32()),
        "code": [None, None],
        "big": [2**62 + 1, None],
    }
    parquet.write_table(pa.table(columns), "holes.parquet")
    command("impute pets.partita holes.parquet -o filled.parquet")
    filled = parquet.read_table("filled.parquet")
    assert filled.to_pydict() == columns | {
        "pet": ["cat", "=dog()"],
        "kg": [3.5, 20.5],
        "code": ["007", "12"],
    }
    assert filled.schema.types[:2] == pa.table(columns).schema.types[:2]


@pytest.mark.parametrize("output", ["s.csv", "s.tsv.gz", "s.parquet"])
def test_samples_can_be_scored(command, output):
    command(f"sample pets.partita -n 30 --seed 3 -o {output}")
    rows = command("sample pets.partita -n 30 --seed 3 --json")["samples"]
    expected = partita.load("pets.partita").score_samples(pd.DataFrame(rows))
    assert command(f"score pets.partita {output} --json")["log_likelihood"] == expected.tolist()
    assert [*map(float, command(f"score pets.partita {output}").split()[1:])] == expected.tolist()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit pets.csv -o ./pets.csv", "would overwrite the input"),
        ("impute pets.partita pets.csv -o pets.partita", "would overwrite the input"),
        ("sample pets.partita -o pets.partita", "would overwrite the input"),
        ("fit pets.csv -o absent/m", "no folder"),
        ("fit pets.csv -o other.csv", "a model, not a table"),
        ("impute pets.partita pets.csv -o filled.xlsx", "written as .csv"),
        ("marginals pets.partita", "try `query`"),
        ("fit absent.csv -o m", "absent.csv: No such file"),
        ("fit pets.csv -o m --number pet", "line 2, column 'pet': expected a number"),
        ("impute pets.csv pets.partita", "the model comes first"),
        ("query pets.partita pets", "no column 'pets'"),
        ("sample pets.partita --given 'kg>9' 'kg<5'", "no value of 'kg'"),
        ("sample pets.partita --vtree a", "--vtree does not apply"),
    ],
)
def test_errors_take_one_line_and_touch_no_file(command, line, message):
    before = {file: file.read_bytes() for file in Path().iterdir()}
    (error,) = command(line, status=1).splitlines()
    assert message in error
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_a_usage_error_takes_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "pets.csv"])
    (error,) = capsys.readouterr().err.splitlines()
    assert "-o/--output" in error


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs pyarrow.*pip install 'partita\[tables\]'"):
        extras.require("tables", "TableModel")


HELP = """
import contextlib, sys
from partita.cli import main
for name in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert not {"numpy", "pandas", "torch"} & set(sys.modules)
"""


def test_help_imports_nothing_heavy():
    names = [
        "fit",
        "query",
        "impute",
        "sample",
        "score",
        "info",
        "count",
        "marginals",
        "mpe",
        "smooth",
        "demo",
    ]
    text = subprocess.check_output([sys.executable, "-c", HELP, *names], text=True)
    assert all("--json" in page for page in text.split("usage:")[1:])
    assert text.count("usage:") == len(names)


def test_ctrl_c_while_writing_leaves_no_file(command, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.default_int_handler(signal.SIGINT, None))
    assert "Traceback" not in command("impute pets.partita pets.csv -o filled.csv", status=130)
    assert sorted(os.listdir()) == ["pets.csv", "pets.partita"]


STOPPED = """
import os, signal, sys
import partita.cli.tables
from partita.__main__ import run
from partita.cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)
for line in sys.argv[1:]:
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, 1)
    assert main(line.split()) == 141, line
assert "sklearn" not in sys.modules
sys.argv[1:] = ["fit", "slow.csv", "-o", "slow.partita"]
run()
"""


def test_a_process_ends_quietly_on_a_closed_pipe_and_on_ctrl_c(command):
    """One process meets a closed pipe in each of some commands, and is then interrupted as it waits for a table."""
    Path("a.cnf").write_text("p cnf 2 1\n1 2 0\n")
    lines = [f"{name} pets.partita pets.csv" for name in ("impute", "score")]
    lines += ["info pets.partita", "query pets.partita pet", "sample pets.partita -n 5000", "info a.cnf"]
    os.mkfifo("slow.csv")
    before = sorted(os.listdir())
    with subprocess.Popen(
        [sys.executable, "-c", STOPPED, *lines], stderr=subprocess.PIPE, text=True
    ) as child:
        while (writer := _writer("slow.csv")) is None:
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.05)
        child.send_signal(signal.SIGINT)
        os.close(writer)
        errors = child.communicate(timeout=60)[1]
    assert child.returncode == 130
    assert all(line.startswith("partita: ") and "error" not in line for line in errors.splitlines())
    assert sorted(os.listdir()) == before


def _writer(fifo):
    """None until it has a reader."""
    with contextlib.suppress(OSError):
        return os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
