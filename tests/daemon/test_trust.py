import os
import struct

import pytest

from gpuvalet.daemon.trust import weakness

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make root's files")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "folder").mkdir(0o755)
    (tmp_path / "folder/file").touch(0o644)
    return tmp_path / "folder/file"


def test_roots_file_under_a_sticky_folder_is_sound_but_a_missing_one_there_is_not(file):
    file.parent.chmod(0o1777)
    assert weakness(str(file)) is None
    assert "others can create" in weakness(f"{file}.absent")


def test_a_folder_above_it_that_others_can_change_is_a_weakness(file):
    file.parent.chmod(0o775)
    assert weakness(str(file)) is None
    os.chown(file.parent, 0, 1)
    assert weakness(str(file)) == f"others can write to {file.parent}"


def test_links_are_judged_by_every_step_on_the_way(file, tmp_path):
    (tmp_path / "second").symlink_to("folder/../folder/file")
    (tmp_path / "first").symlink_to(tmp_path / "second")
    assert weakness(str(tmp_path / "first")) is None
    os.lchown(tmp_path / "second", 1, 1)
    assert weakness(str(tmp_path / "first")) == f"{tmp_path}/second does not belong to root"


def test_an_acl_that_lets_a_user_write_is_a_weakness(file):
    nobody = 0xFFFFFFFF  # what `setfacl -m u:1000:rw` stores: the owner, that user, the group, the mask, the others
    entries = [(0x01, 6, nobody), (0x02, 6, 1000), (0x04, 4, nobody), (0x10, 6, nobody), (0x20, 4, nobody)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *each) for each in entries)
    try:
        os.setxattr(file, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this file system has no ACLs")
    assert weakness(str(file)) == f"others can write to {file}"
