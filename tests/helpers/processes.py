"""Running Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments, **variables):
    options = {"cwd": ROOT, "env": os.environ | variables, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *arguments], check=False, **options)
