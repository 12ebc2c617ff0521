"""The environment variables that decide torch's speed on a CPU. They are read once, when torch is imported."""

import os
from contextlib import suppress
from pathlib import Path

# GNU's OpenMP counts rounds of spinning, and has 300,000 by default. LLVM's and Intel's count milliseconds.
BRIEF_SPINNING = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0"}
WAIT_VARIABLES = ("OMP_WAIT_POLICY", "KMP_LIBRARY", *BRIEF_SPINNING)
HUGE_PAGES_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def tune_for_cpu() -> None:
    """Set the variables for this process and its children, but for those that the user has set."""
    _limit_spinning()
    _ask_for_huge_pages()


def _limit_spinning() -> None:
    """Let OpenMP's waiting threads soon sleep.

    By default a thread that has finished its part of an operator spins for milliseconds. On a busy machine it thereby
    keeps a core from the very thread that it waits for, at each of the hundreds of operators in a training step.
    """
    if not any(name in os.environ for name in WAIT_VARIABLES):
        os.environ.update(BRIEF_SPINNING)


def _ask_for_huge_pages() -> None:
    """Have large tensors put in huge pages, where Linux gives those only on request.

    Otherwise each layer's output in a prediction is faulted in page by page, which can take a quarter of the time.
    """
    with suppress(OSError):
        if "[madvise]" in HUGE_PAGES_MODE.read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
