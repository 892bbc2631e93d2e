"""Make an environment that borrows this one's packages, so that torch is not installed again.

python .ci/borrow.py FOLDER [MODULE_TO_LEAVE_OUT]...
"""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path


def borrow(folder: Path, *without: str) -> Path:
    """Return the new environment's Python."""
    # Outside the new environment, where its pip shadows a package and never removes it.
    links = folder.resolve() / "borrowed"
    links.mkdir(parents=True)
    owners = metadata.packages_distributions()
    unwanted = [name for module in without for name in owners.get(module, ())]
    left_out = {file.parts[0] for name in unwanted for file in metadata.files(name) or ()}
    for item in Path(sysconfig.get_path("purelib")).iterdir():
        if item.name not in left_out:
            (links / item.name).symlink_to(item)

    venv.create(links.parent / "venv", symlinks=True)
    python = links.parent / "venv/bin/python"
    query = "import sysconfig; print(sysconfig.get_path('purelib'))"
    packages = Path(subprocess.check_output([python, "-c", query], text=True).strip())
    (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({str(links)!r})\n")
    return python


if __name__ == "__main__":
    borrow(Path(sys.argv[1]), *sys.argv[2:])
