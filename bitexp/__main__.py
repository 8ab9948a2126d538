"""``python -m bitexp``."""

from bitexp.cli import main

raise SystemExit(main())
