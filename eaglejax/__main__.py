"""`python -m eaglejax`."""

from eaglejax.cli.main import main

main()
