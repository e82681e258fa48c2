from gpuload.cli.main import main

raise SystemExit(main())
