"""Listens as ranks would: `stand_in.py JOB FILE...`, with a file for the answer of each rank.

A rank whose file is empty never answers, and one whose file is named "nobody" listens as that user.
"""

import contextlib
import os
import select
import socket
import sys
from pathlib import Path

job, *files = sys.argv[1:]
answers = {}
for rank, file in enumerate(files):
    server, uid = socket.socket(socket.AF_UNIX), os.geteuid()
    server.bind(f"\0checked_nccl/status/{uid}/{job}/{rank}/{os.urandom(8).hex()}")
    os.seteuid(65534 if Path(file).name == "nobody" else uid)
    server.listen()
    os.seteuid(uid)
    answers[server] = Path(file).read_bytes()
print("listening", flush=True)
while sys.stdin not in (
    ready := select.select([sys.stdin, *filter(answers.get, answers)], [], [])[0]
):
    with ready[0].accept()[0] as client, contextlib.suppress(BrokenPipeError):
        client.sendall(answers[ready[0]])
