"""`python -m trainyard` is the `trainyard` command."""

from trainyard.command import main

main()
