"""Runs a script in an interpreter that has imported little, as users' ranks are.

Imports off the main thread are slow, as on a network file system, and those on a thread of the
checker's are printed. The end of the interpreter would overtake them, and crash. The process also
lingers after torch's static objects are gone, so that a thread which still uses them crashes.
"""

import ctypes
import runpy
import sys
import threading
import time
from pathlib import Path


class SlowDisk:
    def find_spec(self, name, path=None, target=None):
        if threading.get_ident() != threading.main_thread().ident:
            if Path("/proc/thread-self/comm").read_text().startswith("checked"):
                print("IMPORTED-BY-THE-CHECKER", name)
            time.sleep(0.01)


libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(1_000_000), None)
sys.meta_path.insert(0, SlowDisk())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
