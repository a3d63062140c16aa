"""The options with which `make sweep` divides the tests."""

import zlib

from support import run_python


def test_a_tenth_without_tests_passes(request):
    name = request.node.nodeid
    other = (zlib.crc32(name.encode()) + 1) % 10
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tenth", other, name
    result = run_python(*arguments, cwd=request.config.rootpath, may_fork=False)
    assert result.returncode == 0 and "no tests ran" in result.stdout, result.stdout
