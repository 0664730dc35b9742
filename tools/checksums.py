"""Tell generated files from files that were written or edited by hand.

Each export records the checksums of its output in `MANIFEST_PATH`. That file is tracked, so it is also present in a
fresh clone and in a copy without `.git`. Git is consulted only for contents that a checkout or a merge produced.
"""

import hashlib
import re
import subprocess
from pathlib import Path

from readme import IMAGE_PATH

MANIFEST_PATH = Path("tools/generated.sha256")


def list_generated_paths(root: Path) -> list[Path]:
    "Return the files under `root` that an export replaces or deletes, sorted and relative to `root`."
    paths = [*root.glob("reptile_nb/**/*.py"), root / "README.md", root / IMAGE_PATH]
    relative_paths = {path.relative_to(root) for path in paths if path.is_file()}
    visible_paths = {path for path in relative_paths if not any(name.startswith(".") for name in path.parts)}
    return sorted(visible_paths - {Path("reptile_nb/__init__.py")})


def format_entry(path: Path, content: bytes) -> bytes:
    "Return the manifest's line for `content` at `path`. It ignores line endings, which git may convert."
    checksum = hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
    return f"{checksum}  {path.as_posix()}".encode()


def build_manifest(root: Path) -> bytes:
    "Return the manifest of the generated files under `root`."
    return b"".join(format_entry(path, (root / path).read_bytes()) + b"\n" for path in list_generated_paths(root))


def run_git(*arguments: str | Path) -> bytes:
    "Return the standard output of git with `arguments`. It is empty without git, a repository or the named object."
    try:
        return subprocess.run(["git", *arguments], capture_output=True).stdout
    except FileNotFoundError:
        return b""


def read_revision(revision: str, path: Path) -> bytes:
    "Return the content of `path` in the git `revision`, or empty bytes if there is none."
    return run_git("cat-file", "blob", f"{revision}:./{path.as_posix()}")


def is_git_output(path: Path, entry: bytes) -> bool:
    "Return whether git restored or merged generated versions of `path` into the content whose manifest line is `entry`."
    if entry in read_revision("HEAD", MANIFEST_PATH).splitlines():
        return True
    if entry == format_entry(path, read_revision("AUTO_MERGE", path)):  # an unfinished merge, with any conflict markers
        return True
    if entry != format_entry(path, read_revision("HEAD", path)):
        return False
    # A committed merge or rebase changes the file's manifest line along with the file. A committed manual edit does not.
    commit = run_git("rev-list", "-1", "HEAD", "--", path).decode().strip()
    manifest_diff = run_git("diff-tree", "-p", "-m", "--root", commit, "--", MANIFEST_PATH).decode()
    return re.search(rf"^\+\w+  {re.escape(path.as_posix())}$", manifest_diff, re.MULTILINE) is not None


def find_manual_edits(staging_directory: Path) -> list[Path]:
    "Return the files with hand-written content that the export in `staging_directory` would overwrite or delete."
    known_entries = set(build_manifest(staging_directory).splitlines())
    if MANIFEST_PATH.exists():
        known_entries.update(MANIFEST_PATH.read_bytes().splitlines())
    edited_paths = []
    for path in list_generated_paths(Path()):
        content = path.read_bytes()
        entry = format_entry(path, content)
        if content and entry not in known_entries and not is_git_output(path, entry):
            edited_paths.append(path)
    return edited_paths
