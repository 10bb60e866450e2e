from gpuvalet.cli.main import main

raise SystemExit(main())
