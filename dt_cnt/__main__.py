from dt_cnt.cli.main import main

raise SystemExit(main())
