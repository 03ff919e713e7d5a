import numpy as np
import pytest
from eager import Eager, drawn
from written import program

from torch_pallas import schedule


def assert_verdict(op, text, layout, why=None):
    """With `why`, the operation is refused for that reason. Without, it keeps the results. Return the new call."""
    written = program(text, **layout)
    (call,) = written.calls
    if why is not None:
        with pytest.raises(schedule.Illegal, match=why):
            schedule.apply(call, op)
        return None
    new, args = schedule.apply(call, op, "a test"), [4 * x for x in drawn(written.in_avals)]
    expected, found = (
        Eager(wraps=True)(each, *args) for each in (written, written.repair_calls(lambda _: new))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert not np.isnan(theirs).all()
        np.testing.assert_allclose(ours.astype(np.float32), theirs.astype(np.float32), 1e-5, 1e-5)
    return new


def cases(*rows):
    """Each row is an operation, a body, a layout and, if it is illegal, some words of the reason."""
    ids = [f"{number} {type(row[0]).__name__}" for number, row in enumerate(rows)]
    return pytest.mark.parametrize("op, text, layout, why", [(*row, None)[:4] for row in rows], ids=ids)
