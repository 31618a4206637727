"""python -m rljob_sandbox install FOLDER | copy SOURCE FOLDER | serve NAME DIGEST [SOCKET]"""

import sys

# Block some modules that the standard library imports only if it can. `pwd` and `grp` would load shared libraries
# from the task's image, and the others are large.
for blocked_module in ("pwd", "grp", "ssl", "_hashlib", "bz2", "lzma"):
    sys.modules.setdefault(blocked_module, None)  # type: ignore[arg-type]

from rljob_sandbox import files, server  # noqa: E402

match sys.argv[1:]:
    case ["install", folder]:
        from rljob_sandbox.install import install

        install(folder)
    case ["copy", source, folder]:
        files.copy_into(source, folder)
    case ["serve", name, digest, *socket_path]:
        server.main(name, digest, *socket_path)
    case _:
        sys.exit(__doc__)
