import sys

from checked_nccl.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
