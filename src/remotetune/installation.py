"""Where this copy of remotetune is."""

from pathlib import Path

PACKAGE = Path(__file__).parent
