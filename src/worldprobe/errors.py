"""The one error that users are expected to meet."""


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the fix."""
