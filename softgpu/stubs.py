"""Prints a source file that defines every function which torch imports from one library.

    python stubs.py PATTERN STATUS

Each prints its name and returns STATUS. They are weak, so the model's own functions replace them.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

pattern, status = sys.argv[1:]
torch = Path(importlib.util.find_spec("torch").origin).parent
listing = subprocess.check_output(["nm", "-D", "-u", *torch.glob("lib/*.so")], text=True)
imported = re.findall(r" [A-Z] (\w+)", listing)
# torch looks these up by name, and insists on finding them.
looked_up = re.findall(r"_\((nvml\w+)\)", (torch / "include/c10/cuda/driver_api.h").read_text())

lines = ["#include <stdio.h>"]
for name in sorted({name for name in imported + looked_up if re.fullmatch(pattern, name)}):
    complain = f'fputs("softgpu: {name} is not modelled\\n", stderr);'
    lines.append(
        f"__attribute__((weak)) int {name}(void) {{ {complain} return {status}; }}  // NOLINT"
    )
print(*lines, sep="\n")
