"""Runs the script once for each list of flags, since starting the ranks takes longer than all the runs."""

import json
import sys

from finetune_generation import main

for flags in json.loads(sys.argv[1]):
    main(flags)
