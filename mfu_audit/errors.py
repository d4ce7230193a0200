"""The one exception that users are meant to see."""


class AuditError(Exception):
    """Unusable input or arguments. The message is one line that names the file and the cause."""
