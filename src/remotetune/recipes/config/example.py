"""The built-in example: turn an order into JSON.

The rows are model-written: sentence patterns filled with random items, colours, cities and days.
"""

from pathlib import Path
from typing import Any

DATA = str(Path(__file__).with_name("example.jsonl"))

SETTINGS: dict[str, Any] = {
    "data": {"system": "Turn the order into JSON."},
    "train": {"steps": 20},
}
