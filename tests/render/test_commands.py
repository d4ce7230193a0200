import json

import pytest

from tests.run.cli import call
from tests.run.test_fingerprints import run


@pytest.fixture
def cli(monkeypatch, capfd):
    return lambda *arguments: call(monkeypatch, capfd, *arguments)


def test_a_page_can_go_to_standard_output(cli, late_traces):
    status, out, _ = cli("report", late_traces, "--jobs", 1, "--html", "-")
    assert status == 0 and out.startswith("<!doctype html>") and out.rstrip().endswith("</html>")


@pytest.mark.parametrize("flag", ["--html", "--perfetto"])
def test_an_output_never_replaces_a_trace(cli, late_traces, flag):
    trace = late_traces / "rank0.trace.json"
    before = trace.read_bytes()
    status, _, err = cli("report", late_traces, "--jobs", 1, flag, trace)
    assert status == 2 and "is an input" in err and trace.read_bytes() == before


def test_compare_on_step_logs_exits_1_where_gradients_differ(cli, tmp_path):
    good, same, bad = run(tmp_path / "a"), run(tmp_path / "b"), run(tmp_path / "c", bad_from=7)
    status, out, _ = cli("compare", good, same)
    assert status == 0 and "identical" in out
    status, out, _ = cli("compare", good, bad)
    assert status == 1 and "step 7, on rank 1" in out
    status, out, _ = cli("compare", good, bad, "--json", "-")
    assert status == 1 and json.loads(out)["first_step"] == 7


def test_compare_refuses_what_step_logs_cannot_give(cli, tmp_path, late_traces):
    logs = run(tmp_path / "a")
    status, _, err = cli("compare", logs, late_traces)
    assert status == 2 and "holds step logs" in err
    status, _, err = cli("compare", logs, logs, "--html", tmp_path / "page.html")
    assert status == 2 and "--html" in err
