import pytest

from benchmarks.timing import ratio


@pytest.fixture(params=["spacecodec", "gymnasium"])
def versus(request, benchmark):
    """Times one of two functions. For ours it also records their ratio, which is what `compare` judges."""

    def versus(ours, theirs):
        case = [str(value) for name, value in request.node.callspec.params.items() if name != "versus"]
        benchmark.group = " ".join([request.node.originalname.removeprefix("test_"), *case])
        result = benchmark(ours if request.param == "spacecodec" else theirs)
        if request.param == "spacecodec" and not benchmark.disabled:
            benchmark.extra_info["speedup"] = ratio(ours, theirs, rounds=41, seconds=0.04)
        return result

    return versus
