from hclbr_dist.cli import main

raise SystemExit(main())
