import json
import multiprocessing
from pathlib import Path

import pytest

from foveate import _core
from foveate._cli import main
from foveate._tune import results

VERSION_1 = Path(__file__).with_name("tuning-v1.json")


def result(key, config="a", device="H100", kernels=_core.KERNEL_VERSION):
    return {"device": device, "kernels": kernels, "key": key, "config": config}


def test_results_serve_their_own_device_and_kernels_alone():
    for entry in (
        result("x"),
        result("y", device="H200"),
        result("z", kernels="old"),
        result("x", "b"),
    ):
        results.store(entry)
    assert results.usable_on("H100") == {"x": "b"}
    assert len(results.stored()) == 3


def test_the_table_for_cpp_follows_the_file(tuning_file):
    table = Path(f"{tuning_file}.table")
    results.store(result("x"))
    tuning_file.chmod(0o600)
    results.store(result("y z", "b"))
    digest, *rows = table.read_text().splitlines()
    assert digest + "\n" == _core.tuning_table(tuning_file.read_bytes(), [])
    assert rows == [f"H100\t{_core.KERNEL_VERSION}\t{end}" for end in ("x\ta", "y z\tb")]
    assert table.stat().st_mode == tuning_file.stat().st_mode
    results.forget()
    assert len(table.read_text().splitlines()) == 1


def store_many(process):
    for number in range(20):
        results.store(result(f"{process} {number}"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_many_processes_lose_nothing():
    with multiprocessing.get_context("fork").Pool(8) as pool:
        pool.map(store_many, range(8))
    assert len(results.usable_on("H100")) == 160


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_stays_whole(tuning_file, encoding):
    tuning_file.write_bytes(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding))
    results.store(result("new"))
    assert results.stored() == [result("new"), *json.loads(VERSION_1.read_text())["results"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is damaged"),
        (VERSION_1.read_bytes()[:-9], "is damaged"),
        (b"\xff\x00\xfe", "is damaged"),
        (b"[]", "holds no tuning results"),
        (VERSION_1.read_bytes().replace(b'"version": 1', b'"version": 2'), "has format 2"),
        (VERSION_1.read_bytes().replace(b'"config"', b'"other"'), "is damaged"),
        (VERSION_1.read_bytes().replace(b'"version": 1', b'"version": "1"'), "is damaged"),
    ],
    ids=range(7),
)
def test_a_damaged_file_is_named_and_kept_until_it_is_forgotten(
    tuning_file, content, message, capsys
):
    tuning_file.write_bytes(content)
    with pytest.warns(UserWarning, match=f"tuning.json {message}"):
        results.store(result("x"))
    with pytest.warns(UserWarning, match=f"tuning.json {message}"):
        assert results.usable_on("H100") == {"x": "a"}
    for action in (["merge", str(VERSION_1)], []):
        with pytest.raises(SystemExit, match="2"):
            main(["cache", *action])
        assert f"tuning.json {message}" in capsys.readouterr().err
    assert tuning_file.read_bytes() == content
    main(["cache", "forget"])
    assert "tuning.json.damaged" in capsys.readouterr().out
    assert (results.stored(), Path(f"{tuning_file}.damaged").read_bytes()) == ([], content)


def test_the_cache_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FOVEATE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FOVEATE_TUNING_FILE")
    monkeypatch.setenv("COLUMNS", "300")
    (tmp_path / "0.kernel").touch()
    results.store(result("[bold]mine"))
    main(["cache", "merge", str(VERSION_1)])
    main(["cache"])
    printed = capsys.readouterr().out
    for text in ("1 compiled", "2 tuning results", "[bold]mine", "usage=8", "not used"):
        assert text in printed
    main(["cache", "clear"])
    assert (list(tmp_path.glob("*.kernel")), len(results.stored())) == ([], 2)
    main(["cache", "forget"])
    assert results.stored() == []


def test_tune_needs_something_to_tune(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune"])
    assert "a script or a --shape" in capsys.readouterr().err
