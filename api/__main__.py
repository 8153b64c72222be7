import sys

from viewgrain._cli import main

sys.exit(main())
