"""The names in `history.csv` that no term of a loss may take."""

import re

RESERVED_COLUMNS = re.compile(r"iteration|learning_rate|gradient_norm|loss_scale|validation_.+|\w+_time")
