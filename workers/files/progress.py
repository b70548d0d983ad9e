"""How a download or a conversion reports its progress."""

from collections.abc import Callable

# It is called with a label for the user, the bytes done, and the bytes in all.
ProgressCallback = Callable[[str, int, int], None]
