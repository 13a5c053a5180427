import errno
import fcntl
from unittest import mock

from meshwright.data.locks import try_lock


def test_a_lock_has_one_holder_until_its_file_is_closed(tmp_path):
    with (tmp_path / "lock").open("a") as second:
        with (tmp_path / "lock").open("a") as first:
            assert try_lock(first) and not try_lock(second)
        assert try_lock(second)


def test_a_file_system_without_locks_refuses_no_one(tmp_path):
    failing = mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOLCK, "No locks"))
    with failing, (tmp_path / "lock").open("a") as file:
        assert try_lock(file)
