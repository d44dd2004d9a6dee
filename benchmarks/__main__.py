"""`python -m benchmarks` measures everything and rewrites docs/performance.md. With names, it prints only those.

Run nothing else meanwhile.
"""

import importlib
import sys

from benchmarks import report

NAMES = (
    *("gather", "training", "replay", "weights", "paths", "large", "files"),
    *("calls", "control", "service", "start", "growth", "gpu"),
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from {', '.join(NAMES)}.")
rows = []
for name in sys.argv[1:] or NAMES:
    measured = importlib.import_module(f"benchmarks.{name}").measure()
    print(report.table(measured), end="\n\n", flush=True)
    rows += measured
if not sys.argv[1:]:
    report.publish(rows)
