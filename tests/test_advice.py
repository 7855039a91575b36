import warnings

import torch

from graphfuse._advice import warn_once


def test_a_line_is_warned_once_and_is_the_one_named():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(3):
            warn_once("mind this")
    assert [(str(one.message), one.filename) for one in seen] == [("mind this", __file__)]


def test_an_object_is_warned_about_once_from_any_line():
    first, second = torch.nn.Identity(), torch.nn.Identity()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        warn_once("mind this", first)
        warn_once("mind this", first)
        warn_once("mind this", second)
    assert len(seen) == 2
