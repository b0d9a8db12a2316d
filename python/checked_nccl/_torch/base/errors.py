import json
import sys
from typing import Any

from torch.distributed import DistBackendError, DistNetworkError, DistStoreError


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
        if self.report.get("kind") == "startup":
            self.__class__ = StartupError
        elif found and (groups := sys.modules.get("checked_nccl._torch.groups.groups")):
            groups.keep_store()


class StartupError(CollectiveError, DistStoreError, DistNetworkError):
    """The job could not form. Programs that catch torch's own errors for that catch this too."""

    __module__ = "checked_nccl"
