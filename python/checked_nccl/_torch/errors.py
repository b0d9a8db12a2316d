import json
import sys
from typing import Any

from torch.distributed import DistBackendError


class CollectiveError(DistBackendError):
    """The ranks of a group fell out of step. The message is the report's text."""

    __module__ = "checked_nccl"

    report: dict[str, Any]
    """The report as data, with the keys of its JSON file."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        # torch makes this exception from its message alone.
        native = sys.modules.get("checked_nccl._C")
        found = native.report_for(text) if native else None
        self.report = json.loads(found) if found else {"text": text}
        if found and (groups := sys.modules.get("checked_nccl._torch.groups")):
            groups.keep_store()
