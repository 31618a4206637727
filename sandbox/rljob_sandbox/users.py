"""Looks up the users of the task's image, without the `pwd` module, which would load the image's libraries."""

import contextlib
import os
from typing import Any

# Indexes into the fields of a line of /etc/passwd.
PASSWD_NAME = 0
PASSWD_UID = 2
PASSWD_GID = 3
PASSWD_HOME = 5


def resolve_user(user: str | int | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the `Popen` options and the environment variables for running as `user`, which is a name or a uid."""
    if user is None:
        return {}, {}
    env = {"HOME": "/tmp"}
    if entry := _passwd_entry(str(user)):
        uid = int(entry[PASSWD_UID])
        gid = int(entry[PASSWD_GID])
        env = {"HOME": entry[PASSWD_HOME], "USER": entry[PASSWD_NAME]}
    elif user == "root":
        uid = gid = 0
    elif str(user).isdigit():
        uid = gid = int(user)
    else:
        raise OSError(f"the image has no user {user}")
    if uid == os.getuid():
        return {}, {}
    return {"user": uid, "group": gid, "extra_groups": []}, env


def _passwd_entry(name_or_uid: str) -> list[str] | None:
    entries = []
    with contextlib.suppress(OSError), open("/etc/passwd", errors="replace") as file:
        entries = [line.split(":") for line in file if line.count(":") >= 6]
    return next((entry for entry in entries if name_or_uid in (entry[PASSWD_NAME], entry[PASSWD_UID])), None)
