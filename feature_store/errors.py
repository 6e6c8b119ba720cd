"""The one base exception."""


class SlurmfitError(Exception):
    """A problem that the admin can fix. The message is one line that names the cause and the fix."""
