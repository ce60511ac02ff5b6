"""Quantize and export a run. Installed, this is `recsys-quantize-export`."""

from recsys.cli.quantize_export import main

if __name__ == "__main__":
    main()
