"""The sandbox that a request is for, and the user who makes it."""

from collections.abc import Mapping
from dataclasses import dataclass

from aenv.vm.guest import Guest
from aenv.vm.guest.accounts import Accounts, User


@dataclass(frozen=True, slots=True)
class Target:
    guest: Guest
    user: str
    """The template's default user."""
    workdir: str | None
    env: Mapping[str, str]

    async def caller(self, username: str | None) -> "Caller":
        accounts = await self.guest.files.accounts()
        return Caller(accounts, accounts.user(username or self.user), self.workdir)


@dataclass(frozen=True, slots=True)
class Caller:
    accounts: Accounts
    user: User
    workdir: str | None

    def resolve(self, path: str) -> str:
        """Only an empty path means the working directory. Other relative ones start from home."""
        return self.user.resolve(path or self.workdir or "")
