"""References to templates: an id or a name, with or without a tag."""

import re
from typing import NamedTuple

from aenv.errors import InvalidRequest
from aenv.ids import derived_id
from aenv.storage.records import Build, TemplateRecord
from aenv.teams import DEFAULT_TEAM

DEFAULT_TAG = "default"
MAX_LENGTH = 128

_NAME = re.compile(r"(?:[a-z0-9_-]+/)?[a-z0-9_-]+")
_TAG = re.compile(r"[a-z0-9_.-]+")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Reference(NamedTuple):
    name: str
    tag: str | None = None

    @classmethod
    def split(cls, text: str) -> "Reference":
        """Split text for a look-up, without validating it. As on E2B, case does not matter."""
        name, _, tag = text.strip().lower().partition(":")
        return cls(name, tag or None)

    @classmethod
    def parse(cls, text: str) -> "Reference":
        """Split and validate a name that is about to be assigned."""
        reference = cls.split(text)
        if len(reference.name) > MAX_LENGTH or not _NAME.fullmatch(reference.name):
            raise InvalidRequest(
                f"invalid name {text[:MAX_LENGTH]!r}: use up to {MAX_LENGTH} letters, digits, "
                "'-' and '_', with at most one '/'"
            )
        if reference.tag is not None:
            check_tag(reference.tag)
        return reference

    def id_in(self, team: str) -> str:
        """The id, derived from the name so that one object in the store serves for both."""
        return derived_id("template", self.name, *[team] * (team != DEFAULT_TEAM))


class ResolvedTemplate(NamedTuple):
    """One tag of one template."""

    template_id: str
    name: str | None
    tag: str
    build: Build
    team: str = DEFAULT_TEAM

    @classmethod
    def all_of(cls, template: TemplateRecord) -> list["ResolvedTemplate"]:
        return [cls(template.id, template.name, *x, template.team) for x in template.tags.items()]

    @property
    def reference(self) -> str:
        return f"{self.name or self.template_id}:{self.tag}"

    def matches(self, wanted: Reference) -> bool:
        has_tag = wanted.tag in (None, self.tag, self.build.id)
        return has_tag and wanted.name in (self.name, self.template_id)


def is_build_id(text: str) -> bool:
    return _UUID.fullmatch(text) is not None


def check_tag(text: str) -> str:
    """Validate a tag, and return it in the form that is stored."""
    tag = text.strip().lower()
    if is_build_id(tag):
        raise InvalidRequest(f"invalid tag {tag!r}: a UUID there stands for the id of a build")
    if len(tag) > MAX_LENGTH or not _TAG.fullmatch(tag):
        raise InvalidRequest(
            f"invalid tag {tag[:MAX_LENGTH]!r}: use up to {MAX_LENGTH} letters, digits, "
            "'-', '_' and '.'"
        )
    return tag
