"""Serve a model over HTTP. Installed, this is `recsys-serve`."""

from recsys.cli.serve import main

if __name__ == "__main__":
    main()
