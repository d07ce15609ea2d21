"""For packages that add a target, through the entry point group `remotetune.targets`.

The entry point is named for the URL's scheme. It takes the whole URL, and returns a `ShellTarget`
or what `named` gives for another URL. The methods of a `Target` are not public.
"""

from remotetune.execution.targets import named
from remotetune.execution.targets.base import Target
from remotetune.execution.targets.shell import ShellTarget

__all__ = ["ShellTarget", "Target", "named"]

# Pickles then hold the public names.
ShellTarget.__module__ = Target.__module__ = named.__module__ = __name__
