"""`python -m paddle_trainers`, the same as the `paddle-trainers` command."""

import sys

from paddle_trainers.cli.main import main

sys.exit(main())
