"""`torch-pallas profile` and `tune`, and the budgets of `check`."""

import argparse
from xml.etree import ElementTree

import pytest
import torch
from costs.kernels import by_rows, meta
from judges import require_judge
from tools.forked import command

import torch_pallas as tp
from torch_pallas.cli import budgets, options, tensors
from torch_pallas.cli.request import WrongCall

KERNEL, ROWS = "costs.kernels:by_rows", "f32[1024,128]"


def test_profile_prints_and_draws_what_estimate_gives(tmp_path):
    estimate = tp.lower(tp.kernel(by_rows), (meta(1024, 128),)).estimate()
    done = command("profile", KERNEL, ROWS, "--svg", "p.svg", "--html", "p.html", folder=tmp_path)
    assert done.status == 0 and done.out == f"{estimate}\n\nWrote p.svg, p.html.\n"
    assert (
        ElementTree.parse(tmp_path / "p.svg").findall("{*}rect")
        and "What to change" in (tmp_path / "p.html").read_text()
    )
    rows = command("profile", KERNEL, ROWS, "--json", "-t", "v5e", "v7x", folder=tmp_path).rows
    [kernel] = rows["v5e"]["kernels"]
    assert (rows["v5e"]["seconds"], rows["v5e"]["method"]) == (estimate.seconds, "roofline")
    assert (kernel["bound"], kernel["hbm_bytes"], kernel["steps"]) == ("steps", 2**20, 128)
    assert rows["v5e"]["advice"] == estimate.advice and rows["v7x"]["ok"]


def test_a_kernel_that_fails_gets_no_number(tmp_path):
    done = command("profile", KERNEL, ROWS, "rows=0", "--json", folder=tmp_path)
    assert (done.status, done.rows["v5e"]["seconds"]) == (1, None) and "ZeroDivision" in done.rows["v5e"][
        "error"
    ]


def test_explain_gives_the_cost_of_each_repaired_line_as_json(tmp_path):
    row = command("explain", KERNEL, "f32[8200,1024]", "rows=20", "--json", folder=tmp_path).rows["v5e"]
    assert {cost["line"] for cost in row["repair_seconds"]} == {repair["line"] for repair in row["repairs"]}
    assert row["seconds"] > 0 and row["repairs"]


def test_tune_gives_the_best_and_each_refusal(tmp_path):
    space = ["--space", "rows=8,256,640", "dtype=f32,bf16"]
    source = "from costs.kernels import by_rows\nf = lambda x, rows, dtype: by_rows(x.astype(dtype), rows)"
    (tmp_path / "k.py").write_text(source)
    done = command("tune", "k.py:f", ROWS, *space, "--json", folder=tmp_path)
    row = done.rows["v5e"]
    assert (done.status, row["method"], row["best"]) == (0, "roofline", {"rows": 256, "dtype": "float32"}), (
        done.out
    )
    assert [trial["refusal"] is None for trial in row["trials"]] == [True, False, True, False, False, False]
    assert "[1/6] tracing rows=8" in done.err


def test_tune_times_on_a_device(tmp_path):
    done = command("tune", KERNEL, ROWS, "--space", "rows=(256, 640)", "--device", "cpu", folder=tmp_path)
    assert done.status == 0 and "is rows=256, at" in done.out and "measured" in done.out, done.out + done.err
    assert "rows=640: It changes the result" in done.out


def test_tune_fails_with_no_candidate_left(tmp_path):
    done = command("tune", KERNEL, ROWS, "--space", "rows=640", "--json", folder=tmp_path)
    assert (done.status, done.rows["v5e"]["best"]) == (1, None) and "no candidate" in done.rows["v5e"][
        "error"
    ]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["tune"], "Pass a space"),
        (["tune", "--space", "rows="], "`rows` has no values"),
        (["tune", "--space", "8,16"], "Cannot read the space"),
        (["tune", "--space", "block=8,16"], "no keyword parameter 'block'"),
        (["tune", "--space", "rows=1,024"], "ambiguous"),
        (["tune", "rows=8", "--space", "rows=8,16"], "both in the space and among"),
        (["tune", "--space", "rows=8,16", "--device", "cpu", "-t", "v5e"], "takes no --target"),
        (["profile", "-t", "cpu"], "no estimate for cpu"),
        (["check", "-t", "cpu", "--max-time", "1ms"], "does not apply to the CPU"),
        (["check", "--max-time", "1MiB"], "is not a time"),
        (["check", "--max-temp", "-1"], "is not a size"),
    ],
)
def test_a_wrong_call_names_its_cause(words, said, tmp_path):
    done = command(words[0], KERNEL, ROWS, *words[1:], "--json", folder=tmp_path)
    assert done.status == 2 and said in done.json["error"]


def test_a_space_ends_at_the_first_word_that_is_no_list():
    parsed = options.parse(["tune", "k.py", "--space", "a=1,2", "b=(3, 4)", "eps=1e-3", "x=f32[8,8]"])
    assert (parsed.space, parsed.arguments) == (["a=1,2", "b=(3, 4)"], ["eps=1e-3", "x=f32[8,8]"])


def test_limits_are_read_with_their_units():
    assert [*map(budgets.seconds, ("2ms", "500 us", "1e-3", ".5S"))] == pytest.approx([2e-3, 5e-4, 1e-3, 0.5])
    assert [*map(budgets.size, ("16MiB", "1.5GB", "4k", "0"))] == [2**24, 1.5e9, 4096, 0]
    for wrong in ("nan", "1e999", "1,000", "ms", ""):
        with pytest.raises(argparse.ArgumentTypeError):
            budgets.seconds(wrong)


def test_check_holds_a_kernel_to_its_budgets(tmp_path):
    require_judge()
    (tmp_path / "k.py").write_text(
        "from costs.kernels import by_rows\ntwice = lambda x: by_rows(by_rows(x, 256), 256)"
    )

    def check(time, temp, on_chip, *more):
        limits = ["--max-time", time, "--max-temp", temp, "--max-on-chip", on_chip]
        return command(
            "check", "k.py:twice", ROWS, "-t", "v5e", "--compile-only", *limits, *more, folder=tmp_path
        )

    within, over = check("1ms", "1MiB", "1MiB"), check("1us", "0", "256KiB", "--json")
    assert within.status == 0 and within.out.count("is within --max-") == 3
    row = over.rows["v5e"]
    assert over.status == 1 and row["compiles"] is not False
    assert row["error"].count("is over --max-") == (2 if row["temp_bytes"] == 0 else 3)
    assert row["budgets"][2]["value"] == 4 * 256 * 128 * 4


def test_profile_reads_integers_from_a_file(tmp_path):
    (tmp_path / "sizes.json").write_text("[256, 0, 128, 0]")
    call = "costs.test_steering:tiles_of_groups", "f32[2048,128]", "f32[4,128,128]", "sizes=@sizes.json"
    row = command("profile", *call, "--json", folder=tmp_path).rows["v5e"]
    assert (row["kernels"][0]["steps"], row["assumptions"]) == (3, [])


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.txt", b"3 0 5", [3, 0, 5]),
        ("a.CSV", b'\xef\xbb\xbf"3"\r\n0\r\n5.0\r\n\r\n', [3, 0, 5]),
        ("a.csv", "3;0\r\n5;1\r\n".encode("utf-16"), [[3, 0], [5, 1]]),
        ("a.json", b"\xef\xbb\xbf[[3, 0, 5]]", [[3, 0, 5]]),
        ("a.csv", b"group size\n3\n", [3]),
        ("a.txt", b"# sizes\nfrom to\n3 0  # the first\n5 1\n", [[3, 0], [5, 1]]),
        ("a.csv", b"from,to\n128,256\n512,640\n", [[128, 256], [512, 640]]),
        ("a.csv", b"128,256,512\n", [128, 256, 512]),
        ("a.csv", b'"1,234"\n"-2,048"\n"5"\n', [1234, -2048, 5]),
        ("a.csv", "1,234;5\u202f678\n1'000;2\n".encode(), [[1234, 5678], [1000, 2]]),
        ("a.csv", b"size\n1,234\n5,678\n", "1,234 is ambiguous"),
        ("a.txt", b"1 234\n5 678\n", "1 234 is ambiguous"),
        ("a.txt", b"512\n2.000\n", "2.000 is ambiguous"),
        ("a.csv", b"1,5;2,5\n", "'1,5'"),
        ("a.csv", b"1O\n3\n", "'1O'"),
        ("a.csv", b"size\n#N/A\n3\n", "'#N/A'"),
        ("a.csv", b"nan\n3\n", "whole numbers"),
        ("a.csv", b",size\n0,3\n1,5\n", "'size'"),
        ("a.csv", b"size\n0,3\n1,5\n", "does not name each column"),
        ("a.csv", b"3,0\n5\n", "rows differ in length"),
        ("a.txt", b"4,096\n", "ambiguous"),
        ("a.txt", b"", "whole numbers"),
        ("a.json", b'{"sizes": [3]}', "whole numbers"),
        ("a.json", b"[0.5, 3e9]", "whole numbers"),
    ],
)
def test_files_of_integers_are_read_as_they_are_saved_or_refused(tmp_path, name, data, expected):
    (tmp_path / name).write_bytes(data)
    if isinstance(expected, str):
        with pytest.raises(WrongCall, match=expected):
            tensors.from_file(str(tmp_path / name))
    else:
        values = tensors.from_file(str(tmp_path / name)).values
        assert (values.tolist(), values.dtype) == (expected, torch.int32)
