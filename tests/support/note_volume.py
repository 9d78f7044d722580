"""A volume with one short file, for tests of who may write to it and of what is committed."""

import secrets

from tests.support.harness import run

PATH = "/mnt/notes"


class NoteVolume:
    """Each method takes the node that its requests go through."""

    def __init__(self, node):
        body = {"name": f"notes-{secrets.token_hex(4)}", "sizeMB": 64}
        self.id = node.api.post("/volumes", json=body).raise_for_status().json()["volumeID"]

    def mount(self, node, mode="rw", template=None, **options):
        return node.create(template, volume_mounts={PATH: f"{self.id}:{mode}"}, **options)

    def start_writer(self, node, **options):
        """Start a writer, which commits the note `committed` and then syncs `later`."""
        writer = self.mount(node, **options)
        write_note(writer, "committed")
        self.commit(node).raise_for_status()
        write_note(writer, "later", sync=True)
        return writer

    def try_to_mount(self, node, template="base"):
        """Ask for a writable mount, and return the reply even if it is an error."""
        mounts = [{"name": self.id, "path": PATH}]
        body = {"templateID": template, "timeout": 3600, "volumeMounts": mounts}
        return node.api.post("/v2/sandboxes", json=body)

    def describe(self, node):
        return node.api.get(f"/volumes/{self.id}").raise_for_status().json()

    def commit(self, node):
        return node.api.post(f"/volumes/{self.id}/versions", json={})

    def committed(self, node):
        """The note in the newest version."""
        reader = self.mount(node, "ro")
        note = read_note(reader)
        reader.kill()
        return note

    def upload(self, node, note):
        return node.api.put(self._url, params={"path": "/note", "force": True}, content=note)

    def download(self, node):
        return node.api.get(self._url, params={"path": "/note"}).raise_for_status().text

    @property
    def _url(self):
        return f"/volumecontent/{self.id}/file"


def write_note(sandbox, note, *, sync=False):
    run(sandbox, f"printf %s {note} > {PATH}/note{'; sync' * sync}", user="root")


def read_note(sandbox):
    """Read the note past the guest's page cache."""
    return run(sandbox, f"dd if={PATH}/note iflag=direct bs=4k status=none")
