"""Predict clicks for a file of rows. Installed, this is `recsys-predict`."""

from recsys.cli.predict import main

if __name__ == "__main__":
    main()
