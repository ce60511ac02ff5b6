"""Train a click model. Installed, this is `recsys-train`."""

from recsys.cli.train import main

if __name__ == "__main__":
    main()
