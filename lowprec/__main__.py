"""`python -m lowprec`."""

from lowprec.cli import main

raise SystemExit(main())
