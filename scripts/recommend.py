"""Write each user's best items. Installed, this is `recsys-recommend`."""

from recsys.cli.recommend import main

if __name__ == "__main__":
    main()
