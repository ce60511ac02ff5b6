"""Compare two models on labelled rows. Installed, this is `recsys-compare`."""

from recsys.cli.compare import main

if __name__ == "__main__":
    main()
