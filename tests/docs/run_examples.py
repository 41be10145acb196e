"""Run the examples of Markdown pages, each page in a copy of a directory: run_examples.py DIRECTORY PAGE..."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import dop_rt
from dop_rt.cli import main

# These need a server, a cluster, a GPU or an export. The tests of those features run equivalent commands.
SLOW_PATTERN = re.compile(r"dop-rt (serve|export)|--ray|--bundle|s3://|127\.0\.0\.1")
BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_command(line):
    if "|" in shlex.split(line):
        subprocess.run(["bash", "-o", "pipefail", "-c", line], check=True)
        return
    try:  # in this process, because a new one takes seconds to import torch
        main([os.path.expanduser(argument) for argument in shlex.split(line, comments=True)[1:]], prog_name="dop-rt")
    except SystemExit as exit_request:
        if exit_request.code:
            raise


def run_page(page):
    for language, block in BLOCK_PATTERN.findall(page.read_text()):
        if language == "python" and "import" in block and not SLOW_PATTERN.search(block):
            exec(block, {})
            print(f"ran {page.name}: Python", flush=True)
        elif language in ("", "sh"):
            for line in block.splitlines():
                if re.search(r"(^|\| )dop-rt ", line) and not SLOW_PATTERN.search(line):
                    run_command(line)
                    print(f"ran {page.name}: {line}", flush=True)


if __name__ == "__main__":
    template_directory, *pages = map(Path, sys.argv[1:])
    print(f"package {Path(dop_rt.__file__).parent}")
    for page in pages:
        os.chdir(shutil.copytree(template_directory, template_directory.with_name(f"page-{page.stem}")))
        os.environ["HOME"] = os.getcwd()
        if page.name in ("report.md", "sorting.md"):  # they start from existing results
            for name in ("results.csv", "results.jsonl"):
                run_command(f"dop-rt classify photos --labels labels.txt -o {name}")
        if page.name == "usage.md":  # it classifies the repository's images
            Path("Downloads/results-corrections-TIMESTAMP.csv").write_text(
                "path,label\nexamples/images/tree-pixels.png,cat\n"
            )
        run_page(page)
