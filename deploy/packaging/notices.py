"""Prints the licence and notices of every library in the environment that runs it."""

import re
from importlib.metadata import distributions

for library in sorted(distributions(), key=lambda each: each.name.lower()):
    if library.name == "slurmfit":
        continue
    about = library.metadata
    print(
        f"\n==== {library.name} {library.version} ====\n{about.get('License-Expression') or about.get('License', '')}"
    )
    for file in library.files or ():
        if re.search(r"(?i)licen[cs]e|copying|notice", str(file)) and not file.suffix.startswith(".py"):
            print(f"\n---- {file} ----\n{file.read_binary().decode(errors='replace')}")
