"""Config keys that older runs lack."""

from typing import Any

IMPLIED_CONFIG: dict[int, dict[str, Any]] = {
    2: {"clip_reward": False, "dataset_percent": 50, "replay_storage": "auto"},
}
"""By the version of the checkpoint that added them: the values with which earlier runs trained."""
