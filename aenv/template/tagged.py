"""What a reference to a template resolves to."""

from typing import NamedTuple

from aenv.storage.records import Build, TemplateRecord
from aenv.template.names import Reference


class ResolvedTemplate(NamedTuple):
    """One tag of one template."""

    template_id: str
    name: str | None
    tag: str
    build: Build

    @classmethod
    def all_of(cls, template: TemplateRecord) -> list["ResolvedTemplate"]:
        return [cls(template.id, template.name, *each) for each in template.tags.items()]

    @property
    def reference(self) -> str:
        return f"{self.name or self.template_id}:{self.tag}"

    def matches(self, wanted: Reference) -> bool:
        has_tag = wanted.tag in (None, self.tag, self.build.id)
        return has_tag and wanted.name in (self.name, self.template_id)
