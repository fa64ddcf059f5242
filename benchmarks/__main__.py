"""python -m benchmarks [PART...]"""

import importlib
import sys

for name in sys.argv[1:] or ("transfers", "jobs", "restarts", "goodput", "dags", "growth", "triggerer", "outages"):
    print(f"\n{name}", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()
