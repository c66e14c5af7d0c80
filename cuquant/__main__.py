import sys

from cuquant.cli import main

sys.exit(main())
