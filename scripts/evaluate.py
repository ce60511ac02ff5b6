"""Score a model on labelled rows. Installed, this is `recsys-evaluate`."""

from recsys.cli.evaluate import main

if __name__ == "__main__":
    main()
