"""How OpenMP's threads wait for one another, which decides torch's speed on cores that other programs use too.

By default a thread that has finished its part of an operator spins for milliseconds. On a busy machine it thereby
keeps a core from the very thread that it waits for, at each of the hundreds of operators in a training step.
"""

import os

# GNU's OpenMP counts rounds of spinning, and has 300,000 by default. LLVM's and Intel's count milliseconds.
# Fewer rounds suit a busy machine a little better, but slow an idle one down. `benchmarks/busy_cpu.py` shows both.
BRIEF_SPINNING = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0"}
WAIT_VARIABLES = ("OMP_WAIT_POLICY", "KMP_LIBRARY", *BRIEF_SPINNING)


def limit_spinning() -> None:
    """Let waiting threads soon sleep, in this process and its children, unless the user has said how they wait.

    OpenMP reads its variables when it is loaded, so this must be called before torch is imported.
    """
    if not any(name in os.environ for name in WAIT_VARIABLES):
        os.environ.update(BRIEF_SPINNING)
