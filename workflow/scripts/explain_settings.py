import os
from pathlib import Path

from voxmill.job import PLAN_VARIABLE
from voxmill.modalities import load_plan
from voxmill.planner import explain_derived_settings

text = explain_derived_settings(load_plan(Path(os.environ[PLAN_VARIABLE])))
Path(snakemake.log[0]).write_text(text + "\n", encoding="utf-8")
print(text)
