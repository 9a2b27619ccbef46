import os

import pytest

from moe_core.config.files import check_output, write_whole


def test_writing_through_a_link_keeps_the_link(tmp_path):
    (link := tmp_path / "current.yaml").symlink_to(tmp_path / "v1.yaml")
    write_whole(link, b"new")
    assert link.is_symlink() and (tmp_path / "v1.yaml").read_bytes() == b"new"


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(pipe, b"new")
        assert reader.read() == b"new"


def test_a_failed_write_leaves_no_draft(tmp_path):
    (folder := tmp_path / "taken").mkdir()
    with pytest.raises(OSError, match=r"cannot write .*taken"):
        write_whole(folder, b"new")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_read_only_file_is_refused(tmp_path):
    (path := tmp_path / "kept").write_text("old")
    path.chmod(0o444)
    with pytest.raises(ValueError, match="permission denied"):
        check_output(path)
    with pytest.raises(PermissionError, match="kept"):
        write_whole(path, b"new")
    assert path.read_text() == "old"


@pytest.mark.parametrize("mode", [0o600, 0o775])
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "replaced").touch()
    path.chmod(mode)
    write_whole(path, b"new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)
