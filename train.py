"""`voicegraft fit`, with the demo as the default recipe."""

import sys

from voicegraft.cli.main import main

if __name__ == "__main__":
    main(["fit", *sys.argv[1:]], default_recipe="demo")
