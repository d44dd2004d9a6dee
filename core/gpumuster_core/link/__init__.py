"""Who belongs to a group, and the connections to them."""

from functools import partial
from typing import TYPE_CHECKING

from gpumuster_core import old_pickles

if not TYPE_CHECKING:
    __getattr__ = partial(old_pickles.find, "link")
