"""The folder that holds this user's job records and caches."""

from pathlib import Path

import platformdirs

from remotetune.env_vars import user_env_vars


def home() -> Path:
    chosen = user_env_vars().get("REMOTETUNE_HOME")
    return Path(chosen or platformdirs.user_data_dir("remotetune")).expanduser().resolve()
