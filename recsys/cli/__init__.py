"""The commands: they parse, call the library and print. Each imports it late, so that `--help` need not."""
