"""Write the events of a toy neutrino telescope for the tutorial.

python make_events.py FOLDER
"""

import sys
from pathlib import Path

from voxmill.events.toy import write_events

EVENTS_BY_FILE = {"train/a.h5": 6000, "train/b.h5": 6000, "test/c.h5": 2000, "new/d.h5": 500}

if __name__ == "__main__":
    for seed, (name, count) in enumerate(EVENTS_BY_FILE.items()):
        file = Path(sys.argv[1], name)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_events(file, count, seed)
