"""`python -m eaglejax.serve`."""

import sys

from eaglejax.cli.main import main

sys.argv.insert(1, "serve")
main()
