import os

import pytest

from spacecodec._os.platform import PORTABLE, anonymous_file


@pytest.mark.skipif(PORTABLE, reason="the POSIX version uses a temporary file")
def test_shared_memory_is_on_no_disk_even_where_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(anonymous_file(10), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:")
        assert not os.get_inheritable(file.fileno())
