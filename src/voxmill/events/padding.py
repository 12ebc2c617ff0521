"""Lists of hits that are padded to one length, and so are stored like images."""

import numpy as np

EVENTS_LOOKED_AT = 256


def are_padded_lists(events: np.ndarray) -> bool:
    """Whether each event is a table of hits, whose last rows or columns are filled up with one value.

    Unlike the bins of an image, the slots of such a list mean nothing, and the padding must stay as it is.

    >>> are_padded_lists(np.array([[[3, 5], [1, 2], [0, 0]], [[4, 1], [0, 0], [0, 0]]]))
    True
    >>> are_padded_lists(np.array([[[0, 0], [1, 2], [0, 0]], [[4, 1], [0, 0], [0, 3]]]))
    False
    """
    lists = events.reshape(len(events), *(side for side in events.shape[1:] if side > 1))
    return lists.ndim == 3 and (_end_in_padding(lists) or _end_in_padding(lists.swapaxes(1, 2)))


def _end_in_padding(lists: np.ndarray) -> bool:
    """`lists` has the axes events, hits and columns."""
    values, counts = np.unique(lists[:, -1], return_counts=True)
    is_fill = lists == values[counts.argmax()]
    is_hit = ~is_fill.all(axis=2)
    hits_come_first = (is_hit[:, :-1] >= is_hit[:, 1:]).all()
    lengths_vary = len(set(is_hit.sum(axis=1).tolist())) > 1
    return bool(hits_come_first and lengths_vary and is_fill[is_hit].mean() < 0.5)
