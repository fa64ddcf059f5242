"""python -m benchmarks [all | PART...]"""

import importlib
import sys

USUAL = ("transfers", "scheduled", "dags", "triggerer")
OTHERS = (
    "direct",
    "million",
    "jobs",
    "restarts",
    "goodput",
    "sweeps",
    "pruning",
    "environments",
    "curves",
    "growth",
    "pages",
    "outages",
)

for name in USUAL + OTHERS if sys.argv[1:] == ["all"] else sys.argv[1:] or USUAL:
    print(f"\n{name}", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()
