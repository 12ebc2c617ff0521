#!/bin/sh
# Print a Python that can build .venv: $PYTHON if it is set, else the first that will do.

new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }
has_venv() { "$1" -c 'import ensurepip, venv' 2>/dev/null; }

if [ -n "$PYTHON" ]; then
    set -- "$PYTHON"
else
    set -- python3 python3.13 python3.12 python3.11 python3.14 python
fi

problem="voxmill needs Python 3.11 or newer, and found none among: $*. Install one"
for python in "$@"; do
    if new_enough "$python"; then
        if has_venv "$python"; then
            # The interpreter itself, in case this is the one in the .venv that is about to be cleared.
            exec "$python" -c 'import sys; print(sys._base_executable)'
        fi
        problem="$python cannot make virtual environments. Install its venv package (on Debian, python3-venv)"
    fi
done
echo "$problem, or name another: make install PYTHON=/path/to/python3" >&2
exit 1
