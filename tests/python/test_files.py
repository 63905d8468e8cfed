"""What holds for every file that Foveate rewrites."""

import os
import stat

import pytest

from foveate import seer
from foveate._tune import results


@pytest.fixture(params=["gates", "tuning", "forgetting"])
def write(request, monkeypatch):
    def write(path):
        monkeypatch.setenv("FOVEATE_TUNING_FILE", str(path))
        if request.param == "gates":
            seer.save_gates([seer.AttentionGate(1, 1, 2)], path)
        elif request.param == "tuning":
            results.add([dict.fromkeys(["device", "kernels", "key", "config"], "a")])
        else:
            results.forget()

    before = os.umask(0o027)
    yield write
    os.umask(before)


def test_a_new_file_obeys_the_umask(write, tmp_path):
    write(path := tmp_path / "file")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o444], ids=oct)
def test_a_rewrite_keeps_permissions_owners_and_links(write, tmp_path, mode):
    write(path := tmp_path / "file")
    (link := tmp_path / "link").symlink_to("file")
    path.chmod(mode)
    os.utime(path, (0, 0))
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    old = path.stat()
    write(link)
    new = path.stat()
    assert (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid)
    assert new.st_mtime > 0
    assert link.is_symlink()
    assert {file.name for file in tmp_path.iterdir()} <= {"file", "link", "file.lock", "file.table"}


def test_what_is_no_file_is_left_alone(write, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe is a folder or a device"):
        write(pipe)
    assert pipe.is_fifo()


def test_a_failed_write_loses_nothing(write, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    write(path := tmp_path / "file")
    before = path.read_bytes(), sorted(tmp_path.iterdir())
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*file"):
        write(path)
    assert (path.read_bytes(), sorted(tmp_path.iterdir())) == before
