import importlib
import importlib.machinery
import importlib.util
import sys

import pytest

from mfu_audit.collect.imports import after_import


@pytest.fixture
def module(tmp_path, monkeypatch, request):
    name = f"library_of_{request.node.name}"
    (tmp_path / f"{name}.py").write_text("VALUE = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name, None)


def test_the_callback_waits_for_a_real_import_and_leaves_no_mark(module):
    seen = []
    after_import(module, lambda imported: seen.append(imported.VALUE))
    assert importlib.util.find_spec(module).loader.get_source(module) == "VALUE = 1\n"
    assert seen == []
    imported = importlib.import_module(module)
    assert seen == [1]
    assert type(imported.__loader__) is type(imported.__spec__.loader) is importlib.machinery.SourceFileLoader
    after_import(module, lambda imported: seen.append("at once"))
    assert seen == [1, "at once"]


def test_a_failing_callback_does_not_fail_the_import(module, capsys):
    after_import(module, lambda imported: 1 / 0)
    assert importlib.import_module(module).VALUE == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
