from bitexp.cli import main

raise SystemExit(main())
