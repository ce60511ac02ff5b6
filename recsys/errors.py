"""The failures that are not bugs."""


class UserError(Exception):
    """One that the user can put right. The commands print its message alone, without a traceback."""


class ConfigError(UserError, ValueError):
    """A setting that cannot be used. The message names its key."""
