"""Runs Slurm's commands. Unlike the rest of gpu-probe, draining and retesting need them."""

import os
import pwd
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpu_probe._model.errors import SetupError, UsageError

_TIMEOUT_SECONDS = 20
_ACTION = "Run this where Slurm's commands work, and with the rights that it needs."
# These would hide nodes or jobs, select another cluster, or pass on the options of a job in which this runs.
_DISTURBING = re.compile(r"(SINFO|SQUEUE|SCANCEL|SRUN)_|SLURM_(?!CONF|JWT)")


class SlurmRefused(SetupError):
    """The command ran, and exited with an error."""


@dataclass(frozen=True)
class Command:
    """A command that can be run, or shown as it would be typed."""

    words: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None
    stdin: str = ""

    def __str__(self) -> str:
        variables = ["env", *(f"{name}={value}" for name, value in self.variables.items())] * bool(self.variables)
        line = shlex.join([*(["runuser", "-u", self.user, "--"] if self.user else []), *variables, *self.words])
        return f"{line} <<'END'\n{self.stdin}END" if self.stdin else line

    def run(self) -> str:
        """Returns what the command printed."""
        program = self.words[0]
        env = {name: value for name, value in os.environ.items() if not _DISTURBING.match(name)} | {**self.variables}
        try:
            done = subprocess.run(
                self.words,
                input=self.stdin,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
                start_new_session=True,  # Ctrl-C must not cut off a change half way.
                **_as_user(self.user, env),
            )
        except subprocess.TimeoutExpired:
            raise SetupError(f"{program} timed out after {_TIMEOUT_SECONDS} s", "Check that slurmctld is up.") from None
        except OSError as error:
            raise SetupError(f"cannot run {program}: {error.strerror}", _ACTION) from None
        if done.returncode:
            raise SlurmRefused(f"{program} failed: {(done.stderr or done.stdout).strip()[:300]}", _ACTION)
        return str(done.stdout)


def account_of(user: str | None) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(user) if user else pwd.getpwuid(os.getuid())
    except KeyError:
        raise UsageError(f"this host has no user {user or os.getuid()!r}") from None


def _as_user(user: str | None, env: Mapping[str, str]) -> dict[str, Any]:
    if not user:
        return {"env": env}
    account = account_of(user)
    return {
        "env": {**env, "HOME": account.pw_dir, "USER": user, "LOGNAME": user},
        "user": account.pw_uid,
        "group": account.pw_gid,
        "extra_groups": os.getgrouplist(user, account.pw_gid),
    }
