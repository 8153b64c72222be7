import sys

from viewgrain.commands.cli import main

sys.exit(main())
