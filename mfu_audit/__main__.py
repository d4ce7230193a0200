"""`python -m mfu_audit`, the same as `mfu-audit`."""

from mfu_audit.cli.app import main

if __name__ == "__main__":
    main()
