"""`python -m benchmarks [NAME...]` prints the tables of docs/performance.md. Run nothing else meanwhile."""

import importlib
import sys

NAMES = ("gather", "large", "calls", "start", "placement")

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from {', '.join(NAMES)}.")
for name in sys.argv[1:] or NAMES:
    importlib.import_module(f"benchmarks.{name}").main()
