from demur.cli import main

raise SystemExit(main())
