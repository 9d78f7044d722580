"""The guest user that a request runs as."""

from contextlib import suppress
from typing import NamedTuple, Self

from aenv.errors import Unauthenticated
from aenv.sandbox.machine import Machine
from aenv.vm.guest.accounts import Accounts, User


class Caller(NamedTuple):
    accounts: Accounts
    user: User
    workdir: str | None

    @classmethod
    async def look_up(cls, machine: Machine, username: str | None) -> Self:
        """Find a user in the guest. The default is the template's user."""
        return cls.among(await machine.guest.read_accounts(), machine, username)

    @classmethod
    def guess(cls, machine: Machine, username: str | None) -> Self | None:
        """Find a user in the accounts that were last read, which any command may have changed."""
        if accounts := machine.guest.last_accounts:
            with suppress(Unauthenticated):
                return cls.among(accounts, machine, username)
        return None

    @classmethod
    def among(cls, accounts: Accounts, machine: Machine, username: str | None) -> Self:
        settings = machine.settings
        return cls(accounts, accounts.user(username or settings.user), settings.workdir)
