from functools import partial

import pytest

TEXT = "Café attention is a loop over tiles.\nWhich tiles is a plan.\n"


@pytest.fixture
def run(run_on_tiny_model):
    return partial(run_on_tiny_model, "packed_documents.py")


def test_the_perplexities_agree(run, device):
    lines = run(f"--device={device}", "--tokens=100")
    assert ["all", "1,200"] in [line[:2] for line in lines]
    assert lines[-1][:3] == ["The", "perplexities", "agree"]


def test_a_file_saved_on_windows_reads_the_same(run, tmp_path):
    clean, windows = tmp_path / "clean", tmp_path / "windows"
    clean.write_bytes(TEXT.encode())
    windows.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    rows = {line[0]: line[1:] for line in run("--device=cpu", clean, windows) if line}
    assert rows["clean"][0] == rows["windows"][0]
    assert float(rows["clean"][1]) == pytest.approx(float(rows["windows"][1]), rel=1e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "not UTF-8"),
        (b"p\0l\0a\0n\0", "not UTF-8"),
        (b"\n", "too short"),
        (None, "cannot be read"),
    ],
)
def test_a_file_that_cannot_be_used(run, tmp_path, content, message):
    if content is not None:
        (tmp_path / "notes").write_bytes(content)
    with pytest.raises(SystemExit, match=f"notes .*{message}"):
        run(tmp_path / "notes")
