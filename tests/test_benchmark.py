"""The benchmark's suites run, on tiny inputs, and their own checks of the answers pass."""

import benchmark
import pytest
from bench.timing import Setup, require_equal

MARKS = {'end-to-end': pytest.mark.one_stack}  # test_end_to_end.py runs these models on each


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize(
    'suite', [pytest.param(name, marks=MARKS.get(name, ())) for name in benchmark.SUITES]
)
def test_suite(suite, capsys, request):
    if suite in ('real', 'end-to-end'):
        request.getfixturevalue('assets')
    benchmark.SUITES[suite](Setup('cpu', seed=1, quick=True))
    assert capsys.readouterr().out.count('\n| ') > 2


def test_a_difference_stops_the_run():
    with pytest.raises(SystemExit, match='the answers differ'):
        require_equal('case', '1 detection against 2')
