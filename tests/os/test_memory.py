import os

import pytest

from spacecodec._os.system import new_memory


@pytest.mark.needs("memfd_create")
def test_shared_memory_is_on_no_disk_even_where_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    file = new_memory(10)
    assert os.readlink(f"/proc/self/fd/{file.handle}").startswith("/memfd:")
    assert not os.get_inheritable(file.handle)
